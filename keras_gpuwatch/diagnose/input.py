"""A device that waits for data, and epochs that go over the data many times."""

from keras_gpuwatch import summary
from keras_gpuwatch.diagnose import loaders, pipelines
from keras_gpuwatch.diagnose.gain import after_first_pass, ms, speedup
from keras_gpuwatch.records import Finding, InputFacts, Run, Totals

# Below a millisecond a batch, the wait is the cost of handing over a batch, which no loader avoids.
_SHORTEST_WAIT_S = 0.001
# Starting a fresh iterator and its threads takes up to this long, with any loader.
_EPOCH_START_S = 0.04
# One slow batch is a hiccup, so there must be a few, and a loss that the user could notice.
_FEWEST_BATCHES, _LEAST_LOST_S = 4, 0.05
# A few passes an epoch may be meant, for augmentation. A sample count taken for a batch count gives more.
_MANY_PASSES = {"steps_per_epoch": 5, "validation_steps": 3}


def input_bound(run: Run, stretch: Totals) -> Finding | None:
    full = after_first_pass(run) if run.input.cached else []
    if full and stretch.wall > run.totals.wall - full[0].wall:  # filling a cache is not the run's pace
        stretch = summary.between(full[0], run.totals)
    batches, wait = stretch.batches, stretch.wait
    avoidable = wait - min(stretch.first_batch_wait, _EPOCH_START_S * stretch.epochs)
    least = max(_LEAST_LOST_S, _SHORTEST_WAIT_S * batches, run.threshold_pct / 100 * stretch.training)
    if not run.wait_measured or batches < _FEWEST_BATCHES or avoidable < least:
        return None
    share = wait / stretch.training
    remedy = (pipelines.remedy if run.input.kind == "tf.data" else loaders.remedy)(run, stretch)
    filling = run.input.cached and not full and not pipelines.slow_after_cache(run, stretch)
    if filling:
        remedy = loaders.Remedy(
            "The dataset's cache is still filling.", "None yet: later passes read the cache.", 0
        )
    return Finding(
        "input-bound",
        "info" if filling else "warning",
        f"the {run.placement.kind} waits for data {share:.0%} of the time "
        f"({ms(wait / batches)} of {ms(stretch.training / batches)} ms a step).\n{remedy.cause}",
        remedy.change,
        {
            "input_wait_pct": round(100 * share, 1),
            "wait_ms": round(1000 * wait / batches, 2),
            "input": run.input.kind,
            "place": remedy.place or run.input_profile.place,
            "suggested_workers": remedy.workers,
            "gil_share": run.input_profile.gil_share,
            "busy_cores": run.input_profile.busy_cores,
        },
        speedup(stretch, wait if remedy.saved_s is None else min(wait, remedy.saved_s)),
        remedy.changes_training,
    )


def _one_pass(facts: InputFacts, batch_size: int | None) -> int | None:
    return facts.batches or (-(-facts.rows // batch_size) if facts.rows and batch_size else None)


def repeated_data(run: Run) -> Finding | None:
    totals, saved = run.totals, 0.0
    said, changes = [], []
    evidence: dict[str, float] = {}
    inputs = (
        ("steps_per_epoch", run.input, totals.training),
        ("validation_steps", run.validation_input, totals.validation - totals.first_validation),
    )
    for argument, facts, seconds in inputs:
        steps, batches = facts.steps_per_epoch, _one_pass(facts, run.batch_size)
        if facts.endless and steps and batches and steps >= _MANY_PASSES[argument] * batches:
            said.append(
                f"{argument}={steps} covers the data {steps / batches:.0f} times: "
                f"one pass is {batches} batches."
            )
            changes.append(f"{argument}={batches}")
            evidence[argument], evidence[f"{argument}_passes"] = steps, round(steps / batches, 1)
            saved += seconds * (1 - batches / steps)
    if not said:
        return None
    in_training = "steps_per_epoch" in evidence
    note = (
        "\nIt counts batches, not samples."
        + " Each epoch then trains less, so you may need more of them." * in_training
    )
    advice = f"model.fit(..., {', '.join(changes)}){note}"
    return Finding(
        "repeated-data", "warning", "\n".join(said), advice, evidence, speedup(totals, saved), in_training
    )
