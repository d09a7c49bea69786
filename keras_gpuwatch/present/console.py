"""Printing and warning during a fit."""

import sys
import warnings
from contextlib import suppress

from keras_gpuwatch.errors import GPUWatchWarning
from keras_gpuwatch.present.text import plain


def show(text: str) -> None:
    with suppress(OSError, ValueError):  # a closed pipe, or a terminal that cannot show a name
        print(plain(text), flush=True)


def warn(text: str, caller: tuple[str, int]) -> None:
    """Warn at the user's `fit` line. With no registry, Python shows it for every fit, not just one."""
    try:
        warnings.warn_explicit(plain(text), GPUWatchWarning, *caller)
    except GPUWatchWarning as error:  # a filter made it an error, which must not end the training
        with suppress(OSError, ValueError):
            print(f"GPUWatchWarning: {error}", file=sys.stderr)
