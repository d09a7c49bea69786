"""Training that is not on the GPU."""

from keras_gpuwatch.records import Finding, Run

_DOCTOR = "For the full check, run: keras-gpuwatch doctor"
_SCOPES = {
    "tensorflow": 'Build, compile and fit the model outside `with tf.device("/cpu:0")`.',
    "jax": 'Build and fit the model outside any `keras.device("cpu")` or `jax.default_device` scope.',
    "torch": 'Unset KERAS_TORCH_DEVICE, and build and fit the model outside `keras.device("cpu")`.',
}


def not_on_gpu(run: Run) -> Finding | None:
    place = run.placement
    evidence = {"on_gpu": place.on_gpu, "step_device": place.step_kind, "visible_gpus": place.visible_gpus}
    scope = _SCOPES.get(run.environment.backend, _DOCTOR)
    unbuilt_without_gpu = place.kind == "device" and place.visible_gpus == 0
    if place.kind == "TPU":
        return Finding("not-on-gpu", "info", "training runs on a TPU.", "None, if that is meant.", evidence)
    if place.kind == "CPU" or unbuilt_without_gpu:
        if place.gpus:
            message, advice = "the weights are on the GPU, but the steps run on the CPU.", scope
        elif place.visible_gpus:
            message, advice = "training runs on the CPU, although a GPU is visible.", f"{scope}\n{_DOCTOR}"
        elif place.why_not:
            message, advice = (
                f"training runs on the CPU. {place.why_not[0]}",
                f"{place.why_not[1]}\n{_DOCTOR}",
            )
        else:
            message, advice = "training runs on the CPU: the backend sees no GPU.", _DOCTOR
        return Finding("not-on-gpu", "warning", message, advice, evidence)
    if place.cpu_layers:
        more = f" and {len(place.cpu_layers) - 5} more" if place.cpu_layers[5:] else ""
        return Finding(
            "not-on-gpu",
            "warning",
            "these layers are on the CPU, so every step copies to and from them: "
            f"{', '.join(place.cpu_layers[:5])}{more}.",
            "If they fit in the GPU's memory, build them outside any CPU device scope.",
            {**evidence, "cpu_layers": list(place.cpu_layers)},
        )
    return None
