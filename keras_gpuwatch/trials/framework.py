"""The Keras that a model belongs to, and how to change that model's settings in it."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from keras_gpuwatch.trials.result import Changes


@dataclass(frozen=True)
class Framework:
    package: str  # "keras" or "tf_keras".

    @property
    def module(self) -> Any:
        return sys.modules[self.package]

    @property
    def is_version_2(self) -> bool:
        return not hasattr(self.module, "ops")

    @property
    def backend(self) -> str:
        return str(self.module.backend.backend())

    @property
    def _tree(self) -> Any:
        return sys.modules["tensorflow"].nest if self.is_version_2 else self.module.tree

    def flatten(self, structure: Any) -> list[Any]:
        return [leaf for leaf in self._tree.flatten(structure) if leaf is not None]

    def map_structure(self, function: Any, *structures: Any) -> Any:
        return self._tree.map_structure(function, *structures)


def compile_settings(keras: Framework, model: Any) -> Changes:
    steps = model._steps_per_execution if keras.is_version_2 else model.steps_per_execution
    return {
        "steps_per_execution": 1 if steps is None else int(steps),
        "run_eagerly": bool(model.run_eagerly),
        "jit_compile": bool(model.jit_compile),
    }


def apply_settings(keras: Framework, model: Any, settings: Changes, train_function: Any) -> None:
    """Set what `compile` would. Calling it is no option: a subclass may give it any signature."""
    model.run_eagerly = settings["run_eagerly"]
    model.jit_compile = settings["jit_compile"]
    if settings["jit_compile"] and not model.jit_compile:
        raise ValueError("Keras does not support jit_compile for this model")
    if keras.is_version_2:
        model._configure_steps_per_execution(settings["steps_per_execution"])
    else:
        model.steps_per_execution = settings["steps_per_execution"]
    vars(model)["train_function"] = train_function
    if keras.backend == "jax" and train_function is None:
        # JAX caches traces by function. Under the model's own method, a later `fit` could find ours.
        vars(model)["train_step"] = lambda *arguments: type(model).train_step(model, *arguments)


def computes_in_16_bits(model: Any) -> bool:
    return any("16" in str(layer.compute_dtype) for layer in model._flatten_layers())


def device_scope(keras: Framework, changes: Changes) -> AbstractContextManager[Any]:
    if "device" not in changes:
        return nullcontext()
    module = sys.modules["tensorflow"] if keras.is_version_2 else keras.module
    return module.device(changes["device"])  # type: ignore[no-any-return]


def rebuild(keras: Framework, model: Any, changes: Changes) -> Any:
    """A compiled model of the same design, made as the user would make it after these changes."""
    saving, precision = keras.module.saving, keras.module.mixed_precision
    parts = list(model._flatten_layers())
    parts += [getattr(layer, name, None) for layer in parts for name in ("activation", "function")]
    named = [part if hasattr(part, "__name__") else type(part) for part in parts]
    own = {part.__name__: part for part in named if not part.__module__.startswith(keras.package + ".")}
    config = saving.serialize_keras_object(model)
    config.pop("compile_config", None)
    policy = precision.global_policy()
    try:
        if "precision" in changes:
            precision.set_global_policy(changes["precision"])
            config = _without_float32(config)
        with saving.custom_object_scope(own):
            # Safe mode guards against a stranger's file. This configuration came from the model itself.
            twin = saving.deserialize_keras_object(config, safe_mode=False)
            twin.compile(**keras.map_structure(_renewed, model._compile_config.config))
    finally:
        precision.set_global_policy(policy)
    return twin


def _renewed(argument: Any) -> Any:
    """Optimizers and metrics have variables. Functions are kept, since a saved lambda loses its globals."""
    return type(argument).from_config(argument.get_config()) if hasattr(argument, "variables") else argument


def _without_float32(config: Any) -> Any:
    """Layers that name no dtype take the global policy."""
    if isinstance(config, list):
        return list(map(_without_float32, config))
    if not isinstance(config, dict) or config.get("class_name") in ("InputLayer", "__keras_tensor__"):
        return config
    config = {key: _without_float32(value) for key, value in config.items()}
    dtype = config.get("dtype")
    name = dtype.get("config", {}).get("name") if isinstance(dtype, dict) else dtype
    if name == "float32" and "trainable" in config:
        del config["dtype"]
    return config
