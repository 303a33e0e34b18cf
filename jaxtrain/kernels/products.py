"""A layer's matrix product, where it is more than `x @ kernel`.

It may come with a second, thin one: an adapter's, or a bias. A TPU takes that as a few more rows,
and joins the operands as it reads them, so it costs no pass of its own over the wide activations.
Other compilers would copy the operands first. Or its values may not fit in float16. Or it runs on
a CPU, whose fast kernels take only some forms.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrain.kernels.context import active_mesh, active_platform

Inputs = Float[Array, "*tokens inputs"]
Outputs = Float[Array, "*tokens outputs"]
Kernel = Float[Array, "inputs outputs"]

WIDENS_TRANSPOSES = jax.__version_info__ < (0, 8, 1)
"""Whether a CPU computes `a @ b.mT` in float32 when both are bfloat16, unless `b.mT` is a copy."""

_over_tokens = partial(jnp.einsum, "...i,...o->io")
_in_float32 = partial(jnp.matmul, preferred_element_type=jnp.float32)


def widens_products() -> bool:
    """On several devices, a widened matrix would have to be shared out anew."""
    mesh = active_mesh.value
    return active_platform.value == "tpu" and mesh is not None and mesh.size == 1


def dot_general(x: Inputs, kernel: Kernel, *settings: Any, **named: Any) -> Outputs:
    """`lax.dot_general`, as `nnx.Linear` calls it."""
    if active_platform.value != "cpu":
        return jax.lax.dot_general(x, kernel, *settings, **named)
    return product(x, kernel)


def product(x: Inputs, kernel: Kernel) -> Outputs:
    """`x @ kernel`. Given more than two axes, the CPU compiler copies `x` to transpose it."""
    if active_platform.value != "cpu":
        return x @ kernel
    y = _matrix_product(x.reshape(-1, x.shape[-1]), kernel)
    return y.reshape(*x.shape[:-1], kernel.shape[-1])


@jax.custom_vjp
def _matrix_product(x: Array, kernel: Kernel) -> Array:
    """A CPU uses its bfloat16 instructions only for a float32 result, in either direction."""
    return _in_float32(x, kernel).astype(jnp.result_type(x, kernel))


def _matrix_backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, kernel = saved
    if kernel.dtype == jnp.bfloat16 and WIDENS_TRANSPOSES:
        d_x = _in_float32(d_y, flat_copy(kernel.T))
    else:
        d_x = jnp.einsum("to,io->ti", d_y, kernel, preferred_element_type=jnp.float32)
    return d_x.astype(x.dtype), transposed_product(x, d_y).astype(kernel.dtype)


_matrix_product.defvjp(lambda *parts: (_matrix_product(*parts), parts), _matrix_backward)


def transposed_product(
    a: Float[Array, "*batch k m"], b: Float[Array, "*batch k n"]
) -> Float[Array, "*batch m n"]:
    """`a.mT @ b`, in float32, for the CPU. Its fast kernels cannot read a transposed left side.

    So the narrower side is copied. The barriers keep the compiler from undoing that.
    """
    barrier = jax.lax.optimization_barrier
    if a.shape[-1] > b.shape[-1]:
        if a.shape[-2] < b.shape[-1] and a.dtype != jnp.bfloat16:
            return _in_float32(a.mT, b)  # Transposing so large a result costs more than it saves.
        return barrier(transposed_product(b, a)).mT
    return _in_float32(flat_copy(a.mT) if a.dtype == jnp.bfloat16 else barrier(a.mT), b)


def flat_copy(x: Float[Array, "*batch m n"]) -> Float[Array, "*batch m n"]:
    """`x`, written out row by row. The CPU compiler takes any other copy for a change of layout,
    and for that it widens both of a product's bfloat16 operands to float32."""
    return jax.lax.optimization_barrier(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)


def thin_product(
    x: Inputs, a: Float[Array, "inputs rank"], b: Float[Array, "rank outputs"]
) -> Outputs:
    """`x @ a @ b`."""
    # Given more than two axes, the CPU compiler copies the wide gradient to transpose it.
    tokens = x.reshape(-1, x.shape[-1]) if active_platform.value == "cpu" else x
    return (tokens @ a @ b).reshape(*x.shape[:-1], b.shape[-1])


@jax.custom_vjp
def low_rank_product(
    x: Inputs, kernel: Kernel, a: Float[Array, "inputs rank"], b: Float[Array, "rank outputs"]
) -> Outputs:
    """`x @ kernel + x @ a @ b`."""
    return jnp.concatenate([x, x @ a], axis=-1) @ jnp.concatenate([kernel, b])


def _low_rank_backward(saved: tuple[Array, ...], d_y: Outputs) -> tuple[Array, ...]:
    """Autodiff would compute the frozen kernel's gradient in order to get b's."""
    x, kernel, a, b = saved
    d_thin = d_y @ b.T
    d_x = jnp.concatenate([d_y, d_thin], axis=-1) @ jnp.concatenate([kernel, a], axis=1).T
    return d_x, _over_tokens(x, d_y), _over_tokens(x, d_thin), _over_tokens(x @ a, d_y)


low_rank_product.defvjp(lambda *parts: (low_rank_product(*parts), parts), _low_rank_backward)


@jax.custom_vjp
def biased_product(x: Inputs, kernel: Kernel, bias: Float[Array, " outputs"]) -> Outputs:
    """`x @ kernel + bias`."""
    return x @ kernel + bias


def _biased_backward(saved: tuple[Array, ...], d_y: Outputs) -> tuple[Array, ...]:
    """A bias is a row of the kernel whose input is always 1."""
    x, kernel, _ = saved
    both = _over_tokens(jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1), d_y)
    return d_y @ kernel.T, both[:-1], both[-1]


biased_product.defvjp(lambda *parts: (biased_product(*parts), parts), _biased_backward)


def in_float16_range(x: Inputs, kernel: Kernel) -> Outputs:
    """`x @ kernel` from float16 operands, for an `x` and a result that only float32 can hold."""
    x, scale = _scaled(x, axis=-1)
    return jnp.dot(x, kernel.astype(jnp.float16), preferred_element_type=jnp.float32) * scale


def _scaled(x: Array, axis: int | None) -> tuple[Array, Array]:
    """In float16, with the largest near the top of its range; and what to multiply by again."""
    scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=axis is not None), 1e-30) / 2**14
    return (x / scale).astype(jnp.float16), scale


@jax.custom_vjp
def wide_product(x: Inputs, kernel: Kernel) -> Outputs:
    """`in_float16_range`, and its gradients likewise."""
    return in_float16_range(x, kernel)


def _wide_backward(saved: tuple[Array, Array], d_y: Outputs) -> tuple[Array, Array]:
    x, kernel = saved
    (left, first), (right, second) = _scaled(x, None), _scaled(d_y, None)
    d_kernel = _over_tokens(left, right, preferred_element_type=jnp.float32) * first * second
    return in_float16_range(d_y, kernel.T), d_kernel.astype(kernel.dtype)


wide_product.defvjp(lambda *parts: (wide_product(*parts), parts), _wide_backward)
