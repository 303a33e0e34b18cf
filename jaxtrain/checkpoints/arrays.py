"""A checkpoint's arrays, written and read by Orbax. This is the only module that uses it."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from jaxtrain.hardware import transfers
from jaxtrain.hardware.sharding import to_host
from jaxtrain.hardware.stacks import layer_paths
from jaxtrain.hardware.transfers import OnDevice, in_pieces, size_of, upload_stack

_TIMEOUT_SECONDS = 3600

# Orbax logs every save, and logs a traceback for failures that it also raises.
logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())


class ArrayFiles:
    """Trees of arrays, each in a subfolder of `folder`. A stack is stored layer by layer."""

    def __init__(self, folder: Path, resources: ExitStack) -> None:
        self._links = resources.enter_context(ExitStack())  # They must outlast any write.
        self._checkpointer = resources.enter_context(_checkpointer())
        self.use(folder)

    def use(self, folder: Path) -> None:
        self._folder = _without_wildcards(folder, self._links)

    def start_writing(self, subfolder: str, tree: Any) -> None:
        """Returns once the arrays may be donated. A large tree has been written by then."""
        arrays = {name: leaf for name, leaf in _by_name(tree).items() if leaf.size}
        is_small = sum(map(size_of, arrays.values())) <= transfers.COPY_BYTES
        stored: dict[str, Any] = {}
        for name, array in arrays.items():
            stored |= _copied(name, array) if is_small else _left_on_device(name, array)
        self._checkpointer.save(self._folder / subfolder, args=ocp.args.PyTreeSave(stored))

    def wait(self) -> None:
        self._checkpointer.wait_until_finished()

    def barrier(self, key: str) -> None:
        """Between hosts. It uses no device, so any thread may call it."""
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=_TIMEOUT_SECONDS * 1000)

    def read(self, subfolder: str, like: Any) -> Any:
        """Straight onto the shardings of `like`. Raises ValueError or KeyError if it differs."""
        wanted = _by_name(like)
        # Orbax refuses arrays with no elements, so they are made afresh.
        arrays = {
            name: jax.device_put(np.empty(leaf.shape, leaf.dtype), leaf.sharding)
            for name, leaf in wanted.items()
            if not leaf.size
        }
        stacks = {n: leaf for n, leaf in wanted.items() if n not in arrays and _layer_names(n)}
        plain = {n: leaf for n, leaf in wanted.items() if n not in arrays and n not in stacks}
        for piece in in_pieces(plain):
            arrays |= jax.block_until_ready(self._read(subfolder, {n: plain[n] for n in piece}))
        read_layer = self._layer_reader(subfolder, stacks)
        for name, stack in stacks.items():
            arrays[name] = upload_stack(_layer_names(name), stack, read_layer)
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])

    def _layer_reader(self, subfolder: str, stacks: dict[str, Any]) -> Callable[[str], np.ndarray]:
        """For each layer in turn. It reads a piece ahead, since a call to Orbax is slow."""
        hollow = {
            layer: np.broadcast_to(np.zeros((), stack.dtype), stack.shape[1:])
            for name, stack in stacks.items()
            for layer in _layer_names(name)
        }
        pieces, held = in_pieces(hollow), dict[str, np.ndarray]()

        def read(layer: str) -> np.ndarray:
            if not held:
                held.update(self._read(subfolder, {name: hollow[name] for name in next(pieces)}))
            if held[layer].shape != hollow[layer].shape:
                raise ValueError(f"{layer} has the shape {held[layer].shape}")
            return held.pop(layer)

        return read

    def _read(self, subfolder: str, like: dict[str, Any]) -> dict[str, Any]:
        if sum(map(size_of, like.values())) > transfers.PIECE_BYTES // 2:
            gc.collect()  # Orbax leaves the last piece in a cycle of references.
            transfers.return_freed_memory()
        placement = ocp.checkpoint_utils.construct_restore_args(like)
        request = ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        arrays = self._checkpointer.restore(self._folder / subfolder, args=request)
        for name in like:
            found = arrays.get(name)
            if found is like[name] or not isinstance(found, jax.Array | np.ndarray):
                raise ValueError(f"it has no array {name}")
        return arrays


class _AtOnce(ocp.type_handlers.ArrayHandler):
    """Only with no limit of its own does Orbax write arrays in one transaction, as one file."""

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any]
    ) -> Sequence[Any]:
        infos = [info.replace(byte_limiter=None) for info in infos]
        return await super().serialize(values, infos, args)


class _InPieces(_AtOnce):
    """Writes each piece before the next leaves the devices.

    Orbax's own bound, `save_device_host_concurrent_gb`, frees nothing here: what it reads stays
    on the state's arrays, and all the layers of every stack would have to be cut out at once.
    """

    async def serialize(
        self, values: Sequence[OnDevice], infos: Sequence[Any], args: Sequence[Any]
    ) -> list[Any]:
        by_name = {info.name: (v, info, a) for v, info, a in zip(values, infos, args, strict=True)}
        for piece in in_pieces({name: value for name, (value, _, _) in by_name.items()}):
            await self._write(*zip(*(by_name[name] for name in piece), strict=True))
        return []

    async def _write(
        self, values: Sequence[OnDevice], infos: Sequence[Any], args: Sequence[Any]
    ) -> None:
        for written in await super().serialize([value.copy() for value in values], infos, args):
            written.result()

    def memory_size(self, values: Sequence[OnDevice]) -> list[tuple[int, int]]:
        return [(size_of(value), size_of(value)) for value in values]


class _Together(ocp.type_handlers.NumpyHandler):
    """Writes in one transaction, as `_AtOnce` does. Timing would otherwise decide how many files
    there are. An Orbax without these two methods writes as it always has."""

    _transaction = ContextVar[Any]("transaction", default=None)

    async def _background_serialize(self, *arguments: Any) -> None:
        self._transaction.set(transaction := ts.Transaction(atomic=True))
        await super()._background_serialize(*arguments)
        await transaction.commit_async()

    async def _open_and_write(self, value: np.ndarray, spec: Any, context: Any) -> None:
        stored = await ts.open(
            spec, create=True, open=True, context=context, transaction=self._transaction.get()
        )
        await stored.write(value, can_reference_source_data_indefinitely=True)


def _checkpointer() -> ocp.AsyncCheckpointer:
    # One replica writes each array whole: sharing that out would compile a slice per array.
    # Shardings are not stored, because the machine that restores chooses its own.
    settings = {"use_replica_parallel": False, "enable_write_sharding_file": False}
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True,  # A few large files, not a folder per array.
        use_compression=False,  # Weights hardly compress.
        enable_pinned_host_transfer=False,  # A GPU's pool of pinned memory never shrinks.
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (OnDevice, _InPieces(**settings)),
            (jax.Array, _AtOnce(**settings)),
            (np.ndarray, _Together()),
        ),
    )
    options = ocp.options.AsyncOptions(_TIMEOUT_SECONDS, create_directories_asynchronously=False)
    # The non-blocking metadata store would raise its first failure at every later save.
    metadata = ocp.metadata.metadata_store(enable_write=True, blocking_write=True)
    return ocp.AsyncCheckpointer(handler, async_options=options, checkpoint_metadata_store=metadata)


def _without_wildcards(folder: Path, stack: ExitStack) -> Path:
    """The folder, or a link to it that lasts until `stack` closes.

    Orbax reads its own path as a glob pattern. Under `run [1]` it would fail to find what it had
    just written, and commit a checkpoint with no arrays.
    """
    if not set(str(folder)) & set("*?[\\"):
        return folder
    link = Path(stack.enter_context(TemporaryDirectory(prefix="jaxtrain-"))) / "checkpoints"
    link.symlink_to(folder)
    return link


def _by_name(tree: Any) -> dict[str, Any]:
    """The leaves, under names with no "/", which TensorStore would read as a folder."""

    def name(path: tuple[Any, ...]) -> str:
        parts = (jax.tree_util.keystr((key,), simple=True) for key in path)
        return ":".join(map(_name, parts))

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: str) -> str:
    return quote(path, safe="/").replace("/", "+")


def _layer_names(name: str) -> list[str]:
    """The names under which a stack's layers are stored. Empty for any other array."""
    branch, colon, leaf = name.rpartition(":")
    path = unquote(leaf.replace("+", "/"))
    return [branch + colon + _name(layer) for layer in layer_paths(path) if layer != path]


class _Handed(np.ndarray):
    """An array that nothing will change, so that Orbax need not hold a second copy."""

    def __deepcopy__(self, memo: Any) -> Any:
        return np.asarray(self)


def _copied(name: str, array: jax.Array) -> dict[str, Any]:
    if not (names := _layer_names(name)):
        return {name: array}
    whole = np.require(to_host(array), requirements="O")  # On the CPU, it would be a view.
    return {layer: whole[index, ...].view(_Handed) for index, layer in enumerate(names)}


def _left_on_device(name: str, array: jax.Array) -> dict[str, OnDevice]:
    layers = {layer: OnDevice(array, index) for index, layer in enumerate(_layer_names(name))}
    return layers or {name: OnDevice(array)}
