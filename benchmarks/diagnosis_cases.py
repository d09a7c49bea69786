"""Training runs with planted faults, and healthy ones that look guilty.

Each case takes `change`, the settings read from the printed advice, and gives a model and the
arguments of its fit. Sleeps stand for storage; all other work is real.
"""

import itertools
import tempfile
import time
from functools import partial

import numpy as np
import workloads as w

keras, L = w.keras, w.layers
TF, JAX, TORCH = "tensorflow", "jax", "torch"
ALL = (TF, JAX, TORCH)
CASES = []  # name, backends, expected first cause or None, function


def case(expected, *backends):
    def add(function):
        CASES.append((function.__name__, backends, expected, function))
        return function

    return add


def workers(change):
    return {key: change[key] for key in ("workers", "use_multiprocessing", "max_queue_size") if key in change}


def heavy_arrays(batches=25):
    x, y = w.arrays(512 * batches)
    return {"x": x, "y": y, "batch_size": 512}


def rebatched(situation, change):
    model, fitting = situation
    return model, {**fitting, "batch_size": change.get("batch_size", fitting["batch_size"])}


@case("small-batch", *ALL)
def batch_size_one(change):
    return rebatched(w.batch_size_one(600), change)


@case("small-batch", TF, JAX)
def small_tabular(change):
    return rebatched(w.small_tabular(), change)


@case("small-batch", TF)
def tiny_conv_lstm(change):
    return rebatched(w.conv_lstm(rows=480, shape=(40, 5, 1, 10, 1)), change)


@case("small-batch", TF)
def small_batches_in_tf_data(change):
    return w.dense(width=64), {"x": w.tf_dataset(4096 // change.get("batch", 4), change.get("batch", 4))}


@case("repeated-data", TF, JAX)
def augmenting_generator(change):
    return w.augmenting_generator(steps_per_epoch=change.get("steps_per_epoch", 48))


@case("input-bound", *ALL)
def slow_generator(change):
    if "workers" in change:
        return w.busy(), {"x": w.Batches(25, 512, 0.04, **workers(change))}
    return w.busy(), {"x": w.generator(512, 0.04), "steps_per_epoch": 25}


@case("input-bound", TF, TORCH)
def slow_pydataset(change):
    return w.busy(), {"x": w.Batches(30, 512, 0.03, **workers(change))}


@case("input-bound", JAX)
def too_few_workers(change):
    return w.busy(), {"x": w.Batches(40, 512, 0.06, **{"workers": 2, **workers(change)})}


@case("input-bound", TF)
def pydataset_holding_the_gil(change):
    return w.dense(), {"x": w.Batches(30, 32, 0.03, w.spin, **workers(change))}


@case("input-bound", TORCH)
def data_loader_without_workers(change):
    settings = {key: change[key] for key in ("num_workers", "persistent_workers") if key in change}
    return w.busy(), {"x": w.data_loader(30, 512, 0.03, **settings)}


@case("input-bound", TF, JAX)
def serial_python_map(change):
    return w.dense(), {
        "x": w.tf_dataset(40, delay=0.025, num_parallel_calls=change.get("num_parallel_calls"))
    }


def elements(count):
    import tensorflow as tf

    return tf, tf.data.Dataset.from_tensor_slices(w.arrays(count))


@case("input-bound", TF)
def map_on_each_element(change):
    tf, dataset = elements(512 * 15)

    def scale(x, y):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape), y

    return w.dense(), {
        "x": dataset.batch(512).map(scale) if "batch first" in change else dataset.map(scale).batch(512)
    }


@case("input-bound", TF, JAX)
def decoding_on_every_core(change):
    tf, dataset = elements(32 * 25)
    jpeg = tf.io.encode_jpeg(np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype="uint8"))

    def decode(x, y):
        return x + tf.cast(
            tf.io.decode_jpeg(jpeg + tf.strings.substr("", 0 * y, y))[0, 0, 0], tf.float32
        ) / 255, y

    dataset = dataset.map(decode, num_parallel_calls=tf.data.AUTOTUNE)
    return w.dense(), {"x": (dataset.cache() if ".cache()" in change else dataset).batch(32)}


@case("input-bound", TF)
def prefetch_turned_off(change):
    tf, _ = elements(1)
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = w.tf_dataset(30, 1024, 0.015).with_options(options)
    return w.busy(), {"x": dataset.prefetch(2) if "prefetch" in change else dataset}


class SlowLater(w.Batches):
    def on_epoch_end(self):
        self.delay = 0.04 if time.monotonic() > self.__dict__.setdefault("turn", time.monotonic() + 6) else 0


@case("input-bound", JAX)
def storage_slows_late(change):
    return w.busy(), {"x": SlowLater(60, 512, **workers(change)), "epochs": 1000, "seconds": 12}


