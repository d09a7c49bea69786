"""Keras, or an error that says which extra to install."""

import os
from importlib.util import find_spec
from typing import Any

BACKENDS = ("tensorflow", "jax", "torch")

try:
    import keras
except ModuleNotFoundError as error:
    missing = (error.name or "").partition(".")[0]
    if missing not in BACKENDS:
        raise
    installed = [name for name in BACKENDS if name != missing and find_spec(name)]
    remedy = (
        f"{installed[0]} is installed: to use it, set KERAS_BACKEND={installed[0]}."
        if installed
        else "For another backend, use the extra [tensorflow], [jax] or [torch] and set KERAS_BACKEND to it."
    )
    origin = "KERAS_BACKEND" if "KERAS_BACKEND" in os.environ else "its configuration"
    raise ModuleNotFoundError(
        f"Keras is set by {origin} to use {missing}, which is not installed. "
        f'Add the extra: pip install "keras-gpuwatch[{missing}]", or ".[{missing}]" in a clone. {remedy}',
        name=missing,
    ) from error

__all__ = ["BACKENDS", "backend_name", "is_a", "keras", "keras_of"]


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` by class name, which holds across Keras 3, Keras 2 and tf_keras and imports nothing."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def keras_of(model: Any) -> Any:
    """The package that the model comes from: `keras`, or `tf_keras` installed beside it."""
    legacy = any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__)
    return __import__("tf_keras") if legacy else keras


def backend_name(model: Any) -> str:
    return str(keras_of(model).backend.backend())
