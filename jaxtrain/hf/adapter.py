"""LoRA adapters as peft stores them: saving one, reading it back, and merging it into its base.

Where transformers fuses several layers into one (GPT-2's `c_attn`), their adapters become one
adapter of the summed rank: the first factors side by side, the second ones along a diagonal.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hf import files
from jaxtrain.hf.checkpoint import some
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import task_config, write_model, write_preprocessor
from jaxtrain.hf.tensors import Reader, Tensor, open_tensors, write_tensors
from jaxtrain.hf.weight_map import SAME, Row

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_CONFIG = "model_config.json"
"""The adapted model's config. Named config.json, it would make the folder pass for a model."""

_PREFIX = "base_model.model."
_PEFT_TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
}


def save_adapter(
    base: Pretrained,
    folder: Path,
    weights: Mapping[str, np.ndarray],
    task: str,
    labels: Sequence[object] | None = None,
    multi_label: bool = False,
    *,
    alpha: float,
    dropout: float = 0.0,
) -> None:
    """`weights` holds what was trained: every `lora_a` and `lora_b`, and perhaps the head."""
    given = {path: Tensor.of(array) for path, array in weights.items()}
    layers = sorted({path.removesuffix("/lora_a") for path in given if path.endswith("/lora_a")})
    if stray := [p for p in given if not p.startswith("head/") and "/lora_" not in p]:
        raise JaxtrainError(f"An adapter has no place for {some(stray)}.")
    targets = sorted({layer.rpartition("/")[2] for layer in layers})
    rank = given[f"{layers[0]}/lora_a"].shape[1]

    tensors, head_modules = _head_tensors(base, task, given)
    counts = {}
    for row, module, adapted in _adapted_rows(base, task, targets):
        a, b = _fuse(row, adapted, given)
        tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = a, b
        counts[module] = len(adapted)
    fused = {module.rpartition(".")[2]: count for module, count in counts.items() if count > 1}
    config = {
        "peft_type": "LORA",
        "task_type": _PEFT_TASKS.get(base.family.head(base.settings, task).suffix),
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "rank_pattern": {name: count * rank for name, count in fused.items()},
        "alpha_pattern": {name: count * alpha for name, count in fused.items()},
        "fan_in_fan_out": next(_adapted_rows(base, task, targets))[0].codec is SAME,
        "target_modules": _pattern(list(counts)),
        "modules_to_save": head_modules or None,
    }
    model_config = task_config(base, task, labels, multi_label)
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / ADAPTER_WEIGHTS, {_PREFIX + n: t for n, t in tensors.items()})
    write_preprocessor(base, folder)
    ours = {"task": task, "lora_targets": targets}
    files.write_json(folder / MODEL_CONFIG, {**model_config, "jaxtrain": ours})
    files.write_json(folder / files.ADAPTER_CONFIG, config)


@dataclass(frozen=True)
class Adapter:
    """A folder that `save_adapter` wrote."""

    folder: Path
    base_name: str
    base_revision: str | None
    task: str
    rank: int
    alpha: float
    targets: list[str]
    model_config: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Adapter":
        if not (folder / MODEL_CONFIG).is_file():
            raise UserError(
                f"{folder} is not an adapter that jaxtrain saved. Merge it with peft's "
                "merge_and_unload, and give the folder that save_pretrained then writes."
            )
        peft = files.read_json(folder / files.ADAPTER_CONFIG)
        model_config = files.read_json(folder / MODEL_CONFIG)
        ours = model_config.pop("jaxtrain")
        return cls(
            folder=folder,
            base_name=peft["base_model_name_or_path"],
            base_revision=peft["revision"],
            task=ours["task"],
            rank=peft["r"],
            alpha=peft["lora_alpha"],
            targets=ours["lora_targets"],
            model_config=model_config,
        )

    def weights(self, base: Pretrained) -> dict[str, Reader]:
        """Readers for the adapters and the saved head, to be laid over the base's."""
        return {path: tensor.read for path, tensor in self.tensors(base).items()}

    def tensors(self, base: Pretrained) -> dict[str, Tensor]:
        file = self.folder / ADAPTER_WEIGHTS
        stored = {name.removeprefix(_PREFIX): t for name, t in open_tensors(file).items()}
        found: dict[str, Tensor] = {}
        for row in base.family.rows(base.settings, self.task):
            if row.ours[0].startswith("head/") and row.theirs in stored:
                found |= row.load(stored.pop(row.theirs))
            for name in row.copies:
                stored.pop(name, None)
        for row, module, adapted in _adapted_rows(base, self.task, self.targets):
            a, b = (stored.pop(f"{module}.lora_{factor}.weight", None) for factor in "AB")
            if a is None or b is None:
                raise UserError(f"{file} lacks {module}. Was it trained on {base.name}?")
            found |= _unfuse(row, adapted, a, b)
        if stored:
            raise UserError(f"{file} holds {some(stored)}. Was it trained on {base.name}?")
        return found


