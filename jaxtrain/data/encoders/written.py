"""The two sides of an encoder-decoder's example: a text that it reads, and one that it writes."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from jaxtrain.data.dataset import Column, Ragged
from jaxtrain.data.encoders.base import Columns, Tally, TargetEncoder
from jaxtrain.data.encoders.subwords import Subwords, TokenInput
from jaxtrain.data.encoders.text import SPELLED_LISTS, note_blanks
from jaxtrain.data.encoders.words import texts
from jaxtrain.data.sources.base import Chunk
from jaxtrain.errors import UserError


class PrefixedInput(TokenInput):
    kind: Literal["prefixed"] = "prefixed"
    reads_any_column: ClassVar[bool] = True
    prefix: str = ""

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        note_blanks(rows, columns, tally)
        whole = self.whole(texts(rows, columns[0]))
        inputs = self.truncated(whole, rows, tally)
        # T5's vocabulary lacks braces, `<`, most accents and most scripts.
        tally.note("unknown", "inputs", rows, [self.tokens.unknown_id in ids for ids in whole])
        return {"inputs": inputs}

    def whole(self, given: list[str]) -> list[list[int]]:
        return self.tokens.bare([self.prefix + text for text in given])


class WrittenTarget(TargetEncoder):
    """An example's target is all of the decoder's tokens: the opening, the text, and the end."""

    kind: Literal["written"] = "written"
    tokens: Subwords
    opening: list[int]
    """It is given to the decoder, and is not scored."""
    max_length: int
    """Of the text and its end."""
    space: str = ""
    """What stands before the text. Whisper starts each with a space."""
    may_cut: bool = True
    is_latin: bool = True
    """Whether ROUGE can read most of train's targets."""
    spells_lists: bool = False
    language: str | None = None
    """The one that the opening names."""
    choices: dict[int, list[int]] = Field(default={})
    """Places in the opening at which the model chooses among these tokens as it generates."""
    never: list[int] = Field(default=[])
    never_first: list[int] = Field(default=[])

    @property
    def outputs(self) -> int:
        return self.tokens.size

    @property
    def end_ids(self) -> list[int]:
        return self.tokens.end_ids

    def describe(self) -> str:
        return "text to write"

    def warnings(self) -> Iterator[str]:
        if self.spells_lists:
            yield SPELLED_LISTS.format(self.columns[0])

    def lacks_value(self, text: str, among_numbers: bool) -> bool:
        return not text.strip()  # `None` and `NA` may be just what is to be written.

    @staticmethod
    def references(rows: Chunk, column: str) -> list[str]:
        if rows.source.columns[column] == "list" or rows.source.about(column).is_nested:
            raise UserError(
                f"{rows.source.name}: {column!r} holds lists or objects, and the model writes one "
                "text for each row. Name a column of text in data.target."
            )
        return [text.strip() for text in texts(rows, column)]

    def encode(self, rows: Chunk, columns: list[str]) -> Any:
        references = self.references(rows, columns[0])
        if "" in references:
            raise UserError(f"{rows.locate(references.index(''))}: {columns[0]!r} is empty.")
        return self.tokens.bare([self.space + text for text in references])

    def aligned(self, targets: Any, examples: Columns, rows: Chunk, tally: Tally) -> Column:
        is_long = np.array([len(ids) >= self.max_length for ids in targets])
        if is_long.any() and not self.may_cut:
            raise UserError(
                f"{rows.locate(is_long.argmax())}: the text has more than the "
                f"{self.max_length - 1} tokens that the model can write. Split or remove the row."
            )
        tally.note("cut", "targets", rows, is_long)
        tally.note("unknown", "targets", rows, [self.tokens.unknown_id in ids for ids in targets])
        room = self.max_length - 1
        whole: Any = Ragged.of([[*self.opening, *ids[:room], *self.end_ids] for ids in targets])
        return super().aligned(whole, examples, rows, tally)

    def shown(self, ids: np.ndarray) -> Iterator[str]:
        """The opening, and then what is scored."""
        for part in np.split(ids, [len(self.opening)]):
            yield self.tokens.backend.decode(part.tolist(), skip_special_tokens=False)
