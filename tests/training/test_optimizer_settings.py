"""`betas`, `epsilon`, `layer_decay` and `ema` do what PyTorch does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain import UserError
from jaxtrain.config.schema import OptimizerConfig
from jaxtrain.data.order import ExampleOrder
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.models.built_in import cnn, lstm
from jaxtrain.models.lora import add_lora
from jaxtrain.models.pure_model import PureModel
from jaxtrain.models.resnet import resnet18
from jaxtrain.training.optimizer import build_optimizer, rate_shares, scaled_by_layer
from jaxtrain.training.state import MovingAverage, as_arrays
from tests.hf.tiny import configured, default_task
from tests.run.runs import assert_same_run, blobs, settings, train, train_until, weights
from tests.training.compiled import planned
from tests.training.test_step import STEEP, batch, start

FIRST = np.random.default_rng(0).normal(0, 0.5, (4, 4, 4)).astype(np.float32)


class Deep(nnx.Module):
    """Its first weights are known, so that PyTorch can start from them too."""

    def __init__(self, spec, rngs):
        def linear(kernel):
            first = lambda *_: jnp.asarray(kernel)  # noqa: E731
            return nnx.Linear(*kernel.shape, use_bias=False, kernel_init=first, rngs=rngs)

        self.stem, self.head = linear(FIRST[0]), linear(FIRST[3][:, :2])
        self.layers = nnx.data([linear(FIRST[1]), linear(FIRST[2])])
        self.norm = nnx.BatchNorm(4, momentum=0.5, use_bias=False, use_scale=False, rngs=rngs)

    def __call__(self, x):
        for layer in (self.stem, *self.layers):
            x = jnp.tanh(layer(x))
        return self.head(self.norm(x))


def test_all_four_together_match_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    (x, y), held_out = blobs(40), blobs(12, seed=1)
    optimizer = {"learning_rate": 0.05, "betas": [0.7, 0.9], "epsilon": 0.01, "weight_decay": 0.3}
    changes = {"optimizer": optimizer | {"layer_decay": 0.5}}
    changes |= {"training": {"ema": 0.8, "steps": 10, "batch_size": 8, "restore_best": False}}
    run = train(tmp_path, changes, model=Deep, train=(x, y), validation=held_out)

    class Reference(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.kernels = torch.nn.ParameterList(map(torch.tensor, [*FIRST[:3], FIRST[3][:, :2]]))
            # Flax's running variance is the biased one, which torch's BatchNorm cannot keep.
            self.register_buffer("moments", torch.tensor([[0.0] * 4, [1.0] * 4]))

        def forward(self, x):
            for kernel in self.kernels[:3]:
                x = torch.tanh(x @ kernel)
            mean, var = self.moments
            if self.training:
                mean, var = x.mean(0), x.var(0, correction=0)
                self.moments.lerp_(torch.stack([mean, var]).detach(), 0.5)
            return (x - mean) / (var + 1e-5).sqrt() @ self.kernels[3]

    model, loss = Reference(), torch.nn.functional.cross_entropy
    groups = [{"params": [k], "lr": 0.05 * 0.5 ** (3 - i)} for i, k in enumerate(model.kernels)]
    adamw = torch.optim.AdamW(groups, betas=(0.7, 0.9), eps=0.01, weight_decay=0.3)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    for rows in map(ExampleOrder(40, 8, 0).at, range(10)):
        adamw.zero_grad()
        loss(model(torch.tensor(x[rows])), torch.tensor(y[rows])).backward()
        adamw.step()
        averaged.update_parameters(model)

    paths = ["stem/kernel", "layers/0/kernel", "layers/1/kernel", "head/kernel"]
    theirs = [*averaged.module.kernels, *averaged.module.moments]
    for path, expected in zip([*paths, "norm/mean", "norm/var"], theirs, strict=True):
        np.testing.assert_allclose(weights(tmp_path)[path], expected.detach(), atol=1e-5)
    expected = loss(averaged.eval()(torch.tensor(held_out[0])), torch.tensor(held_out[1]))
    assert run.summary["validation"]["loss"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.core
def test_lion_takes_its_betas_and_a_slow_moment_is_not_kept_in_16_bits():
    lion, params = build_optimizer(OptimizerConfig(name="lion", betas=(0.5, 0.8))), {"a": 0.0}
    _, state = lion.update({"a": jnp.full(2, 10.0)}, lion.init({"a": jnp.zeros(2)}), params)
    # The moment is 2, so the sign turns at a gradient of -2.
    updates, _ = lion.update({"a": jnp.array([-1.9, -2.1])}, state, params)
    assert updates["a"].tolist() == [-1, 1]
    for beta, dtype in ((0.9, jnp.bfloat16), (0.999, jnp.float32)):
        adam = build_optimizer(OptimizerConfig(betas=(beta, 0.999)), compact=True)
        assert adam.init({"a": jnp.zeros(2)})[0].mu["a"].dtype == dtype


class Flat(nnx.Linear):
    def __init__(self, spec, rngs):
        super().__init__(4, 2, rngs=rngs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": {"name": "sgd", "betas": [0.9, 0.9]}}, "betas is for adam.*not sgd"),
        ({"optimizer": {"name": "lion", "epsilon": 1e-6}}, "epsilon is for adam and adamw"),
        ({"optimizer.epsilon": 1e-50}, "0 in float32"),
        ({"optimizer.layer_decay": 0.9, "model.hidden": []}, "no list of layers"),
        ({"optimizer.layer_decay": 0.9, "model.freeze": "backbone"}, "only the head trains"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, changes, train=blobs(8))


def test_layer_decay_is_refused_where_a_module_does_not_tell_its_order(tmp_path):
    with pytest.raises(UserError, match="no list of layers"):
        train(tmp_path, {"optimizer.layer_decay": 0.9}, model=Flat, train=blobs(8))
    for paths, cause in (
        (["layers/0/kernel", "out/kernel"], "how deep out/kernel lies"),
        (["up/layers/0/kernel", "down/layers/0/kernel"], "down/layers or up/layers comes first"),
    ):
        with pytest.raises(UserError, match=cause):
            rate_shares(paths, paths, 0.9)


def depths(build, trains=lambda path: True):
    """How many times each trained weight's rate is halved."""
    paths = PureModel(build).params
    shares = rate_shares(paths, [*filter(trains, paths)], 0.5)
    return {path: -np.log2(share) for path, share in shares.items()}


