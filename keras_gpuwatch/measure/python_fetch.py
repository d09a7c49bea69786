"""Timing the input on JAX and torch, where Keras pulls each batch from a Python iterator."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from keras_gpuwatch.measure.backends import first_leaf
from keras_gpuwatch.measure.fit_loop import override
from keras_gpuwatch.measure.timer import Timer


class PythonFetch:
    """Wraps the iterators of this fit's own EpochIterator. The train function is not touched."""

    def __init__(self, epoch_iterator: Any, timer: Timer, copies: int) -> None:
        self.timer, self._copies = timer, copies
        self.several = epoch_iterator.steps_per_execution > 1
        self._make = epoch_iterator._get_iterator
        # Since Keras 3.16, JAX gets the batches of one execution stacked into one.
        self._stacked = (
            self.several
            and type(epoch_iterator).__name__.startswith("JAX")
            and "super_batch" in inspect.signature(epoch_iterator.data_adapter.get_jax_iterator).parameters
        )
        self._latest: weakref.ref[_TimedIterator] | None = None
        self.close = override(epoch_iterator, _get_iterator=self._timed_iterator)
        # Keras 3.3 may keep the one that built the model, or not have the attribute yet.
        if getattr(epoch_iterator, "_current_iterator", None) is not None:
            epoch_iterator._current_iterator = _TimedIterator(epoch_iterator._current_iterator, self)

    @property
    def iterator(self) -> Any:
        timed = self._latest and self._latest()
        return timed and timed.inner

    def begin_step(self, first: bool, last: bool) -> None:
        """Nothing to arm: every fetch is timed."""

    def end_steps(self) -> None:
        """Nothing is held from one epoch to the next."""

    def count(self, data: Any) -> tuple[int, int]:
        """Batches and samples."""
        if self._stacked and type(data).__name__ == "PartialBatchList":
            return len(data), sum(first_leaf(batch).shape[0] for batch in data) * self._copies
        shape: Any = getattr(first_leaf(data), "shape", ())
        batches, rest = (shape[0], shape[1:]) if self._stacked else (1, shape)
        return batches, batches * rest[0] * self._copies if rest else 0

    def guarded(self, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:  # raised here, it would pass for the loader's and end the fit
            self.timer.input_error = error

    def _timed_iterator(self) -> Iterator[Any]:
        # Made at once, as Keras would: a DataLoader draws its seed and starts its workers here.
        start = self.timer.clock()
        timed = _TimedIterator(iter(self._make()), self)
        self.guarded(self.timer.fetched, start, self.timer.clock(), 0, 0)
        self._latest = weakref.ref(timed)
        return timed


class _TimedIterator:
    def __init__(self, inner: Iterator[Any], fetch: PythonFetch) -> None:
        self.inner, self._fetch = inner, fetch

    def __iter__(self) -> "_TimedIterator":
        return self

    def __next__(self) -> Any:
        fetch, timer = self._fetch, self._fetch.timer
        if fetch.several and timer.device.alert:
            # Keras 3.8 to 3.15 on JAX fetch between the steps of one execution, and keep the logs
            # of the step just sent in this local.
            logs = sys._getframe(1).f_locals.get("outputs")
            if logs is not None:
                fetch.guarded(timer.device.dispatched, logs)
        start = timer.clock()
        data = next(self.inner)
        try:
            timer.fetched(start, timer.clock(), *fetch.count(data), data)
        except Exception as error:  # as in `guarded`, without the cost of its call
            timer.input_error = error
        return data
