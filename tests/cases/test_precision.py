"""Sixteen bits must not change an answer, or drop a step in silence."""

import csv
import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from sklearn.linear_model import LinearRegression

import jaxtrain
from jaxtrain.data.order import ExampleOrder
from jaxtrain.hardware.targets import TARGETS
from jaxtrain.models.pure_model import Mode
from jaxtrain.training.dry_run import target_compiler
from jaxtrain.training.job import UserObjects, new_job
from jaxtrain.training.trainer import Trainer
from jaxtrain.training.triggers import Alarms
from tests.hf import tiny
from tests.run.lowering import planned_for
from tests.run.narrow import config_of
from tests.run.runs import (
    assert_same_run,
    assert_same_weights,
    blobs,
    on_devices,
    records,
    saved_steps,
    settings,
    summary,
    train,
    train_until,
    weights,
    write_config,
)
from tests.run.test_accelerator_path import rehearsing
from tests.run.test_processes import on_two_hosts

STEPS, BATCH = 12, 8
HALF = {"hardware.precision": "float16", "training.batch_size": BATCH, "training.steps": STEPS}
HALF |= {"logging.every": 5, "optimizer.name": "sgd", "optimizer.learning_rate": 0.01}
X, Y = blobs(STEPS * BATCH)


class Counting(nnx.Module):
    """Counts the steps that are taken. Its first layer overflows float16 from inputs of 10,000."""

    def __init__(self, spec, rngs, squash=lambda x: x / (1 + abs(x)), gain=10):
        self.first = nnx.Linear(4, 4, kernel_init=lambda *_: gain * jnp.eye(4), rngs=rngs)
        self.head = nnx.Linear(4, spec.outputs, rngs=rngs)
        self.taken, self.squash = nnx.BatchStat(jnp.zeros(())), squash

    def __call__(self, x):
        self.taken[...] += len(x) / BATCH
        return self.head(self.squash(self.first(x).astype(jnp.float32)))


def saturating(spec, rngs):
    """An infinite input leaves its outputs finite."""
    model = Counting(spec, rngs, jnp.tanh)
    model.first.kernel[...] = jnp.full((4, 4), 1e-5)
    return model


def spiked(step, value=10_000):
    """Training data with one large value, in the batch that follows this many steps."""
    x = X.copy()
    x[ExampleOrder(len(X), BATCH, 0).at(step)[-1], 0] = value
    return x, Y


def assert_widened(run, resumed_from=None):
    found = run.summary
    assert (found["status"], found["plan"]["precision"]) == ("finished", "float32")
    assert (found["skipped_steps"], found["resumed_from"]) == (0, resumed_from)
    assert weights(run.folder)["taken"] == STEPS
    assert json.loads((run.folder / "run.json").read_text())["plan"]["precision"] == "float32"
    assert records(run.folder, keys=("step", "weight")) == [(5, 40), (10, 40), (12, 16)]


@pytest.fixture
def predicting_in_float16(monkeypatch):
    """A CPU would predict in float32."""
    monkeypatch.setattr("jaxtrain.inference.predictor.native_precisions", lambda _: ["float16"])


# Float16 overflows


@pytest.mark.slow
def test_rows_of_70000_train_as_in_float32(tmp_path, caplog):
    x, y = blobs(3200)
    x[np.concatenate([ExampleOrder(3200, 32, 0).at(step)[:1] for step in range(3, 99, 3)])] = 7e4
    changes = {"training.steps": 500, "training.batch_size": 32}
    exact, half = (
        train(tmp_path / p, changes | {"hardware.precision": p}, train=(x, y))
        for p in ("float32", "float16")
    )
    assert (half.summary["plan"]["precision"], half.summary["skipped_steps"]) == ("float32", 0)
    assert caplog.text.count("overflows in float16") == 1
    assert_same_weights(exact.folder, half.folder, 2e-3)
    assert (half.predict(x) == exact.predict(x)).mean() > 0.995


@pytest.fixture(scope="module")
def widened(tmp_path_factory):
    return train(tmp_path_factory.mktemp("widened"), HALF, model=Counting, train=spiked(7))


@pytest.mark.core
def test_an_overflow_inside_a_dispatch_of_many_steps_widens_and_takes_the_step(widened, tmp_path):
    assert_widened(widened)
    assert widened.summary["plan"]["steps_per_upload"] > 1
    assert saved_steps(widened.folder) == [7, STEPS]
    exact = train(
        tmp_path / "exact",
        HALF | {"hardware.precision": "float32"},
        model=Counting,
        train=spiked(7),
    )
    assert_same_weights(widened.folder, exact.folder, 1e-3)
    np.testing.assert_allclose(records(widened.folder), records(exact.folder), atol=2e-3)


