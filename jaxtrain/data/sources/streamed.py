"""The base of every source: a stream of blocks that can be started again."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from jaxtrain.data.source import ColumnFacts, ColumnKind, Source
from jaxtrain.data.sources.column_chunk import ColumnChunk
from jaxtrain.data.sources.survey import ColumnSurvey, decimal_marks, require_rows
from jaxtrain.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Outline:
    rows: int
    kinds: Mapping[str, ColumnKind]
    decimals: Mapping[str, str | None] = field(default_factory=dict)
    surveys: Mapping[str, ColumnSurvey] = field(default_factory=dict)


class StreamedSource(Source):
    @abstractmethod
    def blocks(self) -> Iterator[ColumnChunk]:
        """Every row, from the start."""

    @cached_property
    def outline(self) -> Outline:
        """Takes a pass over the data, unless a subclass knows it without one."""
        rows, tallies = self.survey()
        kinds = {name: tally.kind(name) for name, tally in tallies.items()}
        return Outline(rows, kinds, self.decimals(tallies, "."), tallies)

    def decimals(
        self, tallies: dict[str, ColumnSurvey], usual: str | None
    ) -> dict[str, str | None]:
        given = self.options.decimal
        return dict.fromkeys(tallies, given) if given else decimal_marks(tallies, usual)

    def about(self, column: str) -> ColumnFacts:
        if (survey := self.outline.surveys.get(column)) is None:
            return ColumnFacts()
        return ColumnFacts(
            decimal=self.outline.decimals[column] if survey.marks else None,
            has_gaps=survey.has_gaps or bool(survey.counts["empty"] + survey.counts["missing"]),
            is_nested=survey.is_nested and self.columns[column] != "array",
            has_leading_zeros=survey.has_leading_zeros,
        )

    def survey(self) -> tuple[int, dict[str, ColumnSurvey]]:
        rows = 0
        tallies: dict[str, ColumnSurvey] = defaultdict(ColumnSurvey)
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

    def chunks(self, columns: Sequence[str]) -> Iterator[ColumnChunk]:
        for name in columns:
            if name not in self.columns:
                hint = did_you_mean(name, self.columns)
                raise UserError(f"{self.name} has no column {name!r}. {hint}")
        start, decimals = 0, self.outline.decimals
        surveys = {} if self.options.decimal else self.outline.surveys
        guessed = {
            name for name, each in surveys.items() if not (each.marks["."] or each.marks[","])
        }
        for block in self.blocks():
            absent = {name: [None] * len(block) for name in columns if name not in block.cells}
            yield replace(
                block, cells=block.cells | absent, start=start, decimals=decimals, guessed=guessed
            )
            start += len(block)

    def places(self, rows: Sequence[int]) -> list[str]:
        # Reading again is slow, but only messages ask, and it keeps memory flat.
        found: list[str] = []
        start = 0
        for block in self.blocks():
            found += [block.locate(row - start) for row in rows if 0 <= row - start < len(block)]
            start += len(block)
            if len(found) == len(rows):
                break
        return found + [self.name] * (len(rows) - len(found))
