"""`optimizer.layer_decay`: each weight's share of the learning rate, from its path.

As in BEiT and timm, the head and the last norm take it all, each block takes `decay` times the
share of the one above, and the embeddings come one step below the first block.
"""

import re
from collections.abc import Collection, Mapping

import numpy as np

from jaxtrain.errors import UserError
from jaxtrain.hardware.stacks import layer_paths
from jaxtrain.models.pure_model import Weights

_BLOCK = re.compile(r"((?:[^/]+/)*?(?:layers|blocks))[/_](\d+)/")
"""Linen calls the items of a list `layers_0` and so on."""
_EMBEDDING = re.compile(
    r"(backbone/|decoder/)?(stem|embed\w*|tokens|positions|position_bias|distances|distance_norm)/"
)
_LAST_NORM = re.compile(r"(backbone/|decoder/)?norm/")
_LISTS_IN_ORDER = (
    ["backbone/blocks/layers", "decoder/blocks/layers"],
    ["backbone/convolutions/layers", "backbone/dense/layers"],
)
"""Paths do not say which of two lists comes first, so only these models may have two."""


def rate_shares(paths: Collection[str], trained: Collection[str], decay: float) -> dict[str, float]:
    """For the `trained` weights. Frozen blocks count too, so freezing one changes no other rate."""
    own = [path for path in paths if not path.startswith("head/")]
    blocks = sorted({(found[1], int(found[2])) for found in map(_BLOCK.match, own) if found})
    lists = sorted({folder for folder, _ in blocks})
    if not blocks:
        raise _no_layers("this model has no list of layers")
    if len(lists) > 1 and lists not in _LISTS_IN_ORDER:
        raise _no_layers(f"nothing says whether {lists[0]} or {lists[1]} comes first")

    def layers_above(path: str) -> int:
        if path.startswith("head/"):
            return 0
        if found := _BLOCK.match(path):
            return len(blocks) - blocks.index((found[1], int(found[2])))
        if _EMBEDDING.match(path):
            return len(blocks) + 1
        if _LAST_NORM.match(path):  # It goes with what reads it, which may be a decoder.
            in_decoder = sum(folder.startswith("decoder/") for folder, _ in blocks)
            return in_decoder * path.startswith("backbone/")
        raise _no_layers(f"nothing says how deep {path} lies")

    depths = {path: layers_above(path) for path in trained}
    if not any(depths.values()):
        raise UserError("optimizer.layer_decay: only the head trains. Remove it, or freeze less.")
    return {path: decay**depth for path, depth in depths.items()}


def scaled_by_layer(updates: Weights, shares: Mapping[str, float]) -> Weights:
    """Each layer of a stack has its own share."""
    scaled = {}
    for path, update in updates.items():
        each = np.array([shares[layer] for layer in layer_paths(path)], update.dtype)
        scaled[path] = update * each.reshape((-1, *[1] * update.ndim)[: update.ndim])
    return scaled


def _no_layers(cause: str) -> UserError:
    return UserError(
        f"optimizer.layer_decay: {cause}. Remove it. A module of your own needs its weights in "
        "`stem` or `embed`, one list named `layers` or `blocks`, a last `norm`, and `head`."
    )
