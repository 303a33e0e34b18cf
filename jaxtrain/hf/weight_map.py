"""A weight map is one table, read in both directions.

A row joins our path, transformers' name, and a codec that holds both conversions.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from jaxtrain.hf.tensors import Tensor


class Codec(NamedTuple):
    load: Callable[[np.ndarray], np.ndarray]
    save: Callable[[np.ndarray], np.ndarray]


SAME = Codec(lambda x: x, lambda x: x)
TRANSPOSED = Codec(np.transpose, np.transpose)
CONVOLUTION = Codec(lambda x: x.transpose(2, 3, 1, 0), lambda x: x.transpose(3, 2, 0, 1))


class Row(NamedTuple):
    ours: tuple[str, ...]
    """One path, or several if transformers keeps them side by side in one tensor."""
    theirs: str
    codec: Codec = SAME
    copies: tuple[str, ...] = ()
    """Other names under which transformers holds this same parameter."""
    shares: tuple[int, ...] = ()
    """How the widths of `ours` compare, unless they are equal."""
    others: tuple[str, ...] = ()
    """Names to read it from, in a file that has none of those above. They are never written."""

    def spans(self, width: int) -> list[slice]:
        """Where each of `ours` lies among this many outputs."""
        ends = list(accumulate(self.shares or [1] * len(self.ours), initial=0))
        return [slice(width * a // ends[-1], width * b // ends[-1]) for a, b in pairwise(ends)]

    def load(self, stored: Tensor) -> dict[str, Tensor]:
        whole = stored.rearranged(self.codec.load)
        parts = (whole.sliced(..., span) for span in self.spans(whole.shape[-1]))
        return dict(zip(self.ours, parts, strict=True))

    def save(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0].rearranged(self.codec.save)
        shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)

        def join() -> np.ndarray:
            return np.concatenate([part.astype(dtype).read() for part in parts], axis=-1)

        return Tensor(shape, dtype, join).rearranged(self.codec.save)


def tensor(ours: str, theirs: str, codec: Codec = SAME) -> list[Row]:
    return [Row((ours,), theirs, codec)]


def embedding(ours: str, theirs: str) -> list[Row]:
    return tensor(f"{ours}/embedding", f"{theirs}.weight")


def linear(
    ours: str | Sequence[str], theirs: str, bias: bool = True, codec: Codec = TRANSPOSED
) -> list[Row]:
    layers = [ours] if isinstance(ours, str) else ours
    rows = [Row(tuple(f"{layer}/kernel" for layer in layers), f"{theirs}.weight", codec)]
    if bias:
        rows.append(Row(tuple(f"{layer}/bias" for layer in layers), f"{theirs}.bias"))
    return rows


def rms_norm(ours: str, theirs: str) -> list[Row]:
    return tensor(f"{ours}/scale", f"{theirs}.weight")


def layer_norm(ours: str, theirs: str, bias: bool = True) -> list[Row]:
    return rms_norm(ours, theirs) + (tensor(f"{ours}/bias", f"{theirs}.bias") if bias else [])


def batch_norm(ours: str, theirs: str) -> list[Row]:
    return [
        *layer_norm(ours, theirs),
        *tensor(f"{ours}/mean", f"{theirs}.running_mean"),
        *tensor(f"{ours}/var", f"{theirs}.running_var"),
    ]


def within(ours: str, theirs: str, rows: Sequence[Row]) -> list[Row]:
    """The rows of a module, named from outside it."""
    return [
        row._replace(
            ours=tuple(f"{ours}/{path}" for path in row.ours),
            theirs=f"{theirs}.{row.theirs}".removeprefix("."),
        )
        for row in rows
    ]


def each_block(count: int, theirs: str, rows: Sequence[Row]) -> list[Row]:
    return [
        row
        for index in range(count)
        for row in within(f"blocks/layers/{index}", f"{theirs}.{index}", rows)
    ]
