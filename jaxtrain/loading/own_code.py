"""The user's model and loss, as functions of weights and a batch whose results can be compared."""

import math
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxtrain.data.streams import Batch
from jaxtrain.loading.model import Model
from jaxtrain.loading.probe import Probe, fixed_key, made_up, needed
from jaxtrain.models.pure_model import Mode, Shapes, Weights
from jaxtrain.run_dir.formats import Fingerprint, Rows
from jaxtrain.tasks.task import Task

_ROWS = 8
"""A model that shares its rows out by itself can do so over any of Colab's or Kaggle's devices."""


@dataclass
class OwnCode:
    """Its parts are `model` and `loss` in inference mode, `training`, `frozen` and `optimizer`."""

    probes: dict[str, Probe] = field(default_factory=dict)
    failures: dict[str, Exception] = field(default_factory=dict)
    """Of the parts that cannot be traced. A module that only a loss calls is one."""
    _trials: Future[Any] | None = None

    @classmethod
    def of(cls, model: Model, task: Task, rows: Rows, parts: Collection[str] = ()) -> "OwnCode":
        """Traces these `parts`, or all that the user has a hand in."""

        def loss(module: Any, batch: Batch) -> Any:
            return task.outputs(module, batch)["loss"]  # Its metrics are free to change.

        functions: dict[str, Callable[[Any, Batch], Any]] = {}
        if model.source.settings.factory:
            functions |= {"model": task.apply, "training": task.apply}
        if task.user_loss:
            functions |= {"loss": loss, "training": loss}
        code = cls()
        for name in (name for name in functions if not parts or name in parts):
            try:
                code.probes[name] = _probe(model, task, rows, functions[name], name == "training")
            except Exception as error:
                code.failures[name] = error
        if model.source.settings.factory and not parts and model.frozen:
            remade = {path: like for path, like in model.frozen.items() if path not in model.stored}
            code.probes |= {"frozen": _probe_of_frozen(model, remade, task)} if remade else {}
        return code

    def fingerprints(self) -> dict[str, Fingerprint]:
        """With no numbers, which a start does not wait for."""
        return {name: probe.fingerprint for name, probe in self.probes.items()}

    def keep_numbers(self, earlier: Mapping[str, Fingerprint]) -> None:
        for name, probe in self.probes.items():
            if (was := earlier.get(name)) and was.numbers and probe.traces_like(was):
                probe.numbers = was.numbers

    def start_trials(self) -> None:
        """On a thread, while the devices train."""
        if self.probes and not self._trials:
            pool = ThreadPoolExecutor(1, "jaxtrain-trials")
            self._trials = pool.submit(lambda: [probe.numbers for probe in self.probes.values()])
            pool.shutdown(wait=False)

    def with_numbers(self) -> dict[str, Fingerprint]:
        if self._trials:
            self._trials.result()
        return {
            name: probe.fingerprint.model_copy(update={"numbers": probe.numbers})
            for name, probe in self.probes.items()
        }


def rows_of(batch: Batch) -> Rows:
    parts: dict[str, Any] = {**batch.streams, "targets": batch.targets}
    return {name: (x.shape[1:], str(x.dtype)) for name, x in parts.items() if x is not None}


def _probe(
    model: Model, task: Task, rows: Rows, function: Callable[[Any, Batch], Any], training: bool
) -> Probe:
    shapes = model.params | model.buffers

    def results(weights: Weights, columns: dict[str, Any], real: Any) -> tuple[Any, Any]:
        mode = Mode(training, frozen_modules=model.frozen_modules)
        module = model.module(weights, mode, fixed_key())
        streams = {name: column for name, column in columns.items() if name != "targets"}
        outputs = function(module, Batch(streams, real, columns.get("targets")))
        return outputs, model.buffers_of(module) if training and model.buffers else {}

    like = {name: jax.ShapeDtypeStruct((_ROWS, *s), dtype) for name, (s, dtype) in rows.items()}
    real = np.float32(np.arange(_ROWS) < _ROWS - 1)
    trace, returned = jax.make_jaxpr(results, return_shape=True)(shapes, like, real)

    def column(name: str, trial: int, span: tuple[float, float]) -> np.ndarray:
        shape, dtype, encoder = like[name].shape, like[name].dtype, task.encoder
        if name == "targets":
            if dtype.kind == "i":  # Each class in turn.
                count = math.prod(shape)
                return (np.arange(count).reshape(shape) + trial * count) % max(encoder.outputs, 1)
            span = 0, 1
        elif dtype.kind in "biu":
            span = 0, 256 if dtype == np.uint8 else encoder.vocabulary_size or 2
        return made_up(f"{name} {trial}", shape, *span)

    def arguments(trial: int, span: tuple[float, float]) -> Any:
        weights = {path: _weight(path, shape) for path, shape in shapes.items()}
        columns = {name: column(name, trial, span).astype(like[name].dtype) for name in like}
        return weights, columns, real

    size = sum(each.size for each in jax.tree.leaves((shapes, like)))
    return Probe([trace], shapes, partial(_replay, trace, returned), arguments, size, rows=rows)


def _probe_of_frozen(model: Model, like: Shapes, task: Task) -> Probe:
    """No checkpoint holds a frozen weight that the module makes, so each start makes it again."""
    seed, size = np.uint32(task.config.seed), sum(each.size for each in like.values())
    trace = jax.make_jaxpr(partial(model.initialise, like=like))(seed)
    return Probe([trace], like, partial(_replay, trace, (like,)), lambda *_: [np.array(seed)], size)


def _replay(trace: ClosedJaxpr, returned: Any, *arguments: Any) -> Any:
    """From the trace, since the user's globals may have changed, and without their prints."""
    pruned = ClosedJaxpr(trace.jaxpr.replace(eqns=needed(trace.jaxpr)), trace.consts)
    outputs = jaxpr_as_fun(pruned)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(returned), outputs)


def _weight(path: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Of a size that keeps a deep model's values in range. Variances and scales are positive."""
    limit = math.sqrt(6 / max(math.prod(like.shape[:-1]), 1))
    span = (-limit, limit) if like.ndim > 1 else (0.5, 1.5)
    if path.endswith(("bias", "mean")):
        span = -0.25, 0.25
    elif like.ndim == 2 and path.endswith(("var", "scale")):  # Of stacked layers.
        span = 0.5, 1.5
    return made_up(path, like.shape, *span).astype(like.dtype, copy=False)
