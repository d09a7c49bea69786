"""One fit's shared state: one recorder and one set of findings, however many callbacks."""

import atexit
import math
import os
import threading
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

from keras_gpuwatch import diagnose
from keras_gpuwatch.arguments import Request
from keras_gpuwatch.errors import GPUNotUsedError
from keras_gpuwatch.measure.fit_loop import FitLoop
from keras_gpuwatch.measure.framework import is_a
from keras_gpuwatch.measure.hooks import Hooks
from keras_gpuwatch.measure.monitor import StallWatch
from keras_gpuwatch.measure.recorder import Recorder
from keras_gpuwatch.present import console, text
from keras_gpuwatch.records import Finding, Run

# Warnings wait for this much steady time, so that a slow start is not taken for the whole run.
_SETTLED_S, _CHECK_EVERY_S = 5.0, 2.0
_LOOK_EVERY_S, _LOOK_WHEN_STARVED_S = 0.1, 0.02
# Saving holds the GIL, so the rows are thinned and it gets a fixed share of the time at most.
SAVE_EVERY_S, _SAVING_SHARE, _SAVED_ROWS = 10.0, 0.003, 2000


class Session:
    def __init__(self, model: Any, loop: FitLoop) -> None:
        self.terminal = threading.Lock()  # held by a progress bar that prints from another thread
        self.reads_every_batch = False
        self.loop: FitLoop | None = loop
        self._recorder = Recorder(model, loop)
        self._caller, self._process = loop.caller, os.getpid()
        self._requests: list[Request] = []
        self._keys: list[str] = []
        self._found: dict[str, Finding] = {}
        self._unknown: dict[str, str] = {}
        self._said: set[str] = set()
        self._next_check = 0.0
        self._bar = any(
            is_a(each, "ProgbarLogger") and each.verbose == 1 for each in loop.callback_list.callbacks
        )
        self._closing, self._closed = threading.RLock(), threading.Event()
        self._hooks: Hooks | None = Hooks(loop.callback_list, self._recorder, self)
        vars(loop.callback_list)["_gpuwatch"] = self
        self._thread = threading.Thread(target=self._monitor, name="gpuwatch-monitor", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # or the monitor could still be at it while Python shuts down

    def add(self, request: Request) -> None:
        self._requests.append(request)
        self._keys += [key for key in request.keys if key not in self._keys]
        thresholds = [each.threshold_pct for each in self._requests if each.threshold_pct is not None]
        self._recorder.note(threshold_pct=min(thresholds, default=Run.threshold_pct))
        if "on_gpu" in request.keys:
            self._announce(request)
        self._recorder.timer.charge_start_up(request.name)

    def run(self, most_rows: int | None = None) -> Run:
        """All that is known so far."""
        self._close_if_ended()
        run = self._recorder.run(most_rows)
        findings, unknown = self.findings(), dict(self._unknown)
        if reason := self._recorder.failures.get("diagnosis"):
            unknown["findings"] = reason
        return replace(run, findings=findings, unknown=unknown)

    def findings(self) -> tuple[Finding, ...]:
        self._close_if_ended()
        run = self._recorder.run(tables=False)
        found = {**self._found, **(self._diagnose(run) if self.loop else {})}
        return diagnose.costliest_first(found.values(), run)

    # What the hooks call, on the training thread.

    def start(self) -> None:
        intervals = [each.interval_s for each in self._requests if each.interval_s is not None]
        devices = [device for each in self._requests for device in each.devices or ()]
        self.reads_every_batch = 0 in intervals
        self._recorder.start(devices or None, min(intervals, default=0.2) or None)
        self._recorder.timer.charge_start_up(self._requests[0].name)
        self._say_failures()

    def first_step(self) -> None:
        self._check_placement()

    def tick(self) -> None:
        sums, now = self._recorder.timer.sums, self._recorder.timer.booked_until
        if now >= self._next_check and now - sums["warm_up"] - sums["first_validation"] >= _SETTLED_S:
            self._next_check = now + _CHECK_EVERY_S
            self._check()

    def epoch_ended(self, epoch: int, logs: dict[str, Any]) -> None:
        record = self._recorder.end_epoch(epoch)
        for key in self._keys:
            value = getattr(record, key)
            logs[key] = math.nan if value is None else float(value)
            if value is None and key not in self._unknown:
                self._unknown[key] = self._recorder.why_unknown(key, record)

    def epoch_logged(self) -> None:
        """Now the progress bar has finished its line."""
        keys_by_reason = defaultdict(list)
        for key, reason in self._unknown.items():
            if reason not in self._said:
                keys_by_reason[reason].append(key)
        for reason, keys in keys_by_reason.items():
            self._said.add(reason)
            self._warn(f"{', '.join(keys)} {'are' if keys[1:] else 'is'} NaN: {reason}.")
        self._say_failures()

    def finish(self) -> None:
        self._recorder.timer.end()
        self._recorder.mark()
        self._recorder.note(status="finished")
        self._check()
        self.close("finished")
        if any(each.summarises and each.verbose for each in self._requests) and self._is_chief:
            console.show(text.summarise(self.run(most_rows=1), most_findings=3))

    def give_up(self, error: Exception) -> None:
        reason = f"keras_gpuwatch met an error and stopped measuring ({type(error).__name__}: {error})"
        self._unknown.update({key: reason for key in (*self._keys, "findings") if key not in self._unknown})
        self._once(reason, f"{reason}. Training goes on, with NaN in History.")
        self.close()

    def close(self, status: str = "interrupted") -> None:
        with self._closing:
            if self.loop is None or self._hooks is None or os.getpid() != self._process:
                return
            hooks, loop, self._hooks = self._hooks, self.loop, None
            self._closed.set()
            atexit.unregister(self.close)
            try:
                hooks.remove()
                vars(loop.callback_list).pop("_gpuwatch", None)
                self._recorder.note(status=status)
                self._found.update(self._diagnose(self._recorder.run(tables=False)))
                self._recorder.close()
            except Exception as error:
                self._warn(f"keras_gpuwatch could not clean up ({type(error).__name__}: {error}).")
            self.loop = None
        if threading.current_thread() is not self._thread:
            self._thread.join(1.0)  # it may be saving
        self._save()

    @property
    def _is_chief(self) -> bool:
        return self._recorder.facts.environment.rank == 0

    def _close_if_ended(self) -> None:
        if (loop := self.loop) and loop.stack() is None:
            self.close()

    def _announce(self, request: Request) -> None:
        facts = self._recorder.facts
        if facts.placement.visible_gpus == 0 and "explained" not in self._said:
            from keras_gpuwatch.doctor.in_fit import why_not_on_gpu

            self._said.add("explained")
            self._recorder.note(
                placement=replace(facts.placement, why_not=why_not_on_gpu(facts.environment.backend))
            )
        run = self._recorder.facts
        if request.verbose and "announced" not in self._said and self._is_chief:
            self._said.add("announced")
            console.show(text.placement_line(run))
        finding = diagnose.not_on_gpu(run)
        if request.require_gpu and finding and run.placement.kind != "GPU":
            self.close()
            raise GPUNotUsedError(text.plain(f"require_gpu=True, but {finding.message}\n{finding.advice}"))
        self._check_placement()

    def _check_placement(self) -> None:
        if (finding := diagnose.not_on_gpu(self._recorder.facts)) and self._wanted(finding):
            self._report({finding.code: finding})

    def _wanted(self, finding: Finding) -> bool:
        return any(finding.code in each.codes for each in self._requests)

    def _diagnose(self, run: Run) -> dict[str, Finding]:
        found = self._recorder.attempt("diagnosis", lambda: diagnose.diagnose(run)) or ()
        return {finding.code: finding for finding in found if self._wanted(finding)}

    def _check(self) -> None:
        self._report(self._diagnose(self._recorder.run(tables=False)))
        self._say_failures()

    def _report(self, found: dict[str, Finding]) -> None:
        # A warning stays on record even if its cause has passed. Information stands only while true.
        self._found = {
            **{code: old for code, old in self._found.items() if old.severity == "warning"},
            **found,
        }
        for finding in found.values():
            if finding.severity == "warning":
                self._once(finding.code, str(finding))

    def _say_failures(self) -> None:
        for measurement, reason in list(self._recorder.failures.items()):
            if reason not in self._said:
                self._said.add(reason)
                self._warn(f"keras_gpuwatch is not measuring {measurement.replace('_', ' ')}: {reason}.")
        if doubt := self._recorder.doubt:
            self._once(doubt, f"The GPU figures may be another card's: {doubt}.")

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._warn(message)

    def _warn(self, message: str) -> None:
        environment = self._recorder.facts.environment
        origin = "" if self._is_chief else f"[rank {environment.rank} on {environment.host}] "
        locked = self.terminal.acquire(timeout=0.1)
        try:
            if self._bar and self._recorder.timer.phase in ("step", "validation"):
                console.show("")  # the bar's line is open
            console.warn(origin + message, self._caller)
        finally:
            if locked:
                self.terminal.release()

    def _save(self, most_rows: int | None = None) -> None:
        for path in {each.report_path for each in self._requests if each.report_path}:
            from keras_gpuwatch import saved

            try:
                run = self.run(most_rows)
                saved.write(run, saved.rank_path(path, run.environment))
            except Exception as error:
                self._once(
                    f"save {path}", f"The report could not be saved to {path} ({error}). Training goes on."
                )

    def _monitor(self) -> None:
        recorder, stalls, next_save = self._recorder, StallWatch(self._recorder.timer), 0.0
        while True:
            pause, asleep = _LOOK_WHEN_STARVED_S if recorder.starved else _LOOK_EVERY_S, time.perf_counter()
            if self._closed.wait(pause):
                break
            late_s, loop = time.perf_counter() - asleep - pause, self.loop
            if recorder.starved and recorder.timer.phase == "step":
                recorder.attempt("the loader's stack", lambda: recorder.loader.look(late_s))  # noqa: B023
            elif not recorder.starved:
                recorder.loader.rest()
            if loop is None or (top := loop.stack()) is None:
                self.close()
                break
            stall = recorder.attempt("stalls", lambda: stalls.look(top))
            del top  # a frame kept here would keep its batch alive
            if stall and "stalled" not in self._found:
                self._recorder.note(stall=stall)
                if self._wanted(finding := diagnose.stalled(stall)):
                    self._found = {**self._found, finding.code: finding}
                    self._once(finding.code, str(finding))
            if (began := recorder.clock()) >= next_save:
                self._save(_SAVED_ROWS)
                next_save = began + max(SAVE_EVERY_S, (recorder.clock() - began) / _SAVING_SHARE)


def join(model: Any, loop: FitLoop) -> Session:
    """The session of the running fit, begun if this is its first callback of ours."""
    session: Session | None = vars(loop.callback_list).get("_gpuwatch")
    if session and session.loop and session.loop.frame is not loop.frame:
        session.close()  # the user's own CallbackList, from a fit that has just raised
    if session is None or session.loop is None:
        session = Session(model, loop)
    return session
