"""What only another thread can see: a fit that raised or is stuck, and what a slow loader is doing."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

from keras_gpuwatch.measure import host, stacks
from keras_gpuwatch.measure.fit_loop import FitLoop
from keras_gpuwatch.measure.timer import Timer
from keras_gpuwatch.records import InputProfile, Stall

if TYPE_CHECKING:
    from keras_gpuwatch.measure.recorder import Recorder

# Silence that counts as stuck. A first step compiles, and validation or a checkpoint can be long.
STALL_S = {"first step": 600.0, "step": 30.0, "elsewhere": 120.0}
_LONGEST_GAPS = 3  # nor is it stuck before this many times the longest silence that has ended
_FEWEST_SAMPLES = 5
_NAP_S = 0.0005
_LOOK_EVERY_S, _LOOK_WHEN_STARVED_S = 0.1, 0.02


class StallWatch:
    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._state: tuple[float, int, str] = (0.0, 0, "")
        self._since = self._longest = 0.0

    def look(self, top: FrameType) -> Stall | None:
        timer, now = self._timer, self._timer.clock()
        state = (timer.booked_until, timer.sums["validation_batches"], timer.callback)
        if state != self._state:
            if self._state[0] and timer.steps > 1:
                self._longest = max(self._longest, now - self._since)
            self._state, self._since = state, now
        in_step = timer.phase == "step" and not timer.callback
        limit = STALL_S["first step" if not timer.steps else "step" if in_step else "elsewhere"]
        # A new shape compiles as long as the first step did, and a buffer refills as long as it filled.
        if now - self._since < max(limit, _LONGEST_GAPS * self._longest, 2 * timer.first_step_s):
            return None
        loader = None if timer.callback else _loader_place()
        phase = f"the callback {timer.callback}" if timer.callback else "the input" if loader else timer.phase
        return Stall(phase, now - self._since, loader or stacks.users_place(top))


def _loader_place() -> str | None:
    return next(filter(None, map(stacks.loader_place, stacks.thread_frames().values())), None)


class LoaderWatch:
    """Samples stacks and CPU time, and only while the device is starved."""

    def __init__(self) -> None:
        self._places: Counter[str] = Counter()
        self._late = 0
        self._cpu: tuple[float, dict[int, float]] | None = None
        self._cpu_seconds = self._seconds = 0.0

    def look(self, late_s: float, processes: bool) -> None:
        """`late_s` is how late this thread woke: a whole switch interval means that the GIL was held."""
        if place := _loader_place():
            self._places[place] += 1
            # Asked twice, since another thread that wants the GIL can shorten one wait.
            asleep = time.perf_counter()
            time.sleep(_NAP_S)
            late_s += time.perf_counter() - asleep - _NAP_S
            self._late += late_s > 0.7 * sys.getswitchinterval()
        now = time.monotonic()
        # Listing child processes takes a millisecond or more, so it becomes rare.
        if self._cpu is None or now - self._cpu[0] > min(5.0, 0.3 + self._seconds / 2):
            before, self._cpu = self._cpu, (now, host.cpu_seconds(processes))
            if before:
                self._seconds += now - before[0]
                self._cpu_seconds += sum(used - before[1].get(pid, 0) for pid, used in self._cpu[1].items())

    def rest(self) -> None:
        self._cpu = None

    def profile(self) -> InputProfile:
        places = Counter(dict(self._places))
        cores = self._cpu_seconds / self._seconds if self._seconds else None
        if places.total() < _FEWEST_SAMPLES:
            return InputProfile(busy_cores=cores)
        place, count = places.most_common(1)[0]
        # Windows wakes a thread up to 16 ms late in any case.
        held = None if sys.platform == "win32" else min(1.0, self._late / places.total())
        return InputProfile(place, count / places.total(), held, cores)


class Monitor:
    """The thread that looks. It calls `ended` if the fit is gone, and else `looked` after each look."""

    def __init__(
        self,
        recorder: "Recorder",
        loop: FitLoop,
        ended: Callable[[], None],
        looked: Callable[[Stall | None], None],
    ) -> None:
        self._recorder, self._stalls = recorder, StallWatch(recorder.timer)
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(loop, ended, looked), name="gpuwatch-monitor", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(1.0)

    def _run(self, loop: FitLoop, ended: Callable[[], None], looked: Callable[[Stall | None], None]) -> None:
        recorder = self._recorder
        while True:
            pause, asleep = _LOOK_WHEN_STARVED_S if recorder.starved else _LOOK_EVERY_S, time.perf_counter()
            if self._stopped.wait(pause):
                break
            late_s = time.perf_counter() - asleep - pause
            if not recorder.starved:
                recorder.loader.rest()
            elif recorder.timer.phase == "step":
                recorder.attempt(
                    "the loader's stack",
                    partial(recorder.loader.look, late_s, recorder.facts.input.processes),
                )
            if (top := loop.stack()) is None:
                ended()
                break
            stall = recorder.attempt("stalls", partial(self._stalls.look, top))
            del top  # a frame kept here would keep its batch alive
            looked(stall)
