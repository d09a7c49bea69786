"""The one change for a slow tf.data pipeline."""

import math
from dataclasses import replace

from keras_gpuwatch.diagnose import loaders
from keras_gpuwatch.diagnose.gain import after_first_pass, ms
from keras_gpuwatch.diagnose.loaders import (
    Remedy,
    cores_in_use,
    holds_gil,
    mostly_idle,
    saturated,
    saved_by,
    where,
)
from keras_gpuwatch.records import Run, Stage, Totals

_AUTOTUNE = "tf.data.AUTOTUNE"
# A call of a map costs tens of microseconds, and a Python one hundreds, before it does anything.
_TRIVIAL_CALL_S, _TRIVIAL_PYTHON_CALL_S = 0.00006, 0.0004
_LOCAL_COPY = "Copy the data to a local disk, in a few large files such as TFRecords."


def _name(stage: Stage) -> str:
    names = {"generator": "from_generator", "read": "reading the files", "shuffle": f"shuffle({stage.size})"}
    return names.get(stage.kind, f"{stage.kind}({stage.function})")


def _pace(stage: Stage) -> float:
    return (stage.seconds_per_batch or 0) / (stage.ran_parallel or 1)


def _slowest(run: Run, stretch: Totals) -> Stage | None:
    stages = run.input.stages
    # Once a cache is full, nothing before it runs.
    full = max(
        (place for place, stage in enumerate(stages) if stage.kind == "cache" and after_first_pass(run)),
        default=0,
    )
    timed = max(stages[full:], key=_pace)
    if (timed.seconds_per_batch or 0) * stretch.batches > stretch.wait / 4:
        return timed
    untimed = [stage for stage in stages[full:] if stage.seconds_per_batch is None]
    in_python = [stage for stage in untimed if stage.python and run.input_profile.place]
    suspects = in_python or [
        stage for stage in untimed if stage.kind in ("map", "generator", "read", "interleave")
    ]
    return suspects[0] if len(suspects) == 1 else None


def slow_after_cache(run: Run, stretch: Totals) -> bool:
    stages, slowest = run.input.stages, _slowest(run, stretch)
    return slowest is not None and all(stage.kind != "cache" for stage in stages[stages.index(slowest) :])


def remedy(run: Run, stretch: Totals) -> Remedy:
    facts, stage = run.input, _slowest(run, stretch)
    buffers = [each for each in facts.stages if each.kind == "shuffle"]
    if buffers and stretch.first_batch_wait > stretch.wait / 2 and not facts.endless:
        return _for_refilling(run, stretch, buffers[-1])
    found = _for_stage(run, stretch, stage) if stage else _for_unknown_stage(run)
    overlap = min(stretch.wait, stretch.training - stretch.wait)
    if not facts.prefetched and overlap >= (found.saved_s or 0) * 0.8:
        cause = "The dataset is not prefetched, and its options stop tf.data from adding that."
        return Remedy(cause, "dataset = dataset.prefetch(2)  # as the last step", overlap)
    prefetched = " The dataset is already prefetched." if facts.prefetched else ""
    return replace(found, cause=found.cause + prefetched, place=_name(stage) if stage else "")


def _for_refilling(run: Run, stretch: Totals, shuffle: Stage) -> Remedy:
    cause = f"Most of the wait is at the start of each epoch, while {_name(shuffle)} refills its buffer."
    before = run.input.stages[: run.input.stages.index(shuffle)]
    maps = [stage for stage in before if stage.kind == "map"]
    if maps and not any(stage.kind == "cache" for stage in before):
        change = f"Shuffle before the slow work: dataset.{_name(shuffle)}.{_name(maps[0])}"
        # The work is still done, but now beside training.
        return Remedy(
            cause,
            change,
            min(stretch.first_batch_wait, stretch.training - stretch.wait),
            place=_name(shuffle),
        )
    steps = run.input.batches or "batches_in_one_pass"
    change = (
        "Keep the buffer full: "
        f"dataset.repeat().{_name(shuffle)}, with model.fit(..., steps_per_epoch={steps})"
    )
    return Remedy(
        cause, change, min(stretch.first_batch_wait, stretch.training - stretch.wait), True, _name(shuffle)
    )


