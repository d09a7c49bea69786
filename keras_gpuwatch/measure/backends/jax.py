"""JAX."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from keras_gpuwatch.measure.backends import Pending, first_leaf, keras_replicas
from keras_gpuwatch.measure.framework import keras
from keras_gpuwatch.records import Device

VERSION: str = jax.__version__
_compilations = 0


def _count_compilation(event: str, seconds: float, **details: Any) -> None:
    global _compilations
    _compilations += event.startswith("/jax/core/compile/")


# Older JAX cannot take a listener back, so there is one for the process. It holds nothing.
jax.monitoring.register_event_duration_secs_listener(_count_compilation)


def _device(device: Any) -> Device:
    platform = device.platform.lower()
    if platform in ("cpu", "tpu"):
        return Device(platform.upper(), device.id)
    if platform == "metal" or "rocm" in device.client.platform_version.lower():
        return Device("GPU", device.id, device.device_kind, "Apple" if platform == "metal" else "AMD")
    capability = float(getattr(device, "compute_capability", 0)) or None
    # `id` counts over all processes; `local_hardware_id` is CUDA's number.
    return Device("GPU", device.id, device.device_kind, "NVIDIA", device.local_hardware_id, capability)


def devices_of(tensor: Any) -> list[Device]:
    if not isinstance(tensor, jax.Array):
        return []
    return [_device(device) for device in tensor.sharding.addressable_devices]


def scope_kind() -> str | None:
    default = jax.config.jax_default_device
    if isinstance(default, str):
        return "CPU" if default == "cpu" else None
    return None if default is None else _device(default).kind


def visible_gpus() -> int:
    return sum(_device(device).kind == "GPU" for device in jax.local_devices())


def memory_mb(devices: Sequence[Device]) -> tuple[float, float] | None:
    wanted = {device.index for device in devices}
    stats = [device.memory_stats() or {} for device in jax.local_devices() if device.id in wanted]
    peak = max((each.get("peak_bytes_in_use", 0) for each in stats), default=0)
    return (max(each["bytes_in_use"] for each in stats) / 2**20, peak / 2**20) if peak > 0 else None


def compile_work() -> float:
    return _compilations


def _pending(logs: Any) -> Pending | None:
    result = first_leaf(logs)
    # Keras 3.3 hands over floats: it has waited already.
    return (result.is_ready, result.block_until_ready) if hasattr(result, "is_ready") else None


def pending_reader(model: Any, devices: Sequence[Device]) -> Callable[[Any], Pending | None] | None:
    return _pending


def eager_setting(model: Any) -> str:
    if jax.config.jax_disable_jit:
        return "jax_disable_jit"
    if model.run_eagerly:
        return "run_eagerly=True"
    # A layer that cannot be compiled leaves the user no setting to change.
    can_compile = all(layer.supports_jit for layer in model._flatten_layers())
    return "jit_compile=False" if can_compile and not model.jit_compile else ""


def deterministic() -> bool:
    flags = os.environ.get("XLA_FLAGS", "").lower().split()
    return not {"--xla_gpu_deterministic_ops", "--xla_gpu_deterministic_ops=true"}.isdisjoint(flags)


def replicas(model: Any) -> int:
    return keras_replicas(keras)


def cluster(model: Any) -> tuple[int, int, str]:
    if jax.process_count() == 1:
        return 0, 1, ""
    job = f"{jax._src.distributed.global_state.coordinator_address}{os.environ.get('SLURM_JOB_ID', '')}"
    return jax.process_index(), jax.process_count(), job
