"""Time and memory lost around the steps."""

import math
from collections.abc import Sequence
from itertools import pairwise

from keras_gpuwatch import summary
from keras_gpuwatch.diagnose.gain import ENOUGH_BATCHES, after_first_pass, ms, speedup, steady_seconds
from keras_gpuwatch.records import Finding, Run, Stall, Totals

# Shares of steady time. A usual validation split of a fifth costs about a tenth.
_SLOW_CALLBACK, _SLOW_VALIDATION = 0.2, 0.35
_LEAST_LOST_S = 0.25
_LONG_VALIDATION_S = 120  # more than compiling it could explain
# Identical runs on a shared machine differ by 15% and more.
_SLOWED = 1.5
_LEAST_GROWTH_MB = 100.0
_READ_VALIDATION = ("EarlyStopping", "ReduceLROnPlateau")
_LESS_OFTEN = 5


def _callback_change(run: Run, name: str, at_epoch_end: bool) -> tuple[str, float]:
    """The change, and the share of the callback's time that it saves."""
    if name == "ProgbarLogger":
        return f"model.fit(..., verbose={0 if at_epoch_end else 2})", 1
    if name == "TensorBoard" and ("histograms" if at_epoch_end else "batch summaries") in run.callback_traits:
        return (
            "TensorBoard(..., histogram_freq=0)" if at_epoch_end else 'TensorBoard(..., update_freq="epoch")',
            1,
        )
    saves = name in ("ModelCheckpoint", "BackupAndRestore")
    if saves and not at_epoch_end:
        return f'{name}(..., save_freq="epoch")', 1
    # A checkpoint that is timed in batches has no validation metric to read.
    if name in ("TensorBoard", "CSVLogger") or (saves and "checkpoint reads a metric" in run.callback_traits):
        return f"Have {name} write to a fast, local disk, and copy the files afterwards.", 1
    if saves:
        batches = run.input.steps_per_epoch or math.ceil(
            (run.totals.batches + run.totals.compilations) / run.totals.epochs
        )
        return (
            f"{name}(..., save_freq={_LESS_OFTEN * batches})  # in batches: every {_LESS_OFTEN} epochs",
            1 - 1 / _LESS_OFTEN,
        )
    unit, every = ("epoch", _LESS_OFTEN) if at_epoch_end else ("batch", 100)
    return (
        f"If it only logs or saves, do that less often. First in its {unit} hook:  if {unit} % {every}: "
        "return",
        1 - 1 / every,
    )


def slow_callback(run: Run, stretch: Totals) -> Finding | None:
    # The first epoch's end is not on record, so a stretch that has it is scaled up.
    ends = stretch.epochs - (stretch.epochs == run.totals.epochs)
    at_ends = {
        name: seconds * stretch.epochs / ends for name, seconds in stretch.epoch_callbacks.items() if ends > 0
    }
    # Capped, since a callback also runs after steps that compiled, and those are not steady time.
    between_steps = {
        name: min(seconds, stretch.batch_callbacks)
        for name, seconds in stretch.step_callbacks.items()
        if stretch.batches >= 4
    }
    candidates = [
        (seconds, name, each is at_ends)
        for each in (at_ends, between_steps)
        for name, seconds in each.items()
    ]
    seconds, name, at_epoch_end = max(candidates, default=(0.0, "", False))
    steady = steady_seconds(stretch) + sum(at_ends.values()) - sum(stretch.epoch_callbacks.values())
    if not max(_LEAST_LOST_S, _SLOW_CALLBACK * steady) <= seconds < steady:
        return None
    each = (
        f"{ms(seconds / stretch.epochs)} ms an epoch"
        if at_epoch_end
        else f"{ms(seconds / stretch.batches)} ms a batch"
    )
    change, saved = _callback_change(run, name, at_epoch_end)
    return Finding(
        "slow-callback",
        "warning",
        f"{name}{' (the progress bar)' * (name == 'ProgbarLogger')} takes {seconds / steady:.0%} of the time "
        f"({each}), and the {run.placement.kind} waits for it.",
        change,
        {"callback": name, "seconds": round(seconds, 3), "share_pct": round(100 * seconds / steady, 1)},
        round(steady / (steady - saved * seconds), 2),
    )


