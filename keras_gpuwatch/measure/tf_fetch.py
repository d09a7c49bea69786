"""Timing the input on TensorFlow, where the train function pulls the batch itself.

Recent Keras does that in Python, and we time the iterator's method. Keras 2, Keras 3 up to 3.15
and any `steps_per_execution` above 1 do it inside the graph. There, some steps get a relay: a real
tf.data iterator of the same spec that pulls one batch at a time from the user's and times that.
Being of the same spec it causes no second trace, which on Keras 2 would change Dropout's random
stream; reading nothing ahead, it leaves the batches and their prefetching as they are.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context

from keras_gpuwatch.measure.backends import first_leaf
from keras_gpuwatch.measure.backends.tensorflow import deterministic
from keras_gpuwatch.measure.fit_loop import override
from keras_gpuwatch.measure.timer import Timer

_ops = tf.raw_ops
# A relayed step costs about 0.4 ms, so fast steps are sampled, on a credit counted in relayed steps.
_RELAY_COST_S = 0.0004
_FIRST_CREDIT, _MOST_CREDIT = 20, 2000
_CREDIT_PER_STEP = 1 / 31  # not a divisor of any usual worker count, so the samples go round
_ALLOWED_SHARE = 0.004


class TfFetch:
    def __init__(self, model: Any, timer: Timer, copies: int) -> None:
        self.iterator: Any = None
        self._model, self._timer, self._copies = model, timer, copies
        self._in_graph: bool | None = None
        self._relay: _Relay | None = None
        self._restore: Callable[[], None] | None = None
        self._real: Any = None
        self._credit = float(_FIRST_CREDIT)
        self._began: float | None = None
        self._typical_s = 0.0

    def begin_step(self, first: bool, last: bool) -> None:
        """Call after all callbacks have begun the batch, so that only `fit` meets the wrapper."""
        if self._in_graph:
            self._earn_credit(first)
            # The first batch of an epoch may wait for a buffer, and the last may be partial.
            if self._credit < 1 and not (first or last):
                return
            self._credit = max(0.0, self._credit - 1)
        elif self._in_graph is False and not first:
            return
        self._real = vars(self._model)["train_function"]
        vars(self._model)["train_function"] = self._once

    def end_steps(self) -> None:
        """Let go of the iterator, so that its buffers are freed when Keras drops it."""
        if self._restore:
            self._restore()
        if self._relay:
            self._relay.connect(None)
        self.iterator = self._restore = None

    def close(self) -> None:
        if vars(self._model).get("train_function") == self._once:
            vars(self._model)["train_function"] = self._real
        self.end_steps()
        self._model = self._relay = self._real = None

    def _earn_credit(self, first: bool) -> None:
        now = self._timer.clock()
        # The fit's first step compiled, and the next has none to be compared with: neither is unusual.
        seconds, self._began = 0.0 if first or self._began is None else now - self._began, now
        self._typical_s = self._typical_s or seconds
        # An unusually long step may have been a wait that no sample met, so it buys a closer look.
        excess = max(0.0, seconds - 3 * self._typical_s - 0.005)
        self._typical_s += (seconds - self._typical_s) / 20
        earned = max(_CREDIT_PER_STEP, (_ALLOWED_SHARE * seconds + excess / 2) / _RELAY_COST_S)
        self._credit = min(_MOST_CREDIT, self._credit + earned)

    def _once(self, iterator: Any) -> Any:
        real, self._real = self._real, None
        vars(self._model)["train_function"] = real
        given = self._guarded(self._prepare, iterator) or iterator
        start = self._timer.clock()
        logs = real(given)
        self._guarded(self._account, start, given is not iterator)
        return logs

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:  # raised here, it would end the fit
            self._timer.input_error = error
            return None

    def _prepare(self, iterator: Any) -> Any:
        if iterator is not self.iterator:
            self.end_steps()
            self.iterator = iterator
            if not self._in_graph:
                pull = "_next_internal" if isinstance(iterator, tf.data.Iterator) else "get_next"
                timed = {
                    name: self._timed(getattr(iterator, name)) for name in ("get_next_as_optional", pull)
                }
                self._restore = override(iterator, **timed)
        if not self._in_graph:
            return None
        if self._relay is None or not self._relay.fits(iterator):
            self._relay = _Relay(iterator)
        return self._relay.connect(iterator)

    def _account(self, start: float, relayed: bool) -> None:
        if self._in_graph is None:  # the first step went by without a call of the timed methods
            self._in_graph = True
            self._relay = _Relay(self.iterator)  # now, so that its tracing counts as warm-up
        elif relayed and self._relay:
            elapsed, returned_at = self._timer.clock() - start, time.time()
            seconds, batches, samples, last_came_at, shape = self._relay.read()
            if batches > 1:
                # The graph's loop fetches one batch while it computes another, so some of that time
                # was no wait. What followed the last fetch shows how long a batch computes.
                seconds = max(0.0, min(seconds, elapsed - batches * (returned_at - last_came_at)))
            like_batch = np.broadcast_to(0, shape)
            wait = self._timer.fetched(start, start + seconds, batches, samples * self._copies, like_batch)
            self._credit += wait / _RELAY_COST_S

    def _timed(self, pull: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            self._in_graph = False
            start = self._timer.clock()
            result = pull(*arguments, **keywords)
            self._guarded(self._pulled, start, self._timer.clock(), result)
            return result

        return timed

    def _pulled(self, start: float, end: float, result: Any) -> None:
        self._timer.fetched(start, end, 0, 0)
        if not hasattr(result, "has_value"):
            self._count(result)
            return
        # Unpacking the batch a second time would cost 50 microseconds, so see it when Keras does.
        attributes, get_value = vars(result), result.get_value

        def counted() -> Any:
            del attributes["get_value"]
            data = get_value()
            self._guarded(self._count, data)
            return data

        attributes["get_value"] = counted

    def _count(self, data: Any) -> None:
        leaf = first_leaf(data)
        if isinstance(leaf, tf.distribute.DistributedValues):
            data = leaf = leaf.values[0]
        shape: Any = getattr(leaf, "shape", ())
        self._timer.saw(1, (shape[0] or 0) * self._copies if len(shape) else 0, data)


def _source(iterator: Any) -> Any:
    """The tf.data iterator that a step pulls from first; under a strategy, the first replica's."""
    if not isinstance(iterator, tf.data.Iterator):
        iterator = iterator._iterators[0]._iterator
        iterator = getattr(iterator, "_device_iterators", [iterator])[0]
    if "CPU" not in iterator._iterator_resource.device:
        raise NotImplementedError("the batches are fetched on the GPU, inside the graph")
    return iterator


