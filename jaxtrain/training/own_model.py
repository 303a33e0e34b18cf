"""Habits from other libraries and tutorials with which a user's module would train badly."""

import logging
from contextlib import suppress
from typing import Any

import jax

from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.hardware.jax_internals import is_tracer
from jaxtrain.loading.model import Model
from jaxtrain.loading.own_code import OwnCode
from jaxtrain.models.modes import may_hide_its_mode
from jaxtrain.models.pure_model import Mode, Weights
from jaxtrain.tasks.classification import Classification
from jaxtrain.tasks.task import Task

logger = logging.getLogger(__name__)

_UNLIKE_A_WIDTH = 1009
_KEEP_VALUES = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type"}
_ACTIVATIONS = {"logistic": "sigmoid", "tanh": "tanh", "relu": "relu", "softplus": "softplus"}
"""By the name of a primitive, or of a jitted function."""


def check_habits(model: Model, task: Task, batch: Batch, code: OwnCode) -> None:
    """A part of `code` that failed may need whole batches. If it is at fault, the step says so."""
    for path, like in model.buffers.items():
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            raise UserError(
                f"Your model keeps a random key in {path}, which cannot be saved. Keep an "
                "nnx.Rngs instead, as in `self.rngs = rngs`, and draw with `self.rngs.noise()`."
            )
    if narrow := [path for path, like in model.trainable.items() if like.dtype.itemsize < 4]:
        logger.warning(
            "%s is %s, which rounds small updates away. Remove param_dtype: hardware.precision "
            "computes in 16 bits from float32 weights.",
            *(narrow[0], model.trainable[narrow[0]].dtype),
        )
    if may_hide_its_mode(model.modules):
        logger.warning(
            "Your model's argument `inference` keeps its default, unless your loss passes it. "
            "If it switches dropout or BatchNorm, remove the default, or name it `deterministic`."
        )
    traces = {name: probe.traces[0] for name, probe in code.probes.items()}
    forward = traces.get("model")
    if forward is None and _runs_without_mask(model, task, batch):
        logger.warning(
            "jaxtrain tells your model's argument `mask` which rows are real, and the model cannot "
            "use that. If it is for attention or padding, rename it."
        )
    program = traces.get("loss") if task.user_loss else forward
    if program and any(map(is_tracer, program.consts)):
        raise UserError(
            "Your model uses a layer or an array that it holds only inside a function, so that "
            "cannot be trained or saved. Make it an attribute, or put it in an nnx.Sequential."
        )
    if task.user_loss and batch.targets is not None and _crosses_rows(model, task, batch):
        logger.warning(
            "Your loss combines outputs and targets of the shapes [rows, 1] and [rows], which "
            "pairs every row's output with every row's target. Unless that is meant, make both "
            "flat with .reshape(-1). A y of one column is given as [rows]."
        )
    last = forward and _last_activation(forward.jaxpr)
    if isinstance(task, Classification) and last in ("softmax", "sigmoid"):
        logger.warning(
            "Your model ends in a %s, but jaxtrain takes its outputs for logits, so the loss and "
            "the probabilities will be wrong. Remove the %s.",
            *(last, last),
        )
    elif isinstance(task.encoder.target, ScaledTarget) and last:
        logger.warning(
            "Your model ends in a %s, but it learns targets that are scaled to a mean of 0 and a "
            "deviation of 1, so some are out of its reach. Remove the %s.",
            *(last, last),
        )


def _runs_without_mask(model: Model, task: Task, batch: Batch) -> bool:
    with suppress(Exception):
        model.trace(lambda module, batch: module(task.inputs(batch)), batch)
        return True
    return False


def _crosses_rows(model: Model, task: Task, batch: Batch) -> bool:
    """Whether a column of outputs is broadcast against a row of targets, or the reverse.

    A contrastive or a ranking loss crosses outputs with outputs, and targets with targets.
    """

    def loss(weights: Weights, targets: Any, batch: Batch) -> Any:
        return task.loss(model.module(weights, Mode()), batch._replace(targets=targets))

    weights, rows = model.params | model.buffers, _UNLIKE_A_WIDTH
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)
    try:
        jaxpr = jax.make_jaxpr(loss)(weights, batch.targets, batch).jaxpr
    except Exception:  # The step will say why.
        return False
    first = len(jax.tree.leaves(weights))
    origins = dict.fromkeys(map(id, jaxpr.invars[:first]), "output")
    origins[id(jaxpr.invars[first])] = "target"
    for equation in jaxpr.eqns:
        known = [(origins[id(v)], v.aval.shape) for v in equation.invars if id(v) in origins]
        columns = {origin for origin, shape in known if shape == (rows, 1)}
        flat = {origin for origin, shape in known if shape in ((rows,), (1, rows))}
        is_square = any(value.aval.shape == (rows, rows) for value in equation.outvars)
        if is_square and columns and flat and columns != flat:
            return True
        if known:  # What is made of both counts as an output.
            origins |= dict.fromkeys(map(id, equation.outvars), min(known)[0])
    return False


def _last_activation(jaxpr: Any) -> str | None:
    """The one that makes the program's first output, if one with a limited range does."""
    makers = {id(value): equation for equation in jaxpr.eqns for value in equation.outvars}

    def maker(value: Any) -> Any:
        found = makers.get(id(value))
        return maker(found.invars[0]) if found and found.primitive.name in _KEEP_VALUES else found

    if not (jaxpr.outvars and (last := maker(jaxpr.outvars[0]))):
        return None
    if name := _ACTIVATIONS.get(last.params.get("name") or last.primitive.name):
        return name
    if inner := last.params.get("jaxpr") or last.params.get("call_jaxpr"):
        return _last_activation(getattr(inner, "jaxpr", inner)) if len(last.outvars) == 1 else None
    parts = [each and each.primitive.name for each in map(maker, last.invars)]
    return "softmax" if (last.primitive.name, parts) == ("div", ["exp", "reduce_sum"]) else None
