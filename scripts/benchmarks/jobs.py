"""The jobs: their settings, sizes and peers. Scale 1 is sized for two CPU cores."""

import math
import random
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

from heat import STRETCHES
from inputs import DIALOGSUM, FSDD, GSM8K, IMDB, SST2, SST2_DEV, STSB, read_rows, write_rows

Peers = dict[str, tuple[Any, ...]]
"""By name: a `module:function`, and its arguments after the heat."""

_TRAINER: Peers = {"Trainer, sorted by length": ("with_trainer:train",)}
_TORCH: Peers = {"PyTorch loop": ("with_torch:train",)}


@dataclass(frozen=True)
class Job:
    title: str
    config: dict[str, Any]
    peers: Peers
    kind: Literal["train", "predict", "command", "overheads"] = "train"
    """A function of with_jaxtrain.py."""
    warm_up: int = 1
    stretch: int = 1
    rounds: int = 1
    """How many times each whole command runs."""


def sst2_command(options: Namespace, folder: Path) -> Job:
    rows = _some(read_rows(options.data / SST2), 1000 * options.scale)
    config = {
        "model": {"pretrained": options.encoder},
        "data": {"train": write_rows(folder / "sentences.csv", rows)},
    }
    return _command(f"DistilBERT on {len(rows):,} rows of SST-2", config, 32, rounds=3)


def lora_command(options: Namespace, folder: Path) -> Job:
    chats = _some((options.data / GSM8K).read_text("utf-8").splitlines(), 96 * options.scale)
    (folder / "chats.jsonl").write_text("\n".join(chats), "utf-8")
    config = _lora(options, folder / "chats.jsonl")
    return _command(f"SmolLM2-135M with LoRA on {len(chats)} GSM8K problems", config, 8, rounds=2)


def head_command(options: Namespace, folder: Path) -> Job:
    rows = _some(read_rows(options.data / SST2), 256 * options.scale)
    config = {
        "model": {"pretrained": options.encoder, "freeze": "backbone"},
        "data": {"train": write_rows(folder / "sentences.csv", rows)},
    }
    title = f"DistilBERT's head, 10 epochs of {len(rows)} rows of SST-2"
    return _command(title, config, 32, rounds=2, epochs=10)


def imdb(options: Namespace, folder: Path) -> Job:
    config = {
        "model": {"pretrained": options.encoder},
        "data": {"train": str(options.data / IMDB), "max_length": 512},
    }
    return _stretches("DistilBERT, IMDb, 512 tokens", config, _TRAINER, 16, options.scale, 4)


def bfloat16(options: Namespace, folder: Path) -> Job:
    job = imdb(options, folder)
    return replace(
        job,
        title=f"In bfloat16: {job.title}",
        config=job.config | {"hardware": {"precision": "bfloat16"}},
        peers=job.peers | {"jaxtrain in float32": ("with_jaxtrain:train", "float32")},
    )


def sst2(options: Namespace, folder: Path) -> Job:
    config = {"model": {"pretrained": options.encoder}, "data": {"train": str(options.data / SST2)}}
    return _stretches("DistilBERT, SST-2", config, _TRAINER, 32, 4 * options.scale, 6)


def lora(options: Namespace, folder: Path) -> Job:
    config = _lora(options, options.data / GSM8K)
    return _stretches("SmolLM2-135M, LoRA, GSM8K", config, _TRAINER, 8, options.scale, 4)


def modernbert(options: Namespace, folder: Path) -> Job:
    config = {
        "model": {"pretrained": "answerdotai/ModernBERT-base"},
        "data": {"train": str(options.data / SST2)},
    }
    return _stretches("ModernBERT, SST-2", config, _TRAINER, 32, 2 * options.scale, 4)


def t5(options: Namespace, folder: Path) -> Job:
    columns = {"inputs": ["dialogue"], "target": "summary", "prefix": "summarize: "}
    lengths = {"max_length": 512, "max_target_length": 96}
    config = {
        "task": "seq2seq",
        "model": {"pretrained": "google-t5/t5-small"},
        "data": {"train": str(options.data / DIALOGSUM), **columns, **lengths},
        "training": {"epochs": math.ceil(3 * options.scale)},
    }
    return _stretches("t5-small, DialogSum", config, _TRAINER, 8, 2 * options.scale, 3)


def whisper(options: Namespace, folder: Path) -> Job:
    config = {
        "task": "speech_recognition",
        "model": {"pretrained": "openai/whisper-tiny"},
        "data": {"train": str(options.data / FSDD), "target": "transcript", "language": "en"},
        "training": {"epochs": math.ceil(options.scale)},
    }
    peers = {"Trainer": ("with_trainer:train",)}
    return _stretches("whisper-tiny, spoken digits", config, peers, 8, options.scale, 2)


