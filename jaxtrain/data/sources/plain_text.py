"""Running text, and CoNLL files of one word and its tag a line."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.source import ColumnKind, Source
from jaxtrain.data.sources.column_chunk import ColumnChunk, in_batches
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.streamed import Outline, StreamedSource
from jaxtrain.data.sources.survey import require_rows
from jaxtrain.data.sources.text_file import TextFile
from jaxtrain.errors import UserError

CONLL_SUFFIXES = (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio")
_PIECE = 65536  # characters
_SENTENCES_JUDGED = 100
_TAG_HEADING = re.compile(r"(ner_?)?(tags?|labels?)|ner", re.IGNORECASE)
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")


class TextFiles(StreamedSource):
    def __init__(self, name: str, files: Sequence[File], options: ReadOptions) -> None:
        self.name, self.files, self.options = name, files, options
        self.paths = [file.path for file in files]
        self._texts = [TextFile(file, options.encoding) for file in files]

    @cached_property
    def fingerprint(self) -> str:
        return hash_files(self.files, self.layout, self.options.encoding)

    def followed_options(self) -> set[str]:
        return {"encoding"}


class PlainText(TextFiles):
    layout = "text"

    @cached_property
    def outline(self) -> Outline:
        return Outline(require_rows(sum(map(len, self.blocks())), self.name), {"text": "text"})

    def blocks(self) -> Iterator[ColumnChunk]:
        for text in self._texts:
            for batch in in_batches(_pieces(text), lambda piece: 4 * len(piece[1])):
                lines, pieces = zip(*batch, strict=True)
                yield ColumnChunk({"text": pieces}, f"{text}, line", lines)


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


class Conll(TextFiles):
    layout = "conll"
    finds_tags = True
    """Whether the label is a column of entity tags, wherever it is; otherwise the last."""

    def in_format_1(self) -> Source:
        first = self.files[0]
        if first.suffix not in CONLL_SUFFIXES and tag_column(first) != -1:
            return PlainText(self.name, self.files, self.options)
        earlier = Conll(self.name, self.files, self.options)
        earlier.finds_tags = False
        return earlier

    @cached_property
    def outline(self) -> Outline:
        rows = 0
        kinds: dict[str, ColumnKind] = {}
        for block in self.blocks():
            rows += len(block)
            kinds |= dict.fromkeys(block.cells, "list")
        return Outline(require_rows(rows, self.name), kinds)

    def blocks(self) -> Iterator[ColumnChunk]:
        tags = (self.finds_tags and tag_column(self.files[0])) or -1
        for text in self._texts:
            sample = [words for _, words in islice(self._read(text, tags), _SENTENCES_JUDGED)]
            names = _column_names(sample, tags, self.finds_tags) if sample else {}
            if self.finds_tags and _has_tags_first(sample):
                names = {"tokens": 1, "label": 0}
            for batch in in_batches(self._read(text, tags), lambda item: 64 * len(item[1])):
                cells = {
                    name: [[word[column] for word in words] for _, words in batch]
                    for name, column in names.items()
                }
                yield ColumnChunk(cells, f"{text}, line", [line for line, _ in batch])

    def _read(self, text: TextFile, tags: int) -> Iterator[tuple[int, list[list[str]]]]:
        """Without a first line that names the columns."""
        for line, words in _sentences(text):
            is_header = self.finds_tags and line == 1 and len(words[0]) >= max(-tags, 2)
            if not (is_header and _TAG_HEADING.fullmatch(words[0][tags])):
                yield line, words
            elif words[1:]:
                yield line + 1, words[1:]


def _column_names(sentences: list[list[list[str]]], tags: int, skips_ids: bool) -> dict[str, int]:
    word = sentences[0][0]
    if len(word) == 10 and word[0].isdigit():  # Universal Dependencies
        others = {f"column_{column + 1}": column for column in range(2, 10) if column != 3}
        return {"tokens": 1, "label": 3, **others}
    if len(word) == 1:
        return {"tokens": 0}
    counts_up = [w[0] in (str(n), str(n + 1)) for words in sentences for n, w in enumerate(words)]
    longer = [words for words in sentences if len(words) > 1]
    are_ids = skips_ids and longer and all(len({w[0] for w in words}) == 1 for words in longer)
    first = int(len(word) > 2 and bool(are_ids or sum(counts_up) > len(counts_up) / 2))
    label = len(word) + tags
    others = {f"column_{c + 1}": c for c in range(first + 1, len(word)) if c != label}
    return {"tokens": first, "label": label, **others}


def _has_tags_first(sentences: list[list[list[str]]]) -> bool:
    """As in MIT's restaurant and movie corpora."""
    columns = zip(*(word for words in sentences for word in words), strict=True)
    return [all(map(ENTITY_TAG.fullmatch, cells)) for cells in columns] == [True, False]


def _sentences(text: TextFile) -> Iterator[tuple[int, list[list[str]]]]:
    width = 0
    for blank, lines in groupby(
        enumerate(text.lines(), 1), lambda item: not item[1].strip(" \t\r\n")
    ):
        words = [] if blank else _words(list(lines))
        for number, cells in words:
            width = width or len(cells)
            if len(cells) != width:
                raise UserError(
                    f"{text}, line {number} has {len(cells)} columns, but earlier lines have "
                    f"{width}. Give each word its tag, and end a sentence with an empty line."
                )
        if words:
            yield words[0][0], [cells for _, cells in words]


def _words(lines: list[tuple[int, str]]) -> list[tuple[int, list[str]]]:
    words = [(number, cells) for number, line in lines if (cells := _word(line))]
    # A line that starts with # is a word only if it has the columns that the others have.
    widths = {len(cells) for _, cells in words if not cells[0].startswith("#")}
    return [(n, c) for n, c in words if c[0][:1] != "#" or len(c) in (widths or {len(c)})]


def _word(line: str) -> list[str]:
    """A line's columns, or none if the line is not a word."""
    line = line.strip(" \t\r\n")
    cells = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
    is_comment = line.startswith("# ") and "\t" not in line and not ENTITY_TAG.fullmatch(cells[-1])
    is_comment = is_comment and ("=" in line or len(cells) > 4 or cells[1].islower())
    is_word_range = len(cells) == 10 and re.fullmatch(r"\d+[-.]\d+", cells[0])
    return [] if is_comment or is_word_range or cells[0] == "-DOCSTART-" else cells


def first_lines(file: File) -> list[str]:
    """Enough to tell a format by. A line that may be cut short is left out."""
    head = file.head(8192)
    lines = head.decode(errors="replace").replace("\0", "").lstrip("\ufeff\ufffd").splitlines()
    return lines[:-1] if len(head) == 8192 and len(lines) > 1 else lines


def tag_column(file: File) -> int | None:
    """Where a file of one word a line has its entity tags, counted back from the last, -1."""
    lines = first_lines(file)
    words = [cells for _, cells in _words([(0, line) for line in lines[1:] if line.strip()])]
    if not words or all(line.strip() for line in lines):
        return None
    columns = {c: [cells[c] for cells in words] for c in range(-1, -min(map(len, words)), -1)}
    tagged = [
        c for c, tags in columns.items() if "O" in tags and all(map(ENTITY_TAG.fullmatch, tags))
    ]
    # GermEval's last column is for the rare entity within another.
    is_inner = (
        tagged[:2] == [-1, -2] and set(columns[-2]) > set(columns[-1]) and words[0][0].isdigit()
    )
    return tagged[is_inner] if tagged else None
