"""LoRA against peft: the saved adapter, reading it back, and the merge."""

import json

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxtrain.errors import UserError
from jaxtrain.hf.adapter import MODEL_CONFIG, Adapter, merge_adapter, save_adapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.models.lora import add_lora
from tests.hf import tiny

RANK, ALPHA = 2, 3
PEFT_CLASSES = {
    "classification": "PeftModelForSequenceClassification",
    "token_classification": "PeftModelForTokenClassification",
    "question_answering": "PeftModelForQuestionAnswering",
    "causal_lm": "PeftModelForCausalLM",
    "masked_lm": "PeftModel",
}


def adapted(base, head, targets, stored=True):
    """A model with random adapters and a random new head, and the weights that those are."""

    def build(rngs):
        model = base.build(head, 3, None, rngs)
        add_lora(model, RANK, ALPHA, 0.1, base.lora_targets(targets), rngs)
        return model

    kept = {}

    def readers(shapes):
        kept.update(base.weights(head, shapes, keep_head=False) if stored else {})
        return kept

    model = tiny.filled(build, readers)
    weights = tiny.weights_of(model).items()
    trains_head = not head.endswith("_lm")
    return model, {p: w for p, w in weights if p not in kept or (trains_head and "head/" in p)}


@pytest.mark.product
@pytest.mark.parametrize(
    ("family", "stored_head", "head", "targets"),
    [
        ("llama", "causal_lm", "causal_lm", None),
        ("qwen3", "causal_lm", "classification", ["q_proj", "value"]),
        ("gemma3", "causal_lm", "causal_lm", None),
        ("gemma3_text", "causal_lm", "classification", ["q_proj"]),
        ("phi3", "causal_lm", "causal_lm", ["query", "value", "gate_up_proj"]),
        ("gpt2", "causal_lm", "causal_lm", None),
        ("gpt2", "causal_lm", "token_classification", ["query", "value", "mlp.c_proj"]),
        ("bert", "masked_lm", "classification", ["down"]),
        ("bert", "classification", "masked_lm", ["query"]),
        ("roberta", "masked_lm", "classification", None),
        ("distilbert", "masked_lm", "classification", ["q_lin"]),
        ("bert", "classification", "question_answering", None),
        ("distilbert", "question_answering", "question_answering", ["q_lin"]),
        ("roberta", "masked_lm", "question_answering", ["value"]),
        ("modernbert", "masked_lm", "classification", None),
        ("modernbert", "masked_lm", "question_answering", ["value", "Wi"]),
        ("deberta-v2", "masked_lm", "classification", None),
        ("mpnet", "masked_lm", "token_classification", ["q", "o"]),
        ("vit", "classification", "classification", None),
    ],
)
def test_peft_loads_the_adapter_and_the_merge_agrees(tmp_path, family, stored_head, head, targets):
    peft = pytest.importorskip("peft")
    from transformers import AutoConfig, AutoTokenizer

    settings = {"pad_token_id": 1} if family in tiny.DECODERS else {}
    base = Pretrained.open(tiny.tiny_folder(tmp_path / "base", family, stored_head, **settings))
    ours, trained = adapted(base, head, targets)
    folder, labels = tmp_path / "adapter", tiny.labels_for(head)
    save_adapter(base, folder, trained, head, labels, alpha=ALPHA)

    auto = tiny.auto_class(family, head)
    config = AutoConfig.from_pretrained(folder / MODEL_CONFIG)
    theirs = peft.PeftModel.from_pretrained(auto.from_pretrained(base.name, config=config), folder)
    merge_adapter(folder, base, tmp_path / "merged")
    merged = auto.from_pretrained(tmp_path / "merged")
    # peft's wrapper for this head takes token_type_ids, and does not pass them on.
    drops_types = (family, head) == ("bert", "question_answering")
    unmerged = theirs.get_base_model() if drops_types else theirs
    tiny.assert_same_logits(ours, [merged, unmerged], family, head)

    stored = Adapter(folder).tensors(base)
    assert stored.keys() == trained.keys()
    for path, weight in trained.items():
        np.testing.assert_array_equal(stored[path].read(), weight)
    assert peft.PeftConfig.from_pretrained(folder).base_model_name_or_path == base.name
    assert type(theirs).__name__ == ("PeftModel" if family in tiny.VISION else PEFT_CLASSES[head])
    if base.family.modality == "text":
        assert AutoTokenizer.from_pretrained(folder)("a b") == base.tokenizer()("a b")