def predict(options: Namespace, folder: Path) -> Job:
    rows = _some(read_rows(options.data / SST2_DEV), 436 * options.scale)
    config = {
        "model": {"pretrained": options.encoder, "freeze": "backbone"},  # It is quick to make.
        "data": {"train": write_rows(folder / "sentences.csv", rows)},
        "training": {"batch_size": 32, "steps": 1},
    }
    peers = {"Trainer, sorted by length": ("with_trainer:predict",)}
    return Job(f"DistilBERT predicts {len(rows)} rows of SST-2", config, peers, "predict")


def embed(options: Namespace, folder: Path) -> Job:
    rows = _some(read_rows(options.data / STSB), 2000 * options.scale)
    file = write_rows(folder / "sentences.csv", (row[:1] for row in rows), header=["text"])
    config = {
        "task": "embedding",
        "model": {"pretrained": "sentence-transformers/all-MiniLM-L6-v2"},
        "data": {"train": file},
    }
    peers = {f"sentence-transformers, batch {n}": ("with_trainer:embed", n) for n in (32, 128)}
    return Job(f"MiniLM embeds {len(rows):,} sentences of STS-B", config, peers, "predict")


def mlp(options: Namespace, folder: Path) -> Job:
    """With default logging, whose records fall at each stretch's end."""
    warm_up = 1250 * math.ceil(3 * min(options.scale, 1))
    config = {
        "model": {"name": "mlp", "hidden": [256]},
        "data": {"train": str(options.fashion_mnist)},
        "optimizer": {"name": "adam"},
        "training": {"batch_size": 32, "steps": warm_up * (1 + 2 * STRETCHES)},
    }
    peers = _keras(1, 25, 125, 625) | _TORCH
    return Job(
        "MLP 784-256-10, Fashion-MNIST, batch 32", config, peers, "train", warm_up, 2 * warm_up
    )


def overheads(options: Namespace, folder: Path) -> Job:
    return replace(mlp(options, folder), title="The MLP's overheads", peers={}, kind="overheads")


def lstm(options: Namespace, folder: Path) -> Job:
    config = {
        "model": {"name": "lstm", "vocabulary": 10_000, "embedding": 128, "hidden": [32]},
        "data": {"train": str(options.data / IMDB), "max_length": 500},
        "optimizer": {"name": "adam"},
    }
    return _stretches("LSTM, IMDb", config, _loops(options), 128, 8 * options.scale, 4)


def cnn(options: Namespace, folder: Path) -> Job:
    config = {
        "model": {"name": "cnn", "channels": [64, 128, 128, 128], "hidden": [128]},
        "data": {"train": str(options.fashion_mnist)},
        "optimizer": {"name": "adam"},
    }
    title = "Four-layer CNN, Fashion-MNIST"
    return _stretches(title, config, _loops(options), 128, 4 * options.scale, 5)


_ALL = (
    *(sst2_command, lora_command, head_command, imdb, bfloat16, sst2, lora, modernbert, t5),
    *(whisper, predict, embed, mlp, overheads, lstm, cnn),
)
JOBS: dict[str, Callable[[Namespace, Path], Job]] = {job.__name__: job for job in _ALL}


def _command(title: str, config: dict[str, Any], size: int, rounds: int, epochs: int = 1) -> Job:
    """Each step is logged, so that the end of the first can be seen."""
    config = config | {"training": {"batch_size": size, "epochs": epochs}, "logging": {"every": 1}}
    peers = {"Trainer, sorted by length": ("with_trainer:command",)}
    return Job(f"A whole command: {title}, batch {size}", config, peers, "command", rounds=rounds)


def _stretches(
    title: str, config: dict[str, Any], peers: Peers, size: int, warm_up: float, multiple: int
) -> Job:
    """A stretch is `multiple` times the warm-up, so that each ends at a training record."""
    every = math.ceil(warm_up)
    config = config | {
        "training": {"batch_size": size, "epochs": math.ceil(every / 8)}
        | config.get("training", {}),
        "logging": {"every": every},
    }
    title = f"{title}, batch {size}, {every * multiple} steps a stretch"
    return Job(title, config, peers, "train", every, every * multiple)


def _some(rows: list[Any], count: float) -> list[Any]:
    """A larger count goes round again."""
    return list(islice(cycle(random.Random(0).sample(rows, len(rows))), max(round(count), 16)))


def _lora(options: Namespace, chats: Path) -> dict[str, Any]:
    return {
        "task": "causal_lm",
        "model": {"pretrained": options.decoder, "lora": {"rank": 8, "alpha": 16}},
        "data": {"train": str(chats), "max_length": 512},
    }


def _keras(*steps: int) -> Peers:
    return {f"Keras on JAX, steps_per_execution={n}": ("with_keras:train", n) for n in steps}


def _loops(options: Namespace) -> Peers:
    """On a CPU these steps are too long for dispatch to count, and convolutions crawl in a loop."""
    return (_keras(1) if options.platform == "cpu" else _keras(1, 4)) | _TORCH
