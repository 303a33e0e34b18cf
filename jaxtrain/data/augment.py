"""Seeded changes to training examples: what is to be done to images, and hidden tokens."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxtrain.data.dataset import IGNORE, WEIGHT, Dataset, Ragged
from jaxtrain.data.encoders.base import InputEncoder, cells
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.order import ExampleOrder, seeded
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

NOT_IMAGES = "data.augment is for images, and these inputs are not. Remove it."
MIXING = frozenset({"mixup", "cutmix"})
_WHOLE_PIXELS = frozenset({"flip", "crop"})
_GEOMETRY = _WHOLE_PIXELS | {"resized_crop", "rotate"}
_SHORTEST_SIDE = 4

Random = np.random.RandomState
Sides = tuple[int, ...]


def image_streams(inputs: InputEncoder, streams: Iterable[str]) -> list[str]:
    """The pictures, and then any other arrays of their height and width, such as depths.

    Where no stream is of uint8 pixels, arrays of three axes count as pictures; or else any grids.
    """
    parts = {name: inputs.part(name) for name in sorted(streams)}
    grids = {name: part.shape for name, part in parts.items() if len(part.shape) > 1}
    pictures = [name for name in grids if parts[name].input_kind == "image"]
    pictures = pictures or [name for name in grids if len(grids[name]) == 3] or list(grids)
    sides = {grids[name][:2] for name in pictures}
    return pictures + [name for name in grids if name not in pictures and grids[name][:2] in sides]


@dataclass(frozen=True)
class Augmenter:
    """Draws `Changes` for a whole step, so that they depend on no device, pass or host."""

    kinds: frozenset[str]
    sides: Sides
    """The height and width of the first stream of images."""
    target_shape: tuple[int, ...] | None = None
    """That of targets which move with their image."""
    has_one_size: bool = True
    """Whether all that moves has the same sides, so that a shift is in whole pixels for all."""
    warnings: tuple[str, ...] = ()
    """Of flips and crops that may be wrong. They are not refused, as saved runs may have them."""

    @classmethod
    def of(cls, names: Collection[str], encoder: Encoder, train: Dataset) -> "Augmenter":
        """Refuses what cannot be done to this data."""
        kinds, parts = frozenset(names), {name: encoder.inputs.part(name) for name in train.streams}
        images = [parts[name] for name in image_streams(encoder.inputs, parts)]
        if not images:
            raise UserError(NOT_IMAGES)
        sides, warnings = images[0].shape[:2], _check_images(kinds, images)
        for part in parts.values():
            blends = kinds & ({"mixup"} if part in images else MIXING)
            if blends and part.input_kind != "image" and part.dtype != "float32":
                raise UserError(
                    f"data.augment: {min(blends)} blends two examples, and {part.columns[0]!r} "
                    "holds whole numbers or text. Remove it, or give any quantities as floats."
                )
        target_shape = _moving_targets(kinds, sides, encoder, train, warnings)
        sizes = {(target_shape or sides)[:2], *(part.shape[:2] for part in images)}
        return cls(kinds, sides, target_shape, len(sizes) == 1, tuple(warnings))

    def draw(self, order: ExampleOrder, step: int) -> dict[str, np.ndarray]:
        """Fields of `Changes`, with the partners as numbers. Each kind has its own random
        stream, so adding one leaves the others' draws as they were."""
        examples, kinds, sides = order.at(step), self.kinds, self.sides
        count, drawn = len(examples), {}

        def random(purpose: str) -> Random:
            return seeded(order.seed, purpose, step)

        if kinds & _GEOMETRY:
            moves = _moves(count, sides, kinds, random("augment"))
            if kinds & _GEOMETRY <= _WHOLE_PIXELS and self.has_one_size:
                drawn["moves"] = moves
            else:
                crops = _crops(count, random("resized_crop")) if "resized_crop" in kinds else None
                drawn["window"] = _windows(moves, crops, sides)
        if "rotate" in kinds:
            drawn["turn"] = _turns(count, sides, random("rotate"))
        if "color" in kinds:
            drawn["colors"] = random("color").uniform(0.7, 1.3, (count, 3))
        if "erase" in kinds:
            drawn["erased"] = _erased(count, sides, random("erase"))
        if kinds & MIXING:
            drawn |= _mixes(examples, order.examples, sides, kinds, random("mix"))
        return {
            name: part.astype(np.float32) if part.dtype.kind == "f" else part
            for name, part in drawn.items()
        }


