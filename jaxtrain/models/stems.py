"""Stems turn tokens or pixels into the vectors that a transformer's blocks work on."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UserError
from jaxtrain.models.layers import Embedding, TransformerSpec, norm, uniform
from jaxtrain.models.parts import Dropout, Tokens


class TextStem(nnx.Module):
    """The sum of a token's vector, its position's (unless rotary) and its type's (if any)."""

    def __init__(
        self,
        spec: TransformerSpec,
        rngs: nnx.Rngs,
        *,
        vocabulary: int,
        positions: int,
        first_position: int = 0,
        types: int = 0,
        normalised: bool = False,
    ) -> None:
        self.first_position = first_position
        self.max_positions = positions - first_position
        self.tokens = Embedding(vocabulary, spec.width, rngs)
        self.positions = None if spec.rotary else Embedding(positions, spec.width, rngs)
        self.types = Embedding(types, spec.width, rngs) if types else None
        self.norm = norm(spec.width, spec, rngs) if normalised else None
        self.dropout = Dropout(spec.stem_dropout, rngs)

    def __call__(self, tokens: Tokens) -> Float[Array, "rows length width"]:
        x = self.tokens(tokens.ids)
        if self.types is not None:
            x += self.types(jnp.zeros((), jnp.int32) if tokens.types is None else tokens.types)
        if self.positions is not None:
            x += self.positions(tokens.positions + self.first_position)
        return self.dropout(x if self.norm is None else self.norm(x))


class PatchStem(nnx.Module):
    """A class token, and then a vector for each patch of the image."""

    def __init__(
        self,
        spec: TransformerSpec,
        rngs: nnx.Rngs,
        *,
        image_shape: tuple[int, int, int],
        patch: tuple[int, int],
    ) -> None:
        height, width, channels = self.image_shape = image_shape
        self.patches = nnx.Conv(
            channels, spec.width, patch, patch, padding="VALID", kernel_init=uniform(), rngs=rngs
        )
        self.class_token = nnx.Param(jnp.zeros(spec.width))
        self.positions = Embedding(1 + (height // patch[0]) * (width // patch[1]), spec.width, rngs)
        self.dropout = Dropout(spec.stem_dropout, rngs)

    def __call__(
        self, images: Float[Array, "rows height columns channels"]
    ) -> Float[Array, "rows length width"]:
        if images.shape[1:] != self.image_shape:
            raise UserError(
                f"The model reads images of shape {self.image_shape}, not {images.shape[1:]}. "
                "Make size in its preprocessor_config.json match image_size in its config.json."
            )
        patches = self.patches(images).astype(jnp.float32)
        rows, height, columns, width = patches.shape
        first = jnp.broadcast_to(self.class_token[...], (rows, 1, width))
        x = jnp.concatenate([first, patches.reshape(rows, height * columns, width)], axis=1)
        return self.dropout(x + self.positions.embedding[...])
