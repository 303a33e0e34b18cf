"""Every family and head against transformers: logits, gradients and the round trip."""

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxtrain.hf.families import FAMILIES
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import save_model
from jaxtrain.models.parts import Dropout
from tests.hf import tiny

TEXT_HEADS = ["classification", "token_classification"]
EVERY_HEAD = [
    *(
        (family, head, {})
        for family in tiny.ENCODERS
        for head in [*TEXT_HEADS, "question_answering", "masked_lm"]
    ),
    *(
        (family, head, {"pad_token_id": 1})
        for family in tiny.DECODERS
        for head in [*TEXT_HEADS, "causal_lm"]
        if not (family.startswith("gemma3") and head == "token_classification")
    ),
    *((family, "classification", {}) for family in tiny.VISION),
    *((family, "classification", {}) for family in tiny.AUDIO),
]
MODERNBERT_BIASES = {f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")}
VARIANTS = [
    ("bert", "masked_lm", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
    ("modernbert", "classification", {"classifier_pooling": "cls", **MODERNBERT_BIASES}),
    ("modernbert", "masked_lm", {"decoder_bias": False, "tie_word_embeddings": False}),
    ("deberta-v2", "classification", {"conv_kernel_size": 3, "conv_act": "gelu"}),
    ("deberta-v2", "masked_lm", {"legacy": False, "share_att_key": False, "position_buckets": -1}),
    ("deberta-v2", "classification", {"pos_att_type": ["p2c"], "attention_head_size": 4}),
    ("deberta-v2", "classification", {"relative_attention": False, "position_biased_input": True}),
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
    ("dinov2", "classification", {"use_swiglu_ffn": True, "image_size": 8, "qkv_bias": False}),
    ("convnext", "classification", {"layer_scale_init_value": 0.0, "depths": [2, 2]}),
]


def names(cases):
    return [f"{family}-{head}" for family, head, _ in cases]


def test_every_family_and_head_is_covered():
    heads = {(name, head) for name, f in FAMILIES.items() for head in f.heads(f.defaults)}
    decoders = {("t5", "seq2seq"), ("whisper", "seq2seq")}  # In test_encoder_decoders.py.
    assert heads == {(family, head) for family, head, _ in EVERY_HEAD} | decoders


def logits_and_gradients(model, inputs, cotangent):
    def loss(model):
        logits = model(inputs).reshape(cotangent.shape)
        return (logits * cotangent).sum(), logits

    return tiny.gradients(model, loss)


def assert_round_trip(tmp_path, family, head, ours, theirs):
    labels = tiny.labels_for(head)
    base = Pretrained.open(tmp_path / "base")
    save_model(base, tmp_path / "saved", tiny.weights_of(ours), head, labels)
    reloaded, report = tiny.auto_class(family, head).from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(report.values()), report
    assert reloaded.config.architectures == [type(theirs).__name__]
    for name, tensor in theirs.state_dict().items():
        if "predictions.bias" not in name or theirs.config.tie_word_embeddings:  # Else unused.
            assert reloaded.state_dict()[name].equal(tensor), name


def is_slow(family, head):
    """The README's command compares one head of each family, and all of BERT's."""
    return family != "bert" and head != ("causal_lm" if family in tiny.DECODERS else TEXT_HEADS[0])


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [pytest.param(*case, marks=[pytest.mark.slow] * is_slow(*case[:2])) for case in EVERY_HEAD],
    ids=names(EVERY_HEAD),
)
def test_logits_gradients_and_round_trip(tmp_path, family, head, settings):
    torch = pytest.importorskip("torch")
    theirs = tiny.tiny_model(family, head, **settings)
    theirs.save_pretrained(tmp_path / "base")
    if family in tiny.VISION:
        tiny.write_preprocessor(tmp_path / "base", family)
    ours = tiny.load(tmp_path / "base", head)

    pad = getattr(theirs.config, "pad_token_id", 0)
    inputs, arguments, real = tiny.sample_inputs(family, head, pad)
    expected = tiny.logits_of(theirs(**arguments))
    cotangent = np.random.default_rng(2).normal(size=expected.shape) * real
    cotangent = (cotangent / np.linalg.norm(cotangent)).astype(np.float32)
    (expected * torch.tensor(cotangent)).sum().backward()
    logits, gradients = logits_and_gradients(ours, inputs, cotangent)
    np.testing.assert_allclose(logits * real, expected.detach().numpy() * real, atol=1e-4, rtol=0)

    # Gradients are laid out as weights are, so saving them gives them transformers' names.
    base = Pretrained.open(tmp_path / "base")
    save_model(base, tmp_path / "gradients", gradients, head)
    saved = load_file(tmp_path / "gradients" / "model.safetensors")
    saved = {base.family.module_name(name): array for name, array in saved.items()}
    parameters = dict(theirs.named_parameters(remove_duplicate=False))
    unused = [name for name in parameters if "vision_tower" in name or "multi_modal" in name]
    unused += [name for name in parameters if name.endswith("mask_token")]
    compared = saved.keys() & parameters.keys() - set(unused)
    assert len(compared) == len(list(theirs.parameters())) - len(unused)
    for name in (name for name in compared if parameters[name].requires_grad):
        wanted = parameters[name].grad
        np.testing.assert_allclose(saved[name], wanted, atol=1e-4, rtol=0, err_msg=name)

    assert_round_trip(tmp_path, family, head, ours, theirs)


@pytest.mark.product
@pytest.mark.parametrize(("family", "head", "settings"), VARIANTS, ids=names(VARIANTS))
def test_settings_that_change_the_mathematics(tmp_path, family, head, settings):
    theirs = tiny.tiny_model(family, head, **settings)
    theirs.save_pretrained(tmp_path / "base")
    if family in tiny.VISION:
        tiny.write_preprocessor(tmp_path / "base", family)
    ours = tiny.load(tmp_path / "base", head)
    tiny.assert_same_logits(ours, [theirs], family, head)
    assert_round_trip(tmp_path, family, head, ours, theirs)


@pytest.mark.core
@pytest.mark.parametrize("name", FAMILIES)
def test_defaults_are_those_of_transformers(name):
    from transformers import AutoConfig

    theirs = AutoConfig.for_model(name).get_text_config().to_dict()
    # transformers computes these from the others, which is what None means in ours.
    ours = {key: value for key, value in FAMILIES[name].defaults.items() if value is not None}
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 7
    for key in shared:
        np.testing.assert_equal(ours[key], theirs[key], err_msg=key)
    # This also covers the settings that are computed, or that transformers keeps in another form.
    family = FAMILIES[name]
    assert family.check(family.defaults) == family.check({**family.defaults, **theirs})


@pytest.mark.parametrize("name", FAMILIES)
def test_traits_are_true_of_transformers_model(name):
    family = FAMILIES[name]
    theirs = tiny.tiny_model(name, tiny.default_task(name))
    reader = theirs.get_encoder() if name == "t5" else theirs
    attentions = [m for m in reader.modules() if type(m).__name__.endswith("Attention")]
    assert family.attends == bool(attentions) == bool(family.attention_dropouts)
    assert family.causal == any(getattr(each, "is_causal", False) for each in attentions)
    modalities = {"input_ids": "text", "pixel_values": "image", "input_features": "audio"}
    assert family.modality == modalities[theirs.main_input_name]
    types = [p for path, p in theirs.named_parameters() if "token_type" in path]
    assert family.token_types(theirs.config.to_dict()) == sum(map(len, types))


def dropout_rates(base, head, dropout):
    model = nnx.eval_shape(lambda: base.build(head, 3, dropout, nnx.Rngs(0)))
    return {path: m.rate for path, m in nnx.iter_graph(model) if isinstance(m, Dropout) and m.rate}


@pytest.mark.product
@pytest.mark.parametrize("name", FAMILIES)
def test_every_dropout_rate_of_every_head_is_declared(tmp_path, name):
    rates = {key: 0.5 for key in FAMILIES[name].defaults if "drop" in key}
    base = tiny.configured(tmp_path, name, **rates)
    assert {*base.family.dropouts, *base.family.attention_dropouts} == rates.keys()
    for head in base.family.heads(base.settings):
        assert dropout_rates(base, head, 0.0) == {}


@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_only_distilbert_drops_before_the_answers_logits(tmp_path, family):
    base = tiny.configured(tmp_path, family, qa_dropout=0.4)
    rates = dropout_rates(base, "question_answering", None)
    found = [rate for path, rate in rates.items() if path[0] == "head"]
    assert found == ([0.4] if family == "distilbert" else [])


@pytest.mark.core
@pytest.mark.parametrize(("family", "key"), [("gpt2", "n_head"), ("distilbert", "n_heads")])
def test_a_settings_second_name_wins_as_in_transformers(tmp_path, family, key):
    from transformers import AutoConfig

    ours = tiny.configured(tmp_path, family, num_attention_heads=2)
    theirs = AutoConfig.from_pretrained(tmp_path)
    assert ours.settings[key] == getattr(theirs, key) == 2
    assert ours.family.aliases == theirs.attribute_map