@pytest.mark.parametrize(
    ("step", "target", "changes"),
    [
        (0, "", {}),
        (4, "", {"hardware.microbatch_size": 4}),
        (11, "t4", {"hardware.microbatch_size": 4}),
    ],
    ids=["first step", "pass by pass", "passes in a loop"],
)
def test_an_overflow_at_any_step_widens(tmp_path, step, target, changes):
    with rehearsing(target):
        assert_widened(train(tmp_path / "run", HALF | changes, model=Counting, train=spiked(step)))


def test_a_sharded_run_that_widens_still_knows_its_starting_weights(tmp_path):
    first = train(tmp_path / "first", {"training.steps": 1}, train=(X, Y))
    changes = HALF | {"model": {"pretrained": str(first.folder)}, "hardware.sharding": "fsdp"}
    run = train(tmp_path / "run", changes, devices=8, train=spiked(7, 70_000))
    assert run.summary["plan"]["precision"] == "float32"
    assert json.loads((run.folder / "run.json").read_text())["base"]


@pytest.mark.slow
def test_two_hosts_widen_at_the_same_step(tmp_path):
    np.savez("rows.npz", **dict(zip("xy", spiked(7, 70_000), strict=True)))
    changes = HALF | {"data.train": "rows.npz", "optimizer.name": "adam", "training.steps": 200}
    on_two_hosts(write_config(tmp_path, settings("run", changes)), [tmp_path] * 2)
    found = summary("run")
    assert (found["status"], found["plan"]["precision"]) == ("finished", "float32")
    assert saved_steps("run") == [7, 200]


def test_an_overflow_that_tanh_hides_widens_too(tmp_path):
    assert_widened(train(tmp_path / "run", HALF, model=saturating, train=spiked(7, 70_000)))


@pytest.mark.parametrize("split", ["validation", "test"])
def test_an_overflow_in_scoring_widens(tmp_path, split):
    held_out = spiked(0)
    run = train(tmp_path / "run", HALF, model=Counting, train=(X, Y), **{split: held_out})
    assert_widened(run)
    with on_devices(1):
        assert run.summary[split]["loss"] == pytest.approx(run.evaluate(held_out)["loss"])


@pytest.mark.parametrize("stop", [5, 10])
def test_a_run_that_widens_continues_bit_for_bit(widened, tmp_path, stop):
    given = {"model": Counting, "train": spiked(7)}
    train_until(stop, tmp_path / "run", HALF, **given)
    assert summary(tmp_path / "run")["plan"]["precision"] == ("float16" if stop < 7 else "float32")
    assert_widened(train(tmp_path / "run", HALF, **given), resumed_from=stop)
    assert_same_run(widened.folder, tmp_path / "run")


def test_a_checkpoint_that_falls_due_after_the_overflow_changes_nothing(widened, tmp_path):
    changes = HALF | {"checkpoint.every": 3, "checkpoint.keep": 9}
    train(tmp_path / "run", changes, model=Counting, train=spiked(7))
    assert saved_steps(tmp_path / "run") == [3, 6, 7, 9, 12]
    assert_same_run(widened.folder, tmp_path / "run")


def test_stop_is_heeded_though_the_run_has_overflowed(widened, tmp_path):
    given = {"model": Counting, "train": spiked(7)}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Alarms, "save_soon", lambda alarms: setattr(alarms, "signal", signal.SIGINT))
        train(tmp_path / "run", HALF, **given)
    assert (summary(tmp_path / "run")["status"], saved_steps(tmp_path / "run")) == (
        "interrupted",
        [7],
    )
    assert_widened(train(tmp_path / "run", HALF, **given), resumed_from=7)
    assert_same_run(widened.folder, tmp_path / "run")