def under(found, prefix):
    return {depth for path, depth in found.items() if path.startswith(prefix)}


def family(folder, name):
    configured(folder, name)
    base, head = Pretrained.open(folder), "seq2seq" if name == "whisper" else default_task(name)
    return lambda rngs: base.build(head, 3, None, rngs)


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("bert", 2),
        ("deberta-v2", 2),
        ("mpnet", 2),
        ("llama", 2),
        ("vit", 2),
        ("resnet", 3),
        ("convnext", 2),
        ("t5", 5),
        ("whisper", 4),
    ],
)
def test_each_block_of_a_family_is_one_step_below_the_next(tmp_path, name, blocks):
    found = depths(family(tmp_path, name))
    numbered = sorted({each[0] for path in found if (each := re.match(r".*?layers/\d/", path))})
    assert [under(found, block) for block in numbered] == [{n} for n in range(blocks, 0, -1)]
    assert under(found, ("head/", "decoder/norm/")) <= {0}
    assert under(found, "backbone/norm/") <= {{"t5": 3, "whisper": 2}.get(name, 0)}
    others = [path for path in found if not re.match(r"head/|\w+/norm/|.*layers/\d", path)]
    assert {found[path] for path in others} == {blocks + 1}


def test_built_in_models_lora_and_frozen_blocks(tmp_path):
    found = depths(lambda rngs: cnn((8, 8, 1), 2, [[4], [4]], [4], 0.0, True, rngs))
    parts = "convolutions/layers/0", "convolutions/layers/1", "dense/layers/0"
    assert [under(found, f"backbone/{part}") for part in parts] == [{3}, {2}, {1}]
    assert under(depths(lambda rngs: lstm(9, 2, 4, [4], 0.0, rngs)), "backbone/embed") == {2}
    assert under(depths(lambda rngs: resnet18((8, 8, 3), 2, rngs)), "backbone/stem") == {9}

    def adapted(rngs):
        model = family(tmp_path, "llama")(rngs)
        add_lora(model, 2, 2, 0.0, Pretrained.open(tmp_path).lora_targets(None), rngs)
        return model

    # The frozen block above still counts.
    found = depths(adapted, lambda path: "/lora_" in path and "layers/0/" in path)
    assert set(found.values()) == {2}