@case("eager-mode", TF, JAX)
def eager(change):
    return w.dense(width=64, depth=3, run_eagerly="run_eagerly=False" not in change), {
        "x": w.Batches(25, 256)
    }


@case("recompiling", TF, JAX)
def changing_lengths(change):
    def batches():
        for length in itertools.count(5):
            yield np.ones((64, 60 if "Pad" in change else length, 8), "float32"), np.zeros(64, "int32")

    stack = [keras.Input((None, 8)), L.Dense(64), L.GlobalAveragePooling1D(), L.Dense(3, "softmax")]
    return w.compiled(stack, jit_compile="jit_compile=False" not in change), {
        "x": batches(),
        "steps_per_epoch": 8,
    }


@case("precision", TF, TORCH)
def float64(change):
    dtype = "float32" if "set_floatx" in change else "float64"
    stack = [
        keras.Input((8,), dtype=dtype),
        *(L.Dense(512, "relu", dtype=dtype) for _ in range(3)),
        L.Dense(3, "softmax", dtype=dtype),
    ]
    return w.compiled(stack), heavy_arrays()


class Uploader(keras.callbacks.Callback):
    def __init__(self, change, start=0):
        super().__init__()
        self.every, self.start = change.get("batch %", 1), time.monotonic() + start

    def on_train_batch_end(self, batch, logs=None):
        if batch % self.every == 0 and time.monotonic() > self.start:
            time.sleep(0.02)


@case("slow-callback", *ALL)
def callback_at_each_batch(change):
    return w.busy(), {**heavy_arrays(), "callbacks": [Uploader(change)]}


@case("slow-callback", TORCH)
def callback_slows_late(change):
    return w.busy(), {**heavy_arrays(), "callbacks": [Uploader(change, 6)], "epochs": 1000, "seconds": 12}


@case("slow-callback", TF, JAX)
def checkpoints_every_few_batches(change):
    saving = keras.callbacks.ModelCheckpoint(
        f"{tempfile.mkdtemp()}/m.keras", save_freq=change.get("save_freq", 2)
    )
    return w.busy(), {**heavy_arrays(), "callbacks": [saving]}


@case("slow-validation", JAX, TORCH)
def large_validation(change):
    often = {"validation_freq": change.get("validation_freq", 1)}
    return w.busy(), {**heavy_arrays(8), "validation_data": w.arrays(512 * 70), "epochs": 11, **often}


@case("input-bound", TORCH)
def slow_loader_and_a_lesser_callback(change):
    return w.busy(), {"x": w.Batches(15, 512, 0.06, **workers(change)), "callbacks": [Uploader({})]}


@case("slow-callback", JAX)
def slow_callback_and_a_lesser_validation(change):
    return w.busy(), {
        **heavy_arrays(),
        "validation_data": w.arrays(512 * 80),
        "callbacks": [Uploader(change)] * 2,
    }


@case(None, *ALL)
def arrays_with_validation(change):
    return w.busy(), {**heavy_arrays(40), "validation_split": 0.2, "verbose": 1}


@case(None, TF, JAX)
def overlapped_generator(change):
    return w.busy(), {"x": w.generator(2048, 0.01), "steps_per_epoch": 25}


@case(None, TF, TORCH)
def no_prefetch_call(change):
    return w.busy(), {"x": w.tf_dataset(25, 2048, 0.01)}


@case(None, *ALL)
def slow_loader_with_enough_workers(change):
    return w.busy(), {"x": w.Batches(50, 1024, 0.03, workers=6)}


@case(None, JAX)
def long_first_compile(change):
    return w.dense(width=256, depth=24, optimizer="adam"), heavy_arrays(12)


@case(None, JAX)
def a_few_bucket_lengths(change):
    batches = (
        (np.ones((256, length, 64), "float32"), np.zeros(256, "int32"))
        for length in itertools.cycle([24, 32, 40, 48])
    )
    stack = [keras.Input((None, 64)), L.Dense(512, "relu"), L.GlobalAveragePooling1D(), L.Dense(3, "softmax")]
    return w.compiled(stack), {"x": batches, "steps_per_epoch": 30}


@case(None, TF, TORCH)
def cnn_at_batch_32(change):
    stack = [keras.Input((32, 32, 3)), L.Conv2D(32, 3), L.Conv2D(32, 3), L.Flatten(), L.Dense(3, "softmax")]
    stop = partial(keras.callbacks.EarlyStopping, "loss", patience=9)
    return w.compiled(stack), {
        "x": np.ones((960, 32, 32, 3), "float32"),
        "y": np.zeros(960),
        "callbacks": [stop()],
    }
