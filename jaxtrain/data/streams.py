"""What a batch is. The host makes it of NumPy arrays, and to JAX it is a pytree."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, Shaped


class Tokens(NamedTuple):
    """Rows of tokens. Each row holds one text or several, end to end, and then padding."""

    ids: Int[Array, "rows length"]
    segments: Int[Array, "rows length"]
    """Which text of its row a token is from, counted from 1. Padding is 0."""
    positions: Int[Array, "rows length"]
    """Starts again from 0 with each text."""
    types: Int[Array, "rows length"] | None = None
    """Which half of a pair a token is from."""
    reads: Int[Array, "rows slots"] | None = None
    """The index in its row of each token that the head reads. None means all of them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape


class Changes(NamedTuple):
    """How the devices are to augment each row. Places are in fractions of an image's sides."""

    moves: Int[Array, "rows 3"] | None = None
    """Whether to mirror it, and its shift in whole pixels. Anything finer needs a `window`."""
    window: Float[Array, "rows 2 2"] | None = None
    """The centre of the part to show, and its height and width. A negative width mirrors."""
    turn: Float[Array, "rows 2 2"] | None = None
    """A rotation of the window about its centre."""
    colors: Float[Array, "rows 3"] | None = None
    """Factors for brightness, contrast and saturation."""
    erased: Float[Array, "rows 2 2"] | None = None
    """A box: its top left corner, and its bottom right."""
    partner: Batch | None = None
    """The example that each row is mixed with."""
    blend: Float[Array, " rows"] | None = None
    """The partner's share of every pixel."""
    pasted: Float[Array, "rows 2 2"] | None = None
    """A box that shows the partner alone."""
    share: Float[Array, " rows"] | None = None
    """The partner's share of the whole image, by either means."""
    target_share: Float[Array, " rows"] | None = None
    """Its share of the row's weight, and so of the target."""


class Batch(NamedTuple):
    streams: dict[str, Shaped[Array, "rows ..."] | Tokens]
    """The model's inputs, by name. An example is in the same row, and segment, of each."""
    weights: Float[Array, "rows *slots"]
    """How much each target counts. It is 0 for the filler that gives every batch one shape."""
    targets: Shaped[Array, "rows ..."] | None = None
    changes: Changes | None = None

    @property
    def first(self) -> Any:
        """The first stream by name, which is the order in which JAX rebuilds a dict."""
        return self.streams[min(self.streams)]

    @property
    def is_packed(self) -> bool:
        return isinstance(self.first, Tokens)
