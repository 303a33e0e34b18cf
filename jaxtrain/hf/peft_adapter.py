"""A LoRA adapter that peft made, as the start of a run: to train further, or to merge.

Its tensors say which modules it adapts and at what rank, so `target_modules` is never read.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.errors import UserError
from jaxtrain.hf.adapter import ADAPTER_WEIGHTS, MODEL_CONFIG, open_adapter
from jaxtrain.hf.family import TOKEN_EMBEDDING
from jaxtrain.hf.files import ADAPTER_CONFIG, CONFIG, ModelFiles, read_json, write_json
from jaxtrain.hf.heads import NO_HEAD, OUTPUT_KERNEL
from jaxtrain.hf.merge import merged
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import write_model
from jaxtrain.hf.sentence_files import copy_sentence_files, sentence_holder
from jaxtrain.hf.state_dict import some
from jaxtrain.hf.tensors import Tensor, narrowed
from jaxtrain.hf.weight_map import SAME, Row

KEPT_CONFIG, KEPT_WEIGHTS = "starting_adapter.json", "starting_adapter.safetensors"
"""In a run's `base/`. Under peft's names, transformers would apply them to the base."""

_UNDERSTOOD = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_dropout", "inference_mode"),
    *("megatron_core", "qalora_group_size", "eva_config"),  # Inactive on their own.
}
_ONLY: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],  # Others alter the base.
}
_MERGE_IT = (
    "Merge it with peft's merge_and_unload, and give the folder that save_pretrained writes."
)


class _Change(NamedTuple):
    """What LoRA adds to one of transformers' matrices."""

    row: Row
    a: Tensor
    b: Tensor
    scale: float

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Their product is the change, with a row for each input."""
        a, b = (factor.read().astype(np.float32).T for factor in (self.a, self.b))
        return a, b * self.scale

    def product(self) -> np.ndarray:
        change = np.matmul(*self.factors())
        return change if self.is_stored_by_input else change.T

    @property
    def is_stored_by_input(self) -> bool:
        return self.row.codec is SAME and self.row.ours[0].endswith("/kernel")  # As in GPT-2.


@dataclass(frozen=True)
class PeftAdapter:
    files: ModelFiles
    config: dict[str, Any]
    weight_file: Path
    base: Pretrained
    """With the adapter's tokenizer, if it brings one."""

    @classmethod
    def open(cls, files: ModelFiles) -> "PeftAdapter":
        where, config = f"model.pretrained: {files.name}", files.optional_json(ADAPTER_CONFIG)
        for key, value in {"peft_type": None, **config}.items():
            is_known = value in _ONLY[key] if key in _ONLY else key in _UNDERSTOOD or not value
            if not is_known:
                raise UserError(
                    f"{where} is an adapter with {key} set to {value!r}, which jaxtrain does not "
                    f"implement. {_MERGE_IT}"
                )
        if not (weights := files.fetch([ADAPTER_WEIGHTS])):
            files.confirm_absent()
            raise UserError(
                f"{where} has no {ADAPTER_WEIGHTS}, and jaxtrain never loads pickled weights. If "
                "you trust them, load the adapter with peft and call save_pretrained."
            )
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the unquantised base."
        if not (name and isinstance(name, str) and isinstance(revision, str | None)):
            raise UserError(f"{where} is an adapter that names no base. {fix}")
        try:
            base = Pretrained.open(name, revision)
        except UserError as error:
            raise UserError(f"{where} is an adapter for {name}. {fix}\n{error}") from error
        return cls(files, config, weights[0], base.with_tokenizer_of(files))

    @classmethod
    def kept_in(cls, folder: Path) -> "PeftAdapter":
        """The copy that `keep` made. A base that is not on the hub lies beside it."""
        files, config = ModelFiles(str(folder), folder, None), read_json(folder / KEPT_CONFIG)
        name = config["base_model_name_or_path"] if config["revision"] else folder
        base = Pretrained.open(name, config["revision"]).with_tokenizer_of(files)
        return cls(files, config, folder / KEPT_WEIGHTS, base)

    @classmethod
    def of_run(cls, folder: Path, base: Pretrained) -> "PeftAdapter":
        """A `model/`, whose base has been found already."""
        files = ModelFiles(str(folder), folder, None)
        config = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": base.name}
        return cls(files, config, folder / ADAPTER_WEIGHTS, base.with_tokenizer_of(files))

    def keep(self, folder: Path) -> None:
        shutil.copyfile(self.weight_file, folder / KEPT_WEIGHTS)
        write_json(folder / KEPT_CONFIG, self.config | {"revision": self.base.revision})

    def obstacle(self, rank: int, targets: Sequence[str] | None) -> str | None:
        """Why our LoRA with these settings cannot hold this adapter, if it cannot."""
        changes, whole = self._contents
        outside = [name for name, c in changes.items() if "/blocks/" not in c.row.ours[0]]
        if whole or outside:
            return f"it also changes {some([*whole, *outside])}"
        if (widest := max(change.a.shape[0] for change in changes.values())) > rank:
            return f"model.lora.rank is below its rank of {widest}"
        layers = {path.split("/")[-2] for change in changes.values() for path in change.row.ours}
        if targets and (left_out := layers - set(targets)):
            return f"model.lora.targets leaves out its {some(left_out)}"
        return None

    def laid_over(self, path: str, fresh: np.ndarray, scale: float) -> np.ndarray:
        """A starting weight for our LoRA, whose own `scale` and rank may differ from this one's.

        Spare ranks stay fresh, so they add nothing yet. Fused layers each get the first factor.
        """
        layer, _, factor = path.rpartition("/")
        for change in self._contents[0].values():
            if f"{layer}/kernel" in change.row.ours and factor in ("lora_a", "lora_b"):
                a, b = change.factors()
                if factor == "lora_a":
                    return np.hstack([a, fresh[:, len(b) :]])
                outputs = change.row.spans(b.shape[1])[change.row.ours.index(f"{layer}/kernel")]
                return np.vstack([b[:, outputs] / scale, fresh[len(b) :]])
        return fresh

    def check(self) -> None:
        """Downloads the base, to see that the adapter's shapes are its own."""
        changes, whole = self._contents
        for name, change in changes.items():
            stored = whole.get(name) or self.base.state_dict.find(change.row)
            shape = change.b.shape[0], change.a.shape[1]
            if not stored or stored.shape != (shape[::-1] if change.is_stored_by_input else shape):
                raise self._mismatch(f"has the wrong shape for {name}")

    def merge(self, out: Path) -> None:
        """Writes the adapted model as a whole one, at the base's precision."""
        self.check()
        (changes, whole), base = self._contents, self.base
        tensors, settings = dict(base.state_dict.tensors), dict[str, Any]()
        dtype = max(tensors.values(), key=lambda tensor: np.prod(tensor.shape)).dtype
        for row in self._rows:
            names, stored = (row.theirs, *row.copies), base.state_dict.find(row)
            if not any(name in changes or name in whole for name in names):
                continue
            for spelling in (s for name in names for s in base.family.spellings(name)):
                tensors.pop(spelling, None)
            for name in names:
                if tensor := narrowed(whole[name], dtype) if name in whole else stored:
                    change = changes.get(name)
                    tensors[name] = merged(tensor, change.product) if change else tensor
            if row.ours == (TOKEN_EMBEDDING,):
                first, *others = (tensors[name] for name in names)
                settings["vocab_size"] = first.shape[0]
                if not all(np.array_equal(first.read(), other.read()) for other in others):
                    settings["tie_word_embeddings"] = False  # peft trains tied copies separately.
        config = base.config_with(**settings) if settings else base.config
        write_model(base, out, tensors, self._with_head(config))
        if self.config.get("task_type") in (NO_HEAD.peft_task, None):
            copy_sentence_files(sentence_holder(base), out)

    def _with_head(self, config: dict[str, Any]) -> dict[str, Any]:
        """peft stores no labels, so a classifier's are 0, 1, 2... unless a config names them."""
        family, whole, task = self.base.family, self._contents[1], self.config.get("task_type")
        for name, head in family.heads(family.settings(config)).items():
            row = head.row(OUTPUT_KERNEL)
            if row and row.theirs in whole and task in (head.peft_task, None):
                count = whole[row.theirs].shape[0]
                configs = [*map(self.files.optional_json, (MODEL_CONFIG, CONFIG)), config]
                named = ((family.labels(c) or (), c) for c in configs)
                fitting = (each for each in named if len(each[0]) == count)
                labels, source = next(fitting, (range(count), {}))
                return family.with_head(config, name, labels, source.get("problem_type"))
        return config

    @cached_property
    def _rows(self) -> list[Row]:
        """Those of every head. Of two with one name, the one that knows its tied copies."""
        rows = self.base.family.all_rows(self.base.settings)
        by_name = {row.theirs: row for row in sorted(rows, key=lambda row: len(row.copies))}
        return list(by_name.values())

    @cached_property
    def _contents(self) -> tuple[dict[str, _Change], dict[str, Tensor]]:
        """By the weight map's names: LoRA's changes, and the tensors that are replaced whole."""
        tensors = open_adapter(self.weight_file)
        stored = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
        changes, whole = {}, {}
        for row, name, spelling in self._names():
            if spelling in stored:
                whole[name] = stored.pop(spelling)
            module = spelling.removesuffix(".weight")
            if {f"{module}.lora_A.weight", f"{module}.lora_B.weight"} <= stored.keys():
                a, b = (stored.pop(f"{module}.lora_{factor}.weight") for factor in "AB")
                if len(a.shape) != 2 or a.shape[:1] != b.shape[1:]:
                    raise self._mismatch(f"has factors that are not a linear layer's for {module}")
                changes[name] = _Change(row, a, b, self._scale(module, a.shape[0]))
        if unknown := [name for name in stored if _matters(stored, name)]:
            raise self._mismatch(f"holds {some(unknown)}, for which jaxtrain has no place")
        if not changes:
            raise self._mismatch("adapts no layer")
        return changes, whole

    def _names(self) -> Iterator[tuple[Row, str, str]]:
        for row in self._rows:
            for name in (row.theirs, *row.copies):
                yield from ((row, name, each) for each in self.base.family.spellings(name))

    def _scale(self, module: str, rank: int) -> float:
        try:
            patterns = dict(self.config.get("alpha_pattern") or {}).items()
            own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = float(next(own, self.config.get("lora_alpha", 8)))
        except (TypeError, ValueError, re.error) as error:
            raise UserError(
                f"model.pretrained: lora_alpha or alpha_pattern is wrong in the {ADAPTER_CONFIG} "
                f"of {self.files.name} ({error}). Correct it."
            ) from error
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def _mismatch(self, problem: str) -> UserError:
        return UserError(
            f"model.pretrained: the adapter {self.files.name} {problem}. Check that it was trained "
            f"on {self.base.name}. If it was: {_MERGE_IT}"
        )


def _matters(stored: dict[str, Tensor], name: str) -> bool:
    """`q_proj` also matches in a vision tower, where training on text leaves B at zero."""
    second = name.replace(".lora_A.", ".lora_B.")
    return ".lora_B." not in second or second not in stored or bool(stored[second].read().any())
