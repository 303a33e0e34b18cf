"""Which keys of its own text a query sees, as a description that each kernel builds from."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Int


class AttentionMask(NamedTuple):
    """A text's tokens are adjacent in their row, so places are as far apart as positions are."""

    causal: bool
    """A query sees no later key."""
    window: int | None = None
    """A query sees only keys fewer than this many places away, so with 1 it sees just its own."""

    @property
    def depends_on_place(self) -> bool:
        return self.causal or self.window is not None

    def allows(
        self, query_index: Int[Array, "*#shape"], key_index: Int[Array, "*#shape"]
    ) -> Bool[Array, "*shape"]:
        """For a mask that `depends_on_place`."""
        if self.window is None:
            return key_index <= query_index
        last = query_index if self.causal else query_index + (self.window - 1)
        return (key_index > query_index - self.window) & (key_index <= last)

    def keys_in_reach(self, queries: slice, keys: int) -> slice:
        """The places of all the keys that these queries can see."""
        reach = keys if self.window is None else self.window - 1
        stop = queries.stop if self.causal else queries.stop + reach
        return slice(0 if self.window is None else max(queries.start - reach, 0), min(stop, keys))
