"""A saved model, for use elsewhere."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import export

from jaxtrain.atomic import replacing_file, replacing_folder
from jaxtrain.checkpoints.ownership import SEAL
from jaxtrain.compiler import total_bytes
from jaxtrain.config.units import format_size
from jaxtrain.data.encoders.encoder import FILE_NAME as PREPROCESSING
from jaxtrain.data.streams import Batch, Tokens
from jaxtrain.errors import UserError
from jaxtrain.hardware.devices import free_host_memory
from jaxtrain.hardware.precision import matmul_precision
from jaxtrain.hardware.sharding import to_host
from jaxtrain.hf.adapter import Adapter, merge_adapter
from jaxtrain.hf.files import ADAPTER_CONFIG, read_json, write_json
from jaxtrain.inference.differences import warn_of_differences
from jaxtrain.inference.predictor import Predictor
from jaxtrain.loading.find import base_of
from jaxtrain.models.pure_model import Mode
from jaxtrain.run_dir.as_scored import save_as_scored
from jaxtrain.run_dir.formats import CARD, ModelCard
from jaxtrain.run_dir.outputs import check_out

logger = logging.getLogger(__name__)

_COPIES_TO_EXPORT = 7
"""JAX, MLIR and the serialiser each hold the weights, some twice."""
_LARGEST_FLATBUFFER = 2 * 10**9


def export_folder(folder: Path, format: str, out: Path) -> None:
    """`hf` is a whole transformers folder; `peft` is the adapter alone."""
    card = ModelCard.read(folder)
    settings = card.model
    if not settings.pretrained:
        raise UserError(f"--format {format} is for Hugging Face models. Use --format stablehlo.")
    if format == "peft" and not settings.lora:
        raise UserError("--format peft is for runs with model.lora. Use --format hf.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"--out: {out} already exists. Name a new folder.")
    if out.exists() and out.samefile("."):
        raise UserError("--out: the working folder cannot be replaced. Name a new folder in it.")
    check_out(out)
    with replacing_folder(out.resolve()) as unfinished:
        if format == "hf" and settings.lora:
            merge_adapter(folder, base_of(Adapter(folder)), unfinished)
            # With these, jaxtrain reads rows for the export as it does for the run.
            shutil.copyfile(folder / PREPROCESSING, unfinished / PREPROCESSING)
            card.model = settings.model_copy(update={"lora": None, "quantize": None})
            write_json(unfinished / CARD, card.model_dump(mode="json"))
        else:
            shutil.copytree(folder, unfinished, dirs_exist_ok=True)
        (unfinished / SEAL).unlink(missing_ok=True)
        if card.lacks_scored_settings:
            save_as_scored(unfinished)
        warn_of_differences(unfinished, as_adapter=format == "peft")
        if format == "peft":  # The base's path has changed if the run was moved.
            base = base_of(Adapter(folder))
            named = {"base_model_name_or_path": base.name}
            write_json(unfinished / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG) | named)
            if base.is_local:
                logger.warning("The adapter needs %s. Keep that, or use --format hf.", base.name)


def export_stablehlo(predictor: Predictor, out: Path) -> None:
    """One file with the weights inside and a free batch size. `jax.export.deserialize` reads it."""
    if out.is_dir():
        raise UserError(f"--out: {out} is a folder. Name a file, such as model.stablehlo.")
    check_out(out, is_earlier_output=_is_exported)
    size, room = total_bytes(predictor.model.params), free_host_memory() // _COPIES_TO_EXPORT
    if size > (most := min(room, _LARGEST_FLATBUFFER)):
        raise UserError(
            f"--format stablehlo builds its file in memory, which here allows {format_size(most)} "
            f"of weights, and this model has {format_size(size)}. Use the run's model/ folder, or "
            "--format hf, which streams."
        )
    task, encoder, weights = predictor.task, predictor.encoder, to_host(predictor.weights())
    packs = task.traits.reads_at is not None and encoder.input_kind == "tokens"
    reads_at = task.traits.reads_at if packs and task.outputs_at == "example" else None

    def model(inputs: Any, mask: jax.Array | None = None, types: jax.Array | None = None) -> Any:
        stream = inputs if mask is None else _tokens(inputs, mask, types, reads_at)
        shape = jax.tree.leaves(inputs)[0].shape
        rows = (shape[0], 1) if reads_at else shape[: 1 + packs]
        module = predictor.model.module(jax.tree.map(jnp.asarray, weights), Mode())
        outputs = task.exported(module, Batch(encoder.inputs.to_streams(stream), jnp.ones(rows)))
        return outputs[:, 0] if reads_at else outputs

    (rows,) = export.symbolic_shape("batch")
    like = encoder.inputs.each(lambda part: jax.ShapeDtypeStruct((rows, *part.shape), part.dtype))
    arguments = [like] * (2 + predictor.needs.token_types if packs else 1)
    try:
        with matmul_precision("float32"):
            exported = export.export(jax.jit(model), platforms=("cpu", "cuda", "tpu"))(*arguments)
    except TypeError as error:
        if "_DimExpr" not in str(error):
            raise
        raise UserError(
            "--format stablehlo leaves the number of rows free, and this model needs it as an "
            "integer. Write x.shape[0] in place of len(x), and do not loop over rows."
        ) from error
    with replacing_file(out.absolute()) as unfinished:
        unfinished.write_bytes(exported.serialize())


def _is_exported(path: Path) -> bool:
    with suppress(Exception):  # Which error depends on where the bytes stop making sense.
        return export.deserialize(bytearray(path.read_bytes())).fun_name == "model"
    return False


def _tokens(
    ids: jax.Array, mask: jax.Array, types: jax.Array | None, reads_at: str | None
) -> Tokens:
    """One text a row, as a tokenizer pads them, on either side."""
    positions = jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)
    read = jnp.argmax(mask if reads_at == "first" else mask * (positions + 1), axis=1)
    return Tokens(ids, mask, positions, types, read[:, None] if reads_at else None)
