"""Makes the `Changes` that were drawn for one row: to its inputs, and to a target that moves."""

from typing import Any

import numpy as np

from jaxtrain.data.augment import image_streams
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.streams import Batch
from jaxtrain.kernels.images import Image, blended, moved, pasted, recolored, resampled


def changed_streams(encoder: Encoder, row: Batch) -> dict[str, Any]:
    changes: Any = row.changes
    streams: dict[str, Any] = dict(row.streams)
    images = image_streams(encoder.inputs, streams)
    for name, stream in streams.items():
        part: Any = encoder.inputs.part(name)
        other = changes.partner and changes.partner.streams[name]
        if name not in images:
            streams[name] = stream if other is None else blended(stream, other, changes.share)
            continue
        image, is_pixels = _placed(stream, other, changes), part.input_kind == "image"
        if changes.colors is not None and is_pixels:
            image = recolored(image, changes.colors)
        if changes.erased is not None:  # With what the model will read as zero.
            blank = np.array(part.mean, np.float32) if is_pixels else 0
            image = pasted(image, blank, changes.erased)
        streams[name] = image
    return streams


def changed_target(encoder: Encoder, row: Batch) -> Image:
    """A mask or an image, moved as its inputs are."""
    own: Any = row.targets
    changes: Any = row.changes
    other = changes.partner and changes.partner.targets
    if changes.pasted is None:
        changes = changes._replace(blend=changes.target_share)
    if not isinstance(encoder.target, ScaledTarget):
        return _placed(own, other, changes)
    # Each pixel has its own mean and deviation, which must not travel with its value. Taking
    # out the mean of the means changes nothing, and keeps large values exact in float32.
    mean = encoder.target_mean.reshape(own.shape)
    mean = (mean - mean.mean(axis=(0, 1))).astype(np.float32)
    std = encoder.target_std.reshape(own.shape).astype(np.float32)
    values = _placed(own * std + mean, None if other is None else other * std + mean, changes)
    return ((values - mean) / std).reshape(-1)


def _placed(image: Image, other: Image | None, changes: Any) -> Image:
    """One row's image, moved and then mixed with its partner's. The two share one resampling."""
    both = image if other is None else image.__array_namespace__().stack([image, other], axis=-1)
    if changes.moves is not None:
        both = moved(both, changes.moves)
    elif changes.window is not None:
        both = both.astype(np.float32) if both.dtype == np.uint8 else both
        both = resampled(both, changes.window, changes.turn)
    if other is None:
        return both
    image, other = both[..., 0], both[..., 1]
    image = image if changes.blend is None else blended(image, other, changes.blend)
    return image if changes.pasted is None else pasted(image, other, changes.pasted)
