"""Survey the user's input once, then offer it to each trial in the form that the trial needs."""

import copy
import itertools
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from importlib import import_module
from typing import Any

import numpy as np

from keras_gpuwatch.trials import tf_data
from keras_gpuwatch.trials.framework import Framework
from keras_gpuwatch.trials.result import Changes
from keras_gpuwatch.trials.state import is_a

# Enough to average a generator's pace and to see shapes vary, and few enough to hold in memory.
BATCHES_HELD = 8


@dataclass(frozen=True)
class Source:
    """The input, and what reading it alone showed."""

    kind: str
    arguments: dict[str, Any]  # For `fit`, with `x` and `y`.
    batches: tuple[Any, ...] = ()
    batch_size: int = 0
    samples_per_epoch: int | None = None
    seconds_per_batch: float = 0.0
    cpu_seconds_per_batch: float = 0.0
    workers: int = 0
    is_prefetched: bool = False
    notes: tuple[str, ...] = ()


def kind_of(x: Any) -> str:
    if is_a(x, "tensorflow", "DatasetV2"):
        return "tf.data"
    if is_a(x, "torch", "DataLoader"):
        return "DataLoader"
    if is_a(x, "keras", "PyDataset") or is_a(x, ("keras", "tf_keras"), "Sequence"):
        return "PyDataset"
    if isinstance(x, Iterator):
        return "generator"
    return "arrays" if isinstance(x, (list, tuple, dict)) or hasattr(x, "shape") else "unknown"


