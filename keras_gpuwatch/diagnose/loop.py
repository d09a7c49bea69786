"""Time and memory lost around the steps."""

import math
from collections.abc import Sequence
from itertools import pairwise

from keras_gpuwatch import summary
from keras_gpuwatch.diagnose.gain import ENOUGH_BATCHES, ms, speedup, steady_seconds
from keras_gpuwatch.records import Finding, Run, Stall, Totals

# Shares of steady time. A usual validation split of a fifth costs about a tenth.
_SLOW_CALLBACK, _SLOW_VALIDATION = 0.2, 0.35
_LEAST_LOST_S = 0.25
_LONG_VALIDATION_S = 120  # more than compiling it could explain
# Identical runs on a shared machine differ by 15% and more.
_SLOWED = 1.5
_LEAST_GROWTH_MB = 100
_READ_VALIDATION = ("EarlyStopping", "ReduceLROnPlateau", "ModelCheckpoint")
_LESS_OFTEN = 5


def _callback_change(name: str, at_epoch_end: bool, epoch_batches: int) -> tuple[str, float]:
    """The change, and the share of the callback's time that it saves."""
    if name == "ProgbarLogger":
        return (
            "model.fit(..., verbose=0)" if at_epoch_end else "model.fit(..., verbose=2)  # one line an epoch",
            1,
        )
    if name in ("ModelCheckpoint", "BackupAndRestore"):
        if not at_epoch_end:
            return f'{name}(..., save_freq="epoch")', 1
        change = (
            f"{name}(..., save_freq={_LESS_OFTEN * epoch_batches})  # in batches: every {_LESS_OFTEN} epochs"
        )
        note = "\nA validation metric is not there to monitor at that point, so this suits plain saving only."
        return change + note * (name == "ModelCheckpoint"), 1 - 1 / _LESS_OFTEN
    if name == "TensorBoard":
        return (
            "TensorBoard(..., "
            f"{'histogram_freq=0' if at_epoch_end else 'update_freq=' + repr('epoch')}, profile_batch=0)",
            1,
        )
    if at_epoch_end:
        return (
            f"Do its work less often. First in {name}.on_epoch_end:  if epoch % {_LESS_OFTEN}: return",
            1 - 1 / _LESS_OFTEN,
        )
    return f"Do its work less often. First in {name}'s batch hook:  if batch % 100: return", 0.99


def slow_callback(run: Run, stretch: Totals) -> Finding | None:
    def parts(name: str) -> tuple[float, float]:
        # One epoch's end may be a one-off, such as an import. Start-up and the end of training are.
        at_ends = stretch.epoch_callbacks.get(name, 0)
        between_steps = min(stretch.callbacks[name] - at_ends, stretch.batch_callbacks)
        return at_ends if stretch.epochs >= 2 else 0, between_steps if stretch.batches >= 4 else 0

    name = max(stretch.callbacks, key=lambda each: sum(parts(each)), default=None)
    if name is None:
        return None
    at_ends, between_steps = parts(name)
    seconds, steady = at_ends + between_steps, steady_seconds(stretch)
    if seconds < max(_LEAST_LOST_S, _SLOW_CALLBACK * steady):
        return None
    at_epoch_end = at_ends > between_steps
    each = (
        f"{ms(at_ends / stretch.epochs)} ms an epoch"
        if at_epoch_end
        else f"{ms(between_steps / stretch.batches)} ms a batch"
    )
    epoch_batches = math.ceil((run.totals.batches + run.totals.compilations) / max(1, run.totals.epochs))
    change, saved = _callback_change(
        name, at_epoch_end, run.input.steps_per_epoch or run.input.batches or epoch_batches
    )
    return Finding(
        "slow-callback",
        "warning",
        f"{name}{' (the progress bar)' * (name == 'ProgbarLogger')} takes {seconds / steady:.0%} of the time "
        f"({each}), and the {run.placement.kind} waits for it.",
        change,
        {"callback": name, "seconds": round(seconds, 3), "share_pct": round(100 * seconds / steady, 1)},
        speedup(stretch, saved * max(at_ends, between_steps)),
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
    frequency = _LESS_OFTEN * max(1, round(totals.epochs / totals.validations))
    readers = [name for name in _READ_VALIDATION if name in totals.callbacks]
    note = f"\n{' and '.join(readers)} will then see the validation metrics less often." if readers else ""
    return Finding(
        "slow-validation",
        "warning",
        f"validation takes {seconds / whole:.0%} of the time ({ms(each)} ms for "
        f"{totals.validation_batches // totals.validations} batches, each time).",
        f"model.fit(..., validation_freq={frequency}){note}",
        {"share_pct": round(100 * seconds / whole, 1), "seconds_each": round(each, 3)},
        round(whole / (whole - seconds * (1 - 1 / _LESS_OFTEN)), 2),
        any(name != "ModelCheckpoint" for name in readers),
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
    later = [mark for mark in run.marks if mark.epochs]
    first_epoch_limit = (
        math.inf
        if run.input.cached or run.input.on_disk
        else (run.environment.free_memory_mb or math.inf) / 2
    )
    marks, least = (
        (later, _LEAST_GROWTH_MB)
        if later
        else ([mark for mark in run.marks if mark.batches], first_epoch_limit)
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
