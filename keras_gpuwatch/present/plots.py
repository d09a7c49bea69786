"""A run over time, drawn without pyplot so that any thread may draw it.

No text of the user's goes into a figure: matplotlib would read a `$` in it as mathematics.
"""

import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from keras_gpuwatch.present import tables
from keras_gpuwatch.records import Run

_POINTS = 250  # a line: about one in four pixels
_MOST_MARKS = 60  # More epoch lines than this would be a grey wall.
_BLUE, _ORANGE, _GREEN, _GREY = "#2a6fbb", "#d9730d", "#3a9a5c", "#6b7280"


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows other figures only once pyplot has been used."""
        return png(self, dpi=100)


def png(figure: Figure, dpi: int) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi)
    return file.getvalue()


def timeline(run: Run, width_inches: float = 9) -> Figure:
    """A panel for each thing that was measured, on one time axis."""
    wall = run.totals.wall or 1
    unit, seconds = ("seconds", 1) if wall < 600 else ("minutes", 60) if wall < 18_000 else ("hours", 3600)
    samples, steps = tables.samples(run), tables.steps(run)
    steps = steps[~steps["compiled"]]
    levels = pd.DataFrame(
        [(mark.wall, mark.allocator_mb, mark.host_mb) for mark in run.marks],
        columns=["time_s", "tensors on the GPU", "host"],
        dtype=float,
    )

    def binned(frame: pd.DataFrame, time: str) -> Any:
        """Grouped by slices of time, under the middle of each."""
        return frame.groupby((frame[time] * _POINTS // wall + 0.5) * wall / _POINTS / seconds)

    on_gpu = samples["gpu_util_pct"].notna().any()
    with_wait = steps["input_wait_ms"].notna().any()
    memory = {name: binned(levels, "time_s")[name].max() for name in levels.columns[1:]}
    memory["GPU as NVML sees it"] = binned(samples, "time_s")["nvml_used_mb"].max()
    memory = {name: line.dropna() for name, line in memory.items() if line.notna().any()}
    titles = ["GPU utilisation (%)"] * bool(on_gpu) + ["Input wait (%)"] * bool(with_wait)
    titles += ["Memory (MB)"] * bool(memory) + ["Step time (ms)"]
    figure = _Figure(figsize=(width_inches, 0.7 + 1.45 * len(titles)), layout="constrained")
    panels: list[Axes] = list(figure.subplots(len(titles), sharex=True, squeeze=False)[:, 0])
    unfilled = iter(panels)

    by_step = binned(steps, "end_s")
    if on_gpu:
        panel = next(unfilled)
        for gpu, readings in samples.groupby("gpu"):
            _line(panel, binned(readings, "time_s")["gpu_util_pct"].mean(), label=f"GPU {gpu}")
    if with_wait:
        _line(next(unfilled), 100 * by_step["input_wait_ms"].sum() / by_step["step_ms"].sum(), color=_ORANGE)
    if memory:
        panel = next(unfilled)
        for name, line in memory.items():
            _line(panel, line, label=name)
    times = by_step["step_ms"]
    _line(panels[-1], times.median(), color=_BLUE, label="median")
    if len(steps):
        low, high = times.min(), times.max()
        panels[-1].fill_between(low.index, low, high, color=_BLUE, alpha=0.2, linewidth=0, label="range")
    else:
        panels[-1].text(0.5, 0.5, "no steps after compilation", ha="center", transform=panels[-1].transAxes)

    for panel, title in zip(panels, titles, strict=True):
        _finish(panel, title)
        panel.set_xlim(0, wall / seconds)
    panels[-1].set_xlabel(f"{unit} since training began", fontsize=9)
    _mark_epochs(figure, panels, run, seconds)
    return figure


def _line(panel: Axes, line: pd.Series, **style: Any) -> None:
    panel.plot(line.index, line.to_numpy(), linewidth=1.2, marker="." if len(line) < 30 else "", **style)


def _finish(panel: Axes, title: str) -> None:
    panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
    panel.tick_params(labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)
    names = panel.get_legend_handles_labels()[1]
    # The room above the lines is for the legend.
    panel.set_ylim(0, (105 if "%" in title else panel.get_ylim()[1]) * (1.3 if names else 1))
    if "%" in title:
        panel.set_yticks([0, 50, 100])
    if 0 < len(names) <= 8:
        spacing = {"borderpad": 0, "borderaxespad": 0, "columnspacing": 1, "handlelength": 1}
        panel.legend(loc="upper right", ncols=4, fontsize=8, frameon=False, **spacing)


def _mark_epochs(figure: Figure, panels: list[Axes], run: Run, seconds: float) -> None:
    every = max(1, -(-len(run.epochs) // _MOST_MARKS))
    epochs = run.epochs[every - 1 :: every]
    ends = np.array([epoch.end_s for epoch in epochs]) / seconds
    spans = [
        (epoch.validation_start_s / seconds, epoch.validation_s / seconds)
        for epoch in epochs
        if epoch.validation_start_s is not None
    ]
    for panel in panels:
        across: dict[str, Any] = {"transform": panel.get_xaxis_transform(), "zorder": 0}
        lines = panel.vlines(ends, 0, 1, colors=_GREY, linestyles="dotted", linewidth=0.8, **across)
        bars = panel.broken_barh(spans, (0, 1), facecolor=_GREEN, alpha=0.2, **across)
    if epochs:
        handles = [lines, bars][: 1 + bool(spans)]
        names = ["end of an epoch" if every == 1 else f"every {every:,} epochs", "validation"][: len(handles)]
        figure.legend(handles, names, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
