"""Running text, and CoNLL files of one word and its tag a line."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.source import ColumnKind
from jaxtrain.data.sources.block import Block, in_batches
from jaxtrain.data.sources.decoding import TextFile
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.streamed import Outline, StreamedSource
from jaxtrain.data.sources.survey import require_rows
from jaxtrain.errors import UserError

CONLL_SUFFIXES = (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio")
_PIECE = 65536  # characters
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")


class _TextFiles(StreamedSource):
    def __init__(self, name: str, files: Sequence[File], options: ReadOptions) -> None:
        self.name, self.files, self._encoding = name, files, options.encoding
        self.paths = [file.path for file in files]
        self._texts = [TextFile(file, options.encoding) for file in files]

    @cached_property
    def fingerprint(self) -> str:
        return hash_files(self.files, self.layout, self._encoding)


class PlainText(_TextFiles):
    layout = "text"

    @cached_property
    def outline(self) -> Outline:
        return Outline(require_rows(sum(map(len, self.blocks())), self.name), {"text": "text"}, {})

    def blocks(self) -> Iterator[Block]:
        for text in self._texts:
            for batch in in_batches(_pieces(text), lambda piece: 4 * len(piece[1])):
                lines, pieces = zip(*batch, strict=True)
                yield Block({"text": pieces}, f"{text}, line", lines)


def _pieces(text: TextFile) -> Iterator[tuple[int, str]]:
    """The text in pieces that end with a line, or with a word if the lines are very long."""
    line, rest = 1, ""
    with text.open(newline=None) as stream:
        while more := stream.read(_PIECE):
            rest += more
            if len(more) == _PIECE:
                cut = rest.rfind("\n") + 1 or max(rest.rfind(" "), 0) or len(rest)
                yield line, rest[:cut]
                line, rest = line + rest.count("\n", 0, cut), rest[cut:]
    if rest:
        yield line, rest


class Conll(_TextFiles):
    layout = "conll"

    @cached_property
    def outline(self) -> Outline:
        rows = 0
        kinds: dict[str, ColumnKind] = {}
        for block in self.blocks():
            rows += len(block)
            kinds |= dict.fromkeys(block.cells, "list")
        return Outline(require_rows(rows, self.name), kinds, {})

    def blocks(self) -> Iterator[Block]:
        for text in self._texts:
            for batch in in_batches(_sentences(text), lambda item: 64 * len(item[1])):
                names = _column_names(batch[0][1][0])
                cells = {
                    name: [[word[column] for word in words] for _, words in batch]
                    for name, column in names.items()
                }
                yield Block(cells, f"{text}, line", [line for line, _ in batch])


def _column_names(word: list[str]) -> dict[str, int]:
    if len(word) == 10 and word[0].isdigit():  # Universal Dependencies
        return {"tokens": 1, "label": 3}
    if len(word) == 1:
        return {"tokens": 0}
    first = int(word[0] == "1" and len(word) > 2 and word[1] not in ("CD", "NUM", "LS"))
    between = {f"column_{column + 1}": column for column in range(first + 1, len(word) - 1)}
    return {"tokens": first, "label": len(word) - 1, **between}


def _sentences(text: TextFile) -> Iterator[tuple[int, list[list[str]]]]:
    width = 0
    for blank, lines in groupby(
        enumerate(text.lines(), 1), lambda item: not item[1].strip(" \t\r\n")
    ):
        words = [] if blank else [(n, cells) for n, line in lines if (cells := _word(line))]
        for number, cells in words:
            width = width or len(cells)
            if len(cells) != width:
                raise UserError(
                    f"{text}, line {number} has {len(cells)} columns, but earlier lines have "
                    f"{width}. Give each word its tag, and end a sentence with an empty line."
                )
        if words:
            yield words[0][0], [cells for _, cells in words]


def _word(line: str) -> list[str]:
    """A line's columns, or none if the line is not a word."""
    line = line.strip(" \t\r\n")
    cells = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
    is_comment = line.startswith("# ") and "\t" not in line and not _ENTITY_TAG.fullmatch(cells[-1])
    is_comment = is_comment and ("=" in line or len(cells) > 4 or cells[1].islower())
    is_word_range = len(cells) == 10 and re.fullmatch(r"\d+[-.]\d+", cells[0])
    return [] if is_comment or is_word_range or cells[0] == "-DOCSTART-" else cells


def looks_like_conll(file: File) -> bool:
    """Whether a `.txt` or `.tsv` file has an entity tag at the end of each line."""
    lines = file.head(8192).decode(errors="replace").replace("\0", "").splitlines()
    words = [cells for line in lines[1:-1] if line.strip() and (cells := _word(line))]
    tagged = all(len(cells) > 1 and _ENTITY_TAG.fullmatch(cells[-1]) for cells in words)
    has_sentences = any(not line.strip() for line in lines)
    return tagged and has_sentences and any(cells[-1] == "O" for cells in words)
