"""A saved model, for use elsewhere."""

import logging
import shutil
from contextlib import suppress
from functools import partial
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
from jaxtrain.hf.adapter import Adapter, merge_adapter, name_base
from jaxtrain.hf.files import ADAPTER_CONFIG, write_json
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.inference.comparison import check_folder, check_program
from jaxtrain.inference.differences import warn_of_differences
from jaxtrain.inference.predictor import Predictor
from jaxtrain.kernels.quantized import Scheme
from jaxtrain.loading.find import base_of
from jaxtrain.models.pure_model import Mode, Weights
from jaxtrain.run_dir.as_scored import save_as_scored
from jaxtrain.run_dir.folder import RunDir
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
    base = base_of(Adapter(folder)) if settings.lora else None
    with replacing_folder(out.resolve()) as unfinished:
        if format == "hf" and base:
            merge_adapter(folder, base, unfinished, scheme=settings.quantize)
            # With this and the card, jaxtrain reads rows for the export as it does for the run.
            shutil.copyfile(folder / PREPROCESSING, unfinished / PREPROCESSING)
        else:
            shutil.copytree(folder, unfinished, dirs_exist_ok=True)
        if format == "hf" and (base or settings.quantize):
            card.model = settings.model_copy(update={"lora": None, "quantize": None})
            write_json(unfinished / CARD, card.model_dump(mode="json"))
        (unfinished / SEAL).unlink(missing_ok=True)
        if card.lacks_scored_settings:
            save_as_scored(unfinished)
        if format == "peft" and base:
            base = _provide_base(unfinished, out.resolve(), base, settings.quantize)
        check_folder(folder, unfinished, base if format == "peft" else None)
    warn_of_differences(out, as_adapter=format == "peft")


def _provide_base(
    unfinished: Path, out: Path, base: Pretrained, scheme: Scheme | None
) -> Pretrained:
    """The one that peft will load. Its path has changed if the run was moved."""
    if not scheme:
        name_base(unfinished, base, None)
        if base.is_local:
            logger.warning("The adapter needs %s. Keep that, or use --format hf.", base.name)
        return base
    logger.warning(
        "The adapter was trained on the %s rounding of its base, so that is written too, in %s. "
        "If you move it, correct the path in %s.",
        *(scheme, RunDir(out).base, ADAPTER_CONFIG),
    )
    rounded = RunDir(unfinished).base
    merge_adapter(unfinished, base, rounded, "nearest", scheme, adapts=False)
    name_base(unfinished, base, RunDir(out).base)
    return Pretrained.open(rounded)


def export_stablehlo(predictor: Predictor, out: Path) -> None:
    """One file with the weights inside and a free batch size. `jax.export.deserialize` reads it."""
    if out.is_dir():
        raise UserError(f"--out: {out} is a folder. Name a file, such as model.stablehlo.")
    check_out(out, is_earlier_output=_is_exported)
    size = total_bytes(predictor.model.params | predictor.model.buffers)
    room = free_host_memory() // _COPIES_TO_EXPORT
    if size > (most := min(room, _LARGEST_FLATBUFFER)):
        raise UserError(
            f"--format stablehlo builds its file in memory, which here allows {format_size(most)} "
            f"of weights, and this model has {format_size(size)}. Use the run's model/ folder, or "
            "--format hf, which streams."
        )
    task, encoder, weights = predictor.task, predictor.encoder, to_host(predictor.weights())
    packs = task.traits.reads_at is not None and encoder.input_kind == "tokens"
    reads_at = task.traits.reads_at if packs and task.outputs_at == "example" else None

    def trained(weights: Weights, inputs: Any, mask: Any = None, types: Any = None) -> Any:
        stream = inputs if mask is None else _tokens(inputs, mask, types, reads_at)
        shape = jax.tree.leaves(inputs)[0].shape
        rows = (shape[0], 1) if reads_at else shape[: 1 + packs]
        module = predictor.model.module(jax.tree.map(jnp.asarray, weights), Mode())
        outputs = task.exported(module, Batch(encoder.inputs.to_streams(stream), jnp.ones(rows)))
        return outputs[:, 0] if reads_at else outputs

    def model(*arguments: Any) -> Any:
        return trained(weights, *arguments)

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
        del exported  # It holds the weights, as the one that is read back will.
        check_program(partial(jax.jit(trained), weights), unfinished, encoder.vocabulary_size)
    logger.info(
        "This file is for jax %s. An older one may not read it, nor one over six months newer.",
        jax.__version__,
    )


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
