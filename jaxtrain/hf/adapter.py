"""LoRA adapters as peft stores them: saving one, reading it back, and merging it into its base.

Where transformers fuses several layers into one (GPT-2's `c_attn`, Phi-3's `qkv_proj`), their
adapters become one of the summed rank: first factors side by side, second ones along a diagonal.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from jaxtrain.config.model import Rounding
from jaxtrain.data.encoders.image_processor import processor_settings
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hf import files
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import write_model, write_preprocessor
from jaxtrain.hf.sentence_files import copy_sentence_files
from jaxtrain.hf.state_dict import some
from jaxtrain.hf.tensors import Tensor, narrowed, open_tensors, round_stochastically, write_tensors
from jaxtrain.hf.weight_map import SAME, Row

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_CONFIG = "model_config.json"
"""The adapted model's config. Named config.json, it would make the folder look like a model."""

_PREFIX = "base_model.model."


def save_adapter(
    base: Pretrained,
    folder: Path,
    weights: Mapping[str, Tensor | np.ndarray],
    head: str,
    labels: Sequence[object] | None = None,
    problem_type: str | None = None,
    *,
    alpha: float,
    dropout: float = 0.0,
    base_weights: Sequence[int] = (),
) -> None:
    """`weights` holds what was trained: every `lora_a` and `lora_b`, and perhaps the head."""
    given = {path: Tensor.of(array) for path, array in weights.items()}
    layers = sorted({path.removesuffix("/lora_a") for path in given if path.endswith("/lora_a")})
    if stray := [p for p in given if not p.startswith("head/") and "/lora_" not in p]:
        raise JaxtrainError(f"An adapter has no place for {some(stray)}.")
    targets = sorted({layer.rpartition("/")[2] for layer in layers})
    rank = given[f"{layers[0]}/lora_a"].shape[1]

    tensors, head_modules = _head_tensors(base, head, given)
    rows = list(_adapted_rows(base, head, targets))
    for row, module, adapted in rows:
        a, b = _fuse(row, adapted, given)
        tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = a, b
    fused = {m.rpartition(".")[2]: len(adapted) for _, m, adapted in rows if len(adapted) > 1}
    config = {
        "peft_type": "LORA",
        "task_type": base.family.head(base.settings, head).peft_task,
        # A run that is recovered opens its base through a stand-in, which then links to it.
        "base_model_name_or_path": str(base.files.folder.resolve()) if base.is_local else base.name,
        "revision": base.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "rank_pattern": {name: count * rank for name, count in fused.items()},
        "alpha_pattern": {name: count * alpha for name, count in fused.items()},
        "fan_in_fan_out": any(row.codec is SAME for row, _, _ in rows),
        "target_modules": _pattern([module for _, module, _ in rows]),
        "modules_to_save": head_modules or None,
    }
    model_config = base.family.with_head(base.config, head, labels, problem_type)
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / ADAPTER_WEIGHTS, {_PREFIX + n: t for n, t in tensors.items()})
    write_preprocessor(base, folder)
    ours = {"task": head, "lora_targets": targets, "base_weights": base_weights}
    files.write_json(folder / MODEL_CONFIG, {**model_config, "jaxtrain": ours})
    files.write_json(folder / files.ADAPTER_CONFIG, config)


def open_adapter(file: Path) -> dict[str, Tensor]:
    return {name.removeprefix(_PREFIX): tensor for name, tensor in open_tensors(file).items()}


class Adapter:
    """A folder that `save_adapter` wrote."""

    def __init__(self, folder: Path) -> None:
        if not (folder / MODEL_CONFIG).is_file():
            raise UserError(
                f"{folder} is not an adapter that jaxtrain saved. Merge it with peft's "
                "merge_and_unload, and give the folder that save_pretrained then writes."
            )
        peft = files.read_json(folder / files.ADAPTER_CONFIG)
        self.folder, self.model_config = folder, files.read_json(folder / MODEL_CONFIG)
        self.base_name: str = peft["base_model_name_or_path"]
        self.base_revision: str | None = peft["revision"]
        self.scale: float = peft["lora_alpha"] / peft["r"]
        ours = self.model_config.pop("jaxtrain")
        self.head = "classification" if ours["task"] == "regression" else ours["task"]  # Format 1.
        self.targets: list[str] = ours["lora_targets"]
        self.base_weights: list[int] | None = ours.get("base_weights")
        """Their checksums, if the base was a run's `base/`, which a later run may take over."""

    def tensors(self, base: Pretrained) -> dict[str, Tensor]:
        """The adapters and the saved head by our paths, to be laid over the base's."""
        file = self.folder / ADAPTER_WEIGHTS
        stored = open_adapter(file)
        found: dict[str, Tensor] = {}
        for row in base.family.rows(base.settings, self.head):
            if row.ours[0].startswith("head/") and row.theirs in stored:
                found |= row.load(stored.pop(row.theirs))
            for name in row.copies:
                stored.pop(name, None)
        for row, module, adapted in _adapted_rows(base, self.head, self.targets):
            a, b = (stored.pop(f"{module}.lora_{factor}.weight", None) for factor in "AB")
            if a is None or b is None:
                raise UserError(f"{file} lacks {module}. Was it trained on {base.name}?")
            found |= _unfuse(row, adapted, a, b)
        if stored:
            raise UserError(f"{file} holds {some(stored)}. Was it trained on {base.name}?")
        return found


