"""A transformer as a user would write it, in two sizes."""

from typing import Any

import numpy as np
from flax import nnx

SIZES = {"small": (1, 64), "large": (24, 256)}
ROWS = np.random.default_rng(0).random((16, 16, 8), np.float32), np.arange(16) % 2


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


def transformer(size: str) -> Any:
    depth, width = SIZES[size]
    return lambda spec, rngs: nnx.Sequential(
        nnx.Linear(spec.input_shape[-1], width, rngs=rngs),
        *(Block(width, rngs) for _ in range(depth)),
        lambda x: x.mean(axis=1),
        nnx.Linear(width, spec.outputs, rngs=rngs),
    )