def _for_unknown_stage(run: Run) -> Remedy:
    cause = f"tf.data did not say which stage is slow.{where(run)}"
    serial = [stage for stage in run.input.stages if stage.kind == "map" and not stage.parallel]
    if serial and not saturated(run) and not holds_gil(run):
        return Remedy(
            cause, "\n".join(f".map({stage.function}, num_parallel_calls={_AUTOTUNE})" for stage in serial)
        )
    return Remedy(
        cause, "Time the dataset alone, taking off one stage after another, or use TensorFlow's profiler."
    )


def _for_stage(run: Run, stretch: Totals, stage: Stage) -> Remedy:
    name, cores = _name(stage), run.environment.cores
    serial = not stage.parallel and (stage.ran_parallel or 1) == 1
    took = f", {ms(stage.seconds_per_batch)} ms a batch" if stage.seconds_per_batch else ""
    pace = "one call at a time" if serial else "already parallel"
    cause = f"Slowest stage: {name}{took}, {pace}.{where(run) if stage.python else ''}"
    if stage.kind == "generator":
        as_generator = replace(run, input=replace(run.input, kind="generator"))
        return replace(loaders.remedy(as_generator, stretch), cause=cause)
    if stage.kind == "shuffle":
        return Remedy(cause, "Shuffle file names or indices, before they become large tensors.")
    calls, seconds = stage.calls_per_batch or 1, stage.seconds_per_batch or math.inf
    trivial = seconds / calls < (_TRIVIAL_PYTHON_CALL_S if stage.python else _TRIVIAL_CALL_S)
    if stage.kind == "map" and calls >= 8 and trivial and not stage.reads_files:
        cause = f"Slowest stage: {name}{took}, spent in calling it once for each of {calls:g} elements."
        note = (
            ""
            if stage.elementwise
            else "\nFirst make the function treat each row of a batch as it treats one element."
        )
        return Remedy(cause, f".batch({calls:g}).{name}  # batch first{note}", None, not stage.elementwise)
    if stage.python and holds_gil(run):
        rewrite = f"Rewrite {stage.function} with TensorFlow operations, or do its work once before training."
        return _cache_or(run, stage, f"{cause} More parallel calls will not help.", rewrite)
    if serial and not saturated(run) and stage.kind != "filter":
        change = {
            "map": f".map({stage.function}, num_parallel_calls={_AUTOTUNE})",
            "read": f"Give the reader several files, and num_parallel_reads={_AUTOTUNE}.",
        }.get(stage.kind, f".interleave({stage.function}, num_parallel_calls={_AUTOTUNE})")
        return Remedy(cause, change, saved_by(stretch, stretch.training, cores), stage.kind != "map")
    if mostly_idle(run):
        return _cache_or(
            run, stage, f"{cause} Only {cores_in_use(run)}, so it waits, most likely on storage.", _LOCAL_COPY
        )
    busy = f" {cores_in_use(run)}." if saturated(run) else ""
    on_device = "Move the augmentation into the model, as Keras layers such as RandomFlip; or use more cores."
    once = "Do this work once, before training, and load the result; or use more cores."
    return _cache_or(run, stage, cause + busy, on_device if stage.random and run.placement.gpus else once)


def _cache_or(run: Run, stage: Stage, cause: str, otherwise: str) -> Remedy:
    """A cache only if the data is known to fit, and nothing random would be frozen by it."""
    facts, free = run.input, run.environment.free_memory_mb
    earlier = facts.stages[: facts.stages.index(stage) + 1]
    size = stage.mb_per_batch and facts.batches and stage.mb_per_batch * facts.batches
    unsafe = facts.cached or any(each.random or each.kind == "repeat" for each in earlier)
    if unsafe or not size or not free or size > free / 2:
        return Remedy(cause, otherwise)
    place = f"after {_name(stage)}" if stage.kind == "read" else f"right after .{_name(stage)}"
    change = f".cache()  # {place}; {math.ceil(size):,} MB, which fits in memory"
    if any(each.kind == "shuffle" for each in earlier):
        change += "\nMove the shuffle after the cache, or every epoch has the same order."
    if any(each.python for each in earlier):  # its code cannot be looked into
        change += f"\nThat holds only if the Python code draws nothing at random. If it does: {otherwise}"
    return Remedy(
        cause, change, changes_training=any(each.python or each.kind == "shuffle" for each in earlier)
    )
