"""Low-rank adapters: a frozen matrix learns a correction that is the product of two thin ones."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UserError, did_you_mean
from jaxtrain.models.layers import uniform
from jaxtrain.models.parts import Dropout, Network


class LoraLinear(nnx.Linear):
    """Takes over a linear layer's parameters, so that their paths stay the same."""

    def __init__(
        self, base: nnx.Linear, rank: int, alpha: float, dropout: float, rngs: nnx.Rngs
    ) -> None:
        inputs, outputs = base.in_features, base.out_features
        super().__init__(
            0, 0, use_bias=base.use_bias, kernel_init=nnx.initializers.zeros, rngs=rngs
        )
        self.in_features, self.out_features = inputs, outputs
        self.kernel, self.bias, self.dtype = base.kernel, base.bias, base.dtype
        # One factor starts at zero, so training starts from the base model exactly.
        initialise = uniform(1 / math.sqrt(3 * inputs))
        self.lora_a = nnx.Param(initialise(rngs.params(), (inputs, rank), jnp.float32))
        self.lora_b = nnx.Param(jnp.zeros((rank, outputs)))
        self.lora_scale = alpha / rank
        self.lora_dropout = Dropout(dropout, rngs)

    def __call__(  # type: ignore[override]
        self, x: Float[Array, "*tokens inputs"]
    ) -> Float[Array, "*tokens outputs"]:
        y = super().__call__(x)
        a = self.lora_a[...].astype(y.dtype)
        b = (self.lora_b[...] * self.lora_scale).astype(y.dtype)
        # Given more than two axes, the CPU compiler copies the wide gradient to transpose it.
        rows = self.lora_dropout(x.astype(y.dtype)).reshape(-1, self.in_features)
        return y + (rows @ a @ b).reshape(y.shape)


def add_lora(
    model: Network,
    rank: int,
    alpha: float,
    dropout: float,
    targets: Sequence[str] | None,
    rngs: nnx.Rngs,
) -> None:
    """Adapts, in place, the blocks' linear layers with these names. None means all of them."""
    layers = [
        (part, name, layer)
        for block in model.backbone.blocks.layers
        for part in vars(block).values()
        if isinstance(part, nnx.Module)
        for name, layer in sorted(vars(part).items())
        if isinstance(layer, nnx.Linear)
    ]
    names = sorted({name for _, name, _ in layers})
    if not names:
        raise UserError(
            "model.lora adapts linear layers, and this model's blocks have none. "
            "Remove it, or use `freeze: backbone`."
        )
    for target in targets or ():
        if target not in names:
            raise UserError(
                f"model.lora.targets: no layer is named {target!r}. {did_you_mean(target, names)}"
            )
    for part, name, layer in layers:
        if not targets or name in targets:
            setattr(part, name, LoraLinear(layer, rank, alpha, dropout, rngs))
