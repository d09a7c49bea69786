"""The one change for a slow input that is not tf.data."""

import math
from dataclasses import dataclass

from keras_gpuwatch.records import Run, Totals

# Sampled while the loader runs, Python code holds the GIL nearly always, and I/O or NumPy seldom.
_GIL_BOUND, _SATURATED = 0.5, 0.85
_MOST_WORKERS = 16
_TRY_PROCESSES = (
    "Processes copy each batch and can be slower, so compare: keras_gpuwatch.what_if(model, data)"
)


@dataclass(frozen=True)
class Remedy:
    cause: str
    change: str
    saved_s: float | None = None  # None: all of the wait
    changes_training: bool = False
    place: str = ""
    workers: int | None = None


def holds_gil(run: Run) -> bool:
    return (run.input_profile.gil_share or 0) >= _GIL_BOUND


def saturated(run: Run) -> bool:
    return (run.input_profile.busy_cores or 0) >= _SATURATED * run.environment.cores


def mostly_idle(run: Run) -> bool:
    """Whether the loader waits rather than computes, once the steps' own use of cores is taken off."""
    busy, totals = run.input_profile.busy_cores, run.totals
    waiting = totals.wait / totals.training
    for_steps = 0.8 * run.environment.cores if run.placement.kind == "CPU" else 1
    return busy is not None and busy < (1 - waiting) * for_steps + waiting / 2


def where(run: Run) -> str:
    profile = run.input_profile
    if not profile.place:
        return ""
    return f" Most of its time is in {profile.place}" + (", which holds the GIL." if holds_gil(run) else ".")


def cores_in_use(run: Run) -> str:
    return f"{run.input_profile.busy_cores or 0:.1f} of {run.environment.cores:g} usable CPU cores are busy"


def saved_by(stretch: Totals, load_s: float, times_faster: float) -> float:
    """Once loading overlaps training, a step takes as long as the slower of the two.

    Nothing overlaps the first batch of an epoch.
    """
    first_batches = stretch.epochs * load_s / stretch.batches
    return stretch.training - max(stretch.training - stretch.wait, load_s / times_faster) - first_batches


def remedy(run: Run, stretch: Totals) -> Remedy:
    facts = run.input
    if facts.kind in ("arrays", "unknown"):
        return _for_arrays(run)
    workers = max(1, facts.workers)
    in_parallel = facts.workers > (facts.kind == "PyDataset")
    who = (
        f"The {facts.kind} {facts.name}"
        if facts.kind != "DataLoader"
        else f"The DataLoader over {facts.name}"
    )
    how = (
        f"has {workers} worker {'processes' if facts.processes else 'threads'}"
        if in_parallel
        else "makes one batch at a time"
    )
    cause = f"{who} {how}.{where(run)}"
    if (
        facts.kind == "DataLoader"
        and in_parallel
        and not facts.persistent_workers
        and stretch.first_batch_wait > stretch.wait / 2
    ):
        restart = f"{who} starts its workers anew for every epoch."
        return Remedy(restart, "DataLoader(..., persistent_workers=True)", stretch.first_batch_wait)
    needs_processes = holds_gil(run) and not facts.processes
    if (
        saturated(run)
        and (in_parallel or run.environment.cores < 2)
        and not (needs_processes and run.environment.cores >= 2)
    ):
        change = (
            "More workers will not help. "
            "Do the work once, before training, and load the result; or use more cores."
        )
        return Remedy(f"{cause} {cores_in_use(run)}.", change)
    if facts.iterable and not in_parallel:
        change = (
            "Make each worker read its own share, by torch.utils.data.get_worker_info(), or all "
            "will read everything.\nThen: DataLoader(..., num_workers=2)"
        )
        return Remedy(f"{cause} It is an IterableDataset.", change, saved_by(stretch, stretch.fetch, 2), True)
    if workers >= _MOST_WORKERS and mostly_idle(run) and not needs_processes:
        change = "Copy the data to a local disk, in a few large files."
        return Remedy(f"{cause} Only {cores_in_use(run)}, so they wait, most likely on storage.", change)
    # With no thread of its own, the loader's time is the fetch's. With one, it sets the pace of the run.
    load_s = stretch.training if in_parallel or run.environment.backend == "tensorflow" else stretch.fetch
    working = 1 if needs_processes else workers
    wanted = math.ceil(1.2 * working * load_s / max(stretch.training - stretch.wait, 1e-9))
    most = _MOST_WORKERS if mostly_idle(run) else max(2 * working, math.floor(run.environment.cores))
    count = max(working + 1, min(wanted, most, max(_MOST_WORKERS, 2 * working)))
    gain = count if mostly_idle(run) else min(count, run.environment.cores)
    return Remedy(
        cause,
        _with_workers(run, count, needs_processes or facts.processes),
        saved_by(stretch, load_s, gain / working),
        workers=count,
    )


def _with_workers(run: Run, count: int, processes: bool) -> str:
    facts = run.input
    if facts.kind == "DataLoader":
        keep = "" if facts.persistent_workers else ", persistent_workers=True"
        return f"DataLoader(..., num_workers={count}{keep})"
    new_processes = processes and not facts.processes
    settings = f"workers={count}{', use_multiprocessing=True' if new_processes else ''}"
    settings += (
        f", max_queue_size={2 * count}" if count > 8 else ""
    )  # the default queue of 10 would hold them back
    note = f"\n{_TRY_PROCESSES}" if new_processes else ""
    if facts.kind == "generator":
        base = "Sequence" if run.environment.keras_2 else "PyDataset"
        use = (
            f"model.fit(Batches(), {settings})"
            if run.environment.keras_2
            else f"model.fit(Batches({settings}))"
        )
        return (
            f"A generator cannot run in parallel. Move its body into a {base} (or into tf.data):\n"
            f"class Batches(keras.utils.{base}):\n"
            "    def __len__(self): ...  # batches in an epoch\n"
            "    def __getitem__(self, index): ...  # one batch\n"
            f"{use}{note}"
        )
    if run.environment.keras_2:
        return f"model.fit(..., {settings}){note}"
    return (
        f"super().__init__({settings})  # in {facts.name}.__init__; or set these attributes before fit{note}"
    )


def _for_arrays(run: Run) -> Remedy:
    facts, free = run.input, run.environment.free_memory_mb
    if facts.on_disk and facts.size_mb and free and facts.size_mb < free / 2:
        return Remedy(
            "Each batch is read from a file.",
            f"x = np.array(x)  # {facts.size_mb:,.0f} MB, which fits in memory",
        )
    if facts.on_disk and not facts.shuffled:
        return Remedy("Each batch is read from a file, in order.", "Copy the file to a faster, local disk.")
    if facts.on_disk:
        return Remedy(
            "Each batch is read from scattered places in a file.",
            'model.fit(..., shuffle="batch")',
            None,
            True,
        )
    if facts.float64 and "float64" not in run.model.compute_dtypes:
        return Remedy("The arrays are float64, and are converted batch by batch.", 'x = x.astype("float32")')
    if (facts.bytes_per_value or 0) > 2:
        change = (
            "Make the arrays smaller: "
            "if they are images, keep them as uint8 and scale them in a Rescaling layer."
        )
        return Remedy("The time goes in gathering and copying each batch from the arrays.", change)
    return Remedy(
        "The time goes in preparing each batch on the host.",
        "Load batches ahead of training, with tf.data or a PyDataset.",
    )