def merge_adapter(
    adapter_folder: Path, base: Pretrained, out: Path, rounding: Rounding = "stochastic"
) -> None:
    """Writes the adapted model as a whole one, at the base's precision."""
    adapter = Adapter(adapter_folder)
    if base.family.modality == "image":  # It may have been trained at another resolution.
        processor = files.read_json(adapter_folder / files.IMAGE_PROCESSOR)
        base = base.with_resolution(processor_settings(processor)["shape"])
    write_model(base, out, merged_tensors(adapter, base, rounding), adapter.model_config)
    tokenizer = files.TOKENIZER, files.TOKENIZER_CONFIG, files.CHAT_TEMPLATE
    for name in (files.GENERATION_CONFIG, *tokenizer):
        if (adapter_folder / name).is_file():
            shutil.copyfile(adapter_folder / name, out / name)
    copy_sentence_files(files.ModelFiles(str(adapter_folder), adapter_folder, None), out)


def merged_tensors(
    adapter: Adapter, base: Pretrained, rounding: Rounding | None
) -> dict[str, Tensor]:
    """The adapted model by transformers' names. A tensor is merged when it is read.

    Without `rounding`, the sums stay in float32.
    """
    base = base.with_vocabulary(base.family.settings(adapter.model_config).get("vocab_size", 0))
    trained, stored = adapter.tensors(base), base.state_dict.load(adapter.head)
    dtype = max(stored.values(), key=lambda tensor: np.prod(tensor.shape)).dtype
    cast = narrowed if rounding == "stochastic" else Tensor.astype
    merged = {path: cast(t, dtype) for path, t in trained.items() if path.startswith("head/")}

    def merge(layer: str) -> np.ndarray:
        change = trained[f"{layer}/lora_a"].read() @ trained[f"{layer}/lora_b"].read()
        kernel = stored[f"{layer}/kernel"].read()
        total = kernel.astype(np.float32) + adapter.scale * change
        if rounding == "stochastic":
            return round_stochastically(total, kernel.dtype)
        return total.astype(kernel.dtype) if rounding else total

    for _, _, adapted in _adapted_rows(base, adapter.head, adapter.targets):
        for layer in adapted:
            path = f"{layer}/kernel"
            like = stored[path] if rounding else stored[path].astype(np.dtype(np.float32))
            merged[path] = like._replace(read=partial(merge, layer))
    return base.state_dict.save(adapter.head, merged)


def _adapted_rows(
    base: Pretrained, head: str, targets: Sequence[str]
) -> Iterator[tuple[Row, str, dict[str, int]]]:
    """Each adapted row, its module in transformers, and its adapted layers with their places."""
    for row in base.family.by_module(base.family.rows(base.settings, head)):
        if "/blocks/" in row.ours[0] and row.ours[0].endswith("/kernel"):
            layers = [path.removesuffix("/kernel") for path in row.ours]
            adapted = {
                layer: place
                for place, layer in enumerate(layers)
                if layer.rpartition("/")[2] in targets
            }
            if adapted:
                name = base.family.saved_name(base.family.module_name(row.theirs), head)
                yield row, name.removesuffix(".weight"), adapted


def _fuse(
    row: Row, adapted: Mapping[str, int], weights: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    firsts = [weights[f"{layer}/lora_a"].read() for layer in adapted]
    seconds, shares = [], row.shares or [1] * len(row.ours)
    for layer, place in adapted.items():
        b = weights[f"{layer}/lora_b"].read()
        width = b.shape[1] * sum(shares) // shares[place]
        span = row.spans(width)[place]
        seconds.append(np.pad(b, [(0, 0), (span.start, width - span.stop)]))
    return Tensor.of(np.hstack(firsts).T), Tensor.of(np.vstack(seconds).T)


def _unfuse(row: Row, adapted: Mapping[str, int], a: Tensor, b: Tensor) -> dict[str, Tensor]:
    rank, spans = a.shape[0] // len(adapted), row.spans(b.shape[0])
    factors = {}
    for index, (layer, place) in enumerate(adapted.items()):
        ranks = slice(index * rank, (index + 1) * rank)
        factors[f"{layer}/lora_a"] = a.sliced(ranks).rearranged(np.transpose)
        factors[f"{layer}/lora_b"] = b.sliced(spans[place], ranks).rearranged(np.transpose)
    return factors


def _head_tensors(
    base: Pretrained, head: str, weights: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """peft replaces whole modules, so a trained head is saved with all that is tied into it."""
    head_rows = base.family.head(base.settings, head).rows
    if not any(path.startswith("head/") for path in weights):
        return {}, []
    tensors: dict[str, Tensor] = {}
    for row in base.family.rows(base.settings, head):
        names = [row.theirs, *row.copies] if row in head_rows else row.copies
        tensors |= {name: base.state_dict.save_row(row, weights) for name in names}
    inside = f"{base.family.prefix}."  # BERT's pooler is in transformers' backbone.
    modules = {".".join(name.split(".")[: 2 if name.startswith(inside) else 1]) for name in tensors}
    return tensors, sorted(modules)


def _pattern(modules: Sequence[str]) -> str:
    """A regular expression for these modules in any block. A list would match endings too."""
    forms = {
        r"\.".join(r"\d+" if part.isdigit() else part for part in module.split("."))
        for module in modules
    }
    return "|".join(sorted(forms))
