"""The mesh, the rule that says where each array lives, and the transfers there and back.

The mesh has two axes. Rows of a batch are split over "data", and so is the state under FSDP.
A transformer's matrices are split over "model".
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import PyTree

from jaxtrain.config.units import format_size
from jaxtrain.errors import UserError
from jaxtrain.hardware.stacks import stack_at
from jaxtrain.kernels.context import active_mesh

DATA, MODEL = "data", "model"

# Splitting one layer's outputs and the next layer's inputs leaves a single sum between devices.
_SPLIT_OUTPUTS = {"query", "key", "value", "up", "gate"}
_SPLIT_INPUTS = {"output", "down"}
_SHORT_VECTOR = 8192
"""Gathering a bias or a norm's scale up to this size would cost more than its copies do."""


def make_mesh(devices: Sequence[jax.Device], tensor_parallel: int = 1) -> Mesh:
    if len(devices) % tensor_parallel:
        divisors = [str(n) for n in range(1, len(devices) + 1) if len(devices) % n == 0]
        raise UserError(
            f"hardware.tensor_parallel is {tensor_parallel}, which does not divide the number of "
            f"devices, {len(devices)}. Use {' or '.join(divisors)}."
        )
    shape = len(devices) // tensor_parallel, tensor_parallel
    one_host = len({device.process_index for device in devices}) == 1
    if devices[0].platform == "tpu" and one_host and len(devices) in (4, 8):
        grid = mesh_utils.create_device_mesh(shape, devices)  # Follows the chips' wiring.
    else:
        # In host order, each host's rows of a batch are one slice.
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id)))
    return Mesh(grid.reshape(shape), (DATA, MODEL), axis_types=(AxisType.Auto,) * 2)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """For an array whose rows run along `axis`."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, DATA))


def state_shardings(abstract_tree: PyTree, mesh: Mesh, fsdp: bool) -> PyTree:
    """A sharding for each leaf, from the end of its path and its shape alone.

    So a weight, its gradient and its optimiser moments are all split alike. A stack of layers is
    split as each of its layers would be.
    """

    def rule(path: tuple, leaf: Any) -> NamedSharding:
        layers: list[str | None] = [None] if stack_at(path) else []
        shape = np.shape(leaf)[len(layers) :]
        names: list[str | None] = [None] * len(shape)
        axis = _tensor_parallel_axis(path, len(shape))
        if axis is not None and mesh.shape[MODEL] > 1 and shape[axis] % mesh.shape[MODEL] == 0:
            names[axis] = MODEL
        if fsdp and mesh.shape[DATA] > 1 and (len(shape) > 1 or math.prod(shape) > _SHORT_VECTOR):
            free = [i for i, n in enumerate(shape) if not names[i] and n % mesh.shape[DATA] == 0]
            if free:
                # Splitting a block's inner width could make the compiler gather the batch.
                names[max(free, key=lambda i: (i != axis, shape[i]))] = DATA
        names = layers + names
        while names and names[-1] is None:  # Spelt as jit spells its outputs, so its cache hits.
            names.pop()
        return NamedSharding(mesh, PartitionSpec(*names))

    return jax.tree.map_with_path(rule, abstract_tree)


def _tensor_parallel_axis(path: tuple, rank: int) -> int | None:
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # The box of an NNX variable.
        path = path[:-1]
    *_, layer, name = ["", *jax.tree_util.keystr(path, simple=True, separator="/").split("/")]
    if layer in _SPLIT_OUTPUTS and (name, rank) in {("kernel", 2), ("lora_b", 2), ("bias", 1)}:
        return rank - 1
    if layer in _SPLIT_INPUTS and (name, rank) in {("kernel", 2), ("lora_a", 2)}:
        return 0
    return None


def keep_rows(activations: PyTree) -> PyTree:
    """Pins activations, and their gradients, to the devices that hold their rows.

    Under FSDP, rows and weights are split over the same axis, and the compiler may gather either.
    This makes it gather the weights. Outside `active_mesh` it does nothing.
    """
    mesh = active_mesh.value
    if mesh is None or mesh.size == 1:
        return activations

    def pin(x: jax.Array) -> jax.Array:
        if x.ndim == 0 or len(x) % mesh.shape[DATA]:
            return x
        return jax.lax.with_sharding_constraint(x, batch_sharding(mesh))

    return jax.tree.map(pin, activations)


def to_device(array: np.ndarray, sharding: Sharding) -> jax.Array:
    """Uploads an array that every host has whole. Each device gets only its own part."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return _from_each_host(np.asarray(array), sharding, np.shape(array))