class _Relay:
    """Built once a fit, which takes 50 ms, and connected to each epoch's iterator through a variable."""

    def __init__(self, iterator: Any) -> None:
        source = _source(iterator)
        self._spec, self._deterministic = source.element_spec, deterministic()
        self._device = source._iterator_resource.device
        self._connected = None
        types, shapes = (
            structure.get_flat_tensor_types(self._spec),
            structure.get_flat_tensor_shapes(self._spec),
        )
        signature = {"output_types": types, "output_shapes": shapes}
        dense = next(
            (i for i, shape in enumerate(shapes) if types[i] != tf.variant and shape.rank != 0), None
        )
        # tf.timestamp refuses to run under op determinism.
        now = (lambda: tf.numpy_function(time.time, [], tf.float64)) if self._deterministic else tf.timestamp

        def pull(turn: Any, slot: Any, tally: Any) -> Any:
            held = _ops.ReadVariableOp(resource=slot, dtype=tf.variant)
            (handle,) = _ops.OptionalGetValue(optional=held, output_types=[tf.resource], output_shapes=[[]])
            start = now()
            with tf.control_dependencies([start]):
                batch = _ops.IteratorGetNext(iterator=handle, **signature)
            with tf.control_dependencies(batch):
                end = tf.reshape(now(), [1])
            shape = tf.cast([] if dense is None else tf.shape(batch[dense]), tf.float64)
            sums = _ops.ReadVariableOp(resource=tally, dtype=tf.float64)[:3]
            sums += tf.concat([end - start, [1.0], shape, [0.0]], 0)[:3]
            _ops.AssignVariableOp(resource=tally, value=tf.concat([sums, end, shape], 0))
            return batch

        # No autotuning or rewriting: either could make the relay read ahead.
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        handle_spec = tf.TensorSpec([], tf.resource)
        with tf.device(self._device):
            # Bare handles, since under a strategy's scope a tf.Variable would be mirrored.
            self._slot = _ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=context.anonymous_name())
            self._tally = _ops.VarHandleOp(
                dtype=tf.float64, shape=[None], shared_name=context.anonymous_name()
            )
            _ops.AssignVariableOp(resource=self._tally, value=tf.zeros([4], tf.float64))
            self._pull = tf.function(pull, autograph=False).get_concrete_function(
                tf.TensorSpec([], tf.int64), handle_spec, handle_spec
            )
            self._pull.add_to_graph()
            dataset = _ops.MapDataset(
                input_dataset=tf.data.Dataset.range(2**62)._variant_tensor,
                other_arguments=[self._slot, self._tally],
                f=self._pull,
                use_inter_op_parallelism=False,
                preserve_cardinality=False,  # so that the end of the user's data is the end of ours
                **signature,
            )
            settings = options._to_proto().SerializeToString()
            dataset = _ops.OptionsDataset(input_dataset=dataset, serialized_options=settings, **signature)
            self._handle = _ops.AnonymousIteratorV3(**signature)
            _ops.MakeIterator(dataset=dataset, iterator=self._handle)
        self._read = [0.0, 0.0, 0.0]

    def fits(self, iterator: Any) -> bool:
        same_spec = self._connected is not None or _source(iterator).element_spec == self._spec
        return same_spec and deterministic() == self._deterministic

    def connect(self, iterator: Any) -> Any:
        """Returns what to hand the train function in place of `iterator`."""
        if (iterator is None) == (self._connected is None):
            return self._connected
        handle = iterator and _source(iterator)._iterator_resource
        with tf.device(self._device):
            held = _ops.OptionalNone() if iterator is None else _ops.OptionalFromValue(components=[handle])
            _ops.AssignVariableOp(resource=self._slot, value=held)
        self._connected = None
        if iterator is not None:
            parts = tf.nest.flatten(iterator, expand_composites=True)
            parts = [self._handle if part is handle else part for part in parts]
            self._connected = tf.nest.pack_sequence_as(iterator, parts, expand_composites=True)
        return self._connected

    def read(self) -> tuple[float, int, float, float, list[int]]:
        """Seconds, batches and samples since the last call; when the latest batch came, and its shape."""
        tally = _ops.ReadVariableOp(resource=self._tally, dtype=tf.float64).numpy().tolist()
        seconds, batches, samples = (now - before for now, before in zip(tally, self._read, strict=False))
        self._read = tally[:3]
        return seconds, int(batches), samples, tally[3], [int(size) for size in tally[4:]]
