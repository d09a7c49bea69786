"""Runs built by hand, for the tests of what shows them. No figure here was measured."""

import random
from dataclasses import replace

from keras_gpuwatch.records import (
    Card,
    Device,
    Environment,
    Epoch,
    Finding,
    GpuTotals,
    ModelFacts,
    Placement,
    Reading,
    Run,
    Totals,
)

STARVED = Finding(
    "input-bound", "warning", "the GPU waits.", ".prefetch(2)", {"pct": 40.0, "at": ["map"]}, 1.7
)


def steps(*rows):
    names = ("epoch", "batch", "end_s", "seconds", "wait_s", "batches", "samples", "compiled")
    return {name: [float(row[column]) for row in rows] for column, name in enumerate(names)}


def made_up_run(*, epochs=3, batches=40, gpus=1, step=0.03, wait=0.02, **changes):
    noise, each = random.Random(0).random, step + wait
    length, count = batches * each + 0.2, epochs * batches

    def mark(done):
        busy = GpuTotals({"util_pct": 60 * done * batches * each}, {"util_pct": done * batches * each})
        return Totals(
            wall=done * length,
            epochs=done,
            batches=done * batches,
            samples=32.0 * done * batches,
            step=step * done * batches,
            wait=wait * done * batches,
            validation=0.2 * done,
            gpus=(busy,) * gpus,
            host_mb=900.0 + done,
            allocator_mb=300.0 if gpus else None,
        )

    kept = [divmod(row, batches) for row in range(0, count, -(-count // 2**16))]
    readings = min(int(epochs * length * 5), 16_000 // max(gpus, 1))
    run = Run(
        environment=Environment("jax", "0.6", "3.16.0", "3.11", "0.1.0", "Linux", "node", 8),
        placement=Placement(
            float(bool(gpus)), (Device("GPU", 0, "Made-up card") if gpus else Device("CPU"),)
        ),
        model=ModelFacts("net", 1000),
        batch_size=32,
        status="finished",
        marks=tuple(map(mark, [*range(0, epochs, -(-epochs // 500)), epochs])),
        cards=tuple(Card(f"GPU-{gpu}", "Made-up card", gpu, 8192, "0.0") for gpu in range(gpus)),
        epochs=tuple(
            Epoch(
                at, at * length, (at + 1) * length, batches, (at + 1) * length - 0.2, 0.2, step_ms=1000 * each
            )
            for at in range(epochs)
        ),
        steps=steps(
            *(
                (
                    epoch,
                    batch,
                    epoch * length + (batch + 1) * each,
                    each * (1 + noise()),
                    wait * noise(),
                    1,
                    32,
                    0,
                )
                for epoch, batch in kept
            )
        ),
        readings=tuple(
            Reading(at * epochs * length / readings, gpu, 100 * noise(), 8000 * noise(), 200.0)
            for at in range(readings)
            for gpu in range(gpus)
        ),
    )
    return replace(run, **changes)


def made_up_rank(rank, size, *, job="a", **arguments):
    run = made_up_run(**{"step": 0.05, "wait": 0.0, **arguments})
    where = replace(run.environment, rank=rank, world_size=size, job=job, host=f"node{rank // 2}")
    return replace(run, environment=where)
