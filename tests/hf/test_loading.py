"""Checkpoints and configs as they are found in the wild."""

import logging

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxtrain.errors import UserError
from jaxtrain.hf.families import FAMILIES
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import copy_base, save_model
from jaxtrain.hf.tensors import Tensor, open_tensors, write_tensors
from jaxtrain.training.job import UserObjects, new_job
from tests.hf import tiny
from tests.run.runs import settings as run_settings


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, metadata={"format": "pt"})


def loaded(folder, task, **options):
    return tiny.weights_of(tiny.load(folder, task, **options))


def assert_equal_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for path, weight in expected.items():
        np.testing.assert_array_equal(actual[path], weight, err_msg=path)


@pytest.mark.parametrize("prefix", ["bert.", ""])
def test_gamma_and_beta_with_or_without_the_prefix(tmp_path, prefix):
    theirs = tiny.tiny_model("bert", "classification")
    theirs.save_pretrained(tmp_path)

    def old(name):
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return name.replace("bert.", prefix)

    ids = {f"{prefix}embeddings.position_ids": np.arange(8)[None]}
    rewrite(tmp_path, lambda tensors: {old(name): t for name, t in tensors.items()} | ids)
    ours = tiny.load(tmp_path, "classification")
    tiny.assert_same_logits(ours, [theirs], "bert", "classification")


@pytest.mark.parametrize("stored", [["embedding"], ["embedding", "head"], ["head"]])
def test_a_tied_head_is_one_parameter_and_stays_tied(tmp_path, stored):
    folder = tiny.tiny_folder(tmp_path / "base", "gpt2")
    expected = loaded(folder, "causal_lm")
    names = {"embedding": "transformer.wte.weight", "head": "lm_head.weight"}

    def store(tensors):
        matrix = tensors.pop(names["embedding"])
        return tensors | {names[place]: matrix.copy() for place in stored}

    rewrite(folder, store)
    weights = loaded(folder, "causal_lm")
    assert_equal_weights(weights, expected)
    [path] = [path for path, weight in weights.items() if len(weight) == tiny.VOCABULARY]

    save_model(Pretrained.open(folder), tmp_path / "out", {path: weights[path] + 1}, "causal_lm")
    assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")
    theirs = tiny.auto_class("gpt2", "causal_lm").from_pretrained(tmp_path / "out")
    assert theirs.lm_head.weight is theirs.transformer.wte.weight
    np.testing.assert_array_equal(theirs.lm_head.weight.detach(), weights[path] + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"lm_head.weight": t["transformer.wte.weight"] + 1}, "tie_word_embeddings"),
        (lambda t: t | {"transformer.h.2.ln_1.bias": np.zeros(16)}, r"h\.2\.ln_1\.bias.*no place"),
        (lambda t: {n: x for n, x in t.items() if "ln_f" not in n}, r"lack transformer\.ln_f"),
        (lambda t: t | {"transformer.wpe.weight": np.zeros((8, 16))}, r"shape \(8, 16\)"),
        (lambda t: t | {"transformer.wpe.weight": np.zeros((64, 16), np.int8)}, "quantised"),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, change, message):
    rewrite(tiny.tiny_folder(tmp_path, "gpt2"), change)
    with pytest.raises(UserError, match=message):
        tiny.load(tmp_path, "causal_lm")


def test_shards_in_bfloat16_equal_the_single_file(tmp_path):
    torch = pytest.importorskip("torch")
    theirs = tiny.tiny_model("llama", "causal_lm").to(torch.bfloat16)
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    theirs.float().save_pretrained(tmp_path / "single")
    shards = sorted((tmp_path / "shards").glob("*.safetensors"))
    assert len(shards) == 2
    expected = loaded(tmp_path / "single", "causal_lm")
    assert_equal_weights(loaded(tmp_path / "shards", "causal_lm"), expected)

    (tmp_path / "copy").mkdir()
    copy_base(Pretrained.open(tmp_path / "shards"), tmp_path / "copy")
    copy = Pretrained.open(tmp_path / "copy")
    shards[1].unlink()
    assert_equal_weights(loaded(copy.name, "causal_lm"), expected)
    with pytest.raises(UserError, match=shards[1].name):
        tiny.load(tmp_path / "shards", "causal_lm")

    # A trained head stays in float32 beside a frozen backbone that stays in bfloat16.
    head = np.full((16, 3), 1.001, np.float32)
    task = "classification"
    save_model(copy, tmp_path / "out", {"head/classifier/kernel": head}, task, tiny.LABELS)
    saved = load_file(tmp_path / "out/model.safetensors")
    assert [name for name, t in saved.items() if t.dtype != jnp.bfloat16] == ["score.weight"]
    reloaded = tiny.auto_class("llama", task).from_pretrained(tmp_path / "out")
    np.testing.assert_array_equal(reloaded.score.weight.detach(), head.T)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("classification", {"outputs": 2}),
        ("classification", {"keep_head": False}),
        ("token_classification", {}),
    ],
)
def test_other_labels_get_a_new_head_and_a_line(tmp_path, caplog, task, options):
    caplog.set_level(logging.INFO, "jaxtrain")
    tiny.tiny_folder(tmp_path, "bert", "classification")
    assert Pretrained.open(tmp_path).labels == tiny.LABELS
    stored = loaded(tmp_path, "classification")
    assert "new head" not in caplog.text
    weights = loaded(tmp_path, task, **options)
    changed = {path for path in weights if not np.array_equal(weights[path], stored[path])}
    assert changed == {"head/classifier/kernel", "head/classifier/bias"}
    assert "keeping its backbone and starting a new head" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "keep_head", "kept"),
    [
        ("BertForQuestionAnswering", True, True),
        ("BertForQuestionAnswering", False, False),
        ("BertForMaskedLM", True, False),
    ],
)
def test_a_stored_answer_head_is_kept_for_its_own_architecture(
    tmp_path, architecture, keep_head, kept
):
    tiny.tiny_folder(tmp_path, "bert", "question_answering")
    base = tiny.configured(tmp_path, "bert", architectures=[architecture])
    shapes = {"head/classifier/kernel": (16, 2), "head/classifier/bias": (2,)}
    assert base.weights("question_answering", shapes, keep_head).keys() == (
        shapes.keys() if kept else set()
    )


