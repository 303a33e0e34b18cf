"""How texts are laid out in rows changes neither values nor gradients. Nor does remat."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxtrain.errors import UserError
from jaxtrain.models.built_in import gpt
from jaxtrain.models.lora import add_lora
from jaxtrain.models.parts import Dropout
from jaxtrain.models.resnet import resnet18, resnet50
from tests.hf import tiny


def random_model(tmp_path, family, task="classification"):
    base = tiny.configured(tmp_path, family)
    return tiny.filled(lambda rngs: base.build(task, 3, None, rngs))


@pytest.mark.product
@pytest.mark.parametrize(
    "family", ["bert", "roberta", "gpt2", pytest.param("qwen3", marks=pytest.mark.core)]
)
def test_packed_rows_read_in_slots_equal_whole_padded_rows(tmp_path, family):
    model = random_model(tmp_path, family)
    random = np.random.default_rng(len(family))
    lengths = random.integers(1, 8, size=6)
    texts = [random.integers(5, tiny.VOCABULARY, length) for length in lengths]
    places = random.integers(0, lengths)
    starts = np.cumsum(lengths.reshape(2, 3), axis=1) - lengths.reshape(2, 3)
    together = tiny.packed([texts[:3], texts[3:]], 24)
    cotangent = random.normal(size=(6, 3)).astype(np.float32)

    def alone(model):
        logits = model(tiny.padded(texts, 8))[np.arange(6), places]
        return (logits * cotangent).sum(), logits

    def in_slots(model):
        model.backbone.blocks.remat = True
        logits = model(together._replace(reads=starts + places.reshape(2, 3))).reshape(6, 3)
        return (logits * cotangent).sum(), logits

    expected, expected_gradients = tiny.gradients(model, alone)
    actual, gradients = tiny.gradients(model, in_slots)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.abs(gradients["backbone/stem/tokens/embedding"]).max() > 1e-4
    for path, wanted in expected_gradients.items():
        np.testing.assert_allclose(gradients[path], wanted, atol=2e-5, err_msg=path)


@pytest.mark.parametrize("family", ["distilbert", "llama"])
def test_a_text_padded_to_4_and_to_16_gives_equal_logits(tmp_path, family):
    model = random_model(tmp_path, family)
    short, long = (tiny.forward(model, tiny.padded([[7, 8, 9]], length)) for length in (4, 16))
    np.testing.assert_allclose(np.asarray(short)[:, :3], np.asarray(long)[:, :3], atol=1e-6)


def test_the_last_block_multiplies_only_where_the_head_reads(tmp_path):
    model = random_model(tmp_path, "bert")
    graph, state = nnx.split(model)
    tokens = tiny.padded([[7] * 11], 11)._replace(reads=np.zeros((1, 1), np.int32))
    program = jax.make_jaxpr(lambda state: nnx.merge(graph, state)(tokens))(state)
    products = re.findall(r"f32\[(\d+),24\] = dot_general", str(program))
    assert products == ["11", "1"]


@pytest.mark.core
@pytest.mark.parametrize("family", ["bert", "qwen3", "vit"])
def test_16_bit_matrices_leave_the_residual_stream_in_float32(tmp_path, family):
    base = tiny.configured(tmp_path, family)
    images = np.ones((1, tiny.IMAGE_SIZE, tiny.IMAGE_SIZE, 3), np.float32)
    inputs = images if base.family.modality == "image" else tiny.padded([[7, 8]], 4)

    def features():
        model = base.build("classification", 3, 0.1, nnx.Rngs(0))
        add_lora(model, 2, 4, 0.1, None, nnx.Rngs(1))
        for _, module in nnx.iter_graph(model):
            if isinstance(module, nnx.Linear | nnx.Conv):
                module.dtype = jnp.bfloat16
        return model.backbone(inputs), model(inputs)

    program = jax.make_jaxpr(features)()
    products = [e for e in program.eqns if e.primitive.name == "dot_general"]
    assert {str(x.aval.dtype) for e in products for x in e.invars} == {"bfloat16"}
    assert program.out_avals[0].dtype == jnp.float32


@pytest.mark.parametrize("family", tiny.SETTINGS)
def test_dropout_overrides_every_rate(tmp_path, family):
    base = tiny.configured(tmp_path, family)
    head = "seq2seq" if family == "t5" else "classification"

    def rates(dropout):
        model = nnx.eval_shape(lambda: base.build(head, 3, dropout, nnx.Rngs(0)))
        return {m.rate for _, m in nnx.iter_graph(model) if isinstance(m, Dropout)}

    assert rates(0.0) == {0.0}
    assert rates(0.35) - {0.0} == {0.35}


@pytest.mark.core
def test_dropout_is_on_in_training_alone_and_survives_remat():
    model = tiny.filled(lambda rngs: gpt(20, 8, 8, 1, 2, 0.3, None, rngs))
    tokens = tiny.padded([[1, 2, 3]], 4)

    def calls(model):
        steady = model(tokens), model(tokens)
        model.train()
        model.backbone.stem.eval()
        model.backbone.blocks.remat = True
        return *steady, model(tokens), model(tokens)

    graph, state = nnx.split(model)
    first, second, third, fourth = tiny.quick_jit(lambda s: calls(nnx.merge(graph, s)))(state)
    assert np.array_equal(first, second)
    assert not np.allclose(first, third)
    assert not np.allclose(third, fourth)


def test_filler_rows_do_not_count_in_a_resnets_statistics(tmp_path):
    model = random_model(tmp_path, "resnet")
    model.train()
    graph, state = nnx.split(model)

    @tiny.quick_jit
    def run(state, images):
        model = nnx.merge(graph, state)
        return model(images, jnp.array([True, True, False]))[:2], nnx.state(model, nnx.BatchStat)

    images = np.random.default_rng(0).normal(size=(3, 16, 16, 3)).astype(np.float32)
    other = np.concatenate([images[:2], 9 + images[2:]])
    results = [jax.tree.leaves(run(state, batch)) for batch in (images, other)]
    for a, b in zip(*results, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda rngs: resnet18((224, 224, 3), 1000, rngs), 11_689_512),
        (lambda rngs: resnet50((224, 224, 3), 1000, rngs), 25_557_032),
        (lambda rngs: gpt(50257, 1024, 768, 12, 12, 0.0, None, rngs), 124_439_808),
    ],
    ids=["resnet18", "resnet50", "gpt"],
)
def test_built_in_models_have_their_published_sizes(build, count):
    state = nnx.state(nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Param)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == count


def test_a_resnet_refuses_a_table():
    with pytest.raises(UserError, match=r"data\.shape"):
        resnet18((784,), 10, nnx.Rngs(0))


@pytest.mark.slow
def test_on_the_cpu_a_deep_models_backward_pass_does_not_sum_its_residuals_again(tmp_path):
    def most_operands(layers):
        sizes = {"hidden_size": 256, "intermediate_size": 256}
        base = tiny.configured(
            tmp_path / str(layers), "modernbert", num_hidden_layers=layers, **sizes
        )
        model = nnx.eval_shape(lambda: base.build("classification", 2, 0.0, nnx.Rngs(0)))
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        tokens = tiny.padded([[7] * 64] * 4, 64)
        loss = jax.grad(lambda params, rest: nnx.merge(graph, params, rest)(tokens).sum())
        program = tiny.quick_jit(loss).lower(params, rest).compile().as_text()
        return max(operands.count("%") for operands in re.findall(r" fusion\(([^)]*)\)", program))

    assert most_operands(6) <= 1.2 * most_operands(3)
