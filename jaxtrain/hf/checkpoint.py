"""A model's stored tensors, seen through its weight map."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hf.family import Family, Settings
from jaxtrain.hf.tensors import Tensor
from jaxtrain.hf.weight_map import Row


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    family: Family
    settings: Settings
    tensors: Mapping[str, Tensor]

    def find(self, row: Row) -> Tensor | None:
        """A row's tensor in transformers' layout, under whichever name it is stored."""
        names = [name for name in self._spellings(row) if name in self.tensors]
        if not names:
            return None
        first = self.tensors[names[0]]
        if len(names) == 1 or not self.settings.get("tie_word_embeddings"):
            return first

        def read_once() -> np.ndarray:
            array = first.read()
            for copy in names[1:]:
                if not np.array_equal(array, self.tensors[copy].read()):
                    raise UserError(
                        f"{self.name} ties {copy} to {names[0]}, but stores different values for "
                        "them. Set tie_word_embeddings to false in its config.json."
                    )
            return array

        return first._replace(read=read_once)

    def load(self, task: str) -> dict[str, Tensor]:
        """What is stored for a task, by our paths. Only parts of the head may be absent."""
        found: dict[str, Tensor] = {}
        missing = []
        for row in self.family.rows(self.settings, task):
            if stored := self.find(row):
                found |= row.load(stored)
            elif not row.ours[0].startswith("head/"):
                missing.append(row.theirs)
        if missing:
            raise self.mismatch(f"lack {some(missing)}")
        if unknown := self._unknown():
            raise self.mismatch(f"hold {some(unknown)}, for which the model has no place")
        return found

    def save(self, task: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`weights` by transformers' names, with what they leave out taken from here."""
        rows = self.family.rows(self.settings, task)
        if unknown := weights.keys() - {path for row in rows for path in row.ours}:
            raise JaxtrainError(f"A {self.family.name} model has no place for {some(unknown)}.")
        tensors = self._carried()
        for row in rows:
            tensors[row.theirs] = self.save_row(row, weights)
            if not self.settings.get("tie_word_embeddings"):
                tensors |= dict.fromkeys(row.copies, tensors[row.theirs])
        return tensors

    def save_row(self, row: Row, weights: Mapping[str, Tensor]) -> Tensor:
        stored = self.find(row)
        if stored and not any(path in weights for path in row.ours):
            return stored
        parts = row.load(stored) if stored else {}
        parts |= {path: weights[path] for path in row.ours if path in weights}
        if missing := set(row.ours) - parts.keys():
            raise JaxtrainError(f"Cannot save {some(missing)}: {self.name} has no such weight.")
        return row.save([parts[path] for path in row.ours])

    def mismatch(self, problem: str) -> UserError:
        return UserError(
            f"model.pretrained: the weights of {self.name} {problem}. "
            "Check that they and its config.json are from the same model."
        )

    def _spellings(self, row: Row) -> list[str]:
        return [s for name in (row.theirs, *row.copies) for s in self.family.spellings(name)]

    def _unknown(self) -> list[str]:
        """Tensors that are in no task's weight map, and are not ignored by name."""
        tasks = self.family.heads(self.settings)
        rows = {row for task in tasks for row in self.family.rows(self.settings, task)}
        known = {name for row in rows for name in self._spellings(row)}
        patterns = self.family.ignored + self.family.carried
        return [name for name in self.tensors.keys() - known if not _matches(name, patterns)]

    def _carried(self) -> dict[str, Tensor]:
        prefix = f"{self.family.prefix}."
        return {
            prefix + name.removeprefix(prefix): tensor
            for name, tensor in self.tensors.items()
            if _matches(name, self.family.carried)
        }


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
