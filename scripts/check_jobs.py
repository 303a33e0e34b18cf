"""The jobs that accelerator_check.py times: real shapes, with random weights and made-up words."""

import json
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

PAD, UNKNOWN, START, END = SPECIAL = ("[PAD]", "[UNK]", "[START]", "[END]")
RANK = 8

DISTILBERT = {
    "model_type": "distilbert",
    "architectures": ["DistilBertModel"],
    "vocab_size": 30522,
    "dim": 768,
    "hidden_dim": 3072,
    "n_layers": 6,
    "n_heads": 12,
    "max_position_embeddings": 512,
    "attention_dropout": 0.0,
    "pad_token_id": SPECIAL.index(PAD),
}
SMOLLM2 = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "attention_dropout": 0.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "bos_token_id": SPECIAL.index(START),
    "eos_token_id": SPECIAL.index(END),
}
SMALL_DISTILBERT = {"vocab_size": 512, "dim": 48, "hidden_dim": 96, "n_layers": 2, "n_heads": 3}
SMALL_SMOLLM2 = {
    "vocab_size": 512,
    "hidden_size": 72,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
}

Shapes = dict[str, tuple[int, ...]]


class Job(TypedDict):
    config: dict[str, Any]
    """jaxtrain's config. Trainer takes its settings from it."""
    stretch: int
    """Steps between readings of the clock. The first stretch is the warm-up."""
    timed_seconds: float
    """Stretches are added until they have taken this long."""
    flops_per_token: float
    """The arithmetic that a real token needs, counted as for `flops_utilisation`."""


def imdb(folder: str, small: bool) -> Job:
    settings, random = DISTILBERT | (SMALL_DISTILBERT if small else {}), np.random.default_rng(0)
    width, inner, layers = settings["dim"], settings["hidden_dim"], settings["n_layers"]
    square = [(f"attention.{name}_lin", width, width) for name in ("q", "k", "v", "out")]
    linear = [*square, ("ffn.lin1", inner, width), ("ffn.lin2", width, inner)]
    block = [*linear, ("sa_layer_norm", width), ("output_layer_norm", width)]
    parts = [(f"transformer.layer.{n}.{name}", *s) for n in range(layers) for name, *s in block]
    shapes: Shapes = {
        "embeddings.word_embeddings.weight": (settings["vocab_size"], width),
        "embeddings.position_embeddings.weight": (settings["max_position_embeddings"], width),
    }
    for name, *shape in [*parts, ("embeddings.LayerNorm", width)]:
        shapes |= {f"{name}.weight": tuple(shape), f"{name}.bias": (shape[0],)}
    _write_model(Path(folder), settings, shapes, f"{START} $A {END}")

    # Three epochs of 22,500 reviews. They average 276 tokens, with a seventh cut off at 512.
    job = _job(Path(folder), small, "classification", batch_size=16, steps=4200, rate=5e-5)
    lengths = _lengths(job, random, median=250, spread=0.65, most=512)
    texts = _texts(random, lengths - 2, settings["vocab_size"])
    _write_rows(job, [{"text": text, "label": row % 2} for row, text in enumerate(texts)])

    # Only the first token is read, so the others need just their keys and values in the last block.
    matrices, keys_and_values = sum(rows * columns for _, rows, columns in linear), 2 * width**2
    flops = 6 * lengths * ((layers - 1) * matrices + keys_and_values)
    flops += 6 * (matrices - keys_and_values + width * (width + 2))
    flops += 12 * width * ((layers - 1) * lengths**2 + lengths)
    return job | {"flops_per_token": float(flops.sum() / lengths.sum())}


