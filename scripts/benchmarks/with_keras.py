"""Keras 3 on JAX: `fit` on arrays in memory."""

import sys
from typing import Any

import numpy as np
from heat import Heat, arrays_by_stretch, jax_peak_bytes, speeds
from processes import clock

sys.modules["tensorflow"] = None  # If it is installed, Keras spends seconds on importing it.

import keras  # noqa: E402
from keras import layers  # noqa: E402

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


class _Timer(keras.callbacks.Callback):
    """Has no hook for batches, which would make Keras wait for each."""

    def __init__(self) -> None:
        super().__init__()
        self.spans: list[tuple[float, float]] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._began = clock()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the device.
        self.spans.append((self._began, clock()))


def train(heat: Heat, steps_per_execution: int) -> dict[str, Any]:
    keras.config.set_dtype_policy(_POLICIES[heat["precision"]])
    config, timer, parts = heat["config"], _Timer(), arrays_by_stretch(heat)
    batch_size = config["training"]["batch_size"]
    model = _build(config["model"], *parts[0])
    model.compile(
        keras.optimizers.Adam(config["optimizer"]["learning_rate"]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=steps_per_execution,
        jit_compile=True,
    )
    for inputs, labels in parts:
        model.fit(inputs, labels, batch_size, shuffle=False, verbose=0, callbacks=[timer])
    seconds = [end - began for began, end in timer.spans[1:]]
    return speeds(heat["stretch"] * batch_size, seconds) | {"peak_bytes": jax_peak_bytes()}


def _build(settings: dict[str, Any], inputs: np.ndarray, labels: np.ndarray) -> keras.Model:
    (width,) = settings["hidden"]
    stack = [keras.Input(inputs.shape[1:], dtype=inputs.dtype.name)]
    if settings["name"] == "lstm":
        stack += [
            layers.Embedding(settings["vocabulary"], settings["embedding"]),
            layers.LSTM(width),
        ]
    else:
        stack += [layers.Rescaling(1 / 255), layers.Reshape((*inputs.shape[1:3], 1))]
        for channels in settings["channels"] or ():
            stack += [layers.Conv2D(channels, 3, padding="same"), layers.MaxPool2D(), layers.ReLU()]
        stack += [layers.Flatten(), layers.Dense(width, activation="relu")]
    return keras.Sequential([*stack, layers.Dense(int(labels.max()) + 1)])