def merge_adapter(adapter_folder: Path, base: Pretrained, out: Path) -> None:
    """Writes the adapted model as a whole one, at the base's precision."""
    adapter = Adapter.open(adapter_folder)
    trained, stored = adapter.tensors(base), base.checkpoint.load(adapter.task)
    dtype = max(stored.values(), key=lambda tensor: np.prod(tensor.shape)).dtype
    merged = {path: t.astype(dtype) for path, t in trained.items() if path.startswith("head/")}

    def merge(layer: str) -> np.ndarray:
        change = trained[f"{layer}/lora_a"].read() @ trained[f"{layer}/lora_b"].read()
        kernel = stored[f"{layer}/kernel"].read()
        total = kernel.astype(np.float32) + adapter.alpha / adapter.rank * change
        return total.astype(kernel.dtype)

    for _, _, adapted in _adapted_rows(base, adapter.task, adapter.targets):
        for layer in adapted:
            path = f"{layer}/kernel"
            merged[path] = stored[path]._replace(read=partial(merge, layer))
    write_model(base, out, base.checkpoint.save(adapter.task, merged), adapter.model_config)


def _adapted_rows(
    base: Pretrained, task: str, targets: Sequence[str]
) -> Iterator[tuple[Row, str, dict[str, int]]]:
    """Each adapted row, its module in transformers, and its adapted layers with their places."""
    for row in base.family.rows(base.settings, task):
        if row.ours[0].startswith("backbone/blocks/") and row.ours[0].endswith("/kernel"):
            layers = [path.removesuffix("/kernel") for path in row.ours]
            adapted = {
                layer: place
                for place, layer in enumerate(layers)
                if layer.rpartition("/")[2] in targets
            }
            if adapted:
                yield row, base.family.module_name(row.theirs).removesuffix(".weight"), adapted


def _fuse(
    row: Row, adapted: Mapping[str, int], weights: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    firsts = [weights[f"{layer}/lora_a"].read() for layer in adapted]
    seconds = []
    for layer, place in adapted.items():
        b = weights[f"{layer}/lora_b"].read()
        before, after = place * b.shape[1], (len(row.ours) - place - 1) * b.shape[1]
        seconds.append(np.pad(b, [(0, 0), (before, after)]))
    return Tensor.of(np.hstack(firsts).T), Tensor.of(np.vstack(seconds).T)


def _unfuse(row: Row, adapted: Mapping[str, int], a: Tensor, b: Tensor) -> dict[str, Tensor]:
    rank, width = a.shape[0] // len(adapted), b.shape[0] // len(row.ours)

    def factors(index: int, layer: str) -> dict[str, Tensor]:
        ranks = slice(index * rank, (index + 1) * rank)
        outputs = slice(adapted[layer] * width, (adapted[layer] + 1) * width)
        return {
            f"{layer}/lora_a": a.rearranged(lambda x: x[ranks].T),
            f"{layer}/lora_b": b.rearranged(lambda x: x[outputs, ranks].T),
        }

    return {p: t for index, layer in enumerate(adapted) for p, t in factors(index, layer).items()}


def _head_tensors(
    base: Pretrained, task: str, weights: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """peft replaces whole modules, so a trained head is saved with all that is tied into it."""
    head = base.family.head(base.settings, task)
    if not any(path.startswith("head/") for path in weights):
        return {}, []
    tensors: dict[str, Tensor] = {}
    for row in base.family.rows(base.settings, task):
        names = [row.theirs, *row.copies] if row in head.rows else row.copies
        tensors |= {name: base.checkpoint.save_row(row, weights) for name in names}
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
