"""The jobs: their settings, sizes, peers and targets. Scale 1 is sized for two CPU cores."""

import math
import random
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from heat import STRETCHES
from inputs import GSM8K, IMDB, SST2, SST2_DEV, read_rows, write_rows


class Peer(NamedTuple):
    name: str
    function: str
    target: float | None
    """The least ratio of our speed to this peer's."""
    arguments: tuple[str, ...] = ()
    memory_target: float | None = None
    """The greatest ratio of our memory to this peer's."""


@dataclass(frozen=True)
class Job:
    title: str
    config: dict[str, Any]
    peers: list[Peer]
    ours: str = "train"
    """A function of with_jaxtrain.py, or `command`."""
    warm_up: int = 1
    stretch: int = 1
    unit: str = "examples"


def imdb(options: Namespace, folder: Path) -> Job:
    config = {
        "model": {"pretrained": options.encoder},
        "data": {"train": str(options.data / IMDB), "limit": 2048, "max_length": 512},
    }
    peers = [_trainer("padded to 512", "fixed", 2.5), _trainer("sorted by length", "sorted", 1.15)]
    return _stretches("DistilBERT, IMDb, 512 tokens", config, peers, 16, options.scale, 2)


def sst2(options: Namespace, folder: Path) -> Job:
    config = {"model": {"pretrained": options.encoder}, "data": _sst2(options, 4096)}
    return _stretches("DistilBERT, SST-2", config, _trainers(2.5, 1.15), 32, options.scale, 5)


def predict(options: Namespace, folder: Path) -> Job:
    count = max(round(436 * options.scale), 40)  # Half of the set; larger scales go round again.
    rows = islice(cycle(read_rows(options.data / SST2_DEV)), count)
    config = {
        # Frozen, so that the run is quick to make and the formula counts a forward pass.
        "model": {"pretrained": options.encoder, "freeze": "backbone"},
        "data": {"train": write_rows(folder / "sentences.csv", rows)},
        "training": {"batch_size": 32, "steps": 1},
    }
    peers = [peer._replace(function="with_trainer:predict") for peer in _trainers(1.5, 1.0)]
    return Job(f"DistilBERT prediction, {count} rows of SST-2 dev", config, peers, "predict")


def head(options: Namespace, folder: Path) -> Job:
    """Trainer's first epoch is its warm-up, and the other nine are its stretches."""
    epoch = math.ceil(8 * options.scale)
    config = {
        "model": {"pretrained": options.encoder, "freeze": "backbone"},
        "data": _sst2(options, 32 * min(epoch, 2048)),
        "training": {"batch_size": 32, "epochs": 10},
    }
    epoch = config["data"]["limit"] // 32
    title = f"Head only, DistilBERT, 10 epochs of {32 * epoch} SST-2 rows, batch 32"
    return Job(title, config, _trainers(6, 6), "train_head", epoch, 3 * epoch)


def lora(options: Namespace, folder: Path) -> Job:
    config = {
        "task": "causal_lm",
        "model": {"pretrained": options.decoder, "lora": {"rank": 8, "alpha": 16}},
        "data": {"train": str(options.data / GSM8K), "limit": 2048, "max_length": 512},
    }
    peers = [peer._replace(memory_target=0.7) for peer in _trainers(1.2, 1.2)]
    return _stretches("SmolLM2-135M, LoRA, GSM8K", config, peers, 8, options.scale, 2, "tokens")


def mlp(options: Namespace, folder: Path) -> Job:
    """Each stretch is an epoch, with default logging."""
    epoch = math.ceil(1875 * min(options.scale, 1))
    config = {
        "model": {"name": "mlp", "hidden": [256]},
        "data": {"train": str(options.fashion_mnist), "limit": 32 * epoch},
        "optimizer": {"name": "adam"},
        "training": {"batch_size": 32, "epochs": 1 + STRETCHES},
    }
    title = f"MLP 784-256-10, epochs of {32 * epoch:,} Fashion-MNIST images, batch 32"
    peers = [Peer("Keras 3 on JAX, untuned", "with_keras:train_untuned", 1.2), *_loops(1.5, 3)]
    return Job(title, config, peers, "train_and_time_logging", epoch, epoch)


def lstm(options: Namespace, folder: Path) -> Job:
    config = {
        "model": {"name": "lstm", "vocabulary": 10_000, "embedding": 128, "hidden": [32]},
        "data": {"train": str(options.data / IMDB), "limit": 8192, "max_length": 500},
        "optimizer": {"name": "adam"},
    }
    return _stretches("LSTM, IMDb", config, _loops(1.5, 1.5), 128, 4 * options.scale, 4)


def cnn(options: Namespace, folder: Path) -> Job:
    config = {
        "model": {"name": "cnn", "channels": [64, 128, 128, 128], "hidden": [128]},
        "data": {"train": str(options.fashion_mnist), "limit": 8192},
        "optimizer": {"name": "adam"},
    }
    title = "Four-layer CNN, Fashion-MNIST"
    return _stretches(title, config, _loops(1.1, None), 128, 2 * options.scale, 3)


def command(options: Namespace, folder: Path) -> Job:
    """At 512 tokens, Trainer alone would need over six minutes on two cores."""
    reviews = read_rows(options.data / IMDB)
    count = min(max(round(200 * options.scale), 20), len(reviews))
    table = write_rows(folder / "reviews.csv", random.Random(0).sample(reviews, count))
    config = {
        "model": {"pretrained": options.encoder},
        "data": {"train": table, "max_length": 256},
        "training": {"batch_size": 16, "epochs": 1},
    }
    peers = [Peer("Trainer, padded per batch", "with_trainer:whole_command", 1.0)]
    title = f"A whole command: DistilBERT, one epoch of {count} reviews, 256 tokens, batch 16"
    return Job(title, config, peers, "command", unit="commands")


JOBS: dict[str, Callable[[Namespace, Path], Job]] = {
    job.__name__: job for job in (imdb, sst2, predict, head, lora, mlp, lstm, cnn, command)
}


def _stretches(
    title: str,
    config: dict[str, Any],
    peers: list[Peer],
    batch_size: int,
    warm_up: float,
    multiple: int,
    unit: str = "examples",
) -> Job:
    """A stretch is `multiple` times the warm-up, so that each ends at a training record."""
    every = math.ceil(warm_up)
    stretch = every * multiple
    config = config | {
        "training": {"batch_size": batch_size, "steps": every + STRETCHES * stretch},
        "logging": {"every": every},
    }
    title = f"{title}, batch {batch_size}, {stretch} steps a stretch"
    return Job(title, config, peers, "train", every, stretch, unit)


def _sst2(options: Namespace, limit: int) -> dict[str, Any]:
    return {"train": str(options.data / SST2), "inputs": ["sentence"], "limit": limit}


def _trainer(name: str, padding: str, target: float) -> Peer:
    return Peer(f"Trainer, {name}", "with_trainer:train", target, (padding,))


def _trainers(per_batch: float, by_length: float) -> list[Peer]:
    return [
        _trainer("padded per batch", "per batch", per_batch),
        _trainer("sorted by length", "sorted", by_length),
    ]


def _loops(keras: float, torch: float | None) -> list[Peer]:
    return [
        Peer("Keras 3 on JAX", "with_keras:train", keras),
        Peer("PyTorch loop", "with_torch:train", torch),
    ]
