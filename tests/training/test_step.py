"""The step's arithmetic, on a model of one weight."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxtrain.config.schema import OptimizerConfig
from jaxtrain.data.streams import Batch
from jaxtrain.models.pure_model import Mode, PureModel
from jaxtrain.tasks.metrics import average
from jaxtrain.training.optimizer import build_optimizer, rate_factor, warmup_steps
from jaxtrain.training.state import FIRST_SCALE, LARGEST_SCALE, LossScale
from jaxtrain.training.step import TrainStep
from jaxtrain.training.steppers import MOST_DISPATCHES, InFlight

pytestmark = pytest.mark.core


class Scale(nnx.Module):
    def __init__(self, precision):
        self.weight, self.dtype = nnx.Param(jnp.ones(())), precision


def loss(model, batch):
    weight = model.weight[...].astype(model.dtype).astype(jnp.float32)
    loss = average(weight * batch.first, batch.weights)
    return loss.total, {"loss": loss}


def start(precision="float32"):
    model = PureModel(lambda _: Scale(precision))
    step = TrainStep(model, Mode(True, precision), loss, ["loss"], optax.sgd(1.0, 0.9), "constant")
    values = jnp.uint32(0), jnp.float32(1), jnp.array([0, 10])
    return step, step.first_state({"weight": jnp.ones(())}, {}, *values)


def batch(value, real):
    return Batch({"inputs": jnp.full(9, value)}, (jnp.arange(9) < real).astype(jnp.float32))


def test_microbatches_are_weighed_by_their_tokens_and_an_empty_one_changes_nothing():
    step, state = start()
    gathered = step.begin(state)
    for microbatch in (batch(4.0, 1), batch(1.0, 9), batch(7.0, 0)):
        gathered = step.accumulate(gathered, state, {}, microbatch, jnp.float32(10))
    after = step.apply(state, gathered)
    assert after.metrics["loss"].compute() == pytest.approx(1.3)
    assert after.params["weight"] == pytest.approx(1 - 1.3)

    passes = [batch(4.0, 1), batch(1.0, 9), batch(jnp.nan, 0)]
    looped = step.in_passes(state, {}, jax.tree.map(lambda *x: jnp.stack(x), *passes), 2)
    assert looped.params["weight"] == pytest.approx(1 - 1.3)


STEEP = 4.0
"""Times the first loss scale, or half of it, this gradient is beyond float16."""


def test_an_overflowing_loss_halts_the_state():
    step, state = start("float16")
    halted = step.whole(state, {}, batch(jnp.inf, 9))
    later = step.skip(step.whole(halted, {}, batch(0.25, 9)))
    assert later.overflows == (0, True)
    jax.tree.map(np.testing.assert_array_equal, later._replace(overflows=state.overflows), state)


def test_gradients_that_overflow_at_the_smallest_scale_halt_it_too():
    step, state = start("float16")
    state = state._replace(loss_scale=LossScale(jnp.float32(1), jnp.int32(0)))
    gathered = step.begin(state)._replace(gradients={"weight": jnp.float32(jnp.inf)})
    after = step.apply(state, gathered)
    assert (after.step, after.overflows) == (0, (0, True))


def test_overflowing_gradients_are_skipped_and_lower_the_scale():
    step, state = start("float16")
    skipped = step.whole(state, {}, batch(STEEP, 9))
    assert (skipped.step, skipped.params["weight"], skipped.overflows) == (1, 1, (1, False))
    assert skipped.loss_scale.scale == FIRST_SCALE / 2
    assert step.whole(skipped, {}, batch(0.25, 9)).params["weight"] == pytest.approx(0.75)


def test_the_loss_scale_stays_finite_over_a_long_calm_stretch():
    calm = jax.lax.fori_loop(
        0, 200_000, lambda _, scale: scale.after(jnp.bool_(True)), LossScale.first()
    )
    assert calm.scale == LARGEST_SCALE


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(("steps", "warmup"), [(1, 0.5), (2, 0.9), (3, 0.06), (3, 10), (20, 4)])
def test_schedules_are_finite_and_match_transformers(schedule, steps, warmup):
    rising = warmup_steps(OptimizerConfig(warmup=warmup), steps)
    ours = rate_factor(jnp.arange(steps), schedule, rising, steps)
    assert np.isfinite(ours).all()

    torch = pytest.importorskip("torch")
    from transformers import get_scheduler

    name = "constant_with_warmup" if schedule == "constant" else schedule
    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=1), rising, steps).lr_lambdas[
        0
    ]
    np.testing.assert_allclose(ours, [theirs(step) for step in range(steps)], atol=1e-6)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "adafactor", "lion", "muon"])
def test_biases_and_norms_do_not_decay(name):
    params = {"a/kernel": jnp.ones((2, 2)), "a/bias": jnp.ones((2, 2)), "norm/scale": jnp.ones(2)}
    optimizer = build_optimizer(OptimizerConfig(name=name, weight_decay=0.1))
    updates, _ = jax.jit(optimizer.update)(
        jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params
    )
    assert (updates.pop("a/kernel") < 0).all()
    assert all((update == 0).all() for update in updates.values())


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lion"])
def test_a_weight_that_starts_at_zero_moves_by_the_learning_rate(name):
    params, optimizer = {"a/lora_b": jnp.zeros((2, 2))}, build_optimizer(OptimizerConfig(name=name))
    updates, _ = optimizer.update({"a/lora_b": jnp.ones((2, 2))}, optimizer.init(params), params)
    np.testing.assert_allclose(updates["a/lora_b"], -1, atol=1e-3)


class SlowDevice:
    """Finishes a dispatch only when it is waited for, on a clock of its own."""

    def __init__(self, seconds_per_step):
        self.now, self.queued, self._seconds = 0.0, 0, seconds_per_step

    def is_ready(self):
        return False

    def block_until_ready(self):
        self.now, self.queued = self.now + self._seconds, self.queued - 1


@pytest.mark.parametrize(("seconds", "most"), [(0.001, MOST_DISPATCHES), (0.3, 3), (5.0, 0)])
def test_about_a_second_of_work_is_in_flight(monkeypatch, seconds, most):
    device, in_flight, depths = SlowDevice(seconds), InFlight(), []
    monkeypatch.setattr("time.monotonic", lambda: device.now)
    for _ in range(40):
        device.queued += 1
        in_flight.add(device, 1, device.now)
        depths.append(device.queued)
    assert max(depths) == depths[-1] == most
