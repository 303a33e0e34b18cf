"""What every attention kernel is given: the arrays, and the settings that it is compiled for."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

Heads = Float[Array, "rows _length _heads size"]


class Inputs(NamedTuple):
    """The three arrays of heads have one dtype."""

    query: Heads
    key: Heads
    value: Heads
    query_segments: Int[Array, "rows queries"]
    key_segments: Int[Array, "rows keys"]


class Settings(NamedTuple):
    """A text's tokens are adjacent in their row, so places are as far apart as positions are."""

    causal: bool
    """A query sees no later key."""
    window: int | None
    """A query sees only keys fewer than this many places away, so with 1 it sees just its own."""
    scale: float
    soft_cap: float | None
    dropout_rate: float
    recompute: bool = False
    """The blockwise kernel sets this for long texts. The fused ones always recompute scores."""

    @property
    def depends_on_place(self) -> bool:
        return self.causal or self.window is not None

    def allows(
        self, query_index: Int[Array, "*#shape"], key_index: Int[Array, "*#shape"]
    ) -> Bool[Array, "*shape"]:
        """The mask, if it `depends_on_place`."""
        if self.window is None:
            return key_index <= query_index
        last = query_index if self.causal else query_index + (self.window - 1)
        return (key_index > query_index - self.window) & (key_index <= last)

    def keys_in_reach(self, queries: slice, keys: int) -> slice:
        """The places of all the keys that these queries can see."""
        reach = keys if self.window is None else self.window - 1
        stop = queries.stop if self.causal else queries.stop + reach
        return slice(0 if self.window is None else max(queries.start - reach, 0), min(stop, keys))