def survey(keras: Framework, arguments: dict[str, Any], seconds: float, cache_deadline: float) -> Source:
    """Read the input with no model, for about this long."""
    x = arguments["x"]
    workers = arguments.get("workers", getattr(x, "num_workers", getattr(x, "_workers", 1)))
    source = Source(kind_of(x), arguments, workers=workers)
    if source.kind == "tf.data":
        dataset, notes = tf_data.for_trials(x, cache_deadline)
        source = replace(source, arguments={**arguments, "x": dataset}, notes=tuple(notes))
        source = replace(source, is_prefetched=tf_data.is_prefetched(x))
    elif source.kind == "arrays":
        rows = int(keras.flatten(x)[0].shape[0] * (1 - (arguments.get("validation_split") or 0)))
        steps = arguments.get("steps_per_epoch")
        size = min(rows, arguments.get("batch_size") or (-(-rows // steps) if steps else 32))  # As in Keras
        source = replace(source, arguments={**arguments, "batch_size": size}, samples_per_epoch=rows)
    one_shot = source.kind == "generator"
    batches: list[Any] = []
    sizes, clocks, ended = [], [(time.perf_counter(), time.thread_time())], False
    with nullcontext(arguments) if one_shot else feed(keras, source, {}) as fed:
        stream, length = (x, None) if one_shot else _as_fit_reads_it(keras, fed)
        for batch in stream:
            clocks.append((time.perf_counter(), time.thread_time()))
            sizes.append(int(keras.flatten(batch)[0].shape[0]))
            if len(batches) < BATCHES_HELD:
                batches.append(copy.deepcopy(batch) if one_shot else batch)  # Generators may reuse a buffer.
            out_of_time = len(sizes) > 2 * max(1, workers) and clocks[-1][0] - clocks[1][0] > seconds
            if out_of_time or (one_shot and len(sizes) == BATCHES_HELD):
                break
        else:
            ended = True
    if not batches:
        raise ValueError("it has no batches")
    batch_size = round(statistics.mean(sizes[:-1] or sizes))  # The last batch of an epoch may be short.
    samples = source.samples_per_epoch or (sum(sizes) if ended else length and length * batch_size)
    if steps := arguments.get("steps_per_epoch"):
        samples = min(steps * batch_size, samples or sys.maxsize)
    timed = clocks[1:] if len(clocks) > 2 else clocks  # The first batch also pays for starting up.
    wall, cpu = np.diff(timed, axis=0).mean(axis=0).tolist()
    return replace(
        source,
        batches=tuple(batches[:-1] if sizes[len(batches) - 1] < batch_size and ended else batches),
        batch_size=batch_size,
        samples_per_epoch=samples,
        seconds_per_batch=wall,
        cpu_seconds_per_batch=min(cpu, wall),
    )


def _as_fit_reads_it(keras: Framework, arguments: dict[str, Any]) -> tuple[Any, int | None]:
    """The batches from Keras's own adapter, which also checks the arguments, and their number."""
    names = ("x", "y", "batch_size", "shuffle")
    given = {name: arguments[name] for name in names if name in arguments}
    weights, steps = arguments.get("sample_weight"), arguments.get("steps_per_epoch")
    if keras.is_version_2:
        adapters = import_module(f"{keras.package}.src.engine.data_adapter")
        given |= {name: arguments[name] for name in ("workers", "use_multiprocessing") if name in arguments}
        adapter = adapters.select_data_adapter(given["x"], given["y"])
        adapter = adapter(**given, sample_weights=weights, steps=steps)
        return adapter.get_dataset(), adapter.get_size()
    adapter = import_module("keras.src.trainers.data_adapters").get_data_adapter(
        **given, sample_weight=weights, steps_per_epoch=steps, class_weight=arguments.get("class_weight")
    )
    readers = {"tensorflow": "get_tf_dataset", "jax": "get_jax_iterator", "torch": "get_torch_dataloader"}
    return getattr(adapter, readers[keras.backend])(), adapter.num_batches


def why_not_rebatch(keras: Framework, source: Source) -> str | None:
    x = source.arguments["x"]
    if source.kind == "arrays":
        return None
    if source.kind == "DataLoader":
        return None if x.batch_size else "the DataLoader makes its batches in its own way"
    leaves = [keras.flatten(batch) for batch in source.batches]
    if any(is_a(leaf, "tensorflow", "CompositeTensor") or hasattr(leaf, "nnz") for leaf in leaves[0]):
        return "sparse and ragged batches cannot be joined"
    if len({tuple(tuple(np.shape(leaf)[1:]) for leaf in batch) for batch in leaves}) > 1:
        return "the batches differ in shape, so joining them would change their padding"
    if len({tuple(np.shape(leaf)[:1]) for leaf in leaves[0]}) > 1:
        return "the arrays of a batch differ in length"
    return None


def steps_per_epoch(source: Source, batch_size: int) -> int | None:
    """The value of that argument which covers the same samples, where the user passes it."""
    steps = source.arguments.get("steps_per_epoch")
    return max(1, steps * source.batch_size // batch_size) if steps else None


@contextmanager
def feed(keras: Framework, source: Source, changes: Changes) -> Iterator[dict[str, Any]]:
    """The arguments of `fit` with these changes. No reader is left running afterwards."""
    arguments, cleanup = dict(source.arguments), ExitStack()
    x, batch_size = arguments["x"], changes.get("batch_size")
    joined = batch_size // source.batch_size if batch_size else 1
    if batch_size:
        arguments["steps_per_epoch"] = steps_per_epoch(source, batch_size)
    if "input" in changes:
        arguments = {"x": _replay(keras, source.batches), "shuffle": False}
        if source.samples_per_epoch:
            arguments["steps_per_epoch"] = -(-source.samples_per_epoch // source.batch_size)
        elif keras.is_version_2:
            arguments["steps_per_epoch"] = 10**9  # It refuses an endless dataset without.
    elif source.kind == "arrays":
        arguments["batch_size"] = batch_size or arguments.get("batch_size")
    elif source.kind == "tf.data":
        if batch_size:
            fixed = keras.flatten(x.element_spec)[0].shape[:1].is_fully_defined()
            x = x.rebatch(batch_size, drop_remainder=fixed)
        arguments["x"] = x.prefetch(sys.modules["tensorflow"].data.AUTOTUNE) if "prefetch" in changes else x
    elif source.kind == "DataLoader":
        arguments["x"] = _loader(x, batch_size, changes.get("workers"), cleanup)
    elif source.kind == "generator":
        arguments["x"] = _imitation(keras, source, joined)
    else:
        arguments["x"] = _view(keras, x, joined, changes.get("workers", source.workers))
        cleanup.callback(arguments["x"].close)
        if keras.is_version_2 and "workers" in changes:
            arguments["workers"] = changes["workers"]
    with cleanup:
        yield arguments


def _replay(keras: Framework, batches: tuple[Any, ...]) -> Any:
    """The cheapest endless input that the backend takes."""
    if keras.backend != "tensorflow":
        return (tuple(b) if isinstance(b, (list, tuple)) else (b,) for b in itertools.cycle(batches))
    dataset = sys.modules["tensorflow"].data.Dataset
    tensors = [dataset.from_tensors(_without_lists(batch)) for batch in batches]
    return reduce(dataset.concatenate, tensors).cache().repeat()


def _without_lists(batch: Any) -> Any:
    """tf.data would stack the items of a list."""
    return tuple(map(_without_lists, batch)) if isinstance(batch, (list, tuple)) else batch


def _imitation(keras: Framework, source: Source, joined: int) -> Iterator[Any]:
    """A generator's first batches again and again, each as costly in CPU time and waiting as it was."""
    batches, work, wait = itertools.cycle(source.batches), 0.0, 0.0
    while True:
        # Both are kept as debts, because clocks and sleeps are coarser than a fast generator.
        work += joined * source.cpu_seconds_per_batch
        wait += joined * (source.seconds_per_batch - source.cpu_seconds_per_batch)
        start = time.thread_time()
        batch = _join(keras, list(itertools.islice(batches, joined)))
        while time.thread_time() - start < work:
            pass
        work -= time.thread_time() - start
        if wait > 0:
            start = time.perf_counter()
            time.sleep(wait)
            wait -= time.perf_counter() - start
        yield batch


def _join(keras: Framework, batches: list[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    return keras.map_structure(lambda *parts: None if parts[0] is None else np.concatenate(parts), *batches)


def _loader(loader: Any, batch_size: int | None, workers: int | None, cleanup: ExitStack) -> Any:
    loader = copy.copy(loader)
    settings = vars(loader)  # A DataLoader refuses most assignments.

    def start_reading() -> Any:
        iterator = type(loader)._get_iterator(loader)
        if loader.num_workers:  # Left to the garbage collector, each worker takes five seconds to stop.
            cleanup.callback(iterator._shutdown_workers)
        return iterator

    settings.update(_iterator=None, _get_iterator=start_reading)
    if batch_size:
        sampler = type(loader.batch_sampler)(loader.sampler, batch_size, loader.drop_last)
        settings.update(batch_size=batch_size, batch_sampler=sampler)
    if workers:
        settings.update(num_workers=workers, prefetch_factor=loader.prefetch_factor or 2)
    return loader


def _view(keras: Framework, dataset: Any, joined: int, workers: int) -> Any:
    return type("View", (_View, keras.module.utils.Sequence), {})(keras, dataset, joined, workers)


class _View:
    """A PyDataset with other workers or larger batches. Its epoch hooks, which reshuffle, are not run."""

    def __init__(self, keras: Framework, dataset: Any, joined: int, workers: int) -> None:
        self._keras, self._dataset, self._joined = keras, dataset, joined
        self._workers = workers
        self._use_multiprocessing = getattr(dataset, "_use_multiprocessing", False)
        self._max_queue_size = getattr(dataset, "_max_queue_size", 10)
        self._length = dataset.num_batches if hasattr(type(dataset), "num_batches") else len(dataset)
        self._reading: list[int] = []
        self._closed = False
        self._last = None

    @property
    def num_batches(self) -> int | None:
        return None if self._length is None else len(self)

    def __len__(self) -> int:
        return int(-(-self._length // self._joined))

    def __getitem__(self, index: int) -> Any:
        self._reading.append(index)
        try:
            if not self._closed:
                stop = min((index + 1) * self._joined, self._length or sys.maxsize)
                batch = _join(self._keras, [self._dataset[i] for i in range(index * self._joined, stop)])
                self._last = batch
                return batch
            return self._last
        finally:
            self._reading.remove(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return _view, (self._keras, self._dataset, self._joined, self._workers)

    def close(self) -> None:
        """Keras leaves its workers running when `fit` stops within an epoch."""
        self._closed = True
        for thread in threading.enumerate():
            enqueuer = getattr(getattr(thread, "_target", None), "__self__", None)
            if any(getattr(enqueuer, name, None) is self for name in ("py_dataset", "sequence")):
                enqueuer.stop()  # type: ignore[union-attr]
        while self._reading:
            time.sleep(0.001)
