"""Seeded changes to training examples: flips and crops of images, and hidden tokens."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from jaxtrain.data.dataset import IGNORE, Ragged

DRAWS_PER_IMAGE = 3


def augment_images(images: np.ndarray, kinds: Collection[str], draws: np.ndarray) -> np.ndarray:
    """`flip` mirrors half of the images. `crop` shifts each by up to an eighth of its side.

    `draws` holds each image's uniform random numbers, so that no image's fate depends on which
    others share its microbatch or its host.
    """
    height, width = images.shape[1:3]
    if "flip" in kinds:
        mirrored = draws[:, 0] < 0.5
        images = images.copy()
        images[mirrored] = images[mirrored, :, ::-1]
    if "crop" in kinds:
        tall, wide = max(height // 8, 1), max(width // 8, 1)
        margins = [(0, 0), (tall, tall), (wide, wide)] + [(0, 0)] * (images.ndim - 3)
        padded = np.pad(images, margins, mode="reflect")
        corners = (draws[:, 1:] * [2 * tall + 1, 2 * wide + 1]).astype(int)
        crops = zip(padded, corners, strict=True)
        images = np.stack([one[y : y + height, x : x + width] for one, (y, x) in crops])
    return images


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
