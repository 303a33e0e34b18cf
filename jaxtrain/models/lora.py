"""Low-rank adapters: a frozen matrix learns a correction that is the product of two thin ones."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxtrain.errors import UserError, did_you_mean
from jaxtrain.kernels.products import low_rank_product, thin_product, widens_products
from jaxtrain.models.layers import uniform
from jaxtrain.models.parts import Dropout, Network


def adapter_std(inputs: int) -> float:
    """Of the first factor's fresh weights, as in peft."""
    return 1 / math.sqrt(3 * inputs)


class LoraLinear(nnx.Module):
    """Wraps a linear layer. `PureModel` leaves `base` out of paths, so that they stay the same."""

    def __init__(
        self, base: nnx.Linear, rank: int, alpha: float, dropout: float, rngs: nnx.Rngs
    ) -> None:
        inputs, outputs = base.in_features, base.out_features
        self.base = base
        for _ in range(1 + base.use_bias):  # A seed must give the weights that saved runs had.
            rngs.params()
        # One factor starts at zero, so training starts from the base model exactly.
        initialise = uniform(adapter_std(inputs))
        self.lora_a = nnx.Param(initialise(rngs.params(), (inputs, rank), jnp.float32))
        self.lora_b = nnx.Param(jnp.zeros((rank, outputs)))
        self.lora_scale = alpha / rank
        self.lora_dropout = Dropout(dropout, rngs)

    @property
    def dtype(self) -> DTypeLike | None:
        return self.base.dtype

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        base = self.base
        dtype = base.dtype or jnp.result_type(x, base.kernel[...])
        x, a = x.astype(dtype), self.lora_a[...].astype(dtype)
        b = (self.lora_b[...] * self.lora_scale).astype(dtype)
        dropped = self.lora_dropout(x)
        if dropped is x and widens_products() and isinstance(base, nnx.Linear):
            y = low_rank_product(x, base.kernel[...].astype(dtype), a, b)
            return y if base.bias is None else y + base.bias[...].astype(dtype)
        return base(x) + thin_product(dropped, a, b)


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
        for stack in (model.backbone, getattr(model, "decoder", None))
        for block in (stack.blocks.layers if stack else ())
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
