"""A user's own module and loss. The saved run holds hashes of this source, so leave it as it is."""

import jax.numpy as jnp
import optax
from flax import nnx


class Net(nnx.Module):
    def __init__(self, spec, rngs):
        self.hidden = nnx.Linear(spec.input_shape[0], 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8, spec.outputs, rngs=rngs)

    def __call__(self, x, mask=None):
        real = None if mask is None else mask[:, None]
        return self.head(self.dropout(nnx.tanh(self.norm(self.hidden(x), mask=real))))


def focal_loss(model, batch):
    logits, labels = model(batch["inputs"], batch["mask"]), batch["targets"]
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    doubt = 1 - jnp.exp(-entropy)
    return doubt**2 * entropy, {"hits": logits.argmax(axis=-1) == labels, "doubt_error": doubt}
