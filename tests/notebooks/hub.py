"""What the notebooks would download, tiny and made up, without PyTorch."""

import hashlib
import json
import re
import string
from http.server import BaseHTTPRequestHandler

import numpy as np
from safetensors.numpy import save_file
from tokenizers import BertWordPieceTokenizer

from tests.hf.tiny import tiny_tokenizer
from tests.notebooks.machines import serving

_COMMIT = "1" * 40
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "fine", "dull", "film", "warm", "that"]
_WORDS += [f"{mark}{letter}" for mark in ("", "##") for letter in string.ascii_lowercase]
_WIDTH = 16


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files, model, path = self.server.files, self.server.model, self.path.partition("?")[0]
        if path.startswith(f"/api/models/{model}/tree/"):
            listed = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(listed).encode()
        elif path.startswith(f"/api/models/{model}"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": model, "sha": _COMMIT, "siblings": siblings}).encode()
        else:
            body = files.get(re.sub(rf"/{model}/resolve/\w+/", "", path), b"")
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", _COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


def serving_model(name, folder):
    """A hub on loopback that has that one model."""
    folder.mkdir()
    (_write_qwen if name.startswith("Qwen") else _write_distilbert)(folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return serving(_Hub, model=name, files=files)


def _write_qwen(folder):
    tokenizer = tiny_tokenizer("qwen3")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    config = {"model_type": "qwen3", "tie_word_embeddings": True, "eos_token_id": 0, **sizes}
    (folder / "config.json").write_text(json.dumps(config))

    linear = [*(f"self_attn.{n}" for n in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    layer = {f"{name}_proj": (32, 32) for name in linear}
    layer |= {"self_attn.q_norm": (16,), "self_attn.k_norm": (16,)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embed_tokens": (len(tokenizer), 32), "norm": (32,)}
    _write_weights(folder, {f"model.{name}.weight": shape for name, shape in shapes.items()})


def _write_weights(folder, shapes):
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _write_distilbert(folder):
    sizes = {"dim": _WIDTH, "hidden_dim": _WIDTH, "n_layers": 1, "n_heads": 2}
    config = {"model_type": "distilbert", "vocab_size": len(_WORDS), **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {word: number for number, word in enumerate(_WORDS)}
    BertWordPieceTokenizer(vocabulary).save(str(folder / "tokenizer.json"))

    layer = "transformer.layer.0"
    linear = [*(f"attention.{part}_lin" for part in ("q", "k", "v", "out")), "ffn.lin1", "ffn.lin2"]
    norms = ["embeddings.LayerNorm", f"{layer}.sa_layer_norm", f"{layer}.output_layer_norm"]
    biased = dict.fromkeys([f"{layer}.{name}" for name in linear], (_WIDTH, _WIDTH))
    biased |= dict.fromkeys(norms, (_WIDTH,))
    shapes = {f"{name}.weight": shape for name, shape in biased.items()}
    shapes |= {f"{name}.bias": (_WIDTH,) for name in biased}
    shapes["embeddings.word_embeddings.weight"] = len(_WORDS), _WIDTH
    shapes["embeddings.position_embeddings.weight"] = 512, _WIDTH
    _write_weights(folder, {f"distilbert.{name}": shape for name, shape in shapes.items()})


def save_imdb(cwd):
    """`datasets` reads a folder of a set's name in place of the hub's."""
    folder = cwd / "stanfordnlp" / "imdb"
    folder.mkdir(parents=True)
    for split, rows in (("train", 40), ("test", 10)):
        lines = [f"{('dull', 'fine')[n % 2]} film {split} {n},{n % 2}" for n in range(rows)]
        (folder / f"{split}.csv").write_text("\n".join(["text,label", *lines]))


def save_chats(cwd):
    folder = cwd / "HuggingFaceH4" / "no_robots"
    folder.mkdir(parents=True)
    with (folder / "train.jsonl").open("w") as file:
        for n in range(20):
            turns = [
                {"role": "user", "content": f"{n}+1?"},
                {"role": "assistant", "content": "More"},
            ]
            row = {
                "prompt": f"{n}+1?",
                "prompt_id": hashlib.sha256(bytes(n)).hexdigest(),
                "messages": turns,
                "category": "Chat",
            }
            print(json.dumps(row), file=file)