def local_rows(mesh: Mesh, rows: int) -> slice:
    """This host's share of a batch of `rows`, which must be a multiple of the data axis."""
    each, extra = divmod(rows, mesh.shape[DATA])
    if extra:
        raise ValueError(f"{rows} rows do not divide between {mesh.shape[DATA]} devices")
    grid, host = np.ndenumerate(mesh.devices), jax.process_index()
    mine = [place for (place, _), device in grid if device.process_index == host]
    return slice(min(mine) * each, (max(mine) + 1) * each)


def shard_rows(local_tree: PyTree, mesh: Mesh, axis: int = 0) -> PyTree:
    """Uploads this host's `local_rows` of a batch, and returns the whole batch."""
    sharding = batch_sharding(mesh, axis)
    if sharding.is_fully_addressable:
        return jax.device_put(local_tree, sharding)
    mine = local_rows(mesh, mesh.shape[DATA])

    def upload(array: np.ndarray) -> jax.Array:
        shape = list(array.shape)  # JAX cannot infer it if a group of `MODEL` spans two hosts.
        shape[axis] = shape[axis] // (mine.stop - mine.start) * mesh.shape[DATA]
        return _from_each_host(array, sharding, tuple(shape))

    return jax.tree.map(upload, local_tree)


def _from_each_host(local: np.ndarray, sharding: Sharding, whole: tuple[int, ...]) -> jax.Array:
    with jax.transfer_guard_host_to_device("allow"):  # JAX counts this upload as an implicit one.
        return jax.make_array_from_process_local_data(sharding, local, whole)


def to_host(tree: PyTree) -> PyTree:
    """Whole NumPy arrays. If any is split between hosts, every host must call this."""

    def gather(x: Any) -> Any:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            return multihost_utils.process_allgather(x, tiled=True)
        return x

    return jax.device_get(jax.tree.map(gather, tree))


def free(tree: PyTree) -> None:
    """Gives device memory back now. A notebook's tracebacks and outputs keep references alive."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not leaf.is_deleted():
            leaf.delete()


def bytes_per_device(tree: PyTree) -> int:
    """What each device holds of a tree of arrays, real or abstract."""
    return sum(math.prod(_shard_shape(x)) * x.dtype.itemsize for x in _arrays(tree))


def describe_placement(tree: PyTree, mesh: Mesh) -> list[str]:
    """Lines that say where the state in `tree` and the batches live."""
    held = format_size(bytes_per_device(tree))
    if mesh.size == 1:
        return [
            f"Parameters and batches are on {mesh.devices.flat[0]}, which holds {held} of state."
        ]
    whole = format_size(sum(x.size * x.dtype.itemsize for x in _arrays(tree)))
    specs = [x.sharding.spec for x in _arrays(tree) if _shard_shape(x) != x.shape]
    splits = [
        f"{mesh.shape[axis]} ways by {method}"
        for axis, method in ((DATA, "FSDP"), (MODEL, "tensor parallelism"))
        if any(axis in spec for spec in specs)
    ]
    state = f"split {' and '.join(splits)}" if splits else f"copied to all {mesh.size} devices"
    ways = mesh.shape[DATA]
    batches = f"split by rows, {ways} ways" if ways > 1 else "copied to every device"
    return [
        f"Parameters are {state}: each device holds {held} of the state's {whole}.",
        f"Batches are {batches}.",
    ]


def _arrays(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]


def _shard_shape(x: Any) -> tuple[int, ...]:
    sharding = getattr(x, "sharding", None)
    return x.shape if sharding is None else sharding.shard_shape(x.shape)
