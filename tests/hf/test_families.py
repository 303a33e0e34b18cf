"""Every family and head against transformers: logits, gradients and the round trip."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxtrain.hf.families import FAMILIES
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import save_model
from tests.hf import tiny

TEXT_TASKS = ["classification", "token_classification"]
EVERY_HEAD = [
    *((family, task, {}) for family in tiny.ENCODERS for task in [*TEXT_TASKS, "masked_lm"]),
    *(
        (family, task, {"pad_token_id": 1})
        for family in tiny.DECODERS
        for task in [*TEXT_TASKS, "causal_lm"]
    ),
    *((family, "classification", {}) for family in tiny.VISION),
]
VARIANTS = [
    ("bert", "masked_lm", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
    ("gpt2", "causal_lm", {"tie_word_embeddings": False, "n_inner": 20}),
    (
        "llama",
        "causal_lm",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0},
        },
    ),
    ("vit", "classification", {"qkv_bias": False, "patch_size": [4, 8]}),
    ("resnet", "classification", {"layer_type": "basic", "downsample_in_first_stage": True}),
    ("resnet", "classification", {"downsample_in_bottleneck": True}),
]


def names(cases):
    return [f"{family}-{task}" for family, task, _ in cases]


def test_every_family_and_head_is_covered():
    heads = {(name, task) for name, f in FAMILIES.items() for task in f.heads(f.defaults)}
    assert heads == {(family, task) for family, task, _ in EVERY_HEAD}


def logits_and_gradients(model, inputs, cotangent):
    def loss(model):
        logits = model(inputs).reshape(cotangent.shape)
        return (logits * cotangent).sum(), logits

    return tiny.gradients(model, loss)


def assert_round_trip(tmp_path, family, task, ours, theirs):
    labels = None if task.endswith("_lm") else tiny.LABELS
    base = Pretrained.open(tmp_path / "base")
    save_model(base, tmp_path / "saved", tiny.weights_of(ours), task, labels)
    reloaded, report = tiny.auto_class(family, task).from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(report.values()), report
    assert reloaded.config.architectures == [type(theirs).__name__]
    for name, tensor in theirs.state_dict().items():
        if "predictions.bias" not in name or theirs.config.tie_word_embeddings:  # Else unused.
            assert reloaded.state_dict()[name].equal(tensor), name


@pytest.mark.parametrize(("family", "task", "settings"), EVERY_HEAD, ids=names(EVERY_HEAD))
def test_logits_gradients_and_round_trip(tmp_path, family, task, settings):
    torch = pytest.importorskip("torch")
    theirs = tiny.tiny_model(family, task, **settings)
    theirs.save_pretrained(tmp_path / "base")
    if family in tiny.VISION:
        tiny.write_preprocessor(tmp_path / "base", family)
    ours = tiny.load(tmp_path / "base", task)

    pad = getattr(theirs.config, "pad_token_id", 0)
    inputs, arguments, real = tiny.sample_inputs(family, task, pad)
    expected = theirs(**arguments).logits
    cotangent = np.random.default_rng(2).normal(size=expected.shape) * real
    cotangent = (cotangent / np.linalg.norm(cotangent)).astype(np.float32)
    (expected * torch.tensor(cotangent)).sum().backward()
    logits, gradients = logits_and_gradients(ours, inputs, cotangent)
    np.testing.assert_allclose(logits * real, expected.detach().numpy() * real, atol=1e-4, rtol=0)

    # Gradients are laid out as weights are, so saving them gives them transformers' names.
    base = Pretrained.open(tmp_path / "base")
    save_model(base, tmp_path / "gradients", gradients, task)
    saved = load_file(tmp_path / "gradients" / "model.safetensors")
    saved = {base.family.module_name(name): array for name, array in saved.items()}
    parameters = dict(theirs.named_parameters(remove_duplicate=False))
    compared = saved.keys() & parameters.keys()
    assert len(compared) == len(list(theirs.parameters()))
    for name in compared:
        wanted = parameters[name].grad
        np.testing.assert_allclose(saved[name], wanted, atol=1e-4, rtol=0, err_msg=name)

    assert_round_trip(tmp_path, family, task, ours, theirs)


@pytest.mark.parametrize(("family", "task", "settings"), VARIANTS, ids=names(VARIANTS))
def test_settings_that_change_the_mathematics(tmp_path, family, task, settings):
    theirs = tiny.tiny_model(family, task, **settings)
    theirs.save_pretrained(tmp_path / "base")
    if family in tiny.VISION:
        tiny.write_preprocessor(tmp_path / "base", family)
    ours = tiny.load(tmp_path / "base", task)
    tiny.assert_same_logits(ours, [theirs], family, task)
    assert_round_trip(tmp_path, family, task, ours, theirs)


@pytest.mark.core
@pytest.mark.parametrize("name", FAMILIES)
def test_defaults_are_those_of_transformers(name):
    from transformers import AutoConfig

    theirs = AutoConfig.for_model(name).to_dict()
    # transformers computes these from the others, which is what None means in ours.
    ours = {key: value for key, value in FAMILIES[name].defaults.items() if value is not None}
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 7
    for key in shared:
        np.testing.assert_equal(ours[key], theirs[key], err_msg=key)


@pytest.mark.core
@pytest.mark.parametrize(("family", "key"), [("gpt2", "n_head"), ("distilbert", "n_heads")])
def test_a_settings_second_name_wins_as_in_transformers(tmp_path, family, key):
    from transformers import AutoConfig

    ours = tiny.configured(tmp_path, family, num_attention_heads=2)
    theirs = AutoConfig.from_pretrained(tmp_path)
    assert ours.settings[key] == getattr(theirs, key) == 2
    assert ours.family.aliases == theirs.attribute_map
