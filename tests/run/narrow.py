"""Configs of each kind of run, with shallow models just wide enough for a chip's kernels."""

import json
from pathlib import Path

import numpy as np

from tests.data.sounds import recorded
from tests.hf.encoder_decoders import WHISPER, write_whisper_processor
from tests.hf.tiny import configured, write_preprocessor
from tests.run.runs import settings

_BLOCK = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
_POSITIONS = {"max_position_embeddings": 128}
HEADS_OF_64 = {
    "distilbert": {"dim": 128, "hidden_dim": 128, "n_layers": 1, "n_heads": 2, **_POSITIONS},
    "bert": {**_BLOCK, "num_attention_heads": 2, **_POSITIONS},
    "modernbert": {**_BLOCK, "num_attention_heads": 2, **_POSITIONS, "num_hidden_layers": 2},
    "deberta-v2": {**_BLOCK, "num_attention_heads": 2, **_POSITIONS, "pooler_hidden_size": 128},
    "gpt2": {"n_embd": 128, "n_layer": 1, "n_head": 2, "n_positions": 128},
    "llama": {**_BLOCK, "head_dim": 64, **_POSITIONS},
    "gemma2": {**_BLOCK, "head_dim": 64, **_POSITIONS, "num_hidden_layers": 2},
    "vit": {**_BLOCK, "num_attention_heads": 2},
    "t5": {"d_model": 128, "d_kv": 64, "num_heads": 2, "d_ff": 128}
    | {"num_layers": 1, "num_decoder_layers": 1},
    "whisper": {"d_model": 128, "encoder_layers": 1, "decoder_layers": 1, **WHISPER}
    | dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
}
TEXTS, IMAGES = {"data.train": "texts.csv", "data.inputs": "text"}, {"data.train": "images.npz"}
PAIRS = {"data.inputs": ["text", "other"], "data.target": "score", "task": "regression"}
CLASSES = TEXTS | {"data.target": "label"}
DPO = {"task": "preference", "data.target": ["other", "label"]}
EMBEDDING = PAIRS | {"task": "embedding", "data.target": [], "hardware.microbatch_size": 2}
LORA = TEXTS | {"task": "causal_lm", "model.lora": {}}
WRITTEN = {"data.target": "other", "generation.samples": 0}
SPEECH = {"task": "speech_recognition", "data.train": "clips.csv", "data.language": "en"}
KINDS = {
    "mlp": ("mlp", IMAGES),
    "cnn": ("cnn", IMAGES),
    "vgg16": ("vgg16", IMAGES),
    "lstm": ("lstm", CLASSES | {"model.hidden": [128]}),
    "distilbert": ("distilbert", CLASSES),
    "modernbert": ("modernbert", CLASSES),
    "deberta-v2": ("deberta-v2", CLASSES),
    "pairs": ("bert", TEXTS | PAIRS),
    "tags": ("distilbert", {"data.train": "tags.conll", "task": "token_classification"}),
    "gpt2": ("gpt2", TEXTS | {"task": "causal_lm"}),
    "answers": ("bert", {"data.train": "questions.jsonl", "task": "question_answering"}),
    "masked": ("bert", TEXTS | {"task": "masked_lm"}),
    "llama": ("llama", LORA),
    "int8": ("llama", LORA | {"model.quantize": "int8"}),
    "gemma2": ("gemma2", LORA),
    "t5": ("t5", TEXTS | WRITTEN | {"task": "seq2seq", "generation.beams": 2}),
    "whisper": ("whisper", SPEECH | WRITTEN),
    "custom": ("mlp", IMAGES | {"task": "custom"}),
    "dpo in int4": ("llama", TEXTS | DPO | {"model.lora": {}, "model.quantize": "int4"}),
    "embedding": ("bert", TEXTS | EMBEDDING),
    "vit": ("vit", IMAGES),
    "frozen vit": ("vit", IMAGES | {"model.freeze": "backbone"}),
}


def write_data(folder):
    """Some texts have over 64 tokens, or a TPU's rows would not be rounded up to Splash's 128."""
    lengths = range(10, 90, 2)
    texts = "".join(f"{'a ' * n},b c,{row / 7},{row % 2}\n" for row, n in enumerate(lengths))
    (folder / "texts.csv").write_text("text,other,score,label\n" + texts)
    (folder / "tags.conll").write_text("".join("a O\n" * n + "b B-X\n\n" for n in lengths))
    asked = {"question": "c?", "answers": [{"text": "b", "answer_start": 0}]}
    rows = [json.dumps(asked | {"context": "b" + " a" * n}) for n in lengths]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    np.savez(folder / "images.npz", x=np.zeros((40, 16, 16, 3), np.uint8), y=np.arange(40) % 2)
    recorded(folder / "a.wav")
    (folder / "clips.csv").write_text("path,other\n" + "a.wav,b c\n" * 16)


def config_of(kind, folder, more=None):
    """Pretrained models have a config and no weights, which planning must not need."""
    folder, (name, changes) = Path(folder), KINDS[kind]
    write_data(folder)
    model = {"name": name}
    if name in HEADS_OF_64:
        # A classifier's last block has one query a text, so it takes two to attend in full.
        depth = {"distilbert": {"n_layers": 2}, "pairs": {"num_hidden_layers": 2}}.get(kind, {})
        configured(folder / name, name, **HEADS_OF_64[name] | depth)
        if name == "whisper":
            write_whisper_processor(folder / name)
        else:
            write_preprocessor(folder / name, name)
        model = {"pretrained": str(folder / name)}
    common = {"data.train": folder / changes["data.train"], "training.batch_size": 16}
    return settings(folder / "run", changes | common | (more or {}), model=model)
