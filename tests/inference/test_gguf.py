"""GGUF files, with the real llama.cpp and transformers as the judges."""

import json
import subprocess
import tracemalloc

import numpy as np
import pytest

import jaxtrain
from jaxtrain.cli import main as cli
from jaxtrain.errors import UserError
from jaxtrain.hf.tensors import Tensor
from jaxtrain.kernels.quantized import rounded
from tests.data.encoders.helpers import prompt_ids
from tests.hf import tiny
from tests.inference.llama_cpp import program, serving
from tests.inference.models import (
    AWKWARD,
    CHAT,
    PAIRS,
    ROWS,
    TURNS,
    as_saved,
    random_model,
    shipped_template,
    shuffled_texts,
    tokenizer,
)
from tests.run.runs import train

gguf = pytest.importorskip("gguf")
torch = pytest.importorskip("torch")

LLAMA3 = tiny.SETTINGS["llama"]["rope_parameters"]
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 6, "sliding_window": 8}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
STRETCHED = GEMMA3["rope_parameters"] | {"full_attention": YARN}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
MODELS = {
    "llama3": ("llama", "llama3", {"rope_parameters": LLAMA3, "head_dim": 16}),
    "llama2": ("llama", "prepend", {"rope_parameters": LINEAR, "attention_bias": True}),
    "smollm2": ("llama", "smollm", {"tie_word_embeddings": True, "mlp_bias": True}),
    "mistral": ("mistral", "llama2", {"sliding_window": 128}),
    "unwindowed": ("mistral", "prepend", {"sliding_window": None, "head_dim": 16}),
    "qwen2": ("qwen2", "qwen", {"rope_parameters": YARN}),
    "qwen3": (
        "qwen3",
        "qwen",
        {"rope_parameters": YARN | {"attention_factor": 1.4}, "head_dim": 16},
    ),
    "gemma2": ("gemma2", "gemma", GEMMA | CAPS),
    "gemma3_text": ("gemma3_text", "gemma", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", "gemma", GEMMA | {"num_hidden_layers": 7}),
    "smollm3": ("smollm3", "gpt2", {"num_hidden_layers": 5}),
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.random.default_rng(0).integers(5, 600, 40).tolist()


def exported(tmp_path, model=None, words=None, rows=None, **options):
    run = as_saved(
        tmp_path / "model", model or random_model("llama"), words or tokenizer("llama3"), rows
    )
    run.export(tmp_path / "model.gguf", "gguf", **options)
    return tmp_path / "model.gguf"


def field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


def largest_difference(server, model):
    """In log-probabilities, after texts that are shorter and longer than any window."""
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].log_softmax(-1).numpy()
    return max(
        np.abs(server.log_probabilities(IDS[:length], ROWS) - expected[length - 1]).max()
        for length in (3, 20, 40)
    )


def prompt_of(words, chat):
    return words.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_tokens_and_logits_of_transformers(tmp_path, name):
    family, kind, settings = MODELS[name]
    model, words = random_model(family, **settings), tokenizer(kind)
    with serving(exported(tmp_path, model, words)) as server:
        print(f"{name}: log-probabilities differ by {(gap := largest_difference(server, model))}")
        assert gap < 0.02
        assert server.prompt(CHAT) == prompt_of(words, CHAT)
        for text in AWKWARD + shuffled_texts(20):
            text = f"<turn>{text}<think> {text}<over>"
            assert server.tokens(text) == words.encode(text, add_special_tokens=False), text
        spaced = words.encode("<turn>a  b\n\nc<think>", add_special_tokens=False)[1:]
        written = "".join(server.ask("/detokenize", tokens=[2, n])["content"][4:] for n in spaced)
        assert written.lstrip() == "a  b\n\nc<think>"


@pytest.mark.llama_cpp
def test_q8_0_is_close_and_only_our_own_files_are_replaced(tmp_path):
    model = random_model("llama")
    out = exported(tmp_path, model)
    run, theirs = jaxtrain.load(tmp_path / "model"), tmp_path / "theirs.gguf"
    subprocess.run([program("llama-quantize"), out, theirs, "f32", "1"], check=True)
    run.export(out, "gguf", type="q8_0")
    ours = {tensor.name: tensor for tensor in gguf.GGUFReader(out).tensors}
    assert ours["blk.0.attn_q.weight"].tensor_type == gguf.GGMLQuantizationType.Q8_0
    assert ours["blk.0.ffn_down.weight"].tensor_type == gguf.GGMLQuantizationType.F16
    with serving(out) as server:
        assert 0.001 < largest_difference(server, model) < 0.3
    with pytest.raises(UserError, match="already exists"):
        run.export(theirs, "gguf")


@pytest.mark.hub
@pytest.mark.llama_cpp
def test_a_tuned_smollm2_answers_in_llama_cpp_as_in_transformers(tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = AutoTokenizer.from_pretrained(SMOLLM)
    changes = {"task": "causal_lm", "model": {"pretrained": SMOLLM, "lora": {}}}
    changes |= {"training": {"steps": 8, "batch_size": 1}, "optimizer.learning_rate": 2e-3}
    run = train(tmp_path / "run", changes, train={"messages": [CHAT[:2]]})
    run.export(tmp_path / "tuned.gguf", "gguf")
    base = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tuned = PeftModel.from_pretrained(base, run.folder / "model")
    with serving(tmp_path / "tuned.gguf") as server:
        for text in AWKWARD + shuffled_texts(200):
            assert server.tokens(text) == words.encode(text), text
        for chat in (CHAT[:1], CHAT):
            ids = prompt_of(words, chat)
            assert server.prompt(chat) == ids
            expected = tuned.generate(torch.tensor([ids]), max_new_tokens=60, do_sample=False)
            answer = server.greedy(ids, 60)
            assert answer["tokens"] == expected[0, len(ids) :].tolist()
            assert answer["stop_type"] == "eos"


@pytest.mark.slow
@pytest.mark.llama_cpp
def test_a_quantised_runs_adapter_joins_the_rounded_weights_and_stops_its_turn(tmp_path):
    base, words = random_model("llama").bfloat16(), tokenizer("llama3")
    base.save_pretrained(tmp_path / "base")
    words.save_pretrained(tmp_path / "base")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT[:2]}))
    changes = {
        "task": "causal_lm",
        "model": {"pretrained": str(tmp_path / "base"), "lora": {}, "quantize": "int8"},
        "data.train": str(tmp_path / "chats.jsonl"),
        "training": {"steps": 60, "batch_size": 1},
        "optimizer.learning_rate": 0.01,
    }
    train(tmp_path / "run", changes)
    out = tmp_path / "out" / "tuned.gguf"
    assert cli.run(["export", str(tmp_path / "run"), "--format", "gguf", "--out", str(out)]) == 0
    for name, tensor in base.float().state_dict().items():
        if name.endswith("proj.weight"):
            tensor.copy_(torch.tensor(rounded(tensor.numpy().T, "int8").T))
    peft = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path / "run/model")
    with serving(out) as server:
        assert largest_difference(server, peft) < 0.02
        [choice] = server.ask("/v1/chat/completions", messages=CHAT[:1], temperature=0)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("It is 42.", "stop")
    assert 'PARAMETER stop """<over>"""' in (out.parent / "Modelfile").read_text()
    assert sorted(path.name for path in out.parent.iterdir()) == [
        "Modelfile",
        out.name,
        "tuned.log",
    ]


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("kind", "template", "rows"),
    [
        ("llama2", TURNS.replace("{{ bos_token }}", "").replace("<turn>", "### "), None),
        ("llama3", TURNS.replace("{{ bos_token }}", ""), None),
        ("llama3", None, None),
        ("llama2", None, [{"prompt": "Say:", "completion": " it"}]),
        ("llama2", None, [{"text": "Say it in words"}]),
        ("llama2", "mistral", None),
        ("gemma", "gemma3", None),
        ("qwen", "qwen3_training", None),
        ("llama3", "llama3_1", PAIRS),
    ],
    ids=["space", "no_start", "plain", "joined", "text", "mistral", "gemma3", "qwen3", "dpo"],
)
def test_llama_cpp_prompts_as_the_run_does(tmp_path, kind, template, rows):
    is_named = template and "{" not in template
    words = tokenizer(kind, shipped_template(template) if is_named else template)
    with serving(exported(tmp_path, words=words, rows=rows)) as server:
        encoder = jaxtrain.load(tmp_path / "model")._predictor.encoder
        assert server.prompt(CHAT[:1]) == prompt_ids(encoder, CHAT[0]["content"])
        if template:
            assert server.prompt(CHAT) == prompt_of(words, CHAT)


