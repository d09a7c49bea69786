"""The library's one warning and one exception."""


class GPUWatchWarning(UserWarning):
    """A finding, or the reason why a figure is unknown."""


class GPUNotUsedError(RuntimeError):
    """Raised by `require_gpu=True` before any weight is updated."""
