"""torch."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from keras_gpuwatch.measure.backends import Pending
from keras_gpuwatch.measure.framework import keras
from keras_gpuwatch.records import Device

VERSION = str(torch.__version__)


@cache
def _device(device: Any) -> Device:
    index = device.index or 0
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(index)
        if torch.version.hip:
            return Device("GPU", index, card.name, "AMD")
        return Device("GPU", index, card.name, "NVIDIA", index, card.major + card.minor / 10)
    vendor = {"mps": "Apple", "xpu": "Intel"}.get(device.type)
    if vendor:
        return Device("GPU", index, f"{vendor} GPU", vendor)
    return Device("TPU" if device.type == "xla" else "CPU")


def devices_of(tensor: Any) -> list[Device]:
    return [_device(tensor.device)] if isinstance(tensor, torch.Tensor) else []


def scope_kind() -> str | None:
    # Keras has no public way to read its scope, but an empty tensor is made there.
    return _device(keras.ops.zeros(0).device).kind


def visible_gpus() -> int:
    return int(torch.cuda.device_count() or torch.backends.mps.is_available())


def memory_mb(devices: Sequence[Device]) -> tuple[float, float] | None:
    cards = [device.index for device in devices if device.vendor in ("NVIDIA", "AMD")]
    if not cards:
        return None
    stats = [torch.cuda.memory_stats_as_nested_dict(card)["allocated_bytes"]["all"] for card in cards]
    return max(each["current"] for each in stats) / 2**20, max(each["peak"] for each in stats) / 2**20


def compile_work() -> float:
    dynamo = sys.modules.get("torch._dynamo.utils")  # importing it takes seconds
    return float(dynamo.counters["stats"].get("unique_graphs", 0)) if dynamo else 0


def pending_reader(model: Any, devices: Sequence[Device]) -> Callable[[Any], Pending | None] | None:
    gpus = [device for device in devices if device.kind == "GPU"]
    if not gpus:
        return None
    if gpus[0].vendor not in ("NVIDIA", "AMD"):
        raise NotImplementedError(
            f"torch cannot say when an {gpus[0].vendor} GPU is done without waiting for it"
        )
    stream = torch.cuda.current_stream(gpus[0].index)

    def pending(logs: Any) -> Pending:
        event = torch.cuda.Event(blocking=True)  # so that the waiting thread sleeps and does not spin
        event.record(stream)
        return event.query, event.synchronize

    return pending


def eager_setting(model: Any) -> str:
    return ""  # eager is torch's normal mode


def deterministic() -> bool:
    return bool(torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)


def replicas(model: Any) -> int:
    return cluster(model)[1]


def cluster(model: Any) -> tuple[int, int, str]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0, 1, ""
    names = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
    job = ":".join(os.environ.get(name, "") for name in names)
    return torch.distributed.get_rank(), torch.distributed.get_world_size(), job