def test_a_placeholder_beyond_the_embedding_is_left_out(tmp_path):
    """As in Gemma 3 1B, whose tokenizer is that of the models that see images."""
    words = tokenizer("gemma")
    model = random_model("gemma3_text", vocab_size=len(words), **GEMMA)
    words.add_tokens(["<image_soft_token>"], special_tokens=True)
    assert field(exported(tmp_path, model, words), "tokenizer.ggml.tokens")[-1] == "<think>"


def test_tekken_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="Tekken"):
        exported(tmp_path, words=tokenizer("tekken"))


def test_a_window_that_llama_cpp_lacks_limits_the_context(tmp_path):
    out = exported(tmp_path, random_model("mistral", sliding_window=32))
    assert field(out, "llama.context_length") == 32


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {}, "this one is gpt2"),
        ("phi3", {}, "this one is phi3"),
        ("gemma3_text", GEMMA3 | {"rope_parameters": STRETCHED}, "only linear scaling"),
        ("llama", {"hidden_act": "relu"}, "no relu activation"),
        ("qwen2", {"rope_parameters": LLAMA3}, "no llama3 scaling"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast"),
        ("qwen3", {"attention_bias": True}, "q_proj.bias"),
        ("gemma2", GEMMA | {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", GEMMA | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
    ],
)
def test_a_model_that_llama_cpp_would_misread_is_refused(tmp_path, family, settings, message):
    with pytest.raises(UserError, match=message):
        exported(tmp_path, random_model(family, **settings))
    assert not list(tmp_path.glob("*gguf*"))


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    model = random_model("llama")
    before = exported(tmp_path, model).read_bytes()
    model.lm_head.weight.data[3, 3] = 1e5
    with pytest.raises(UserError, match=r"output\.weight holds 100000.*q8_0"):
        exported(tmp_path, model)
    assert [path.read_bytes() for path in tmp_path.glob("*gguf*")] == [before]
    run = jaxtrain.load(tmp_path / "model")
    with pytest.raises(UserError, match="is a folder"):
        run.export(tmp_path, "gguf")
    with pytest.raises(UserError, match="f16 or q8_0"):
        run.export(tmp_path / "other.gguf", "gguf", type="q4_k_m")
    with pytest.raises(UserError, match="--type is for --format gguf"):
        run.export(tmp_path / "other", "hf", type="f16")


def test_tensors_pass_through_memory_one_at_a_time(tmp_path):
    from jaxtrain.hf.gguf.file import new_writer, write_file

    each = Tensor((256, 1024), np.dtype(np.float32), lambda: np.ones((256, 1024), np.float32))
    tensors = {f"blk.{index}.attn_q.weight": each for index in range(24)}
    tracemalloc.start()
    write_file(new_writer("llama", "many", "f16"), tmp_path / "many.gguf", tensors, "f16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20
    assert [t.data.min() for t in gguf.GGUFReader(tmp_path / "many.gguf").tensors] == [1] * 24
