"""Turns the calls of one fit's CallbackList into events for the recorder.

Keras's own hook is always called, outside any `try` of ours, so the user's exceptions pass through.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from keras_gpuwatch.measure.fit_loop import TimedCallback, override, traits
from keras_gpuwatch.measure.recorder import Recorder

_TICK_S = 0.25


class Listener(Protocol):
    terminal: threading.Lock
    reads_every_batch: bool

    def start(self) -> None: ...
    def first_step(self) -> None: ...
    def tick(self) -> None: ...
    def epoch_ended(self, epoch: int, logs: dict[str, Any]) -> None: ...
    def epoch_logged(self) -> None: ...
    def finish(self) -> None: ...
    def give_up(self, error: Exception) -> None: ...


class Hooks:
    def __init__(self, callback_list: Any, recorder: Recorder, listener: Listener) -> None:
        self._list, self._recorder, self._listener = callback_list, recorder, listener
        self._timer = recorder.timer
        self._callbacks: list[Any] | None = None  # Keras's own list, once ours is in its place
        self._active = True
        self._batch, self._next_tick, self._per_step = 0, 0.0, 1
        self._steps = sys.maxsize  # in an epoch, until Keras says
        self._keras = {name: getattr(callback_list, name) for name in vars(Hooks) if name.startswith("on_")}
        self._keras_batch_begin = self._keras["on_train_batch_begin"]
        self._keras_batch_end = self._keras["on_train_batch_end"]
        self._restore = override(callback_list, **{name: getattr(self, name) for name in self._keras})

    def remove(self) -> None:
        self._active = False
        self._restore()
        if self._callbacks is not None:
            self._list.callbacks = self._callbacks

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._safely(self._begin_epoch, epoch)
        self._keras["on_epoch_begin"](epoch, logs)

    # The two hooks of a step spell out their `try`: a call through `_safely` would double their cost.

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        first = self._timer.phase != "step"
        if first:
            self._safely(self._recorder.begin_steps)
        self._keras_batch_begin(batch, logs)
        self._batch, fetch = batch, self._recorder.fetch
        last = batch + self._per_step >= self._steps
        try:
            if last:  # a partial batch compiles, while earlier steps may still be running
                self._timer.device.follow()
            if fetch:
                fetch.begin_step(first, last)
        except Exception as error:
            self._timer.input_error = error

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        timer = self._timer
        try:
            timer.device.dispatched(logs)
        except Exception as error:
            timer.input_error, timer.device.read_pending = error, None
        self._keras_batch_end(batch, logs)
        try:
            steady = timer.end_step(min(self._per_step, self._steps - self._batch))
            if not steady or self._listener.reads_every_batch:
                self._recorder.after_unusual_step(logs, steady)
                if timer.steps == 1:
                    self._listener.first_step()
            if timer.booked_until >= self._next_tick:
                self._tick()
        except Exception as error:
            self._listener.give_up(error)

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._timer.callback:  # else a callback is evaluating, and is charged for it
            self._safely(self._end_steps)
            self._safely(self._recorder.begin_validation)
        self._keras["on_test_begin"](logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._keras["on_test_batch_end"](batch, logs)
        self._timer.sums["validation_batches"] += self._per_step

    def on_test_end(self, logs: Any = None) -> None:
        self._keras["on_test_end"](logs)
        if self._timer.phase == "validation":
            self._safely(self._timer.end_validation)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Before any callback, so that a logger sees the keys wherever it is listed.
        logs = {} if logs is None else logs
        self._safely(self._end_steps)
        self._safely(self._listener.epoch_ended, epoch, logs)
        self._keras["on_epoch_end"](epoch, logs)
        self._safely(self._listener.epoch_logged)
        if self._timer.booked_until >= self._next_tick:
            self._safely(self._tick)

    def on_train_end(self, logs: Any = None) -> None:
        self._safely(self._timer.end)
        self._keras["on_train_end"](logs)
        self._safely(self._listener.finish)

    def _safely(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._active:
                action(*arguments)
        except Exception as error:
            self._listener.give_up(error)

    def _begin_epoch(self, epoch: int) -> None:
        if self._callbacks is None:  # by now every callback of ours has joined
            self._listener.start()
            self._callbacks, terminal = self._list.callbacks, self._listener.terminal
            self._list.callbacks = [TimedCallback(each, self._timer, terminal) for each in self._callbacks]
            self._per_step = self._recorder.facts.model.steps_per_execution
            plan, callbacks = getattr(self._list, "params", None) or {}, self._callbacks
            self._steps = plan.get("steps") or sys.maxsize
            self._recorder.note(planned_epochs=plan.get("epochs") and int(plan["epochs"]))
            self._recorder.measure("callback_traits", lambda: traits(callbacks))
        self._recorder.begin_epoch(epoch)

    def _end_steps(self) -> None:
        if self._timer.phase == "step":
            self._recorder.end_steps()

    def _tick(self) -> None:
        self._next_tick = self._timer.booked_until + _TICK_S
        self._recorder.mark()
        self._listener.tick()