def test_an_adapter_that_names_its_head_regression_opens_and_merges(tmp_path):
    base = Pretrained.open(tiny.tiny_folder(tmp_path / "base", "distilbert"))
    ours, trained = adapted(base, "classification", None)
    folder = tmp_path / "adapter"
    save_adapter(base, folder, trained, "classification", tiny.LABELS, "regression", alpha=ALPHA)
    config = json.loads((folder / MODEL_CONFIG).read_text())
    assert config["jaxtrain"].keys() == {"task", "lora_targets", "base_weights"}
    config["jaxtrain"]["task"] = "regression"
    (folder / MODEL_CONFIG).write_text(json.dumps(config))

    assert Adapter(folder).tensors(base).keys() == trained.keys()
    merge_adapter(folder, base, tmp_path / "merged")
    merged = tiny.auto_class("distilbert", "classification").from_pretrained(tmp_path / "merged")
    assert merged.config.problem_type == "regression"
    tiny.assert_same_logits(ours, [merged], "distilbert", "classification")


def test_the_merge_keeps_the_bases_precision(tmp_path):
    torch = pytest.importorskip("torch")
    tiny.tiny_model("llama", "causal_lm").to(torch.bfloat16).save_pretrained(tmp_path / "base")
    base = Pretrained.open(tmp_path / "base")
    _, trained = adapted(base, "causal_lm", ["q_proj"])
    save_adapter(base, tmp_path / "adapter", trained, "causal_lm", alpha=ALPHA)
    merge_adapter(tmp_path / "adapter", base, tmp_path / "merged")

    before, after = (
        load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged")
    )
    assert {tensor.dtype.name for tensor in after.values()} == {"bfloat16"}
    assert json.loads((tmp_path / "merged/config.json").read_text())["dtype"] == "bfloat16"
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {f"model.layers.{i}.self_attn.q_proj.weight" for i in (0, 1)}


@pytest.mark.core
def test_adapters_add_paths_and_start_as_no_change(tmp_path):
    base = tiny.configured(tmp_path, "gpt2")
    model = tiny.filled(lambda rngs: base.build("causal_lm", None, None, rngs))
    tokens = tiny.padded([[1, 2, 3]], 4)
    paths, logits = tiny.weights_of(model).keys(), tiny.forward(model, tokens)
    add_lora(model, RANK, ALPHA, 0.0, base.lora_targets(["c_attn"]), nnx.Rngs(0))
    assert tiny.weights_of(model).keys() ^ paths == {
        f"backbone/blocks/layers/{block}/attention/{layer}/lora_{factor}"
        for block in (0, 1)
        for layer in ("query", "key", "value")
        for factor in "ab"
    }
    np.testing.assert_allclose(tiny.forward(model, tokens), logits, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("gpt2", ["c_proj"], ["down", "output"]),
        ("bert", ["dense"], ["down", "output", "up"]),
        ("bert", ["output"], ["output"]),
        ("vit", ["q_proj", "value", "fc1"], ["query", "up", "value"]),
        ("llama", ["all-linear"], None),
    ],
)
def test_targets_may_be_named_either_way(tmp_path, family, targets, expected):
    assert tiny.configured(tmp_path, family).lora_targets(targets) == expected


def test_bad_targets_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"model\.lora\.targets.*Did you mean 'q_proj'"):
        tiny.configured(tmp_path, "llama").lora_targets(["qproj"])
    with pytest.raises(UserError, match="freeze: backbone"):
        adapted(tiny.configured(tmp_path, "resnet"), "classification", None, stored=False)


def test_an_adapter_is_refused_on_another_base(tmp_path):
    base = tiny.configured(tmp_path / "base", "llama")
    _, weights = adapted(base, "causal_lm", None, stored=False)
    trained = {path: weight for path, weight in weights.items() if "lora_" in path}
    save_adapter(base, tmp_path / "adapter", trained, "causal_lm", alpha=ALPHA)
    for layers in (1, 3):
        other = tiny.configured(tmp_path / "other", "llama", num_hidden_layers=layers)
        with pytest.raises(UserError, match="Was it trained on"):
            Adapter(tmp_path / "adapter").tensors(other)
