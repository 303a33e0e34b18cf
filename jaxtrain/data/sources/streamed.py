"""The base of every source: a stream of blocks that can be started again."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jaxtrain.data.source import ColumnKind, Source
from jaxtrain.data.sources.block import Block
from jaxtrain.data.sources.survey import Tally, decimal_marks, require_rows
from jaxtrain.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Outline:
    rows: int
    kinds: Mapping[str, ColumnKind]
    decimals: Mapping[str, str | None]


class StreamedSource(Source):
    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """Every row, from the start."""

    @cached_property
    def outline(self) -> Outline:
        """Takes a pass over the data, unless a subclass knows it without one."""
        rows, tallies = self.survey()
        kinds = {name: tally.kind(name) for name, tally in tallies.items()}
        return Outline(rows, kinds, decimal_marks(tallies, "."))

    def survey(self) -> tuple[int, dict[str, Tally]]:
        rows = 0
        tallies: dict[str, Tally] = defaultdict(Tally)
        for block in self.blocks():
            rows += len(block)
            for name in block.cells:
                tallies[name].add(block, name)
        for tally in tallies.values():  # a JSON key may be absent from whole blocks
            tally.counts["empty"] += rows - tally.counts.total()
        return require_rows(rows, self.name), dict(tallies)

    @property
    def columns(self) -> Mapping[str, ColumnKind]:
        return self.outline.kinds

    def __len__(self) -> int:
        return self.outline.rows

    def chunks(self, columns: Sequence[str]) -> Iterator[Block]:
        for name in columns:
            if name not in self.columns:
                hint = did_you_mean(name, self.columns)
                raise UserError(f"{self.name} has no column {name!r}. {hint}")
        start, decimals = 0, self.outline.decimals
        for block in self.blocks():
            absent = {name: [None] * len(block) for name in columns if name not in block.cells}
            yield replace(block, cells=block.cells | absent, start=start, decimals=decimals)
            start += len(block)

    def locate(self, row: int) -> str:
        # Reading again is slow, but only messages ask, and it keeps memory flat.
        for block in self.blocks():
            if row < len(block):
                return block.locate(row)
            row -= len(block)
        return self.name
