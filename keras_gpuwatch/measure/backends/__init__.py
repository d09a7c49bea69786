"""What differs between the frameworks, one file each. A file is imported only if its backend is in use."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol, cast

from keras_gpuwatch.measure.framework import backend_name
from keras_gpuwatch.records import Device

# For a step that may still be running: one call that says whether it is done, one that blocks until it is.
Pending = tuple[Callable[[], bool], Callable[[], object]]


class Backend(Protocol):
    VERSION: str

    def devices_of(self, tensor: Any) -> list[Device]:
        """This process's devices that hold a tensor or variable; none for other values."""

    def scope_kind(self) -> str | None:
        """The kind of device that the caller's scope sends work to, if it says."""

    def visible_gpus(self) -> int: ...

    def memory_mb(self, devices: Sequence[Device]) -> tuple[float, float] | None:
        """The allocator's current and peak use on the fullest device. The peak is never reset,
        since the user's own code may read it."""

    def compile_work(self) -> float:
        """A number that grows whenever the framework traces or compiles."""

    def pending_reader(self, model: Any, devices: Sequence[Device]) -> Callable[[Any], Pending | None] | None:
        """How to follow a step from its logs, or None where steps are done when they return."""

    def eager_setting(self, model: Any) -> str: ...

    def deterministic(self) -> bool: ...

    def replicas(self, model: Any) -> int: ...

    def cluster(self, model: Any) -> tuple[int, int, str]:
        """Rank, number of processes, and a text that all of them share. Never a collective call."""


def for_model(model: Any) -> Backend:
    return cast(Backend, import_module(f"{__name__}.{backend_name(model)}"))


def first_leaf(value: Any) -> Any:
    """The first tensor of a batch or of a step's logs; far cheaper than flattening them."""
    while isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if item is not None:
                value = item
                break
        else:
            return None
    return value


def keras_replicas(keras: Any) -> int:
    """How many ways `keras.distribution` splits a batch."""
    distribution = getattr(getattr(keras, "distribution", None), "distribution", lambda: None)()
    if distribution is None:
        return 1
    mesh = distribution.device_mesh
    axis = getattr(distribution, "batch_dim_name", None) or distribution._batch_dim_name
    return int(mesh.shape[list(mesh.axis_names).index(axis)])