@pytest.mark.parametrize(
    ("problem_type", "scores"),
    [
        ("single_label_classification", lambda x: np.exp(x) / np.exp(x).sum()),
        ("multi_label_classification", lambda x: 1 / (1 + np.exp(-x))),
        ("regression", lambda x: x),
    ],
)
def test_the_pipeline_gives_our_labels_and_scores(tmp_path, problem_type, scores):
    base = Pretrained.open(tiny.tiny_folder(tmp_path / "base", "distilbert"))
    ours = tiny.load(base.name, "classification")
    head = {path: w for path, w in tiny.weights_of(ours).items() if path.startswith("head/")}
    save_model(base, tmp_path / "out", head, "classification", [-1, "né", 2.5], problem_type)

    from transformers import pipeline

    found = pipeline("text-classification", str(tmp_path / "out"), top_k=None)("Good fun!")[0]
    logits = tiny.forward(ours, tiny.padded([base.tokenizer()("Good fun!").input_ids], 12))
    expected = dict(zip(["-1", "né", "2.5"], scores(np.asarray(logits)[0, 0]), strict=True))
    assert {item["label"]: item["score"] for item in found} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"hidden_act": "mish"}, "hidden_act"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("roberta", {"is_decoder": True}, "is_decoder"),
        ("modernbert", {"rope_parameters": {"rope_theta": 5}}, "outside a kind of layer"),
        ("deberta-v2", {"embedding_size": 8}, "embedding_size"),
        ("deberta-v2", {"conv_kernel_size": 3, "conv_groups": 2}, "conv_groups"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("llama", {"quantization_config": {"bits": 4}}, "set model.quantize"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "no sliding_window"),
        ("gemma2", {"layer_types": ["full_attention"]}, "names 1 layers, not 2"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("phi3", {"partial_rotary_factor": 0.5}, "missing or wrong"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "remote code"),
        ("resnet", {"hidden_act": "gelu"}, "hidden_act"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "remote code.*convert"),
        ("qwen2", {"rope_scaling": {"type": "linear"}}, "missing or wrong.*factor"),
        ("bert", {"model_type": "bart"}, ", ".join(FAMILIES)),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, settings, message):
    with pytest.raises(UserError, match=message):
        tiny.configured(tmp_path, family, **settings)


def test_rotary_settings_are_read_in_their_older_form(tmp_path):
    scaling = dict(tiny.SETTINGS["llama"]["rope_parameters"])
    older = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    old = tiny.configured(tmp_path / "old", "llama", rope_parameters=None, **older)
    new = tiny.configured(tmp_path / "new", "llama")
    assert old.family.check(old.settings) == new.family.check(new.settings)


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
def test_the_positions_are_those_that_a_text_can_use(tmp_path, family):
    assert tiny.configured(tmp_path, family).max_positions == tiny.POSITIONS


def test_incomplete_folders_are_refused_with_the_fix(tmp_path):
    with pytest.raises(UserError, match="not a folder"):
        Pretrained.open(str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"no config\.json"):
        Pretrained.open(tmp_path)
    base = tiny.configured(tmp_path, "bert")
    with pytest.raises(UserError, match=r"no tokenizer\.json"):
        base.tokenizer()
    with pytest.raises(UserError, match=r"no causal_lm head.*question_answering, masked_lm"):
        base.family.head(base.settings, "causal_lm")
    (tmp_path / "pytorch_model.bin").write_bytes(b"never read")
    with pytest.raises(UserError, match=r"Pickled.*convert.*save_pretrained"):
        base.weights("masked_lm", {})
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(UserError, match=r"Cannot read .*model\.safetensors"):
        base.weights("masked_lm", {})


@pytest.mark.core
def test_written_tensors_are_what_the_library_reads(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        f"{np.dtype(dtype).name}.{rank}": random.normal(0, 9, (3, 5, 1)[:rank]).astype(dtype).T
        for dtype in (jnp.bfloat16, np.float16, np.float32, np.int64)
        for rank in range(4)
    }
    file = tmp_path / "model.safetensors"
    write_tensors(file, {name: Tensor.of(array) for name, array in arrays.items()})
    for found in (load_file(file), {name: t.read() for name, t in open_tensors(file).items()}):
        assert_equal_weights(found, arrays)
        assert all(
            found[n].dtype == a.dtype and found[n].shape == a.shape for n, a in arrays.items()
        )


def test_a_window_lowers_the_count_of_arithmetic(tmp_path):
    def count(window):
        base = tiny.tiny_folder(tmp_path / str(window), "mistral", sliding_window=window)
        config = run_settings(tmp_path / "run", task="causal_lm", model={"pretrained": str(base)})
        job = new_job(config, 1, UserObjects(splits={"train": {"text": ["abcdefghijkl"] * 4}}))
        return job.flops_per_example, job.data.train.lengths().mean()

    (whole, length), (windowed, _) = count(None), count(4)
    hidden_pairs, channels, layers = (length - 4) ** 2 / 2, 4 * 8, 2
    assert whole - windowed == pytest.approx(12 * hidden_pairs * channels * layers)
