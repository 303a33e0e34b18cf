"""The CPU time that knowing a user's model by what it computes adds to a start and to a load.

Run `python scripts/benchmarks/own_code.py SIZE COMMAND FOLDER`, where SIZE is small or large and
COMMAND is first, continued and load in turn. A start ends when the first step could be taken.
"""

import os
import sys
import time
from collections import Counter
from functools import wraps
from typing import Any

import numpy as np
from flax import nnx

import jaxtrain
from jaxtrain.loading import own_code
from jaxtrain.loading.own_code import OwnCode
from jaxtrain.loading.probe import Probe

SIZES = {"small": (1, 64), "large": (24, 256)}
seconds = Counter[str]()


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: Any) -> Any:
        x += self.attend(self.norm(x))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)))))


def build(spec: Any, rngs: nnx.Rngs) -> nnx.Module:
    depth, width = SIZES[sys.argv[1]]
    return nnx.Sequential(
        nnx.Linear(spec.input_shape[-1], width, rngs=rngs),
        *(Block(width, rngs) for _ in range(depth)),
        lambda x: x.mean(axis=1),
        nnx.Linear(width, spec.outputs, rngs=rngs),
    )


def timed(owner: Any, name: str, label: Any) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def call(*arguments: Any) -> Any:
        began = time.thread_time()
        result = original(*arguments)
        seconds[label(*arguments)] += time.thread_time() - began
        return result

    setattr(owner, name, call)


def trials(code: OwnCode) -> None:
    """In place of the thread, so that they can be timed apart from the steps."""
    seconds["whole start"] = time.process_time()
    code.with_numbers()
    seconds["trials, after the start"] = time.process_time() - seconds["whole start"]


if __name__ == "__main__":
    _, _, command, folder = sys.argv
    # A start traces the model in inference mode anyway, to look for bad habits.
    timed(
        own_code, "_probe", lambda *given: f"trace for {'training' if given[-1] else 'inference'}"
    )
    timed(Probe, "matches", lambda *_: "hashing")
    timed(OwnCode, "fingerprints", lambda *_: "hashing")
    OwnCode.start_trials = trials  # type: ignore[assignment]
    os.environ["JAXTRAIN_CACHE"] = f"{folder}/cache"
    x, y = np.random.default_rng(0).random((16, 16, 8), np.float32), np.arange(16) % 2
    if command == "load":
        jaxtrain.load(f"{folder}/run", model=build).predict(x)
        seconds["whole load and predict"] = time.process_time()
    else:
        training = {"steps": 1 + (command == "continued"), "batch_size": 8}
        jaxtrain.train({"output": f"{folder}/run", "training": training}, model=build, train=(x, y))
    print({name: round(value, 3) for name, value in seconds.items()})
