"""The user's own Optax optimiser, given as a function of the learning rate.

It is built anew inside the step, from that step's rate, so the rate stays a value of the state. It
sees each layer under its own path, stacked or not: it may take a norm over all of them, or choose
weights by name.
"""

import inspect
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jaxtyping import Array, Float

from jaxtrain.config.schema import OPTIMIZERS_OWN, Config
from jaxtrain.errors import UserError, first_line
from jaxtrain.hardware.stacks import layer_paths, stack_of
from jaxtrain.loading.probe import Probe, made_up, needed
from jaxtrain.models.pure_model import Shapes, Weights
from jaxtrain.training.optimizer import clipped

logger = logging.getLogger(__name__)

Rate = Float[Array, ""]
_RIGHT_FORM = "`optimizer=lambda rate: optax.lamb(rate)`"
_IS_SCHEDULED = " That rate already follows optimizer.schedule and optimizer.warmup."
_TRIAL_STEPS = 12


@dataclass(frozen=True)
class OwnOptimizer:
    build: Callable[[Rate], Any]
    clip_norm: float | None

    def init(self, params: Weights, rate: Rate | float = 1.0) -> Any:
        return _storable(self.build(jnp.float32(rate)).init(_unstacked(params)))

    def update(
        self, gradients: Weights, state: Any, params: Weights, rate: Rate
    ) -> tuple[Weights, Any]:
        if self.clip_norm:
            gradients = clipped(gradients, self.clip_norm)
        optimizer, layers = self.build(rate), _unstacked(params)
        revived = jax.tree.map(_revived, state, optimizer.init(layers), is_leaf=_holds_settings)
        updates, new = optimizer.update(_unstacked(gradients), revived, layers)
        stacked = {
            path: jnp.stack([updates[each] for each in layer_paths(path)])
            if stack_of(path)
            else updates[path]
            for path in params
        }
        # The step's output is its next input, so no dtype may change.
        return stacked, jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), _storable(new), state)


def check_form(build: Any, config: Config, written: Collection[str]) -> None:
    """Needs no model. `written` are the dotted keys that the user gave."""
    kind = build if inspect.isclass(build) else type(build)
    if kind.__module__.startswith(("torch", "keras", "tensorflow")):
        raise _wrong_form(f"is from {kind.__module__.partition('.')[0]}, not Optax")
    if inspect.isclass(build):
        raise _wrong_form(f"is the class {build.__name__}")
    if _is_optimizer(build):
        raise _wrong_form("is built already, so its rate could follow no schedule")
    if isinstance(build, str | dict):
        raise UserError(
            f"optimizer= is a {kind.__name__}. Put that in the config's optimizer section, or "
            f"give a function of the learning rate: {_RIGHT_FORM}."
        )
    if not callable(build):
        raise _wrong_form(f"is a {kind.__name__}")
    for key in OPTIMIZERS_OWN:
        if f"optimizer.{key}" in written and getattr(config.optimizer, key):
            raise UserError(
                f"optimizer.{key} is for the built-in optimisers, and optimizer= replaces those. "
                "Remove the setting, and say it in your function."
            )