def _check_images(kinds: frozenset[str], images: Sequence[InputEncoder]) -> list[str]:
    """Returns the warnings."""
    warnings = []
    for shape in (part.shape for part in images):
        if len(shape) > 3 or (len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4):
            fault = f"needs images as [height, width, channels], and these are {list(shape)}"
            if kind := min(kinds - _WHOLE_PIXELS - {"mixup"}, default=None):
                raise UserError(f"data.augment: {kind} {fault}. Put the channels last.")
            if kind := min(kinds & _WHOLE_PIXELS, default=None):
                warnings.append(f"data.augment: {kind} {fault}, so it may move the wrong axes.")
        if min(shape[:2]) < _SHORTEST_SIDE and (bad := kinds - _WHOLE_PIXELS - {"mixup", "color"}):
            raise UserError(
                f"data.augment: {min(bad)} needs images of at least {_SHORTEST_SIDE} by "
                f"{_SHORTEST_SIDE}, and these are {shape[0]} by {shape[1]}. Remove it."
            )
    pixels = [part.shape for part in images if part.input_kind == "image"]
    if "color" in kinds and not pixels:
        raise UserError(
            f"data.augment: color cannot tell black and white in images of {images[0].dtype}. "
            "Give them as uint8, from 0 to 255, or remove it."
        )
    for shape in pixels if "color" in kinds else ():
        if shape[2:] not in ((), (1,), (3,), (4,)):
            raise UserError(
                f"data.augment: color is for grey, RGB or RGBA images, and these have {shape[2]} "
                "channels. Remove it."
            )
    return warnings