def lora(folder: str, small: bool) -> Job:
    settings, random = SMOLLM2 | (SMALL_SMOLLM2 if small else {}), np.random.default_rng(0)
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    layers, vocabulary = settings["num_hidden_layers"], settings["vocab_size"]
    narrow = width * settings["num_key_value_heads"] // settings["num_attention_heads"]
    linear = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (narrow, width),
        "self_attn.v_proj": (narrow, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    block = linear | {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes: Shapes = {
        "model.embed_tokens.weight": (vocabulary, width),
        "model.norm.weight": (width,),
    }
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    _write_model(Path(folder), settings, shapes, "$A")

    # Three epochs of 3,000 of GSM8K's problems, whose prompts include the chat template.
    job = _job(Path(folder), small, "causal_lm", batch_size=8, steps=1125, rate=2e-4)
    job["config"]["model"]["lora"] = {"rank": RANK, "alpha": 16, "dropout": 0.0}
    asked = _lengths(job, random, median=86, spread=0.23, most=160)
    scored = _lengths(job, random, median=113, spread=0.42, most=352)
    texts = _texts(random, asked, vocabulary), _texts(random, scored - 1, vocabulary)
    _write_rows(job, [{"prompt": p, "completion": c} for p, c in zip(*texts, strict=True)])

    # A frozen matrix needs no gradient of its own, and causal attention half of the pairs.
    per_token = sum(4 * a * b + 6 * RANK * (a + b) for a, b in linear.values())
    lengths = asked + scored
    flops = layers * (per_token * lengths + 6 * width * lengths**2)
    flops += 4 * vocabulary * width * scored
    return job | {"flops_per_token": float(flops.sum() / lengths.sum())}


def _job(folder: Path, small: bool, task: str, batch_size: int, steps: int, rate: float) -> Job:
    """`steps` is the real job's length, by which jaxtrain chooses its programs. Few are taken."""
    stretch = 5 if small else 50
    model = {"pretrained": str(folder / "model"), "attention_dropout": 0.0}
    config = {
        "task": task,
        "model": model | {"lora": None, "freeze": None},
        "data": {"train": str(folder / "train.jsonl"), "max_length": 64 if small else 512},
        "optimizer": {"learning_rate": rate, "schedule": "linear", "clip_norm": 1.0},
        "training": {"batch_size": batch_size, "steps": steps},
        "logging": {"every": stretch},
    }
    return Job(config=config, stretch=stretch, timed_seconds=1 if small else 5, flops_per_token=0)


def _lengths(
    job: Job, random: np.random.Generator, median: int, spread: float, most: int
) -> np.ndarray:
    """Four stretches' worth: Trainer then sorts a stretch at a time, as it does in a large set."""
    config = job["config"]
    count = 4 * job["stretch"] * config["training"]["batch_size"]
    lengths = np.minimum(random.lognormal(np.log(median), spread, count), most)
    return np.maximum(lengths * config["data"]["max_length"] // 512, 3).astype(np.int64)


def _texts(random: np.random.Generator, lengths: np.ndarray, vocabulary: int) -> list[str]:
    """Words follow Zipf's law, since repeats decide the cost of an embedding's gradient."""
    ids = ((vocabulary - len(SPECIAL)) ** random.random(lengths.sum())).astype(int)
    rows = np.split(ids, lengths.cumsum()[:-1])
    return [" ".join(f"w{word}" for word in row.tolist()) for row in rows]


def _write_rows(job: Job, rows: list[dict[str, Any]]) -> None:
    Path(job["config"]["data"]["train"]).write_text("".join(f"{json.dumps(r)}\n" for r in rows))


def _write_model(folder: Path, settings: dict[str, Any], shapes: Shapes, template: str) -> None:
    import ml_dtypes
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    folder = folder / "model"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))

    random, tensors = np.random.default_rng(0), {}
    dtype = ml_dtypes.bfloat16 if settings.get("dtype") == "bfloat16" else np.float32
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = (is_scale + 0.07 * (random.random(shape, np.float32) - 0.5)).astype(dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    words = [*SPECIAL, *(f"w{n}" for n in range(settings["vocab_size"] - len(SPECIAL)))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[(word, SPECIAL.index(word)) for word in (START, END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"pad_token": PAD, "unk_token": UNKNOWN, "eos_token": END}
    described = {"tokenizer_class": "TokenizersBackend", **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
