"""Steps that take longer than their arithmetic."""

import re

from packaging.version import Version

from keras_gpuwatch import summary
from keras_gpuwatch.diagnose.gain import ENOUGH_BATCHES, ms, speedup, steady_seconds
from keras_gpuwatch.diagnose.step_cost import arithmetic_s, overhead_s, sample_s
from keras_gpuwatch.records import Finding, Run

_WHAT_IF = "keras_gpuwatch.what_if(model, x, y)"
# Machines differ, so a step up to this many times the usual overhead can still be all overhead;
# twice that where the layers are known to compute next to nothing.
_SLOWEST_MACHINE = 4
_MOST_ARITHMETIC = 1 / 3
_BUSY_PCT = 80
_GPU_OVERHEAD_S = 0.002  # a step of a few dozen kernels
# Beyond these, a larger batch is more likely to cost accuracy than to be worth its speed.
_LARGEST_ON_CPU, _LARGEST_ON_GPU, _LARGEST_GROWTH, _FEWEST_STEPS_AN_EPOCH = 512, 2048, 16, 8
# Warm-up compiles for the first batch and a partial one, and perhaps for a handful of bucket lengths.
_WARM_UP_COMPILATIONS, _WARM_UP_WHILE_RUNNING = 5, 10


def _larger_batch(run: Run, batch: int, arithmetic: float, overhead: float) -> int:
    """Double until arithmetic matches overhead, while an epoch still has several steps."""
    facts = run.input
    batches = facts.batches or facts.steps_per_epoch
    rows = facts.rows or (batches and batches * batch)
    largest = _LARGEST_ON_CPU if run.placement.kind == "CPU" else _LARGEST_ON_GPU
    most = min(largest * run.placement.replicas, max(32, _LARGEST_GROWTH * batch))
    larger = 1 << (batch.bit_length() - 1)
    while 2 * larger <= min(most, (rows or most * _FEWEST_STEPS_AN_EPOCH) / _FEWEST_STEPS_AN_EPOCH):
        if larger >= 2 * batch and larger / batch * arithmetic >= overhead:
            break
        larger *= 2
    return larger


def _where_batch_is_set(run: Run, batch: int, larger: int) -> str:
    facts = run.input
    if run.environment.backend == "torch":  # each process has its own loader
        larger, batch = larger // run.placement.replicas, max(1, batch // run.placement.replicas)
    change = {
        "arrays": f"model.fit(..., batch_size={larger})",
        "tf.data": f"dataset.batch({larger})  # in place of the present size, or as a loader's batch_size",
        "DataLoader": f"DataLoader(..., batch_size={larger})",
    }.get(
        facts.kind,
        f"Make {facts.name or 'the input'} give batches of {larger} (batch_size={larger}); fit "
        "cannot set it.",
    )
    if facts.steps_per_epoch:
        change += f"\nWith it, steps_per_epoch={max(1, facts.steps_per_epoch * batch // larger)}."
    return change


def _steps_per_execution(run: Run) -> int:
    """1 where there is none to suggest."""
    steps = run.input.steps_per_epoch  # an execution does not stop at the end of an epoch
    # On torch, Keras before 3.16 raises an error for any other value.
    refused = run.environment.backend == "torch" and Version(run.environment.keras_version).release < (3, 16)
    most = 32 if run.model.steps_per_execution == 1 and not refused else 1
    return max(each for each in range(1, most + 1) if not steps or steps % each == 0)


def _same_training(run: Run) -> str:
    count = _steps_per_execution(run)
    caveat = " (it gains little on torch)" if run.environment.backend == "torch" else ""
    return f"\nTo keep training the same{caveat}: model.compile(..., steps_per_execution={count})" * (
        count > 1
    )


