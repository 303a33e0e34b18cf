"""Users' models, losses and optimisers, and their fingerprints as one version of JAX took them.

`python -m tests.cases.own_code` takes those again. Run it on the oldest JAX and Flax.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

from jaxtrain.training.job import UserObjects, new_job
from tests.run.runs import blobs, settings

RECORDED = Path(__file__).with_name("fingerprints.json")
ACTIVATION = nnx.relu
SHIFT = np.linspace(0, 1, 8, dtype=np.float32)
X, Y = blobs(24, classes=3)
PICTURES = (np.arange(6 * 8 * 8 * 3) % 251).astype(np.uint8).reshape(6, 8, 8, 3)
WORDS = np.arange(6 * 5).reshape(6, 5) % 7 + 1


def net(activation=None, scale=2.0, shift=SHIFT, rate=0.1, noise=0.1, epsilon=1e-5, dtype=None):
    class Net(nnx.Module):
        def __init__(self, spec, rngs):
            self.hidden = nnx.Linear(spec.input_shape[0], 8, dtype=dtype, rngs=rngs)
            self.norm = nnx.BatchNorm(8, epsilon=epsilon, rngs=rngs)
            self.dropout = nnx.Dropout(rate, rngs=rngs)
            self.head = nnx.Linear(8, spec.outputs, rngs=rngs)

        def __call__(self, x, rngs, train=False, mask=None):
            if train:
                x += noise * jax.random.normal(rngs.noise(), x.shape)
            x = self.norm(self.hidden(x), mask=None if mask is None else mask[:, None])
            return self.head(self.dropout((activation or ACTIVATION)(scale * x + shift)))

    return Net


def weighted(penalty=0.01, classes=(1.0, 2.0, 3.0), through=lambda x: x, metrics=lambda logits: {}):
    def loss(model, batch):
        logits, labels = model(batch["inputs"]), batch["targets"]
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        size = jnp.square(through(logits)).mean(axis=-1)
        return jnp.array(classes)[labels] * entropy + penalty * size, metrics(logits)

    return loss


def adamw(decay=0.01, b2=0.999):
    return lambda rate: optax.adamw(rate, b2=b2, weight_decay=decay)


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x, train: bool):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(x))
        x = nn.max_pool(nn.silu(x), (2, 2), (2, 2)).mean(axis=(1, 2))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(x))


class Reader(nnx.Module):
    def __init__(self, spec, rngs):
        self.embed = nnx.Embed(spec.vocabulary, 8, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.cell = nnx.GRUCell(8, 8, rngs=rngs)
        self.head = nnx.Linear(8, spec.outputs, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids) + jnp.sin(jnp.arange(ids.shape[1]))[:, None]
        x = nnx.gelu(self.norm(x + self.attend(x, mask=(ids > 0)[:, None, None])))
        last, _ = jax.lax.scan(self.cell.__call__, x[:, 0], x.swapaxes(0, 1))
        return self.head(last)


def code_of(model, x=X, loss=None, optimizer=None):
    changes = {"model": {"factory": "a:b"}, "task": "custom" if loss else "classification"}
    changes |= {"data.max_length": 8} if isinstance(x, list) else {}
    given = UserObjects(model, loss, {"train": (x, Y[: len(x)])}, optimizer)
    return new_job(settings("unused", changes), 1, given).code


CASES = {
    "net": {"model": net(), "loss": weighted(), "optimizer": adamw()},
    "linen": {"model": lambda spec, rngs: Convolutions(), "x": PICTURES},
    "words": {"model": Reader, "x": [" ".join(map(str, row)) for row in WORDS]},
}

if __name__ == "__main__":
    taken = {name: code_of(**case).with_numbers() for name, case in CASES.items()}
    RECORDED.write_text(json.dumps(taken, default=dict) + "\n")
