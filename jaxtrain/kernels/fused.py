"""The fused attention kernels: Splash on TPUs and cuDNN on GPUs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxtrain.kernels.attention import Heads, Inputs, Settings

Kernel = Literal["xla", "splash", "cudnn"]

KEPT = "kept"
"""The name of values that cost more to recompute than to store, such as Splash's results."""


def kernel_takes(kernel: Kernel, mesh: Mesh, inputs: Inputs) -> bool:
    """Whether `kernel` is a fused one that supports these shapes."""
    query, key = inputs.query, inputs.key
    rows, length = query.shape[:2]
    if kernel == "xla" or length != key.shape[1] or rows % mesh.axis_sizes[0]:
        return False
    if kernel == "splash":
        return length % 128 == 0 and query.dtype != jnp.float16
    return query.dtype.itemsize == 2 and length % 2 == 0


def kernel_obstacles(kernel: Kernel, inputs: Inputs, soft_cap: float | None) -> list[str]:
    """What a model has that this fused kernel lacks, whatever the batch."""
    size = inputs.query.shape[3]
    fits = size <= 256 if kernel == "splash" else size % 8 == 0 and size <= 128
    obstacles = [] if fits else [f"heads of width {size}"]
    if soft_cap is not None and kernel == "cudnn":
        obstacles.append("a soft cap on the scores")
    return obstacles


def fused_attention(kernel: Kernel, mesh: Mesh, inputs: Inputs, settings: Settings) -> Heads:
    """The compiler cannot split a kernel, so each device runs it on its own rows and heads."""
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    local: Callable = partial(_splash, interpret=on_cpu) if kernel == "splash" else _cudnn
    data, model = mesh.axis_names
    rows = PartitionSpec(data)
    heads = rows if inputs.key.shape[2] % mesh.shape[model] else PartitionSpec(data, None, model)
    return jax.shard_map(
        lambda *arrays: local(Inputs(*arrays), settings),
        mesh=mesh,
        in_specs=(heads, heads, heads, rows, rows),
        out_specs=heads,
        check_vma=False,
    )(*inputs)


def _cudnn(inputs: Inputs, settings: Settings) -> Heads:
    query, key, value, query_segments, key_segments = inputs
    visible = query_segments[:, None, :, None] == key_segments[:, None, None, :]
    if settings.window is not None:  # cuDNN's own window looks only backwards.
        places = jnp.arange(query.shape[1])
        visible &= settings.allows(places[:, None], places)
    scale, causal = settings.scale, settings.causal
    return jax.nn.dot_product_attention(
        query, key, value, mask=visible, scale=scale, is_causal=causal, implementation="cudnn"
    )


def _splash(inputs: Inputs, settings: Settings, interpret: bool) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    query, key, value, *segments = inputs
    rows, length, heads, size = query.shape
    # Large blocks keep the matrix unit busy, and with only one, no gradients have to be added up.
    block = next(candidate for candidate in (512, 384, 256, 128) if length % candidate == 0)
    blocks = length // block
    fused = blocks <= 8  # One backward kernel is less work, but holds a gradient per key block.
    pattern: splash.Mask
    if settings.window is None:
        pattern = (splash.CausalMask if settings.causal else splash.FullMask)((length, length))
    else:
        sides = settings.window - 1, 0 if settings.causal else settings.window - 1
        pattern = splash.LocalMask((length, length), sides, offset=0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=None if fused else block,
            block_kv_dq=None if fused else block,
            use_fused_bwd_kernel=fused,
        ),
        attn_logits_soft_cap=settings.soft_cap,
        residual_checkpoint_name=KEPT,
        interpret=interpret,
    )
    seen = (settings.keys_in_reach(slice(i, i + block), length) for i in range(0, length, block))
    visited = sum(math.ceil(keys.stop / block) - keys.start // block for keys in seen)
    product = 2 * rows * heads * visited * block**2 * size
    by_head = [x.swapaxes(1, 2) for x in (query * settings.scale, key, value)]
    # The scope's name follows each call into the compiled program, where `estimate.py` reads it.
    with jax.named_scope(f"product_flops_{product}_{'fused' if fused else 'split'}"):
        call = _over_rows if query.dtype == jnp.float32 else _in_one_pass
        return call(kernel, *by_head, splash.SegmentIds(*segments)).swapaxes(1, 2)


def _over_rows(kernel: Callable[..., Heads], *arguments: Any) -> Heads:
    return jax.vmap(kernel)(*arguments)


def _at_default_precision(function: Callable[..., Any], *arguments: Any) -> Any:
    with jax.default_matmul_precision(None):
        return function(*arguments)


@jax.custom_vjp
def _in_one_pass(*arguments: Any) -> Heads:
    """Splash widens some of its 16-bit operands, and at `highest` each such product would take
    six passes. The backward pass is traced later, so it needs the setting too."""
    return _at_default_precision(_over_rows, *arguments)


_in_one_pass.defvjp(partial(_at_default_precision, jax.vjp, _over_rows), _at_default_precision)
