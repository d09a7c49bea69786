"""Compare each prediction of what_if with real fits that make the change by hand.

    KERAS_BACKEND=jax python benchmarks/what_if.py results.csv batch_of_one transformer
    python benchmarks/what_if.py results.csv

Rows are added to the file, and a summary of the whole file is printed. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import time
from pathlib import Path

import pandas as pd
import psutil

ROUNDS = 3
SECONDS_A_ROUND = 0.4  # Short epochs are repeated to fill this.


def prepare(make, changes):
    """A new model with the changes made as the advice says. Returns a function that times its epochs."""
    import keras

    model, compiling, fitting = make(changes["batch_size"]) if "batch_size" in changes else make()
    if changes.keys() & {"precision", "device"}:
        return None  # Offered only on a GPU, which this benchmark does not cover.
    names = ("steps_per_execution", "jit_compile", "run_eagerly")
    model.compile(**compiling, **{name: changes[name] for name in names if name in changes})
    if "workers" in changes:
        fitting["x"].workers = changes["workers"]
    if "prefetch" in changes:
        fitting["x"] = fitting["x"].prefetch(-1)

    def epoch_seconds(epochs):
        marks = []
        clock = keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: marks.append(time.perf_counter()),
            on_epoch_end=lambda epoch, logs: marks.append(time.perf_counter()),
        )
        model.fit(**fitting, epochs=epochs, verbose=0, callbacks=[clock], validation_freq=10**6)
        return (marks[-1] - marks[0]) / epochs

    epoch_seconds(1)  # Compiles.
    return epoch_seconds


def others_cpu_seconds():
    """Grows with the CPU time that other processes, or a hypervisor, take."""
    machine = psutil.cpu_times()
    return machine.user + machine.system + getattr(machine, "steal", 0) - time.process_time()


def compare(name, budget_seconds):
    import keras
    from what_if_models import MODELS

    from keras_gpuwatch import what_if

    model, compiling, fitting = MODELS[name]()
    model.compile(**compiling)
    start, others = time.perf_counter(), others_cpu_seconds()
    result = what_if(model, **fitting, budget_seconds=budget_seconds, verbose=0)
    took = time.perf_counter() - start
    print(f"\n{name}, {took:.1f} s\n{result}", flush=True)
    trials = result.trials
    # JAX without jit can be a hundred times slower, which takes too long to check.
    rows = trials[(trials.speedup > 0.2) & (trials.setting != "input")]
    fits = {i: fit for i, changes in rows.changes.items() if (fit := prepare(MODELS[name], changes))}
    rows, seconds = rows.loc[list(fits)], {i: [] for i in fits}
    for _ in range(ROUNDS):  # In turn, so that the machine's drift falls on all alike.
        for i, fit in fits.items():
            seconds[i].append(fit(max(1, round(SECONDS_A_ROUND / rows.epoch_seconds[i]))))
    return rows[["setting", "value", "verdict", "recommended", "speedup", "epoch_seconds"]].assign(
        model=name,
        backend=keras.backend.backend(),
        budget_seconds=budget_seconds,
        took_seconds=took,
        cores_lost=(others_cpu_seconds() - others) / (time.perf_counter() - start),
        real_epoch_seconds=[statistics.median(seconds[i]) for i in fits],
        real_speedup=[statistics.median(seconds[0]) / statistics.median(seconds[i]) for i in fits],
        real_spread=[statistics.stdev(seconds[i]) / statistics.mean(seconds[i]) for i in fits],
    )


def summarise(rows):
    rows = rows.assign(
        epoch_error=(rows.epoch_seconds / rows.real_epoch_seconds - 1).abs(),
        speedup_error=(rows.speedup / rows.real_speedup - 1).abs().where(rows.setting != "baseline"),
    )
    by_model = rows.groupby(["model", "backend"], sort=False).agg(
        predictions=("setting", "size"),
        epoch_error=("epoch_error", "median"),
        speedup_error=("speedup_error", "median"),
        took_seconds=("took_seconds", "max"),
        cores_lost=("cores_lost", "max"),
    )
    print(f"\nMedians by model\n{by_model.round(3).to_string()}\n")
    for column in ("epoch_error", "speedup_error"):
        errors = rows[column].dropna()
        print(f"{column}: median {errors.median():.1%}, {(errors < 0.25).sum()} of {len(errors)} under 25%")
    print(f"Real epochs varied from round to round by {rows.real_spread.median():.1%} (median)")
    advice = rows[rows.recommended]
    print(f"{(advice.real_speedup < 1).sum()} of {len(advice)} recommendations were slower")
    print(advice[["model", "setting", "value", "speedup", "real_speedup"]].round(2).to_string(index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="a CSV file")
    parser.add_argument("models", nargs="*", help="names from what_if_models.py")
    parser.add_argument("--budget", type=float, default=60, help="budget_seconds for what_if")
    options = parser.parse_args()
    for name in options.models:
        rows = compare(name, options.budget)
        rows.to_csv(options.results, mode="a", header=not options.results.exists(), index=False)
    summarise(pd.read_csv(options.results))