def slow_validation(run: Run) -> Finding | None:
    totals, repeats = run.totals, run.totals.validations - 1
    each = (totals.validation - totals.first_validation) / repeats if repeats > 0 else totals.validation
    if not totals.batches or not totals.validations or (not repeats and each < _LONG_VALIDATION_S):
        return None
    seconds = each * totals.validations
    whole = steady_seconds(totals) + each
    if seconds < max(_LEAST_LOST_S, _SLOW_VALIDATION * whole):
        return None
    now = max(1, round(totals.epochs / totals.validations))
    frequency = max(now + 1, min(_LESS_OFTEN * now, run.planned_epochs or _LESS_OFTEN * now))
    batches = totals.validation_batches // totals.validations
    readers = [name for name in _READ_VALIDATION if name in totals.callbacks]
    change, kept = f"model.fit(..., validation_freq={frequency})", now / frequency
    note = f"\n{' and '.join(readers)} will then see the validation metrics less often." if readers else ""
    if (
        "checkpoint reads a metric" in run.callback_traits
    ):  # with no metric, it would save any model as the best
        change, kept = f"model.fit(..., validation_steps={math.ceil(batches / _LESS_OFTEN)})", 1 / _LESS_OFTEN
        note = (
            "\nShuffle the validation data once beforehand. ModelCheckpoint then judges by that part of it."
        )
    return Finding(
        "slow-validation",
        "warning",
        f"validation takes {seconds / whole:.0%} of the time ({ms(each)} ms for {batches} batches, "
        "each time).",
        change + note,
        {"share_pct": round(100 * seconds / whole, 1), "seconds_each": round(each, 3)},
        round(whole / (whole - seconds * (1 - kept)), 2),
        bool(note),
    )


def _evenly(marks: Sequence[Totals], parts: int) -> list[Totals]:
    """The marks that cut the time into equal parts, or none if there are too few."""
    if len(marks) <= 2 * parts:
        return []
    start, length = marks[0].wall, marks[-1].wall - marks[0].wall
    return [
        min(marks, key=lambda mark: abs(mark.wall - start - length * cut / parts)) for cut in range(parts + 1)
    ]


def slowing_down(run: Run) -> Finding | None:
    parts = [
        summary.between(*pair) for pair in pairwise(_evenly([mark for mark in run.marks if mark.batches], 5))
    ]
    if not parts or min(part.batches for part in parts) < ENOUGH_BATCHES / 2:
        return None
    steps = [part.step / part.batches for part in parts]
    if steps[-1] < _SLOWED * steps[0] or min(steps[-2:]) < (1 + _SLOWED) / 2 * max(steps[:2]):
        return None
    return Finding(
        "slowing-down",
        "warning",
        f"a step has gone from {ms(steps[0])} to {ms(steps[-1])} ms, not counting input or callbacks.",
        "Look for what grows as training goes: "
        "a list, a graph or a metric that a layer or train_step adds to, "
        "or longer samples.\nIf there is none, another job has begun to use this machine.",
        {"first_step_ms": round(1000 * steps[0], 3), "last_step_ms": round(1000 * steps[-1], 3)},
        speedup(parts[-1], parts[-1].step - steps[0] * parts[-1].batches),
    )


def memory_growth(run: Run) -> Finding | None:
    # In the first epoch a cache fills, be it tf.data's, the user's own or the system's. So there,
    # only growth that threatens the machine counts.
    if run.input.cached or run.input.on_disk:
        marks, least = after_first_pass(run), _LEAST_GROWTH_MB
    elif run.totals.epochs:
        marks, least = [mark for mark in run.marks if mark.epochs], _LEAST_GROWTH_MB
    else:
        marks, least = (
            [mark for mark in run.marks if mark.batches],
            (run.environment.free_memory_mb or math.inf) / 2,
        )
    cuts = _evenly(marks, 4)
    for level, memory in (("allocator_mb", "tensors' GPU memory"), ("host_mb", "this process's memory")):
        levels = [value for mark in cuts if (value := getattr(mark, level)) is not None]
        growth = levels[-1] - levels[0] if len(levels) == 5 else 0
        if growth >= least and all(after - before >= growth / 10 for before, after in pairwise(levels)):
            batches = max(1, cuts[-1].batches - cuts[0].batches)
            collect = (
                "\nOn torch, tensors may be waiting for the cycle collector: "
                "try gc.collect() every 100 batches."
            )
            return Finding(
                "memory-growth",
                "warning",
                f"{memory} keeps growing: "
                f"from {levels[0]:,.0f} to {levels[-1]:,.0f} MB over {batches:,} batches.",
                "Look for a list or dict that keeps batches, predictions or tensors, in a "
                "callback, a loader or a "
                "train_step, and keep plain numbers there." + collect * (run.environment.backend == "torch"),
                {
                    "memory": level.removesuffix("_mb"),
                    "growth_mb": round(growth),
                    "mb_per_batch": round(growth / batches, 3),
                },
            )
    return None


def stalled(stall: Stall) -> Finding:
    return Finding(
        "stalled",
        "warning",
        f"nothing has happened for {stall.seconds:.0f} s, in {stall.phase}, at {stall.place}.",
        "See what that line waits for: a file, a lock, a loader's worker or another rank. "
        "`py-spy dump --pid PID` shows every thread.",
        {"phase": stall.phase, "seconds": round(stall.seconds, 1), "place": stall.place},
    )