@pytest.mark.core
def test_each_layer_of_a_stack_takes_its_own_share():
    updates = {"a/[1:3]/kernel": jnp.ones((2, 2, 2)), "a/[1:3]/gain": jnp.ones(2)}
    shares = {f"a/{n}/{name}": n / 4 for n in (1, 2) for name in ("kernel", "gain")}
    scaled = scaled_by_layer(updates | {"b": jnp.ones(())}, shares | {"b": 0.5})
    assert scaled["a/[1:3]/kernel"].tolist() == [[[0.25] * 2] * 2, [[0.5] * 2] * 2]
    assert (scaled["a/[1:3]/gain"].tolist(), scaled["b"].tolist()) == ([0.25, 0.5], 0.5)


@pytest.mark.core
def test_skipped_steps_leave_the_average_alone():
    step, state = start("float16")
    step = type(step)(**vars(step) | {"ema": 0.75})
    state, seen = state._replace(average=MovingAverage.first(state.params)), []
    for value in (STEEP, 0.25, STEEP, 0.0):
        state = step.whole(state, {}, batch(value, 9))
        seen.append(float(state.kept["weight"]))
    assert state.params["weight"] == pytest.approx(0.525)
    assert seen == pytest.approx([1, 0.75, 0.75, 0.75 * 0.75 + 0.25 * 0.525])


@pytest.mark.core
def test_the_average_continues_and_the_best_one_is_restored(tmp_path, capsys):
    changes = {"training": {"ema": 0.95, "epochs": 4, "batch_size": 8}, "logging.every": 1}
    x, y = blobs(40)
    data = {"train": (x, y), "validation": (x, 1 - y)}  # So the first evaluation is the best.
    run = train(tmp_path / "straight", changes, **data)
    assert "still 38% of the average after all 20 steps" in capsys.readouterr().err
    train_until(7, tmp_path / "stopped", changes, **data)
    train(tmp_path / "stopped", changes, **data)
    assert_same_run(tmp_path / "straight", tmp_path / "stopped")
    assert run.summary["model_step"] == 5
    scores = jaxtrain.load(run.folder).evaluate(data["validation"])
    assert scores["loss"] == pytest.approx(run.history["val_loss"][0], abs=1e-6)


def test_the_average_is_planned_for_and_sharded_like_the_weights(tmp_path):
    changes = {"model.hidden": [256], "hardware.sharding": "fsdp"}
    plain, averaged = (
        planned(settings(tmp_path, changes | more), 8).choose().step
        for more in ({}, {"training.ema": 0.5})
    )
    params, kept = averaged.state.params, averaged.state.kept
    assert kept is not params and kept == params
    size = sum(4 * np.prod(each.sharding.shard_shape(each.shape)) for each in params.values())
    assert size < sum(4 * each.size for each in params.values()) / 4
    assert averaged.plan.peak_bytes >= plain.plan.peak_bytes + size
    assert averaged.idle_bytes >= plain.idle_bytes + size
    saved = [jax.tree.leaves(as_arrays(step.state)) for step in (plain, averaged)]
    assert len(saved[1]) == len(saved[0]) + len(params) + 1
