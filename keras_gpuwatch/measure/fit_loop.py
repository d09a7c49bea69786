"""Finding the running `fit`, and listening to its callback list.

A callback's own hooks cannot time a fit: on JAX and torch, overriding `on_train_batch_end` makes
Keras wait for the device at each step, or else runs the hook late on another thread. So we listen
one level up, on this fit's CallbackList, which is always called on the training thread.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

from keras_gpuwatch.measure.framework import is_a
from keras_gpuwatch.measure.stacks import is_library, thread_frames, walk
from keras_gpuwatch.measure.timer import Timer

_ARGUMENTS = (
    *("x", "shuffle", "steps_per_epoch", "validation_data", "validation_steps"),
    *("workers", "use_multiprocessing"),  # Keras 2
    "epoch_iterator",  # Keras 3
)
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_test_batch_begin", "on_test_batch_end")
_OTHER_HOOKS = ("on_epoch_begin", "on_epoch_end", "on_test_begin", "on_test_end", "on_train_end")


@dataclass(frozen=True)
class FitLoop:
    callback_list: Any
    frame: FrameType  # of `fit`, or of the user's own loop around a CallbackList
    arguments: dict[str, Any]
    caller: tuple[str, int]  # the user's file and line
    thread: int

    def stack(self) -> FrameType | None:
        """The training thread's innermost frame, or None once the fit has ended.

        This is how a fit that raised is noticed: Keras calls no hook then.
        """
        # A walk is cut short if the thread leaves a generator meanwhile, so one miss proves nothing.
        for _ in range(4):
            top = thread_frames().get(self.thread)
            if self.frame.f_code.co_name != "fit" or any(frame is self.frame for frame in walk(top)):
                return top
        return None


def find() -> FitLoop | None:
    """Call from `on_train_begin`."""
    for frame in walk(sys._getframe()):
        if frame.f_code.co_name == "on_train_begin" and is_a(frame.f_locals.get("self"), "CallbackList"):
            loop = frame.f_back or frame
            caller = next((each for each in walk(loop) if not is_library(each)), loop)
            known = loop.f_locals if loop.f_code.co_name == "fit" else {}
            return FitLoop(
                callback_list=frame.f_locals["self"],
                frame=loop,
                arguments={name: known.get(name) for name in _ARGUMENTS},
                caller=(caller.f_code.co_filename, caller.f_lineno),
                thread=threading.get_ident(),
            )
    return None


def traits(callbacks: list[Any]) -> tuple[str, ...]:
    """The settings of Keras's own callbacks on which advice depends."""
    found = set()
    for each in callbacks:
        if is_a(each, "ModelCheckpoint") and (each.save_best_only or "{val_" in str(each.filepath)):
            found.add("checkpoint reads a metric")
        if is_a(each, "TensorBoard"):
            found.update(
                ["histograms"] * bool(each.histogram_freq),
                ["batch summaries"] * (each.update_freq != "epoch"),
            )
    return tuple(sorted(found))


def override(target: Any, **methods: Any) -> Callable[[], None]:
    """Shadow methods on one object, and return the call that puts things back."""
    attributes = vars(target)
    shadowed = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)

    def restore() -> None:
        for name in methods:
            attributes.pop(name, None)
        attributes.update(shadowed)

    return restore


class TimedCallback:
    """Stands in for another callback in this fit's list. The user's own list is left alone."""

    def __init__(self, callback: Any, timer: Timer, terminal: AbstractContextManager[Any]) -> None:
        self._callback = callback
        lock = terminal if is_a(callback, "ProgbarLogger") else nullcontext()
        for hook in (*_BATCH_HOOKS, *_OTHER_HOOKS):
            alias = hook.replace("_train", "") if hook in _BATCH_HOOKS else hook
            unused = all(
                getattr(getattr(callback, name, None), "_is_default", False) for name in (hook, alias)
            )
            if hasattr(callback, hook):
                setattr(self, hook, getattr(callback, hook) if unused else self._timed(hook, timer, lock))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def _timed(self, hook: str, timer: Timer, lock: AbstractContextManager[Any]) -> Callable[..., Any]:
        callback, name, thread = self._callback, type(self._callback).__name__, threading.get_ident()

        def timed(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:  # dispatched asynchronously: training does not wait for it
                with lock:
                    return getattr(callback, hook)(*arguments, **keywords)
            start, timer.callback = timer.clock(), name
            result = getattr(callback, hook)(*arguments, **keywords)
            timer.callback = ""
            try:
                timer.called_back(name, start, timer.clock())
            except Exception as error:  # raised here, it would pass for the callback's
                timer.input_error = error
            return result

        return timed
