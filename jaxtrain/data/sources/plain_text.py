"""Text files that are not tables: running text, CoNLL's tagged words, and fastText's lines."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.sources.base import Chunk, Outline, Source, require_rows
from jaxtrain.data.sources.cells import in_blocks
from jaxtrain.data.sources.files import File, hash_files
from jaxtrain.data.sources.survey import ColumnKind
from jaxtrain.data.sources.table import TableSource, is_named_table, is_tab_table
from jaxtrain.data.sources.text_file import TextFile
from jaxtrain.errors import UserError

CONLL_SUFFIXES = (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio")
_PIECE = 65536  # characters
_HEAD = 8192  # bytes
_SENTENCES_JUDGED = 100
_TAG_HEADING = re.compile(r"(ner_?)?(tags?|labels?)|ner", re.IGNORECASE)
ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+?),?(?!\S)(?: ,(?= ))?\s*")


class TextFiles(Source):
    def __init__(self, name: str, files: Sequence[File], options: ReadOptions) -> None:
        self.name, self.files, self.options = name, files, options
        self.paths = [file.path for file in files]

    @cached_property
    def _texts(self) -> list[TextFile]:
        return [TextFile(file, self.options.encoding, self.is_format_1) for file in self.files]

    @cached_property
    def fingerprint(self) -> str:
        return hash_files(self.files, self.layout, self.options.encoding)

    @cached_property
    def outline(self) -> Outline:
        """Every cell is a text, or a list of texts, even if it looks like a number."""
        rows = 0
        kinds: dict[str, ColumnKind] = {}
        for block in self.blocks():
            rows += len(block)
            for name, cells in block.cells.items():
                kinds[name] = "list" if isinstance(cells[0], list) else "text"
        return Outline(require_rows(rows, self.name), kinds)

    def followed_options(self) -> set[str]:
        return {"encoding"}

    def in_format_1(self) -> Source:
        """It knew neither fastText's lines, nor tags in any column but the last."""
        first = TextFile(self.files[0], self.options.encoding, is_format_1=True)
        is_conll = first.file.suffix in CONLL_SUFFIXES or tag_column(first) == -1
        if not is_conll and (is_named_table(first.file, self.options) or is_tab_table(first)):
            return TableSource(self.name, self.files, self.options).in_format_1()
        kind = Conll if is_conll else PlainText
        return kind(self.name, self.files, self.options)._changed(is_format_1=True)


class PlainText(TextFiles):
    layout = "text"

    def blocks(self) -> Iterator[Chunk]:
        for text in self._texts:
            for block in in_blocks(_pieces(text), lambda piece: 4 * len(piece[1])):
                lines, pieces = zip(*block, strict=True)
                yield Chunk({"text": pieces}, f"{text}, line", lines)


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
    """The label is a column of entity tags, wherever it is. In format 1 it is the last column."""

    layout = "conll"

    def blocks(self) -> Iterator[Chunk]:
        finds_tags = not self.is_format_1
        tags = (finds_tags and tag_column(self._texts[0])) or -1
        for text in self._texts:
            sample = [words for _, words in islice(self._read(text, tags), _SENTENCES_JUDGED)]
            names = _column_names(sample, tags, finds_tags) if sample else {}
            if finds_tags and _has_tags_first(sample):
                names = {"tokens": 1, "label": 0}
            for block in in_blocks(self._read(text, tags), lambda item: 64 * len(item[1])):
                cells = {
                    name: [[word[column] for word in words] for _, words in block]
                    for name, column in names.items()
                }
                yield Chunk(cells, f"{text}, line", [line for line, _ in block])

    def _read(self, text: TextFile, tags: int) -> Iterator[tuple[int, list[list[str]]]]:
        """Without a first line that names the columns."""
        for line, words in _sentences(text):
            is_header = not self.is_format_1 and line == 1 and len(words[0]) >= max(-tags, 2)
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


class FastText(TextFiles):
    """A text on each line, with its labels as words such as `__label__good`."""

    @cached_property
    def _several(self) -> bool:
        return any(
            len(_FASTTEXT_LABEL.findall(line)) > 1 for text in self._texts for line in text.lines()
        )

    def blocks(self) -> Iterator[Chunk]:
        for text in self._texts:
            lines = (item for item in enumerate(text.lines(), 1) if item[1].strip())
            for block in in_blocks(lines, lambda item: len(item[1])):
                labels = [_FASTTEXT_LABEL.findall(line) for _, line in block]
                cells = {
                    "text": [_FASTTEXT_LABEL.sub("", line).strip() for _, line in block],
                    "label": labels if self._several else ["".join(each) for each in labels],
                }
                yield Chunk(cells, f"{text}, line", [number for number, _ in block])


def _first_lines(text: TextFile) -> list[str]:
    """Enough to tell a format by. A line that may be cut short is left out."""
    lines = text.head(_HEAD).splitlines()
    is_cut = len(text.file.head(_HEAD)) == _HEAD
    return lines[:-1] if is_cut and len(lines) > 1 else lines


def looks_like_fasttext(text: TextFile) -> bool:
    lines = [line for line in _first_lines(text) if line.strip()]
    return sum(bool(_FASTTEXT_LABEL.search(line)) for line in lines) > len(lines) * 0.8


def tag_column(text: TextFile) -> int | None:
    """Where a file of one word a line has its entity tags, counted back from the last, -1."""
    lines = _first_lines(text)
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