def _moving_targets(
    kinds: frozenset[str], sides: Sides, encoder: Encoder, train: Dataset, warnings: list[str]
) -> tuple[int, ...] | None:
    """The shape of targets that are masks or images, if anything would move them."""
    targets, moving = train.columns.get("targets"), kinds & (_GEOMETRY | {"cutmix"})
    if not moving or not isinstance(targets, np.ndarray) or encoder.labels:
        return None
    shape = targets.shape[1:]
    if isinstance(encoder.target, ScaledTarget) and train.source:  # It has flattened them.
        columns = encoder.target.find_columns(train.source)
        if train.source.columns[columns[0]] in ("array", "list"):
            shape = cells(next(read(train.source, columns, at_once=1)), columns).shape[1:]
    height, width = sides
    scale = max(shape[0] // height, 1) if shape else 1
    if shape[:2] == (scale * height, scale * width):
        if "cutmix" in kinds and WEIGHT in train.columns:
            raise UserError(
                "data.augment: cutmix pastes part of one example's target into another's, and a "
                "row has only one weight. Remove cutmix, or the examples' weights."
            )
        return shape
    may_be_flat = bool(shape) and math.prod(shape) % (height * width) == 0
    if len(shape) < 2 and not may_be_flat:
        return None
    if kinds <= _WHOLE_PIXELS and targets.ndim == 2 and not may_be_flat:
        warnings.append(f"data.augment moves the images, and not their targets of {list(shape)}.")
        return None
    raise UserError(
        f"data.augment moves the images with {min(moving)}, and cannot tell how targets of the "
        f"shape {list(shape)} move. Give masks or images as [{height}, {width}] or "
        f"[{height}, {width}, channels], or keep to color and erase."
    )


def _moves(
    count: int, sides: Sides, kinds: Collection[str], random: Random
) -> Int[np.ndarray, "count 3"]:
    """`flip` mirrors half of the images. `crop` shifts each by up to an eighth of its side."""
    draws, reach = random.random_sample((count, 3)), np.maximum(np.array(sides) // 8, 1)
    mirrored = (draws[:, :1] < 0.5) & ("flip" in kinds)
    shifts = ((draws[:, 1:] * (2 * reach + 1)).astype(int) - reach) * ("crop" in kinds)
    return np.concatenate([mirrored, shifts], axis=1, dtype=np.int32)


def _crops(count: int, random: Random) -> Float[np.ndarray, "2 count 2"]:
    """Centres and sizes: 35% or more of the area, stretched by up to 4/3 as far as that fits."""
    area = random.uniform(0.35, 1, (count, 1))
    stretch = random.uniform(-1, 1, (count, 1)) * np.minimum(np.log(4 / 3), -np.log(area))
    size = np.sqrt(area * np.exp(stretch * [1, -1]))
    return np.stack([size / 2 + random.random_sample((count, 2)) * (1 - size), size])


def _windows(
    moves: Int[np.ndarray, "count 3"], crops: Float[np.ndarray, "2 count 2"] | None, sides: Sides
) -> Float[np.ndarray, "count 2 2"]:
    """One window for the mirror, the shift and the crop together."""
    centre, size = (0.5, 1.0) if crops is None else crops
    signs = np.where(moves[:, :1], [1.0, -1.0], 1.0)
    return np.stack([0.5 + signs * (centre - 0.5 + moves[:, 1:] / sides), signs * size], axis=1)


def _turns(count: int, sides: Sides, random: Random) -> Float[np.ndarray, "count 2 2"]:
    """Up to 15 degrees either way, in pixels, so that an oblong image is not sheared."""
    angle, aspect = np.radians(random.uniform(-15, 15, count)), sides[1] / sides[0]
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([cos, sin * aspect, -sin / aspect, cos], axis=1).reshape(count, 2, 2)


def _erased(count: int, sides: Sides, random: Random) -> Float[np.ndarray, "count 2 2"]:
    """In half of the images, 2% to 33% of the area, with sides in a ratio of up to 3."""
    area, ratio = random.uniform(0.02, 0.33, (count, 1)), 3 ** random.uniform(-1, 1, (count, 1))
    pixels = np.maximum(np.round(np.sqrt(area * ratio ** [1, -1]) * sides), 1)
    return _boxes(pixels * (random.random_sample((count, 1)) < 0.5), sides, random)


def _mixes(
    examples: np.ndarray, total: int, sides: Sides, kinds: Collection[str], random: Random
) -> dict[str, Any]:
    """A partner is any other training example, so even a batch of one is mixed. Its share is at
    most a half, so that a row's own label stays the right answer."""
    count = len(examples)
    drawn = {"partner": (examples + random.randint(1, max(total, 2), count)) % total}
    blend, area = random.beta(0.2, 0.2, count), random.uniform(0, 0.5, (count, 1))
    cuts = random.random_sample(count) < (0.5 if "mixup" in kinds else 1) * ("cutmix" in kinds)
    blend = np.minimum(blend, 1 - blend) * ~cuts
    pixels = np.floor(np.sqrt(area) * sides) * cuts[:, None]
    if "mixup" in kinds:
        drawn["blend"] = blend
    if "cutmix" in kinds:
        drawn["pasted"] = _boxes(pixels, sides, random)
    return drawn | {"share": blend + (pixels / sides).prod(axis=1)}


def _boxes(
    pixels: Float[np.ndarray, "count 2"], sides: Sides, random: Random
) -> Float[np.ndarray, "count 2 2"]:
    """Boxes of these sizes, each anywhere inside the image."""
    corner = np.floor(random.random_sample(pixels.shape) * (np.array(sides) - pixels + 1))
    return np.stack([corner, corner + pixels], axis=1) / sides


@dataclass(frozen=True)
class TokenMasking:
    """BERT's recipe: of the chosen tokens, 80% are masked, 10% replaced at random, 10% kept."""

    probability: float
    mask_id: int
    vocabulary_size: int
    special_ids: Collection[int]

    def __call__(self, texts: Ragged, random: np.random.RandomState) -> tuple[Ragged, Ragged]:
        """The changed texts, and the targets."""
        ids = texts.values
        choice, fate = random.random_sample((2, len(ids)))
        chosen = (choice < self.probability) & ~np.isin(ids, list(self.special_ids))
        others = random.randint(self.vocabulary_size, size=len(ids))
        changed = np.select(
            [chosen & (fate < 0.8), chosen & (fate < 0.9)], [self.mask_id, others], ids
        )
        targets = np.where(chosen, ids, IGNORE)
        return Ragged(changed.astype(np.int32), texts.offsets), Ragged(targets, texts.offsets)
