"""A model's stored tensors, seen through its weight map."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hf.family import TOKEN_EMBEDDING, Family
from jaxtrain.hf.heads import EMBEDDING
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.tensors import Tensor
from jaxtrain.hf.weight_map import Row
from jaxtrain.models.positions import resample_positions

BY_TOKEN = {TOKEN_EMBEDDING, "decoder/tokens/embedding", "head/embedding", "head/bias"}
"""The weights that have a row for each token."""


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@dataclass(frozen=True)
class StateDict:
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

    def load(self, head: str) -> dict[str, Tensor]:
        """What is stored for the backbone and a head, by our paths. The head's may be absent."""
        found: dict[str, Tensor] = {}
        missing = []
        for row in self.family.rows(self.settings, head):
            if stored := self.find(row):
                found |= row.load(stored)
            elif not row.ours[0].startswith("head/"):
                missing.append(row.theirs)
        if missing:
            raise self.mismatch(f"lack {some(missing)}")
        if unknown := self._unknown():
            raise self.mismatch(f"hold {some(unknown)}, for which the model has no place")
        return found

    def save(self, head: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`weights` by transformers' names, with what they leave out taken from here."""
        rows = self.family.rows(self.settings, head)
        if unknown := weights.keys() - {path for row in rows for path in row.ours}:
            raise JaxtrainError(f"A {self.family.name} model has no place for {some(unknown)}.")
        tensors = self._carried()
        for row in rows:
            tensors[row.theirs] = self.save_row(row, weights)
            if not self.settings.get("tie_word_embeddings"):
                tensors |= dict.fromkeys(row.copies, tensors[row.theirs])
        named = {self.family.saved_name(name, head): t for name, t in tensors.items()}
        if head == EMBEDDING:  # Some backbones have a pooler, and would warn of one that is lost.
            stored = {self.family.saved_name(name, head): t for name, t in self.tensors.items()}
            named |= {name: t for name, t in stored.items() if name.startswith("pooler.")}
        return named

    def save_row(self, row: Row, weights: Mapping[str, Tensor]) -> Tensor:
        stored = self.find(row)
        if stored and not any(path in weights for path in row.ours):
            return stored
        parts = row.load(stored) if stored else {}
        parts |= {path: weights[path] for path in row.ours if path in weights}
        if missing := set(row.ours) - parts.keys():
            raise JaxtrainError(f"Cannot save {some(missing)}: {self.name} has no such weight.")
        return row.save([parts[path] for path in row.ours])

    def with_resized_embeddings(self) -> "StateDict":
        """With each tensor that has a row for each token padded to `vocab_size`."""
        size, rows = self.settings["vocab_size"], self.family.all_rows(self.settings)
        names = {name for row in rows if row.ours[0] in BY_TOKEN for name in self._spellings(row)}
        padded = {name: _padded(self.tensors[name], size) for name in names & self.tensors.keys()}
        return replace(self, tensors={**self.tensors, **padded})

    def with_patch_grid(self, old: tuple[int, int], new: tuple[int, int]) -> "StateDict":
        """With the position embeddings interpolated to another grid of patches."""
        rows = self.family.rows(self.settings, "classification")
        [row] = (row for row in rows if row.ours == ("backbone/stem/positions/embedding",))
        stored = self.find(row)
        if not stored or stored.shape[:-1] != (1, 1 + old[0] * old[1]):
            raise self.mismatch(f"lack {row.theirs} for {old[0]} by {old[1]} patches")
        shape = 1, 1 + new[0] * new[1], stored.shape[-1]

        def read() -> np.ndarray:
            return resample_positions(stored.read()[0].astype(np.float32), old, new)[None]

        names = set(self._spellings(row)) & self.tensors.keys()
        table = Tensor(shape, np.dtype(np.float32), read)
        return replace(self, tensors={**self.tensors, **dict.fromkeys(names, table)})

    def mismatch(self, problem: str) -> UserError:
        return UserError(
            f"model.pretrained: the weights of {self.name} {problem}. "
            "Check that they and its config.json are from the same model."
        )

    def _spellings(self, row: Row) -> list[str]:
        names = row.theirs, *row.copies, *row.others
        return [spelling for name in names for spelling in self.family.spellings(name)]

    def _unknown(self) -> list[str]:
        """Tensors that are in no head's weight map, and are not ignored by name."""
        known = {n for row in self.family.all_rows(self.settings) for n in self._spellings(row)}
        patterns = self.family.ignored + self.family.carried
        return [name for name in self.tensors.keys() - known if not _matches(name, patterns)]

    def _carried(self) -> dict[str, Tensor]:
        """Those only transformers needs. Any inside the backbone are named with its prefix."""
        prefix, patterns, carried = f"{self.family.prefix}.", self.family.carried, {}
        for name in (name for name in self.tensors if _matches(name, patterns)):
            inside = prefix + name.removeprefix(prefix) if self.family.prefix else name
            carried[inside if _matches(inside, patterns) else name] = self.tensors[name]
        return carried


def _padded(tensor: Tensor, rows: int) -> Tensor:
    def read() -> np.ndarray:
        stored = tensor.read()
        mean = stored.mean(axis=0, dtype=np.float32, keepdims=True).astype(stored.dtype)
        return np.concatenate([stored, mean.repeat(rows - len(stored), axis=0)])

    return Tensor((rows, *tensor.shape[1:]), tensor.dtype, read)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
