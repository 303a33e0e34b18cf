"""The name under which users' models call attention. It is computed in `jaxtrain.kernels`."""

from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrain.kernels import attention as kernels
from jaxtrain.kernels.mask import AttentionMask


def attention(
    query: Float[Array, "rows queries heads size"],
    key: Float[Array, "rows keys key_heads size"],
    value: Float[Array, "rows keys key_heads size"],
    *,
    query_segments: Int[Array, "rows queries"],
    key_segments: Int[Array, "rows keys"],
    causal: bool,
    query_index: Int[Array, "rows queries"] | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
) -> Float[Array, "rows queries heads size"]:
    """`jaxtrain.kernels.attention.attention`, with `causal` in place of its `mask`."""
    return kernels.attention(
        query,
        key,
        value,
        query_segments=query_segments,
        key_segments=key_segments,
        mask=AttentionMask(causal),
        query_index=query_index,
        scale=scale,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
    )