def try_out(build: Callable[[Rate], Any], params: Shapes, config: Config) -> Probe:
    """Traces one update, to refuse what the step cannot run."""
    rate = jax.ShapeDtypeStruct((), jnp.float32)

    def check_result(rate: Rate) -> None:
        if not _is_optimizer(result := build(rate)):
            raise _wrong_form(f"returned a {type(result).__name__}, not an Optax optimiser")

    try:
        jax.eval_shape(check_result, rate)
    except UserError:
        raise
    except Exception as error:
        cause = f"failed when given the rate, a JAX scalar ({first_line(error)})"
        raise _wrong_form(cause, _IS_SCHEDULED) from error
    try:
        init = jax.make_jaxpr(lambda r, p: build(r).init(p), return_shape=True)
        update = jax.make_jaxpr(lambda r, g, s, p: build(r).update(g, s, p))
        start, state = init(rate, params)
        step = update(rate, params, state, params)
    except Exception as error:
        raise UserError(
            f"optimizer= failed in a trial step ({first_line(error)}). A step calls "
            "`update(gradients, state, params)`, with dicts of arrays by path. It has no loss "
            "value or function to give, as lbfgs and polyak_sgd need, and no second set of "
            f"weights, as lookahead needs. Use one that needs neither, such as {_RIGHT_FORM}."
        ) from error
    if not _reads_first_argument(step.jaxpr):
        if not _reads_first_argument(start.jaxpr):
            raise _wrong_form("does not use the rate that it is given", _IS_SCHEDULED)
        if not any(map(_holds_settings, jax.tree.leaves(state, is_leaf=_holds_settings))):
            _check_fixed_rate(config)
    if "ScheduleFreeState" in str(jax.tree.structure(state)):
        logger.warning(
            "The weights that are evaluated and saved are those at which a schedule-free optimiser "
            "takes its gradients, not its average. training.ema keeps an average."
        )
    # In float32, Adam's 1 - 0.999**step has only four exact digits.
    arguments = partial(_trial_arguments, params)
    return Probe([start, step], state, partial(_trial, build), arguments, rounding=3e-4)


def _trial(
    build: Callable[[Rate], Any], params: Weights, rates: Float[Array, " steps"], gradients: Weights
) -> tuple[Weights]:
    own = OwnOptimizer(build, None)

    def step(state: Any, given: tuple[Rate, Weights]) -> tuple[Any, Weights]:
        return own.update(given[1], state, params, given[0])[::-1]

    return (jax.lax.scan(step, own.init(params, rates[0]), (rates, gradients))[1],)


def _trial_arguments(like: Shapes, trial: int, span: tuple[float, float]) -> Any:
    """A corner of each weight will do."""
    shapes = {path: np.minimum(each.shape, 3).astype(int).tolist() for path, each in like.items()}
    params = {path: made_up(path, shape, *span) for path, shape in shapes.items()}
    gradients = {p: made_up(f"{p} {trial}", [_TRIAL_STEPS, *s], *span) for p, s in shapes.items()}
    return params, made_up("rates", [_TRIAL_STEPS], 0.01, 0.1), gradients


def _check_fixed_rate(config: Config) -> None:
    settings = config.optimizer
    if settings.warmup or settings.schedule != "constant" or config.training.plateau:
        raise UserError(
            "optimizer= reads the rate only at the start, as rprop does, so it cannot follow a "
            "schedule. Set optimizer.schedule: constant, with no warmup or plateau."
        )


def _reads_first_argument(jaxpr: Jaxpr) -> bool:
    read = [*jaxpr.outvars, *(value for each in needed(jaxpr) for value in each.invars)]
    return any(value is jaxpr.invars[0] for value in read)


def _unstacked(weights: Weights) -> Weights:
    layers: Weights = {}
    for path, array in weights.items():
        parts = jnp.unstack(array) if stack_of(path) else [array]
        layers |= zip(layer_paths(path), parts, strict=True)
    return layers


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)


def _storable(state: Any) -> Any:
    """A checkpoint holds plain arrays, so a random key is kept as its bits."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _revived(stored: Any, fresh: Any) -> Any:
    """A part of the state in the optimiser's form. Unused parts of `fresh` are never computed."""
    if _holds_settings(stored):  # `inject_hyperparams` would go on with the first step's rate.
        inner = jax.tree.map(_revived, stored.inner_state, fresh.inner_state)
        return stored._replace(hyperparams=fresh.hyperparams, inner_state=inner)
    return jax.random.wrap_key_data(stored) if _is_key(fresh) else stored


def _holds_settings(part: Any) -> bool:
    return hasattr(part, "hyperparams")


def _is_optimizer(candidate: Any) -> bool:
    return all(callable(getattr(candidate, name, None)) for name in ("init", "update"))


def _wrong_form(cause: str, note: str = "") -> UserError:
    return UserError(
        f"optimizer= {cause}. Give a function of the learning rate: {_RIGHT_FORM}.{note}"
    )
