"""Moves large things between the host and the devices: a model in pieces, and batches early.

The host never holds a whole model. A free runtime has 12 GB, which is less than its accelerator.
"""

import ctypes
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxtrain.hardware.sharding import to_device, to_host

COPY_BYTES = 10**9
"""Up to this size, a state is copied to the host at once, and is written while training goes on."""
PIECE_BYTES = 2**27
"""Of anything larger, the host holds this much at a time; or one weight, if that is more."""
PREFETCHED = 2

Item = TypeVar("Item")
_END: Any = object()


def size_of(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed, and Orbax and the compilers have many threads."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def in_pieces(arrays: Mapping[str, Any]) -> Iterator[list[str]]:
    """The names, in order, in groups of at most `PIECE_BYTES`. A larger array is a group."""
    piece: list[str] = []
    held = 0
    for name, array in arrays.items():
        if piece and held + size_of(array) > PIECE_BYTES:
            yield piece
            piece, held = [], 0
        piece.append(name)
        held += size_of(array)
    if piece:
        yield piece


@dataclass(frozen=True)
class OnDevice:
    """A weight, or one layer of a stack, that stays on the devices until it is read."""

    array: jax.Array
    layer: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[self.layer is not None :]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def copy(self) -> jax.Array:
        """JAX keeps what the host reads on the array itself, so the host reads a temporary copy.

        The devices have room for it between steps, where the gradients were.
        """
        if size_of(self) > PIECE_BYTES // 16:
            return_freed_memory()
        if self.layer is None:
            return jnp.copy(self.array)
        take = jax.jit(_take_layer, out_shardings=_of_a_layer(self.array.sharding))
        return take(self.array, self.layer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_host(self.copy()), dtype)


def upload_stack(
    layers: Sequence[str], like: jax.ShapeDtypeStruct, read: Callable[[str], np.ndarray]
) -> jax.Array:
    """A small stack is put together on the host, which needs no compiling."""
    if size_of(like) <= PIECE_BYTES:
        whole = np.empty(like.shape, like.dtype)
        for index, name in enumerate(layers):
            whole[index] = read(name)
        return to_device(whole, like.sharding).block_until_ready()
    zeros = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=like.sharding)
    put = jax.jit(_put_layer, donate_argnums=0, out_shardings=like.sharding)
    stack = zeros(like.shape, like.dtype)
    for index, name in enumerate(layers):
        layer = to_device(np.asarray(read(name), like.dtype, order="C"), _of_a_layer(like.sharding))
        stack = put(stack, layer, index).block_until_ready()
    return stack


def _of_a_layer(stack: Sharding) -> NamedSharding:
    assert isinstance(stack, NamedSharding)
    return NamedSharding(stack.mesh, PartitionSpec(*stack.spec[1:]))


def _take_layer(stack: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)


def _put_layer(stack: jax.Array, layer: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, layer, index, axis=0)


def prefetched(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items in the same order, each made on a thread before it is asked for."""
    with ThreadPoolExecutor(1, "jaxtrain-prefetch") as thread:
        waiting = deque(thread.submit(next, items, _END) for _ in range(PREFETCHED))
        while (item := waiting.popleft().result()) is not _END:
            waiting.append(thread.submit(next, items, _END))
            yield item
