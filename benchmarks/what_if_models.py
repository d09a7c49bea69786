"""The models of the what_if benchmark. Each returns an uncompiled model, its compile and its fit arguments.

The data is random, and sized so that an epoch takes a second or two on a CPU.
"""

import time

import keras
import numpy as np
from keras import layers
from scipy import ndimage

rng = np.random.default_rng(0)
CLASSIFY = {"optimizer": "adam", "loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}


def batch_of_one(batch_size=1):
    hidden = [layers.Dense(101, "tanh") for _ in range(4)]
    model = keras.Sequential([keras.Input((101,)), *hidden, layers.Dense(3, "softmax")])
    data = {"x": rng.random((1500, 101)), "y": rng.integers(3, size=1500), "batch_size": batch_size}
    return model, CLASSIFY | {"optimizer": "sgd"}, data


def augmenting_generator(batch_size=32):
    images = rng.random((256, 64, 64, 3), dtype="float32")

    def augment(image):
        shear, zoom = rng.uniform(-0.2, 0.2), rng.uniform(0.8, 1.2)
        matrix = [[zoom, shear], [0, zoom]]
        image = np.stack([ndimage.affine_transform(image[..., c], matrix) for c in range(3)], axis=-1)
        return image[:, ::-1] if rng.random() < 0.5 else image

    def batches():
        while True:
            chosen = rng.integers(len(images), size=batch_size)
            yield np.stack([augment(images[i]) for i in chosen]), chosen % 2

    blocks = [
        layer for _ in range(2) for layer in (layers.Conv2D(32, 3, activation="relu"), layers.MaxPool2D())
    ]
    head = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((64, 64, 3)), *blocks, *head])
    return model, CLASSIFY, {"x": batches(), "steps_per_epoch": 512 // batch_size}


def conv_lstm(batch_size=15):
    """Ten frames of 5x7x20, where the report had forty of 5x7x100."""
    model = keras.Sequential(
        [
            keras.Input((10, 5, 7, 20, 1)),
            layers.TimeDistributed(layers.TimeDistributed(layers.Conv2D(1, (1, 20)))),
            layers.Reshape((10, 5, 7, 1)),
            layers.ConvLSTM2D(4, 3, padding="same", return_sequences=True),
            layers.ConvLSTM2D(1, 3, padding="same"),
        ]
    )
    x, y = rng.random((480, 10, 5, 7, 20, 1), dtype="float32"), rng.random((480, 5, 7, 1), dtype="float32")
    return model, {"optimizer": "adam", "loss": "mse"}, {"x": x, "y": y, "batch_size": batch_size}


def small_dense(batch_size=64):
    widths = (64, 128, 128, 128, 64, 64)
    hidden = [layer for n in widths for layer in (layers.Dense(n, "relu"), layers.BatchNormalization())]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    data = {"x": rng.random((10_000, 4)), "y": rng.random(10_000), "batch_size": batch_size}
    return model, {"optimizer": "adam", "loss": "mse"}, data | {"validation_split": 0.2}


def mobilenet(batch_size=16):
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=10)
    x, y = rng.random((256, 32, 32, 3), dtype="float32"), rng.integers(10, size=256)
    return model, CLASSIFY, {"x": x, "y": y, "batch_size": batch_size}


def lstm(batch_size=32):
    stack = [layers.Embedding(2000, 32), layers.LSTM(64), layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((50,), dtype="int32"), *stack])
    x, y = rng.integers(2000, size=(2048, 50)), rng.integers(2, size=2048)
    return model, CLASSIFY, {"x": x, "y": y, "batch_size": batch_size}


class Transformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.attend = layers.Embedding(2000, 64), layers.MultiHeadAttention(4, 16, dropout=0.1)
        self.widen, self.narrow = layers.Dense(128, "gelu"), layers.Dense(64)
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.classify = layers.Dense(2, "softmax")

    def call(self, tokens):
        x = self.embed(tokens)
        x = self.norms[0](x + self.attend(x, x))
        x = self.norms[1](x + self.narrow(self.widen(x)))
        return self.classify(keras.ops.mean(x, axis=1))


def transformer(batch_size=16):
    x, y = rng.integers(2000, size=(2048, 32)), rng.integers(2, size=2048)
    return Transformer(), CLASSIFY, {"x": x, "y": y, "batch_size": batch_size}


def embeddings(batch_size=32):
    import tensorflow as tf

    columns = {f"category_{i}": rng.integers(1000, size=10_000) for i in range(4)}
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in columns}
    embedded = [layers.Embedding(1000, 16)(column) for column in inputs.values()]
    columns["numbers"], inputs["numbers"] = rng.random((10_000, 8)), keras.Input((8,), name="numbers")
    x = layers.Dense(64, "relu")(layers.Concatenate()([*embedded, inputs["numbers"]]))
    dataset = tf.data.Dataset.from_tensor_slices((columns, rng.integers(2, size=10_000)))
    model = keras.Model(inputs, layers.Dense(2, "softmax")(x))
    return model, CLASSIFY, {"x": dataset.shuffle(1000, seed=0).batch(batch_size), "shuffle": False}


class SlowStorage(keras.utils.PyDataset):
    """Half a millisecond of waiting for each sample."""

    def __init__(self, batch_size):
        super().__init__()
        self.batch_size, self.x = batch_size, rng.random((2048, 256), dtype="float32")

    def __len__(self):
        return len(self.x) // self.batch_size

    def __getitem__(self, index):
        time.sleep(0.0005 * self.batch_size)
        x = self.x[index * self.batch_size : (index + 1) * self.batch_size]
        return x, (x[:, 0] > 0.5).astype("int32")


def slow_storage(batch_size=32):
    model = keras.Sequential([keras.Input((256,)), layers.Dense(256, "relu"), layers.Dense(2, "softmax")])
    return model, CLASSIFY, {"x": SlowStorage(batch_size)}


MODELS = {
    make.__name__: make
    for make in (
        batch_of_one,
        augmenting_generator,
        conv_lstm,
        small_dense,
        mobilenet,
        lstm,
        transformer,
        embeddings,
        slow_storage,
    )
}
