"""When the device ran out of work.

JAX and CUDA return from a step before it is done, so time that the host spends in the input or in
a callback costs nothing while the device is still busy. A thread notes when each step finished;
the training thread only ever asks.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from keras_gpuwatch.measure.backends import Pending

# Waking the thread can cost 0.1 ms, so it follows steps only for a while after the device ran dry:
# briefly after a millisecond, which is often just the GIL, and for longer after a real wait.
_LONG_S = 0.001
_FIRST_ALERT_STEPS, _MOST_ALERT_STEPS = 8, 200


@dataclass(slots=True)
class _Step:
    is_done: Callable[[], bool]
    wait: Callable[[], object]
    followed_at: float | None = None
    done_at: float | None = None


class DeviceClock:
    def __init__(
        self, read_pending: Callable[[Any], Pending | None] | None, clock: Callable[[], float]
    ) -> None:
        self.alert = _FIRST_ALERT_STEPS
        self.read_pending, self._clock = read_pending, clock
        self._step: _Step | None = None  # the latest, unless it is known to be done
        self._previous: _Step | None = None
        self._queue: SimpleQueue[_Step | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def dispatched(self, logs: Any) -> None:
        pending = self.read_pending(logs) if self.read_pending else None
        self._previous, self._step = self._step, _Step(*pending) if pending else None
        if self.alert:  # even asking whether it is done costs tens of microseconds on JAX
            self.alert -= 1
            self.follow()

    def follow(self) -> None:
        """Have the thread note when the latest step is done."""
        if (step := self._step) and step.followed_at is None:
            if step.is_done():
                self._step = None
                return
            step.followed_at = self._clock()
            self._queue.put(step)
            if self._thread is None:
                self._thread = threading.Thread(target=self._note_ends, name="gpuwatch-device", daemon=True)
                self._thread.start()

    def idle_within(self, start: float, end: float) -> float:
        """How much of a stretch that has just ended the device had nothing to do."""
        idle = self._idle_within(start, end)
        if idle > _LONG_S / 2:
            self.alert = max(self.alert, min(_MOST_ALERT_STEPS, int(((end - start) / _LONG_S) ** 2)))
        return idle

    def _idle_within(self, start: float, end: float) -> float:
        step, seconds = self._step, end - start
        if step is None:
            return seconds
        if step.done_at is not None:
            return max(0.0, end - max(start, step.done_at))
        if not step.is_done():
            return 0.0
        self._step = None
        if step.followed_at is not None:  # just now, or the thread would have noted it
            return min(seconds, sys.getswitchinterval()) / 2
        return seconds if seconds < _LONG_S else seconds - _LONG_S / 2

    def busy_within(self, start: float, end: float) -> float:
        """The converse, for what follows an epoch's last step."""
        if (step := self._step) is None:
            return 0.0
        return max(0.0, min(end, end if step.done_at is None else step.done_at) - start)

    def backlog_after(self, start: float) -> float:
        """For how long earlier steps were still running once the host had begun the latest."""
        done_at = self._previous and self._previous.done_at
        return max(0.0, done_at - start) if done_at else 0.0

    def drain(self) -> None:
        """Only for an epoch's end, where Keras's next act is to wait for the same result."""
        if (step := self._step) and step.done_at is None:
            with suppress(Exception):  # a failed step is Keras's to raise
                step.wait()
            step.done_at = step.done_at or self._clock()

    def forget(self) -> None:
        self._step = self._previous = None

    def stop(self) -> None:
        self._step = self._previous = self.read_pending = None
        if self._thread:
            self._queue.put(None)
            self._thread.join(0.05)

    def _note_ends(self) -> None:
        lag = last_done = 0.0
        while step := self._queue.get():
            if not self._queue.empty():
                continue  # only the latest step says when the device is free
            earliest = max(step.followed_at or 0, last_done)
            try:
                if step.is_done():
                    step.done_at = (earliest + self._clock()) / 2
                else:
                    step.wait()
                    step.done_at = max(earliest, self._clock() - lag)
            except Exception:
                continue  # a failed step is the training thread's to raise
            last_done = step.done_at
            # A loader in pure Python keeps this thread from the GIL for a whole switch interval,
            # which would pass for device time. Find out whether that is happening.
            asked = self._clock()
            time.sleep(0)
            lag = sys.getswitchinterval() if self._clock() - asked > _LONG_S else 0.0
