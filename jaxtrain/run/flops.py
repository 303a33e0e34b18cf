"""The arithmetic that training needs, by formula: no padding, filler or recomputation is counted.

A matrix of n weights costs 2n a use going forward, 2n to pass the gradient back, and 2n more for
its own gradient if it trains.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxtrain.data.dataset import IGNORE, Dataset, Ragged
from jaxtrain.run.workload import Workload
from jaxtrain.tasks.task import Task
from jaxtrain.training.pure_model import Mode

_SAMPLE = 10_000


def flops_per_example(workload: Workload, task: Task, dataset: Dataset, one_row: Any) -> float:
    if "segments" in one_row:
        return _text_flops(workload, dataset.select(np.arange(min(len(dataset), _SAMPLE))))
    model, freezing = workload.model, workload.freezing

    def loss(params: Any, rest: Any, batch: Any) -> Any:
        return task.loss(model.module(rest | params, Mode()), batch)[0]

    rest = freezing.frozen | freezing.buffers
    return _products(jax.make_jaxpr(jax.grad(loss))(freezing.params, rest, one_row).jaxpr)


def _text_flops(workload: Workload, dataset: Dataset) -> float:
    params, trains = workload.model.params, workload.freezing.params
    lengths = dataset.lengths().astype(np.float64)
    tokens, reads = lengths.mean(), _reads_per_text(workload, dataset)
    passes = 2 if any(path.startswith("backbone/") for path in trains) else 1
    queries = sorted(path for path in params if path.endswith("/query/kernel"))
    last = f"backbone/blocks/layers/{len(queries) - 1}/"
    is_short = workload.config.task in ("classification", "regression")

    total = 0.0
    for path, like in params.items():
        if like.ndim == 2 and not path.endswith("embedding"):
            everywhere = (
                not (is_short and path.startswith(last)) or "/key/" in path or "/value/" in path
            )
            uses = tokens if path.startswith("backbone/") and everywhere else reads
            total += 2 * like.size * uses * (passes + (path in trains))
    if workload.config.task.endswith("_lm"):
        path = "head/embedding" if "head/embedding" in params else "backbone/stem/tokens/embedding"
        total += 2 * params[path].size * reads * (2 + (path in trains))
    pairs = np.square(lengths).mean() / (2 if workload.blueprint.reads_at == "last" else 1)
    for path in queries:  # Scores and their weighted sum: 4 a pair of tokens and a channel.
        attended = tokens if is_short and path.startswith(last) else pairs
        total += 4 * params[path].shape[1] * attended * (2 * passes - 1)
    return total


def _reads_per_text(workload: Workload, dataset: Dataset) -> float:
    if workload.config.task == "masked_lm":
        return workload.config.data.mask_probability * dataset.lengths().mean()
    targets = dataset.column("targets")
    return (targets.values != IGNORE).sum() / len(dataset) if isinstance(targets, Ragged) else 1


def _products(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right, out = (v.aval.shape for v in (*equation.invars, equation.outvars[0]))  # type: ignore[attr-defined]
            if name == "dot_general":
                summed = math.prod(left[axis] for axis in settings["dimension_numbers"][0][0])
            else:  # A strided convolution's gradient skips the holes in its dilated input.
                summed = math.prod(right) / right[settings["dimension_numbers"].rhs_spec[0]]
                summed /= math.prod(settings["lhs_dilation"])
            total += 2 * math.prod(out) * summed
        inner = [getattr(value, "jaxpr", value) for value in settings.values()]
        total += settings.get("length", 1) * sum(
            _products(j) for j in inner if isinstance(j, Jaxpr)
        )
    return total
