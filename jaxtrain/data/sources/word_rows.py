"""A table of one word a row, with a column that says which sentence the word is in."""

import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse, groupby

from jaxtrain.data.sources.base import Chunk, Source, column_key
from jaxtrain.data.sources.cells import in_blocks, is_missing
from jaxtrain.errors import UserError

_SENTENCE = re.compile(r"sent(ence)?_?(#|id|idx|index|no\.?|num|number)")
_WORD = re.compile("words?|tokens?")


def in_sentences(table: Source) -> Source:
    """A row for each sentence, if the table is of that kind. Any other is left as it is."""
    if table.layout != "table":
        return table
    try:
        kinds = table.columns
    except UserError:  # Reading it will say so, unless a run of format 1 reads it by its own rules.
        return table
    scalars = [name for name, kind in kinds.items() if kind in ("number", "text")]
    ids = [name for name in scalars if _SENTENCE.fullmatch(column_key(name))]
    words = [name for name in scalars if _WORD.fullmatch(column_key(name))]
    if not (ids and words):
        return table
    first = next(table.chunks([ids[0], words[0]]))
    cells = first.texts(words[0])
    phrases = [cell for cell in cells if re.fullmatch(r"\S+\s+\S.*|\[.+\]", cell.strip())]
    runs = [key for key, _ in groupby(filterfalse(is_missing, first.texts(ids[0])))]
    # In shuffled rows, sentences are short and their ids come back.
    are_together = len(runs) < len(cells) and (
        len(runs) == len({*runs}) or len(runs) < 2 * len(cells) / 3
    )
    is_by_word = are_together and len(phrases) < len(cells) / 2
    return Sentences(table, ids[0], scalars) if is_by_word else table


class Sentences(Source):
    """Each column but the sentence's id holds lists. A blank id goes on with the last sentence."""

    def __init__(self, table: Source, id_column: str, columns: Sequence[str]) -> None:
        self._table, self._id = table, id_column
        self._listed = [name for name in columns if name != id_column]
        self.name, self.paths, self.options = table.name, table.paths, table.options
        self.targets, self.files = table.targets, table.files

    @property
    def fingerprint(self) -> str:
        return f"{self._table.fingerprint} in sentences"

    def followed_options(self) -> set[str]:
        return self._table.followed_options()

    def in_format_1(self) -> Source:
        return self._table.in_format_1()

    def with_targets(self, names: Sequence[str]) -> Source:
        named = self._table.with_targets(names)
        return self if named is self._table else in_sentences(named)

    def blocks(self) -> Iterator[Chunk]:
        for block in in_blocks(self._sentences(), lambda item: 64 * len(item[1])):
            ids, sentences = zip(*block, strict=True)
            cells = {
                name: [[word[index] for word in words] for words in sentences]
                for index, name in enumerate(self._listed)
            }
            yield Chunk({self._id: [*ids], **cells}, f"{self.name}, {self._id}", ids)

    def _sentences(self) -> Iterator[tuple[str, list[list[str]]]]:
        current, words = "", list[list[str]]()
        for chunk in self._table.chunks([self._id, *self._listed]):
            columns = map(chunk.texts, [self._id, *self._listed])
            for sentence, *word in zip(*columns, strict=True):
                new = current if is_missing(sentence) else sentence.strip()
                if words and new != current:
                    yield current, words
                    words = []
                current = new
                words.append(word)
        yield current, words
