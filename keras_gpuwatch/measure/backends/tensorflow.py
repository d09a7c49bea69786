"""TensorFlow."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.util import _pywrap_determinism

from keras_gpuwatch.measure.backends import Pending, first_leaf
from keras_gpuwatch.measure.framework import keras_of
from keras_gpuwatch.records import Device

VERSION: str = tf.__version__


def _ordinal(physical: Any) -> int:
    return int(physical.name.rpartition(":")[2])


def _gpu(index: int) -> Device:
    # The runtime numbers cards in ascending order, whatever order set_visible_devices was given,
    # and a card split into virtual devices takes several numbers.
    cards = sorted(tf.config.get_visible_devices("GPU"), key=_ordinal)
    card = [each for each in cards for _ in tf.config.get_logical_device_configuration(each) or [each]][index]
    details = tf.config.experimental.get_device_details(card)
    name = details.get("device_name", "GPU")
    if sys.platform == "darwin" or tf.test.is_built_with_rocm():
        return Device("GPU", index, name, "Apple" if sys.platform == "darwin" else "AMD")
    major, minor = details.get("compute_capability", (0, 0))
    # Where TensorFlow has dropped a small card, its numbers may not be CUDA's.
    listed = sorted(map(_ordinal, tf.config.list_physical_devices("GPU")))
    ordinal = _ordinal(card) if listed == list(range(len(listed))) else None
    return Device("GPU", index, name, "NVIDIA", ordinal, major + minor / 10 or None)


@cache
def _device(name: str) -> Device:
    spec = tf.DeviceSpec.from_string(name)
    index = spec.device_index or 0
    return _gpu(index) if spec.device_type == "GPU" else Device(spec.device_type or "CPU", index)


def devices_of(tensor: Any) -> list[Device]:
    copies = tensor.values if isinstance(tensor, tf.distribute.DistributedValues) else [tensor]
    return [_device(copy.device) for copy in copies if tf.is_tensor(copy) and copy.device]


def scope_kind() -> str | None:
    return tf.DeviceSpec.from_string(context.context().device_name).device_type or None


def visible_gpus() -> int:
    return len(tf.config.list_logical_devices("GPU"))


def memory_mb(devices: Sequence[Device]) -> tuple[float, float] | None:
    stats = [tf.config.experimental.get_memory_info(f"GPU:{device.index}") for device in devices]
    peak = max((each["peak"] for each in stats), default=0)
    return (max(each["current"] for each in stats) / 2**20, peak / 2**20) if peak else None


def compile_work() -> float:
    # Tracing only. XLA's compilations leave no count, so the timer infers them from new shapes.
    return float(tracing_compilation._graph_building_time_counter.get_cell().value())


def _pending(logs: Any) -> Pending | None:
    # There is no way to ask whether a tensor is ready; only the waiting thread can tell.
    result = first_leaf(logs)
    return ((lambda: False), result.numpy) if hasattr(result, "numpy") else None


def pending_reader(model: Any, devices: Sequence[Device]) -> Callable[[Any], Pending | None] | None:
    # Keras 3 reads each step's logs before it goes on. Keras 2 may run ahead of a GPU.
    runs_ahead = keras_of(model).__version__.startswith("2.") and any(d.kind == "GPU" for d in devices)
    return _pending if runs_ahead else None


def eager_setting(model: Any) -> str:
    if tf.config.functions_run_eagerly():
        return "tf.config.run_functions_eagerly(True)"
    return "run_eagerly=True" if model.run_eagerly else ""


def deterministic() -> bool:
    return bool(_pywrap_determinism.is_enabled())


def replicas(model: Any) -> int:
    return int(model.distribute_strategy.num_replicas_in_sync)


def cluster(model: Any) -> tuple[int, int, str]:
    resolver = getattr(model.distribute_strategy, "cluster_resolver", None)
    jobs = resolver.cluster_spec().as_dict() if resolver else {}
    tasks = [(job, number) for job in ("chief", "worker") for number in range(len(jobs.get(job, ())))]
    if resolver is None or (resolver.task_type, resolver.task_id) not in tasks:
        return 0, 1, ""
    job = json.dumps(jobs, sort_keys=True) + os.environ.get("SLURM_JOB_ID", "")
    return tasks.index((resolver.task_type, resolver.task_id)), len(tasks), job
