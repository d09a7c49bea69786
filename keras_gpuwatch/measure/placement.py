"""Where a model's weights are, read from the tensors themselves and not from a device list."""

import math
import re
from typing import Any

from keras_gpuwatch.measure import backends
from keras_gpuwatch.records import Device, Placement


def _bytes(weight: Any) -> float:
    bits = re.search(r"\d+", getattr(weight.dtype, "name", str(weight.dtype)))
    return float(math.prod(weight.shape) * (int(bits[0]) if bits else 8) / 8)


def _tensor(weight: Any) -> Any:
    # In Keras 2 a weight is the variable itself, and `value` a method that copies it.
    return weight if callable(weight.value) else weight.value


def locate(model: Any) -> Placement:
    """On JAX, call it only between epochs: within one, the variables are empty."""
    backend = backends.for_model(model)
    held: dict[Device, None] = {}
    cpu_layers: dict[str, None] = {}
    total = on_gpu = 0.0
    for weight in model.weights if model.built else ():
        devices = backend.devices_of(_tensor(weight))
        held.update(dict.fromkeys(devices))
        total += _bytes(weight)
        if any(device.kind == "GPU" for device in devices):
            on_gpu += _bytes(weight)
        elif "float" in str(weight.dtype):  # TensorFlow keeps counters and seeds on the host by design
            path = getattr(weight, "path", None) or weight.name
            cpu_layers[path.rpartition("/")[0] or path] = None
    return Placement(
        on_gpu=on_gpu / total if total and held else None,
        devices=tuple(sorted(held, key=lambda device: (device.kind, device.index))),
        cpu_layers=tuple(cpu_layers) if on_gpu else (),
        step_kind=backend.scope_kind(),
        visible_gpus=backend.visible_gpus(),
        replicas=backend.replicas(model),
    )


def step_kind(model: Any, logs: Any) -> str | None:
    """The kind of device that produced a step's loss."""
    devices = backends.for_model(model).devices_of(backends.first_leaf(logs))
    return devices[0].kind if devices else None