def small_batch(run: Run) -> Finding | None:
    totals, batch, kind = run.totals, run.batch_size, run.placement.kind
    if totals.batches < ENOUGH_BATCHES or not batch or not (run.wait_measured or run.input.kind == "arrays"):
        return None
    step, per_replica = totals.step / totals.batches, max(1, batch // run.placement.replicas)
    arithmetic = arithmetic_s(run)
    if arithmetic is None:  # a custom layer: only a very short step on a very small batch says enough
        if per_replica > 8 or step > 2 * overhead_s(run):
            return None
        arithmetic = step / 16
    busy = summary.over_gpus(totals, "sm_pct") or summary.over_gpus(totals, "util_pct") or 0
    overhead = step - arithmetic
    slack = _SLOWEST_MACHINE * (2 if run.model.flops and arithmetic < step / 7 else 1)
    if arithmetic > _MOST_ARITHMETIC * step or overhead > slack * overhead_s(run):
        return None
    if (kind == "GPU" and busy >= _BUSY_PCT) or overhead * totals.batches < totals.training / 2:
        return None
    larger = _larger_batch(run, batch, arithmetic, overhead)
    # All that is paid by the batch shrinks, and with arrays validation takes the same batch size.
    by_the_batch = totals.training - totals.batches * arithmetic
    by_the_batch += (
        (totals.validation - totals.first_validation) * overhead / step * (run.input.kind == "arrays")
    )
    gain = speedup(totals, by_the_batch * (1 - batch / larger))
    replicas = " a replica" if run.placement.replicas > 1 else ""
    message = (
        f"a step on a batch of {per_replica}{replicas} takes {ms(step)} ms, and about "
        f"{min(overhead / step, 0.99):.0%} of that "
        "is overhead that does not grow with the batch. "
        f"The {kind} has too little to do; the input is not the cause."
    )
    on_cpu = sample_s(run, "CPU")  # a CPU that does a fair batch within a GPU's overhead cannot lose to it
    too_small = on_cpu is not None and on_cpu * max(larger, 128) < (
        overhead if kind == "GPU" else _GPU_OVERHEAD_S
    )
    if too_small:
        message += f"\nThis model ({run.model.parameters:,} weights) is too small to gain from a GPU"
        message += ": a CPU may be as fast." if kind == "GPU" else "."
    evidence = {
        "batch_size": batch,
        "step_ms": round(1000 * step, 3),
        "too_small_for_gpu": too_small,
        "suggested_steps_per_execution": _steps_per_execution(run),
    }
    # From the usual 32 up, a mere doubling is not worth a change to training.
    if larger >= (2 if per_replica < 32 else 4) * batch and gain and gain >= 1.25:
        advice = (
            f"{_where_batch_is_set(run, batch, larger)}\n"
            "A larger batch changes training: check the accuracy, and the learning rate may need to rise."
            f"{_same_training(run)}\nTo measure first: {_WHAT_IF}"
        )
        return Finding(
            "small-batch",
            "warning",
            message,
            advice,
            {**evidence, "suggested_batch_size": larger},
            gain,
            True,
        )
    if too_small and kind == "GPU":
        advice = (
            f"The batch is large enough for this data. Compare with the CPU: {_WHAT_IF}{_same_training(run)}"
        )
        return Finding("small-batch", "info", message, advice, evidence)
    return None


def eager_mode(run: Run) -> Finding | None:
    setting, totals = run.model.eager, run.totals
    if not setting or not totals.batches:
        return None
    arithmetic, step = arithmetic_s(run), totals.step / totals.batches
    gain = (
        None
        if arithmetic is None
        else speedup(totals, totals.step - totals.batches * (overhead_s(run) + arithmetic))
    )
    change = {
        "run_eagerly=True": "model.compile(..., run_eagerly=False)",
        "jit_compile=False": "model.compile(..., jit_compile=True)",
        "jax_disable_jit": 'jax.config.update("jax_disable_jit", False), and unset JAX_DISABLE_JIT',
    }.get(setting, "tf.config.run_functions_eagerly(False)")
    return Finding(
        "eager-mode",
        "warning" if arithmetic is None or (gain or 1) >= 1.1 else "info",
        f"{setting} runs each operation from Python, uncompiled: {ms(step)} ms a step.",
        change,
        {"setting": setting, "step_ms": round(1000 * step, 3)},
        gain,
    )


def recompiling(run: Run) -> Finding | None:
    totals = run.totals
    steady = steady_seconds(totals)
    allowed = _WARM_UP_WHILE_RUNNING if run.status == "running" else _WARM_UP_COMPILATIONS
    if totals.compilations <= allowed or totals.recompile < steady / 4:
        return None
    quiet = totals.batches - run.last_compiled_batch
    still_going = quiet <= max(3, (totals.batches + totals.compilations) / 3)
    if not still_going and totals.compilations <= _WARM_UP_WHILE_RUNNING:
        return None
    shapes = run.compiled_shapes[-4:]
    only_batch = len(shapes) > 1 and len({re.sub(r"\(\d+", "(", shape) for shape in shapes}) == 1
    can_do_without = run.model.jit_compile and run.environment.backend != "jax"
    if can_do_without:
        advice = "model.compile(..., jit_compile=False)\nOr keep it, and pad every batch to one shape."
    elif only_batch:
        advice = "Give every batch the same number of samples."
    else:
        advice = (
            "Pad every batch to one length, or to a few: "
            "keras.utils.pad_sequences(batch, maxlen=longest).\nMask the padding."
        )
    as_steady = (totals.compilations - 1) * totals.step / totals.batches if totals.batches else None
    return Finding(
        "recompiling",
        "warning" if still_going else "info",
        f"the step was compiled {totals.compilations} times, which took "
        f"{totals.recompile / (totals.recompile + steady):.0%} of the time"
        + ("." if still_going else f"; the last {quiet} batches needed none.")
        + (f"\nThe batch's shapes keep changing: {'; '.join(shapes)}." if len(shapes) > 1 else ""),
        advice,
        {"compilations": totals.compilations, "seconds": round(totals.recompile, 2), "shapes": list(shapes)},
        as_steady and round((steady + totals.recompile) / (steady + as_steady), 2),
        not can_do_without,
    )


def rnn_not_cudnn(run: Run) -> Finding | None:
    layers = run.model.slow_rnns
    if not layers or not any(gpu.vendor == "NVIDIA" for gpu in run.placement.gpus):
        return None
    first = layers[0]
    names = ", ".join(each.layer for each in layers if each.found == first.found)
    same_maths = first.found.startswith(("use_cudnn", "unroll"))
    return Finding(
        "rnn-not-cudnn",
        "warning",
        f"{first.found} keeps {names} off cuDNN's fused kernel, so each time step is several small ones.",
        f"{first.needed}  # in {names}"
        + ("" if same_maths else "\nThat is a different model: check its accuracy."),
        {"layers": [each.layer for each in layers], "arguments": [each.found for each in layers]},
        changes_training=not same_maths,
    )


def precision(run: Run) -> Finding | None:
    dtypes, totals, gpus = run.model.compute_dtypes, run.totals, run.placement.gpus
    if "float64" in dtypes and totals.batches:
        arithmetic = totals.step - totals.batches * overhead_s(run)
        return Finding(
            "precision",
            "warning" if gpus or arithmetic > totals.step / 2 else "info",
            "the model computes in float64, "
            + ("which most GPUs do 32 or 64 times slower." if gpus else "at half the speed of float32."),
            'keras.backend.set_floatx("float32")  # before building the model; and take '
            'dtype="float64" off its layers',
            {"compute_dtype": "float64"},
            None if gpus else speedup(totals, arithmetic / 2),
            True,
        )
    busy = summary.over_gpus(totals, "util_pct") or 0
    if dtypes != ("float32",) or busy < _BUSY_PCT or not gpus or not all(gpu.tensor_cores for gpu in gpus):
        return None
    return Finding(
        "precision",
        "info",
        f"the GPU is {busy:.0f}% busy in float32, and has tensor cores that are faster in 16 bits.",
        "As an experiment: "
        'keras.mixed_precision.set_global_policy("mixed_float16")  # before building the model\n'
        f"It can also be slower, or cost accuracy. To measure first: {_WHAT_IF}",
        {"compute_dtype": "float32", "gpu_util_pct": round(busy, 1)},
        changes_training=True,
    )


def determinism(run: Run) -> Finding | None:
    if not run.model.deterministic or run.placement.kind != "GPU":
        return None
    setting = {
        "tensorflow": "tf.config.experimental.enable_op_determinism()",
        "jax": "--xla_gpu_deterministic_ops from XLA_FLAGS",
    }.get(run.environment.backend, "torch.use_deterministic_algorithms(True) and cudnn.deterministic = True")
    return Finding(
        "determinism",
        "info",
        "deterministic operations are on. On a GPU they cost from nothing to several times the step.",
        f"Time one epoch after removing {setting}.\nRuns then no longer repeat bit for bit.",
        {"deterministic": True},
        changes_training=True,
    )
