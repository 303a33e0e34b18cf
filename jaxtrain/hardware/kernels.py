"""The fused attention kernels: Splash on TPUs and cuDNN on GPUs."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxtrain.hardware.sharding import DATA, MODEL

Heads = Float[Array, "rows _length _heads size"]


class Inputs(NamedTuple):
    """What every kernel is given. The three arrays of heads have one dtype."""

    query: Heads
    key: Heads
    value: Heads
    query_segments: Int[Array, "rows queries"]
    key_segments: Int[Array, "rows keys"]


def kernel_takes(kernel: str, mesh: Mesh, query: Heads, key: Heads) -> bool:
    """Whether `kernel` is a fused one that supports these shapes."""
    rows, length, _, size = query.shape
    if kernel == "xla" or length != key.shape[1] or rows % mesh.shape[DATA]:
        return False
    if kernel == "splash":
        return length % 128 == 0 and size <= 256 and query.dtype != jnp.float16
    return query.dtype.itemsize == 2 and size % 8 == 0 and size <= 128 and length % 2 == 0


def fused_attention(kernel: str, mesh: Mesh, inputs: Inputs, causal: bool, scale: float) -> Heads:
    """The compiler cannot split a kernel, so each device runs it on its own rows and heads."""
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    local: Callable = partial(_splash, interpret=on_cpu) if kernel == "splash" else _cudnn
    rows = PartitionSpec(DATA)
    heads = rows if inputs.key.shape[2] % mesh.shape[MODEL] else PartitionSpec(DATA, None, MODEL)
    return jax.shard_map(
        lambda *arrays: local(Inputs(*arrays), causal, scale),
        mesh=mesh,
        in_specs=(heads, heads, heads, rows, rows),
        out_specs=heads,
        check_vma=False,
    )(*inputs)


def _cudnn(inputs: Inputs, causal: bool, scale: float) -> Heads:
    query, key, value, query_segments, key_segments = inputs
    mask = query_segments[:, None, :, None] == key_segments[:, None, None, :]
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=scale, is_causal=causal, implementation="cudnn"
    )


def _splash(inputs: Inputs, causal: bool, scale: float, interpret: bool = False) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    query, key, value, *segments = inputs
    rows, length, heads, size = query.shape
    # Large blocks keep the matrix unit busy, but only whole blocks can be skipped.
    sizes = (256, 128) if causal and length <= 512 else (512, 256, 128)
    block = next(candidate for candidate in sizes if length % candidate == 0)
    blocks = length // block
    fused = blocks <= 8  # One backward kernel is less work, but holds a gradient per key block.
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=None if fused else block,
            block_kv_dq=None if fused else block,
            use_fused_bwd_kernel=fused,
        ),
        interpret=interpret,
    )
    visited = blocks * (blocks + 1) // 2 if causal else blocks**2
    product = 2 * rows * heads * visited * block**2 * size
    by_head = [x.swapaxes(1, 2) for x in (query * scale, key, value)]
    # The scope's name follows each call into the compiled program, where `kernel_flops` reads it.
    with jax.named_scope(f"product_flops_{product}_{'fused' if fused else 'split'}"):
        return jax.vmap(kernel)(*by_head, splash.SegmentIds(*segments)).swapaxes(1, 2)


def kernel_flops(compiled: jax.stages.Compiled) -> int:
    """One device's arithmetic in Splash calls, which `cost_analysis()` leaves out.

    Like `cost_analysis()`, this counts a call inside a loop once.
    """
    # Small operations around a call may carry its name too, but they have no call configuration.
    call = r'product_flops_(\d+)_(fused|split)[^"]*splash_mha_(fwd|dq|dkv).*custom_call_config'
    total = 0
    for flops, backward, name in re.findall(call, compiled.as_text() or ""):
        products = {"fwd": 2, "dq": 3, "dkv": 5 if backward == "fused" else 4}
        total += int(flops) * products[name]
    return total
