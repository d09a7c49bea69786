"""What a change can gain. Gains are on the time after warm-up, which is what a longer run consists of."""

from keras_gpuwatch.records import Run, Totals

# With fewer steady batches than this, one hiccup can pass for a pattern.
ENOUGH_BATCHES = 20


def steady_seconds(stretch: Totals) -> float:
    between_epochs = stretch.pause + sum(stretch.epoch_callbacks.values())
    return stretch.training + stretch.validation - stretch.first_validation + between_epochs


def speedup(stretch: Totals, saved_s: float) -> float | None:
    whole = steady_seconds(stretch)
    return round(whole / (whole - saved_s), 2) if 0 < saved_s < whole else None


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}" if seconds >= 0.01 else f"{1000 * seconds:.1f}"


def after_first_pass(run: Run) -> list[Totals]:
    """The marks from when all of the data has been read once, so that any cache is full."""
    facts = run.input
    if not facts.steps_per_epoch:
        return [mark for mark in run.marks if mark.epochs]
    batches = facts.batches or (facts.rows and run.batch_size and facts.rows / run.batch_size)
    return [mark for mark in run.marks if batches and mark.batches + mark.compilations >= batches]
