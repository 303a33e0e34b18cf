"""fastText's format: a text on each line, with its labels as words such as `__label__good`."""

import re
from collections.abc import Iterator
from functools import cached_property

from jaxtrain.data.source import Source
from jaxtrain.data.sources.column_chunk import ColumnChunk, in_batches
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.plain_text import PlainText, TextFiles, first_lines
from jaxtrain.data.sources.streamed import Outline
from jaxtrain.data.sources.survey import require_rows

_LABEL = re.compile(r"(?<!\S)__label__(\S+?),?(?!\S)(?: ,(?= ))?\s*")


class FastText(TextFiles):
    @cached_property
    def outline(self) -> Outline:
        rows = require_rows(sum(map(len, self.blocks())), self.name)
        return Outline(rows, {"text": "text", "label": "list" if self._several else "text"})

    @cached_property
    def _several(self) -> bool:
        return any(len(_LABEL.findall(line)) > 1 for text in self._texts for line in text.lines())

    def blocks(self) -> Iterator[ColumnChunk]:
        for text in self._texts:
            lines = (item for item in enumerate(text.lines(), 1) if item[1].strip())
            for batch in in_batches(lines, lambda item: len(item[1])):
                labels = [_LABEL.findall(line) for _, line in batch]
                cells = {
                    "text": [_LABEL.sub("", line).strip() for _, line in batch],
                    "label": labels if self._several else ["".join(each) for each in labels],
                }
                yield ColumnChunk(cells, f"{text}, line", [number for number, _ in batch])

    def in_format_1(self) -> Source:
        return PlainText(self.name, self.files, self.options)


def looks_like_fasttext(file: File) -> bool:
    lines = [line for line in first_lines(file) if line.strip()]
    return sum(bool(_LABEL.search(line)) for line in lines) > len(lines) * 0.8
