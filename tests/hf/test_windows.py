"""Decoders with windows, caps or layers that differ, as training and generation run them.

The texts are longer than the window, and transformers takes each one alone.
"""

import jax
import numpy as np
import pytest

from jaxtrain.hardware.stacks import Stack, layer_paths, like_layers, stacked
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.tensors import Tensor
from jaxtrain.models.pure_model import Mode, PureModel
from jaxtrain.tasks.chunked_loss import Vocabulary, chunked_cross_entropy
from tests.hf import tiny

BLOCKS = "backbone/blocks/layers"
TEXTS = [np.random.default_rng(n).integers(5, tiny.VOCABULARY, n) for n in (13, 9, 3, 18)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WINDOWED = {"use_sliding_window": True, "sliding_window": tiny.WINDOW}
CASES = {
    "gemma2": {},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "gemma3": {},
    "mistral": {},
    "phi3": {},
    "smollm3": {**WINDOWED, "rope_scaling": YARN},
    "qwen3": {**WINDOWED, "max_window_layers": 1, "rope_scaling": YARN, "rope_theta": 20.0},
}


@pytest.fixture(scope="module", params=CASES)
def twins(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    theirs = tiny.tiny_model(request.param, "causal_lm", **CASES[request.param])
    theirs.save_pretrained(folder)
    base = Pretrained.open(folder)
    model = PureModel(lambda rngs: base.build("causal_lm", None, None, rngs))
    readers = base.weights("causal_lm", {path: like.shape for path, like in model.params.items()})
    return theirs, base, model, {path: read() for path, read in readers.items()}


def in_one_loop(model, weights):
    stacks = like_layers(BLOCKS, range(2), lambda prefix: model.layer_specs[prefix[:-1]])
    assert stacks == [Stack(BLOCKS, range(2))]
    return {
        path: np.stack([weights[layer] for layer in layer_paths(path)]).reshape(like.shape)
        for path, like in stacked(model.params, stacks).items()
    }


@pytest.mark.product
def test_packed_texts_in_one_loop_give_the_logits_and_the_gradients(twins):
    torch = pytest.importorskip("torch")
    theirs, base, model, weights = twins
    expected = [theirs(input_ids=torch.tensor(text[None, :-1])).logits[0] for text in TEXTS]
    expected, following = torch.cat(expected), np.concatenate([text[1:] for text in TEXTS])
    expected_loss = torch.nn.functional.cross_entropy(expected, torch.tensor(following))
    expected_loss.backward()

    held = in_one_loop(model, weights)
    rows = TEXTS[:2], TEXTS[2:]
    tokens = tiny.packed([[text[:-1] for text in row] for row in rows], 22)
    targets = tiny.packed([[text[1:] for text in row] for row in rows], 22).ids
    real = tokens.segments > 0

    def loss(held):
        module = model.module(held, Mode())
        hidden, vocabulary = module.backbone(tokens), Vocabulary(*module.output_embedding())
        total = chunked_cross_entropy(hidden, vocabulary, targets, np.float32(real / real.sum()))
        return total, module.logits(hidden)

    (total, logits), gradients = tiny.quick_jit(jax.value_and_grad(loss, has_aux=True))(held)
    np.testing.assert_allclose(np.asarray(logits)[real], expected.detach(), atol=1e-4, rtol=0)
    assert float(total) == pytest.approx(expected_loss.item(), abs=1e-5)

    by_layer = {
        layer: Tensor.of(np.asarray(gradient).reshape(-1, *weights[layer].shape)[index])
        for path, gradient in gradients.items()
        for index, layer in enumerate(layer_paths(path))
    }
    found = base.state_dict.save("causal_lm", by_layer)
    found = {base.family.module_name(name): tensor for name, tensor in found.items()}
    wanted = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    assert len(wanted) == len(base.family.rows(base.settings, "causal_lm"))
    for name, gradient in wanted.items():
        np.testing.assert_allclose(found[name].read(), gradient, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.product
def test_the_cache_gives_the_logits_in_one_loop(twins):
    torch = pytest.importorskip("torch")
    theirs, _, model, weights = twins

    def logits(module, tokens, caches):
        return module.logits(module.backbone(tokens, caches=caches))

    found = tiny.through_the_cache(model, in_one_loop(model, weights), TEXTS[-1], 6, logits)
    expected = theirs(input_ids=torch.tensor(TEXTS[-1][None])).logits[0].detach()
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
