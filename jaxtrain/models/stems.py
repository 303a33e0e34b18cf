"""Stems turn tokens or pixels into the vectors that a transformer's blocks work on."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxtrain.errors import UserError
from jaxtrain.models.layers import Embedding, TransformerSpec, norm, uniform
from jaxtrain.models.parts import Dropout, Tokens
from jaxtrain.models.positions import resample_positions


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
        self.scale = spec.embedding_scale
        self.positions = Embedding(positions, spec.width, rngs) if spec.rotary is None else None
        self.types = Embedding(types, spec.width, rngs) if types else None
        self.norm = norm(spec.width, spec, rngs) if normalised else None
        self.dropout = Dropout(spec.stem_dropout, rngs)

    def __call__(self, tokens: Tokens) -> Float[Array, "rows length width"]:
        x = self.tokens(tokens.ids)
        if self.scale != 1:
            x *= self.scale
        if self.types is not None:
            x += self.types(jnp.zeros((), jnp.int32) if tokens.types is None else tokens.types)
        if self.positions is not None:
            x += self.positions(tokens.positions + self.first_position)
        return self.dropout(x if self.norm is None else self.norm(x))


def check_sides(sides: tuple[int, ...], smallest: tuple[int, int]) -> None:
    if sides[0] < smallest[0] or sides[1] < smallest[1]:
        raise UserError(
            f"This model needs pictures of at least {list(smallest)}, and these are "
            f"{list(sides)}. Raise data.shape."
        )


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
        check_sides((height, width), patch)
        self.patch, self.grid = patch, (height // patch[0], width // patch[1])
        self.patches = nnx.Conv(
            channels, spec.width, patch, patch, padding="VALID", kernel_init=uniform(), rngs=rngs
        )
        self.class_token = nnx.Param(jnp.zeros(spec.width))
        self.positions = Embedding(1 + self.grid[0] * self.grid[1], spec.width, rngs)
        self.dropout = Dropout(spec.stem_dropout, rngs)

    def __call__(
        self, images: Float[Array, "rows height columns channels"]
    ) -> Float[Array, "rows length width"]:
        positions = self.positions_for(images.shape[1:])
        patches = self.patches(images).astype(jnp.float32)
        rows, height, columns, width = patches.shape
        first = jnp.broadcast_to(self.class_token[...], (rows, 1, width))
        x = jnp.concatenate([first, patches.reshape(rows, height * columns, width)], axis=1)
        return self.dropout(x + positions)

    def positions_for(self, shape: tuple[int, ...]) -> Float[Array, "length width"]:
        if shape != self.image_shape:
            raise UserError(
                f"The model reads images of shape {self.image_shape}, not {shape}. "
                "Make size in its preprocessor_config.json match image_size in its config.json."
            )
        return self.positions.embedding[...]


class AnySizePatchStem(PatchStem):
    """Interpolates its positions in every step, so the table trains at its stored size."""

    def positions_for(self, shape: tuple[int, ...]) -> Float[Array, "length width"]:
        check_sides(shape[:2], self.patch)
        grid = shape[0] // self.patch[0], shape[1] // self.patch[1]
        return resample_positions(self.positions.embedding[...], self.grid, grid)
