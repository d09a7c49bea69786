"""Takes one fit's measurements and turns them into records. Any one of them may fail alone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, TypeVar

from keras_gpuwatch import summary
from keras_gpuwatch.measure import backends, host, input_facts, model_facts, placement
from keras_gpuwatch.measure.compilations import Compilations
from keras_gpuwatch.measure.device_clock import DeviceClock
from keras_gpuwatch.measure.fit_loop import FitLoop
from keras_gpuwatch.measure.meter import Meter
from keras_gpuwatch.measure.monitor import LoaderWatch
from keras_gpuwatch.measure.python_fetch import PythonFetch
from keras_gpuwatch.measure.sampler import Sampler
from keras_gpuwatch.measure.timer import Timer
from keras_gpuwatch.records import Epoch, Run, Totals

T = TypeVar("T")
_NVML_METRICS = {"gpu_util_pct": "util_pct", "gpu_power_w": "power_w"}
# Reading every weight's device takes milliseconds on a large model, so not at every short epoch.
_RELOCATE_S = 30.0
_BATCH_PATIENCE_S = 0.05
_MOST_MARKS = 400


class Recorder:
    def __init__(self, model: Any, loop: FitLoop) -> None:
        began, counter = time.perf_counter(), time.perf_counter
        self.clock: Callable[[], float] = lambda: counter() - began
        self.timer = Timer(self.clock, DeviceClock(None, self.clock), self._has_compiled)
        self.loader = LoaderWatch()
        self.facts = Run(wait_measured=False)  # the slow-changing part; `run` adds the rest
        self.failures: dict[str, str] = {}  # measurement -> why it was switched off
        self.fetch: Any = None
        self.starved = False
        self._model, self._arguments = model, loop.arguments
        self._compilations: Compilations | None = None
        self._meter: Meter | None = None
        self._chosen: Sequence[int | str] | None = None
        self._interval_s: float | None = None
        self._marks = [Totals()]
        self._epochs: list[Epoch] = []
        self._epoch_began = Totals()
        self._validation_start: float | None = None
        self._located_at = self._next_profile = 0.0
        self.measure("environment", lambda: host.environment(model))
        self._locate()

    def attempt(self, measurement: str, action: Callable[[], T]) -> T | None:
        if measurement not in self.failures:
            try:
                return action()
            except Exception as error:
                self._fail(measurement, error)
        return None

    def note(self, **facts: Any) -> None:
        self.facts = replace(self.facts, **facts)

    def start(self, chosen: Sequence[int | str] | None, interval_s: float | None) -> None:
        self._chosen, self._interval_s = chosen, interval_s
        given = self._arguments
        self.measure("input", lambda: input_facts.describe(given["x"], given["steps_per_epoch"], given))
        validation = given["validation_data"], given["validation_steps"], given
        self.measure("validation_input", lambda: input_facts.describe(*validation))
        self.measure("model", lambda: model_facts.describe(self._model))
        self._compilations = self.attempt("compilation", self._count_compilations)
        self.fetch = self.attempt("input wait", self._probe_input)
        self.note(wait_measured=self.fetch is not None)
        self._follow_devices()

    def begin_epoch(self, epoch: int) -> None:
        self.timer.begin_epoch(epoch)
        self._validation_start = None

    def begin_steps(self) -> None:
        self.timer.begin_steps()
        if self._compilations:
            self._compilations.forgive()
        if self._meter:
            self._meter.begin(self.timer.booked_until)

    def after_unusual_step(self, logs: Any, steady: bool) -> None:
        """After a step that compiled, and after every step under `interval="batch"`."""
        timer, meter = self.timer, self._meter
        if steady:
            if meter:
                meter.sampler.read_now(_BATCH_PATIENCE_S)
            return
        self.note(last_compiled_batch=timer.sums["batches"])
        if timer.steps == 1:
            self._after_first_step(logs)
        if self._meter:
            self._meter.end(timer.step_start)
            self._meter.begin(timer.booked_until, after_compiling=True)

    def end_steps(self) -> None:
        self.timer.end_steps()
        if self.fetch:
            self.attempt("input wait", self.fetch.end_steps)

    def begin_validation(self) -> None:
        self.timer.begin_validation()
        self._validation_start = self.timer.booked_until

    def end_epoch(self, epoch: int) -> Epoch:
        self.timer.end_epoch()
        if self._meter:
            self._meter.end(self.timer.trained_until)
        self._check_input()
        if not self._epochs or self.clock() - self._located_at > _RELOCATE_S:
            self._locate()
            self.measure("model", lambda: model_facts.describe(self._model))
            self._follow_devices()
        began, now = self._epoch_began, self._totals()
        self._epoch_began, stretch = now, summary.between(began, now)
        memory, waited = self._memory_mb(), self.facts.wait_measured
        power = summary.over_gpus(stretch, "power_w", sum)
        energy = self._meter and self._meter.energy_j(began.wall, now.wall)
        record = Epoch(
            *(epoch, began.wall, now.wall, stretch.batches, self._validation_start, stretch.validation),
            on_gpu=self.facts.placement.on_gpu,
            input_wait_pct=summary.share_pct(stretch.wait, stretch.training)
            if waited and stretch.batches
            else None,
            step_ms=summary.step_ms(stretch),
            samples_per_sec=summary.samples_per_sec(stretch),
            gpu_util_pct=summary.over_gpus(stretch, "util_pct"),
            gpu_mem_mb=memory and memory[1],
            gpu_power_w=power,
            gpu_energy_j=energy or (power and power * stretch.wall),
            gpu_sm_pct=summary.over_gpus(stretch, "sm_pct", fmean),
            gpu_tensor_pct=summary.over_gpus(stretch, "tensor_pct", fmean),
        )
        self._epochs.append(record)
        return record

    def mark(self) -> None:
        self._check_input()
        if self._meter:
            self._meter.catch_up()
        memory = self._memory_mb()
        now = self._totals(
            host_mb=self.attempt("host memory", host.resident_mb), allocator_mb=memory and memory[0]
        )
        recent = summary.between(self._marks[max(-4, -len(self._marks))], now)
        self._marks = summary.thinned([*self._marks, now], _MOST_MARKS, lambda mark: mark.wall)
        self.starved = recent.wait > 0.05 * recent.training
        if self.starved and self.fetch and self.facts.input.stages and now.wall >= self._next_profile:
            self.attempt("tf.data's stages", self._time_stages)

    def run(self, most_rows: int | None = None, tables: bool = True) -> Run:
        """Safe from any thread."""
        meter, latest = self._meter, self._marks[-1]
        run = replace(
            self.facts,
            input_profile=self.loader.profile(),
            batch_size=self.timer.batch_size,
            marks=(*self._marks, self._totals(host_mb=latest.host_mb, allocator_mb=latest.allocator_mb)),
            compiled_shapes=tuple(self._compilations.latest_shapes) if self._compilations else (),
            cards=meter.sampler.cards if meter else (),
        )
        if not tables:
            return run
        return replace(
            run,
            epochs=tuple(self._epochs),
            steps=self.timer.table(most_rows),
            readings=meter.readings(most_rows) if meter else (),
            reading_reach_s=meter.sampler.reach_s if meter else 1,
        )

    def why_unknown(self, key: str, epoch: Epoch) -> str:
        """The reason for a NaN in History."""
        place, sampler = self.facts.placement, self._meter and self._meter.sampler
        if key == "on_gpu":
            return self.failures.get("placement", "the model has no weights")
        if key in _NVML_METRICS and sampler:
            if epoch.batches or sampler.failure:
                return sampler.why_unknown(_NVML_METRICS[key])
        elif key.startswith("gpu_"):
            if not place.gpus:
                return self.failures.get("placement", "the model is not on a GPU")
            if key == "gpu_mem_mb":
                return self.failures.get("GPU memory", "this backend's allocator gives no figures")
            return self.failures.get("NVML", f"NVML cannot read an {place.gpus[0].vendor} GPU")
        if not epoch.batches:
            return f"epoch {epoch.epoch + 1} had no step other than those that compiled"
        return self.failures.get("input wait", "the batches have no first dimension to count")

    @property
    def doubt(self) -> str:
        return self._meter.sampler.guessed if self._meter else ""

    def close(self) -> None:
        """Undo everything, and let go of the model and its data."""
        fetch, self.fetch = self.fetch, None
        self._model, self._arguments = None, {}
        self.timer.release()
        if self._meter:
            self._meter.sampler.stop()
        if fetch:
            fetch.close()

    def _fail(self, measurement: str, error: Exception) -> None:
        expected = isinstance(error, NotImplementedError)
        self.failures[measurement] = str(error) if expected else f"{type(error).__name__}: {error}"
        if measurement == "input wait":
            fetch, self.fetch = self.fetch, None
            self.note(wait_measured=False)
            if fetch:
                fetch.close()

    def _check_input(self) -> None:
        error, self.timer.input_error = self.timer.input_error, None
        if error and self.fetch:
            self._fail("input wait", error)

    def measure(self, field: str, measure: Callable[[], Any]) -> None:
        if (value := self.attempt(field, measure)) is not None:
            self.note(**{field: value})

    def _locate(self) -> None:
        before, self._located_at = self.facts.placement, self.clock()
        kept: dict[str, Any] = (
            {"step_kind": before.step_kind, "why_not": before.why_not} if self.timer.steps else {}
        )
        self.measure("placement", lambda: replace(placement.locate(self._model), **kept))

    def _after_first_step(self, logs: Any) -> None:
        if self.facts.placement.on_gpu is None and self.facts.environment.backend != "jax":
            self._locate()  # Keras 2, and Keras 3 on TensorFlow, may build the model in its first step
            self.measure("model", lambda: model_facts.describe(self._model))
            self._follow_devices()
        if kind := self.attempt("placement", lambda: placement.step_kind(self._model, logs)):
            self.note(placement=replace(self.facts.placement, step_kind=kind))

    def _follow_devices(self) -> None:
        place = self.facts.placement
        reader = self.attempt(
            "input wait", lambda: backends.for_model(self._model).pending_reader(self._model, place.devices)
        )
        self.timer.device.read_pending = reader
        cards = [gpu for gpu in place.gpus if gpu.vendor == "NVIDIA"]
        if self._meter is None and (cards or self._chosen):
            self._meter = self.attempt(
                "NVML", lambda: Meter(Sampler(cards, self._chosen, self._interval_s, self.clock))
            )

    def _count_compilations(self) -> Compilations:
        under_xla = self.facts.environment.backend == "tensorflow" and self.facts.model.jit_compile
        return Compilations(backends.for_model(self._model).compile_work, new_shapes_compile=under_xla)

    def _has_compiled(self, data: Any) -> bool:
        compilations = self._compilations
        return bool(compilations and self.attempt("compilation", lambda: compilations.happened(data)))

    def _probe_input(self) -> Any:
        backend, replicas = self.facts.environment.backend, self.facts.placement.replicas
        if self._arguments["x"] is None:
            raise NotImplementedError("the training loop is not Keras's own `fit`")
        if backend == "tensorflow":
            from keras_gpuwatch.measure.tf_fetch import TfFetch

            return TfFetch(self._model, self.timer, replicas)
        # JAX sees whole batches, however they are sharded.
        return PythonFetch(self._arguments["epoch_iterator"], self.timer, 1 if backend == "jax" else replicas)

    def _time_stages(self) -> None:
        from keras_gpuwatch.measure import tf_data

        iterator = tf_data.find_iterator(self.fetch.iterator)
        if iterator is not None and (stages := tf_data.timed(self.facts.input.stages, iterator)):
            self.note(input=replace(self.facts.input, stages=stages))
            self._next_profile = self.clock() + min(10.0, self.clock() / 4)

    def _memory_mb(self) -> tuple[float, float] | None:
        gpus = self.facts.placement.gpus
        return (
            self.attempt("GPU memory", lambda: backends.for_model(self._model).memory_mb(gpus))
            if gpus
            else None
        )

    def _totals(self, **levels: float | None) -> Totals:
        return self.timer.totals(gpus=self._meter.totals if self._meter else (), **levels)