def test_a_run_that_ends_before_its_wider_plan_is_saved_widens_again(widened, tmp_path):
    given, make = {"model": Counting, "train": spiked(7)}, Trainer.__init__

    def without_room_for_float32(self, job, compiler, *rest):
        if compiler.precision == "float32":
            raise jaxtrain.UserError("It does not fit.")
        make(self, job, compiler, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(jaxtrain.UserError, match="not fit"):
        patch.setattr(Trainer, "__init__", without_room_for_float32)
        train(tmp_path / "run", HALF, **given)
    assert (summary(tmp_path / "run")["status"], saved_steps(tmp_path / "run")) == ("failed", [7])
    assert_widened(train(tmp_path / "run", HALF, **given), resumed_from=7)
    assert_same_run(widened.folder, tmp_path / "run")


def steep(model, batch):
    """Its gradients overflow float16 until the loss scale has been halved a few times."""
    return 400 * model(batch["inputs"])[:, 0]


def test_steps_that_loss_scaling_skips_are_counted_across_commands(tmp_path, caplog):
    changes = HALF | {"logging.every": 1, "optimizer.learning_rate": 1e-6}
    given = {"model": Counting, "loss": steep, "train": (X, Y)}
    train_until(2, tmp_path / "run", changes, **given)
    assert summary(tmp_path / "run")["skipped_steps"] == 2
    found = train(tmp_path / "run", changes, **given).summary
    skipped = STEPS - weights(tmp_path / "run")["taken"]
    assert found["plan"]["precision"] == "float16"
    assert 2 < found["skipped_steps"] == skipped < STEPS
    assert f"{skipped:.0f} of {STEPS} steps were skipped" in caplog.text


@pytest.mark.parametrize(("model", "value"), [(Counting, 10_000), (saturating, 70_000)])
def test_predict_and_evaluate_give_the_float32_answer(tmp_path, request, model, value):
    run, (x, y) = train(tmp_path / "run", HALF, model=model, train=(X, Y)), spiked(0, value)
    assert run.summary["plan"]["precision"] == "float16"
    with on_devices(1):
        odds, scores = run.predict(x, probabilities=True), run.evaluate((x, y))
        request.getfixturevalue("predicting_in_float16")
        first, second = (jaxtrain.load(run.folder, model=model) for _ in range(2))
        assert not np.array_equal(first.predict(X[:8], probabilities=True), odds[:8])
        np.testing.assert_array_equal(first.predict(x, probabilities=True), odds)
        assert second.evaluate((x, y)) == scores


@pytest.mark.slow
def test_a_language_model_that_overflows_even_its_wide_range_writes_in_float32(tmp_path):
    from safetensors.numpy import load_file, save_file

    folder = tiny.tiny_folder(tmp_path / "llama", "llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 1e7
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with on_devices(1):
        exact = jaxtrain.load(folder).generate("a b", max_new_tokens=4, temperature=0)
        with rehearsing("t4"), np.errstate(over="ignore"):
            run = jaxtrain.load(folder)
            assert run.generate("a b", max_new_tokens=4, temperature=0) == exact
    assert run._as_is._last.compiler.precision == "float32"


def test_nan_never_becomes_a_class_or_a_score(tmp_path, caplog):
    def fragile(spec, rngs):
        return Counting(spec, rngs, jnp.sqrt)

    x, changes = abs(X), HALF | {"hardware.precision": "float32", "training.steps": 1}
    bad = np.concatenate([x[:-1], -x[-1:]]), Y
    run = train(tmp_path / "run", changes, model=fragile, train=(x, Y), validation=bad)
    scores = run.summary["validation"]
    assert scores.pop("examples") == len(x) and set(scores.values()) == {None}
    assert "not finite numbers, so there are no scores" in caplog.text
    *_, sound, undefined = csv.DictReader(
        (run.folder / "validation_predictions.csv").read_text().splitlines()
    )
    assert sound["prediction"] and not undefined["prediction"]
    assert not [*run.folder.glob("mistakes*")]
    with on_devices(1), pytest.raises(jaxtrain.UserError, match="not a finite number"):
        run.predict(bad[0])


# Tables and regression


def write_prices(rows=2000):
    random = np.random.default_rng(0)
    x = random.uniform(0, 100, (rows, 4))
    price = x @ [5, 3, 2, 1] + random.normal(0, 0.5, rows)
    table = np.column_stack([x, price])
    np.savetxt("prices.csv", table, "%.3f", ",", header="a,b,c,d,price", comments="")
    return x, price


PRICES = {"task": "regression", "data.train": "prices.csv", "data.target": "price"}


def test_a_table_of_prices_is_learned_as_well_on_a_tpu(tmp_path):
    x, price = write_prices()
    changes = PRICES | {"model.hidden": [], "training.epochs": 20, "optimizer.schedule": "linear"}
    with rehearsing():
        run = train(tmp_path / "run", changes | {"optimizer.learning_rate": 0.02})
    best = abs(LinearRegression().fit(x, price).predict(x) - price).mean()
    assert run.summary["plan"]["precision"] == "float32"
    assert run.summary["train"]["mae"] == pytest.approx(best, rel=0.03)


@pytest.mark.parametrize("target", ["v5e-1", "t4"])
def test_auto_is_float32_for_tables_alone(tmp_path, target):
    def precision(changes=None, **given):
        job = new_job(settings(tmp_path / "run", changes), 1, UserObjects(splits=given))
        return target_compiler(job, TARGETS[target], jax.devices()[:1]).precision

    write_prices(20)
    assert precision(PRICES) == precision(train=(X, Y)) == "float32"
    assert precision(PRICES | {"hardware.precision": "bfloat16"}) == "bfloat16"
    assert precision() == TARGETS[target].precision  # The digits are pictures.


def test_a_table_run_that_began_in_16_bits_keeps_its_plan(tmp_path):
    changes = {"training.steps": 2}
    with rehearsing():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("jaxtrain.loading.model.reads_a_table", lambda *_: False)
            train(tmp_path / "run", changes, train=(X, Y))
        found = train(tmp_path / "run", {"training.steps": 4}, train=(X, Y)).summary
    assert (found["resumed_from"], found["plan"]["precision"]) == (2, "bfloat16")


class OwnLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(linen.Dense(16)(x.reshape(len(x), -1)))


def own_nnx(spec, rngs):
    layers = nnx.Linear(768, 16, rngs=rngs), nnx.Linear(16, spec.outputs, rngs=rngs)
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers)


@pytest.mark.parametrize(
    ("kind", "factory"),
    [
        *((kind, None) for kind in ("mlp", "cnn", "lstm", "pairs", "vit")),
        ("mlp", own_nnx),
        ("mlp", lambda spec, rngs: OwnLinen()),
    ],
)
def test_a_regression_head_is_float32_and_the_rest_is_not(tmp_path, kind, factory):
    changes = {"task": "regression"} | ({"model": {"factory": "own:build"}} if factory else {})
    job = new_job(config_of(kind, tmp_path, changes), 1, UserObjects(factory))
    model, batch = job.model, job.task.batches(job.data.train).two_rows()

    def forward(weights):
        return model.module(weights, Mode(precision="bfloat16"))(job.task.inputs(batch))

    program = jax.make_jaxpr(forward)(model.params | model.buffers)
    assert [each.dtype for each in program.out_avals] == ["float32"]
    assert "bf16" in str(program)
    assert batch.targets.dtype == np.float32


def test_a_frozen_regression_head_is_held_in_float32(tmp_path):
    changes = {"model.freeze": ["head", "stem"]}
    frozen = new_job(config_of("pairs", tmp_path, changes), 1).model.held("bfloat16")[2]
    types = {(path.split("/")[0], str(x.dtype)) for path, x in frozen.items() if x.ndim > 1}
    assert types == {("head", "float32"), ("backbone", "bfloat16")}


# Float32 in a 16-bit run


class Mixed(nnx.Module):
    def __init__(self, spec, rngs):
        self.conv = nnx.Conv(3, 5, (3, 3), rngs=rngs)
        self.exact_conv = nnx.Conv(5, 7, (3, 3), dtype=jnp.float32, rngs=rngs)
        self.exact = nnx.Linear(7, 11, dtype=jnp.float32, rngs=rngs)
        self.last = nnx.Linear(11, 13, rngs=rngs)

    def __call__(self, x):
        return self.last(self.exact(self.exact_conv(self.conv(x)).mean(axis=(1, 2))))


class Loose(Mixed, pytree=False):
    """Flax finds its weights in another way."""


def contrastive(model, batch):
    vectors = nnx.jit(lambda copy, x: copy(x))(model, batch["inputs"])
    assert vectors.dtype == jnp.float32 and isinstance(model, Mixed)
    return jax.nn.logsumexp(vectors @ vectors.T, axis=1)


@pytest.mark.tpu_lowering
@pytest.mark.parametrize(("target", "model"), [("v5e-1", Mixed), ("h100", Mixed), ("t4", Loose)])
def test_a_float32_layer_and_ones_own_product_are_lowered_as_float32(tmp_path, target, model):
    changes = {"model": {"factory": "own:build"}, "data.validation": 0.25}
    config = config_of("custom", tmp_path, changes)
    step, evaluator = planned_for(target, config, contrastive, factory=model)
    for program in (step.largest()[0], *evaluator.programs()):
        assert program.compiled.precisions == {(True, True), (False, False)}


@pytest.mark.tpu_lowering
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_muon_is_exact_only_in_a_float32_run(tmp_path, precision):
    config = config_of("mlp", tmp_path, {"optimizer.name": "muon", "hardware.precision": precision})
    found = planned_for("v5e-1", config).step.largest()[0].compiled.precisions
    assert {is_exact for is_float32, is_exact in found if is_float32} == {precision == "float32"}
