"""A saved model, for use elsewhere."""

import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jaxtrain.checkpoints.atomic import replacing_file, replacing_folder
from jaxtrain.errors import UserError
from jaxtrain.hardware.precision import matmul_precision
from jaxtrain.hardware.sharding import to_host
from jaxtrain.hf.adapter import Adapter, merge_adapter
from jaxtrain.hf.files import ADAPTER_CONFIG, read_json, write_json
from jaxtrain.run.model_folder import ModelCard
from jaxtrain.run.origins import base_of
from jaxtrain.run.saved_model import SavedModel
from jaxtrain.tasks.regression import Regression
from jaxtrain.training.pure_model import Mode


def export_folder(folder: Path, format: str, out: Path) -> None:
    """`hf` is a whole transformers folder; `peft` is the adapter alone."""
    settings = ModelCard.read(folder).model
    if not settings.pretrained:
        raise UserError(f"--format {format} is for Hugging Face models. Use --format stablehlo.")
    if format == "peft" and not settings.lora:
        raise UserError("--format peft is for runs with model.lora. Use --format hf.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"--out: {out} already exists. Name a new folder.")
    with replacing_folder(out.absolute()) as unfinished:
        if format == "hf" and settings.lora:
            merge_adapter(folder, base_of(Adapter.open(folder)), unfinished)
        else:
            shutil.copytree(folder, unfinished, dirs_exist_ok=True)
        if format == "peft":  # The base's path has changed if the run was moved.
            base = {"base_model_name_or_path": base_of(Adapter.open(folder)).name}
            write_json(unfinished / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG) | base)


def export_stablehlo(saved: SavedModel, out: Path) -> None:
    """One file with the weights inside and a free batch size. `jax.export.deserialize` reads it."""
    if out.is_dir():
        raise UserError(f"--out: {out} is a folder. Name a file, such as model.stablehlo.")
    workload, task, weights = saved.workload, saved.task, to_host(saved.weights)
    reads_at = workload.blueprint.reads_at
    per_text = reads_at and saved.config.task in ("classification", "regression")

    def model(
        inputs: jax.Array, mask: jax.Array | None = None, types: jax.Array | None = None
    ) -> Any:
        batch = (
            _text_batch(inputs, mask, types, reads_at if per_text else None)
            if mask is not None
            else {"inputs": inputs, "weights": jnp.ones(inputs.shape[0])}
        )
        module = workload.model.module(jax.tree.map(jnp.asarray, weights), Mode())
        if isinstance(task, Regression):
            outputs = task.outputs(module, batch) * task.std.astype(np.float32) + task.mean.astype(
                np.float32
            )
        else:
            outputs = task.feeder.outputs(module, batch)
        return outputs[:, 0] if per_text else outputs

    (rows,) = export.symbolic_shape("batch")
    like = jax.ShapeDtypeStruct((rows, *saved.encoder.input_shape), saved.encoder.input_dtype)
    arguments = [like] * (2 + workload.blueprint.needs().token_types if reads_at else 1)
    with matmul_precision("float32"):
        exported = export.export(jax.jit(model), platforms=("cpu", "cuda", "tpu"))(*arguments)
    with replacing_file(out.absolute()) as unfinished:
        unfinished.write_bytes(exported.serialize())


def _text_batch(
    ids: jax.Array, mask: jax.Array, types: jax.Array | None, reads_at: str | None
) -> dict[str, Any]:
    """One text a row, as a tokenizer pads them, on either side."""
    positions = jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)
    batch = {"inputs": ids, "segments": mask, "positions": positions, "types": types}
    if reads_at is None:
        return batch
    reads = jnp.argmax(mask if reads_at == "first" else mask * (positions + 1), axis=1)[:, None]
    return batch | {"reads": reads, "weights": jnp.ones(reads.shape)}
