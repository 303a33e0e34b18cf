"""The arithmetic that training needs, by formula: no padding, filler or recomputation is counted.

A matrix of n weights costs 2n a use going forward, 2n to pass the gradient back, and 2n more for
its own gradient if it trains.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxtrain.data.dataset import Dataset
from jaxtrain.loading.model import Model
from jaxtrain.models.pure_model import Mode
from jaxtrain.tasks.task import Task

_SAMPLE = 10_000
_OUTPUT_MATRICES = "head/embedding", "decoder/tokens/embedding", "backbone/stem/tokens/embedding"


def flops_per_example(model: Model, task: Task, dataset: Dataset) -> float:
    if task.has_encoder:
        return _encoder_decoder_flops(model, dataset.select(np.arange(min(len(dataset), _SAMPLE))))
    if dataset.is_text and task.traits.reads_at:
        return _text_flops(model, task, dataset.select(np.arange(min(len(dataset), _SAMPLE))))
    if dataset.is_audio:
        head = [p for p, like in model.params.items() if p.startswith("head/") and like.ndim == 2]
        return audio_encoder_flops(model) + sum(_matrix_flops(model, path) for path in head)

    def loss(params: Any, rest: Any, batch: Any) -> Any:
        return task.loss(model.module(rest | params, Mode()), batch)[0]

    rest, two_rows = model.frozen | model.changing_buffers, task.batches(dataset).two_rows()
    try:
        return _products(jax.make_jaxpr(jax.grad(loss))(model.trainable, rest, two_rows).jaxpr) / 2
    except Exception:
        if not (model.source.settings.factory or task.user_loss):
            raise
        return 0  # A user's code may need whole batches, and a figure must not end the run.


def _text_flops(model: Model, task: Task, dataset: Dataset) -> float:
    params, trains = model.params, model.trainable
    lengths = np.array([dataset.ragged(name).lengths() for name in dataset.streams], np.float64)
    tokens, reads = lengths.sum(axis=0).mean(), task.outputs_per_example(dataset)
    queries = sorted(path for path in params if path.endswith("/query/kernel"))
    last = f"backbone/blocks/layers/{len(queries) - 1}/"
    is_short = task.outputs_at == "example" and not task.traits.pools_all

    total = 0.0
    for path, like in params.items():
        if like.ndim == 2 and not path.endswith("embedding"):
            everywhere = (
                not (is_short and path.startswith(last)) or "/key/" in path or "/value/" in path
            )
            uses = tokens if path.startswith("backbone/") and everywhere else reads
            total += uses * _matrix_flops(model, path)
    if task.scores_vocabulary:
        path = next(path for path in _OUTPUT_MATRICES if path in params)
        total += 2 * params[path].size * reads * (2 + (path in trains))
    seen = 0.5 if task.traits.reads_at == "last" else 1
    for path in queries:  # Scores and their weighted sum: 4 a pair of tokens and a channel.
        beyond = (lengths - (model.windows[path.removesuffix("/query/kernel")] or np.inf)).clip(0)
        pairs = seen * (lengths**2 - beyond**2).sum(axis=0).mean()
        attended = tokens if is_short and path.startswith(last) else pairs
        total += 4 * params[path].shape[1] * attended * (2 * _passes(model) - 1)
    return total


def audio_encoder_flops(model: Model) -> float:
    """A clip of any length fills every position. The spectrogram is not the model's arithmetic."""
    params = {path: like for path, like in model.params.items() if path.startswith("backbone/")}
    positions, total = params["backbone/stem/positions/embedding"].shape[0], 0.0
    stem_trains = any(path.startswith("backbone/stem/") for path in model.trainable)
    for path, like in params.items():
        if path == "backbone/stem/first/kernel":  # It has a frame each, and nothing before it.
            total += 2 * like.size * 2 * positions * (1 + (path in model.trainable))
        elif path == "backbone/stem/second/kernel":
            total += 2 * like.size * positions * (1 + stem_trains + (path in model.trainable))
        elif like.ndim == 2 and not path.endswith("embedding"):
            total += positions * _matrix_flops(model, path)
        if path.endswith("/query/kernel"):
            total += 4 * like.shape[1] * positions**2 * (2 * _passes(model) - 1)
    return total


def _encoder_decoder_flops(model: Model, dataset: Dataset) -> float:
    params, written = model.params, dataset.ragged("targets").lengths() - 1.0
    if dataset.is_audio:
        total, read = audio_encoder_flops(model), np.array([model.tokens_each(dataset)], np.float64)
    else:
        total, read = 0.0, dataset.lengths().astype(np.float64)
    for path, like in params.items():
        side = path.partition("/")[0]
        if "/blocks/" not in path or like.ndim != 2 or (dataset.is_audio and side == "backbone"):
            continue
        is_cross, passes = "/cross_attention/" in path, _passes(model) if side == "backbone" else 2
        asking = read if side == "backbone" else written
        if is_cross and ("/key/" in path or "/value/" in path):
            total += read.mean() * _matrix_flops(model, path)
        else:
            total += 2 * like.size * asking.mean() * (passes + (path in model.trainable))
        if path.endswith("/query/kernel"):
            pairs = asking * (read if is_cross or side == "backbone" else written / 2)
            total += 4 * like.shape[1] * pairs.mean() * (2 * passes - 1)
    output = next(path for path in _OUTPUT_MATRICES if path in params)
    return total + 2 * params[output].size * written.mean() * (2 + (output in model.trainable))


def _passes(model: Model) -> int:
    return 2 if any(path.startswith("backbone/") for path in model.trainable) else 1


def _matrix_flops(model: Model, path: str) -> float:
    """For one use."""
    return 2 * model.params[path].size * (_passes(model) + (path in model.trainable))


def _products(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right, out = (v.aval.shape for v in (*equation.invars, equation.outvars[0]))
            if name == "dot_general":
                summed = math.prod(left[axis] for axis in settings["dimension_numbers"][0][0])
            else:  # A strided convolution's gradient skips the holes in its dilated input.
                summed = math.prod(right) / right[settings["dimension_numbers"].rhs_spec[0]]
                summed /= math.prod(settings["lhs_dilation"])
            total += 2 * math.prod(out) * summed
        inner = [getattr(value, "jaxpr", value) for value in settings.values()]
        total += settings.get("length", 1) * sum(_products(j) for j in inner if hasattr(j, "eqns"))
    return total
