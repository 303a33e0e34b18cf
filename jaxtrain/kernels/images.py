"""Changes to one image. They are made on the device, but a NumPy image stays on the host.

Places are in fractions of the image's sides, so that images of several sizes can change alike.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

Image = Shaped[Array, "height width *channels"]
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def moved(image: Image, move: Int[Array, "3"]) -> Image:
    """Mirrors an image if `move[0]`, and then shifts the view of it. Its edges reflect."""
    xp = image.__array_namespace__()

    def reflected(side: int, shift: Int[Array, ""]) -> Int[Array, " side"]:
        return xp.abs(side - 1 - xp.abs(side - 1 - xp.abs(xp.arange(side) + shift))) % side

    height, width = image.shape[:2]
    rows, columns = reflected(height, move[1]), reflected(width, move[2])
    columns = xp.where(move[0], width - 1 - columns, columns)
    return xp.take(xp.take(image, rows, axis=0, mode="clip"), columns, axis=1, mode="clip")


def resampled(
    image: Image, window: Float[Array, "2 2"], turn: Float[Array, "2 2"] | None = None
) -> Image:
    """A window, which is a centre and a size, turned and brought to the image's own size.

    Floats are interpolated, and whole numbers taken from the nearest pixel. The edges reflect.
    """
    xp, (height, width), (centre, size) = image.__array_namespace__(), image.shape[:2], window
    down, across = _centres(height, xp) - 0.5, _centres(width, xp) - 0.5
    if turn is not None:
        down, across = (turn[axis, 0] * down[:, None] + turn[axis, 1] * across for axis in (0, 1))
    rows = _in_pixels(centre[0] + size[0] * down, height, xp)
    columns = _in_pixels(centre[1] + size[1] * across, width, xp)
    if image.dtype.kind != "f":
        rows, columns = (xp.round(each).astype(np.int32) for each in (rows, columns))
    sample = _by_axis if turn is None else _by_pixel
    return sample(image.reshape(height, width, -1), rows, columns, xp).reshape(image.shape)


def _by_axis(
    image: Image, rows: Shaped[Array, " height"], columns: Shaped[Array, " width"], xp: Any
) -> Image:
    """Two matrix products, which a TPU does far faster than it looks up pixels."""
    if image.dtype.kind != "f":
        return xp.take(xp.take(image, rows, axis=0, mode="clip"), columns, axis=1, mode="clip")
    left, right = (
        xp.maximum(1 - xp.abs(places[:, None] - xp.arange(len(places), dtype=np.float32)), 0)
        for places in (rows, columns)
    )
    with jax.default_matmul_precision("highest"):  # bfloat16 would round the pixels.
        return (left @ xp.moveaxis(image, 2, 0) @ right.T).transpose(1, 2, 0)


def _by_pixel(
    image: Image,
    rows: Shaped[Array, "height width"],
    columns: Shaped[Array, "height width"],
    xp: Any,
) -> Image:
    """A rotation is not separable. Each pixel is stored beside its neighbours, so that one look-up
    fetches all four corners, in every channel."""
    height, width, channels = image.shape

    def at(table: Image, rows: Array, columns: Array) -> Image:
        places = (rows * width + columns).astype(np.int32)
        return xp.take(table.reshape(height * width, -1), places, axis=0, mode="clip")

    if image.dtype.kind != "f":
        return at(image, rows, columns)
    pairs = xp.concatenate([image, xp.roll(image, -1, axis=1)], axis=2)
    fours = xp.concatenate([pairs, xp.roll(pairs, -1, axis=0)], axis=2)
    top, left = xp.floor(rows), xp.floor(columns)
    found = at(fours, top.astype(np.int32), left.astype(np.int32))
    pairs = blended(found[..., : 2 * channels], found[..., 2 * channels :], (rows - top)[..., None])
    return blended(pairs[..., :channels], pairs[..., channels:], (columns - left)[..., None])


def recolored(image: Image, factors: Float[Array, "3"]) -> Image:
    """Scales the brightness, contrast and saturation of pixels from 0 to 255, as Pillow does.

    A fourth channel is left as it is.
    """
    xp, channels = image.__array_namespace__(), image.reshape(*image.shape[:2], -1)

    def grey(colors: Image) -> Image:
        return (colors * _LUMA).sum(axis=2, keepdims=True) if colors.shape[2] == 3 else colors

    colors = (channels[..., :3] * factors[0]).clip(0, 255)
    colors = blended(grey(colors).mean(), colors, factors[1]).clip(0, 255)
    colors = blended(grey(colors), colors, factors[2]).clip(0, 255)
    return xp.concatenate([colors, channels[..., 3:]], axis=2).reshape(image.shape)


def blended(own: Array, other: Array, share: Array) -> Array:
    """`share` is the other's."""
    return own * (1 - share) + other * share


def pasted(image: Image, other: Any, box: Float[Array, "2 2"]) -> Image:
    """Shows `other` inside a box, which is its top left corner and its bottom right."""
    xp = image.__array_namespace__()

    def within(axis: int) -> Bool[Array, " side"]:
        centres = _centres(image.shape[axis], xp)
        return (centres >= box[0, axis]) & (centres < box[1, axis])

    inside = within(0)[:, None] & within(1)
    return xp.where(inside.reshape(*inside.shape, *[1] * (image.ndim - 2)), other, image)


def _centres(side: int, xp: Any) -> Float[Array, " side"]:
    return (xp.arange(side, dtype=np.float32) + 0.5) / side


def _in_pixels(places: Float[Array, "*shape"], side: int, xp: Any) -> Float[Array, "*shape"]:
    """Reflected at the edges, and no further out than the centres of the outermost pixels."""
    return xp.clip((1 - xp.abs(places % 2 - 1)) * side - 0.5, 0, side - 1)
