"""Rows of texts that are each embedded alone: pairs, triplets, or pairs with a score."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from jaxtrain.config.model import Pooling
from jaxtrain.config.schema import DataConfig
from jaxtrain.data.dataset import ROW, Ragged
from jaxtrain.data.encoders.amounts import NumberFormat
from jaxtrain.data.encoders.base import Columns, Fitted, Tally, find_column, texts
from jaxtrain.data.encoders.columns import (
    PAIRS,
    all_named,
    as_names,
    first_group,
    first_named,
    free_text,
    given_y,
    named_text,
    not_ids,
    of_kind,
)
from jaxtrain.data.encoders.labels import holds_lists, meaning
from jaxtrain.data.encoders.subwords import Subwords, TokenInput
from jaxtrain.data.encoders.text import note_blanks
from jaxtrain.data.sources.base import Chunk, Source, column_key
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError, listing

EMPTY_TEXT, NO_SCORE = "a text is empty", "there is no score"
_ANCHORS = ["anchor", "query", "question"]
_POSITIVES = ["positive", "pos", "passage", "document"]
_ROLES = (_ANCHORS, [a for a, _ in PAIRS]), (_POSITIVES, ["answer", *(b for _, b in PAIRS)])
"""For a row's first text and its second: the names that say so, and those that may."""
_COSINES = 0.0, 1.0
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?_?\d*")
_SCORES = ["score", "similarity", "similarity_score", "relatedness_score", "is_duplicate"]
_LABELS = ["label", "labels"]


class SentenceSettings(Fitted):
    """How a model makes one vector of a text."""

    pooling: Pooling
    width: int
    normalize: bool = False
    max_length: Annotated[int, Field(ge=2)] | None = None
    lower_case: bool = False
    prompts: dict[str, str] = Field(default_factory=dict)
    default_prompt: str | None = None
    """The name of the one that goes before every text."""
    pools_prompt: bool = True
    similarity: str = "cosine"
    pad_token: str | None = None
    """For other libraries, if the tokenizer has none."""

    @property
    def prompt(self) -> str:
        return self.prompts[self.default_prompt] if self.default_prompt else ""

    def warnings(self) -> Iterator[str]:
        for name, text in self.prompts.items():
            if text not in ("", self.prompt):
                yield (
                    f"The model has a prompt named {name!r}, which is not its default, and so is "
                    f"not added. To use it, start those texts with {text[:200]!r}."
                )
        if self.similarity != "cosine" and not self.normalize:
            yield (
                f"The model was made to compare vectors by {self.similarity!r}. Training, the "
                "metrics and the saved model use the cosine."
            )


def side(number: int) -> str:
    """The stream of each row's first text, its second, and so on."""
    return ("first", "second", "third")[number] if number < 3 else f"text_{number + 1}"


class EmbeddingInput(TokenInput):
    """A stream for each of `columns`. Scores are the `targets`, in the file's own units.

    Another file need not be of the same form, so a run on triplets can be judged on scored pairs.
    """

    kind: Literal["embedding"] = "embedding"
    settings: SentenceSettings
    score: str | None = None
    score_range: tuple[float, float] | None = None
    """The scores that stand for cosines of 0 and 1."""
    score_format: NumberFormat = NumberFormat()
    unused: list[str] = Field(default_factory=list)
    """Train's other columns. Whatever their names, they are no other file's score."""
    are_named: bool = False
    """Whether the user chose the texts. Other negatives then only stand in for missing ones."""

    @classmethod
    def of(cls, data: DataConfig, source: Source, named: list[str]) -> "EmbeddingInput":
        """It knows its columns and their scores, but has no tokenizer yet."""
        target = given_y(source, "number") if data.target is None else data.target
        scores = [find_column(source, name, "data.target") for name in as_names(target)]
        if len(scores) > 1 or set(scores) & {*named, *free_text(source, scores)}:
            raise UserError(
                "For embedding, data.target names one column of scores. Name the texts in "
                "data.inputs, such as [query, answer]."
            )
        others = [name for name in source.columns if name not in scores]
        columns = named or _text_columns(source, others)
        score = scores[0] if scores else None
        if target is None and len(columns) > 1:
            is_sure = bool(named) or column_key(columns[1]) in _POSITIVES[:2]
            score = _likely_score(source, [c for c in others if c not in columns], is_sure)
        if score and len(columns) > 2:
            raise UserError(
                f"{source.name}: the score {score!r} needs a pair, and there are {len(columns)} "
                "texts. Name two in data.inputs, or set data.target: [] to leave the score out."
            )
        unused = [name for name in source.columns if name not in (*columns, score)]
        blank = {"tokens": Subwords(size=0), "settings": SentenceSettings(pooling="mean", width=0)}
        inputs = cls(columns=columns, shape=(0,), score=score, unused=unused, **blank)
        inputs.are_named = bool(named)
        if score:
            inputs.score_format = NumberFormat.of_column(source, score)
            inputs.score_range = score_range(_numbers(source, score, inputs.score_format, columns))
        return inputs

    @property
    def outputs(self) -> int:
        return self.settings.width

    def warnings(self) -> Iterator[str]:
        return self.settings.warnings()

    def column_types(self) -> dict[str, str]:
        if self.score and self.score_range:
            scale = "score, where {:g} to {:g} is a cosine of 0 to 1".format(*self.score_range)
            return super().column_types() | {self.score: scale}
        roles = ["anchor", "positive", *["negative"] * len(self.columns)]
        return dict(zip(self.columns, roles, strict=False))

    def read_from(self, columns: list[str]) -> None:
        self.columns, self.are_named = columns, True

    def find_columns(self, source: Source) -> list[str]:
        """Those of the texts, and then the score's if there is one."""
        score = self._score_in(source)
        columns = self._texts_in(source)
        columns = columns or _text_columns(source, [c for c in source.columns if c != score])
        if listed := [name for name in columns if holds_lists(source, name)]:
            raise UserError(
                f"{source.name}: {listed[0]!r} holds lists, and an embedding is of one text. Give "
                "each positive a row of its own, and each negative a column."
            )
        return [*columns, score] if score else columns

    def other_columns(self, source: Source) -> list[str]:
        found, score = self.find_columns(source), self._score_in(source)
        chosen = [name for name in found if name != score]
        return [] if chosen == [*map(source.find, self.columns)] else found

    def scored_tokens(self, examples: Columns) -> Iterator[tuple[str, Ragged, Ragged]]:
        for name in map(side, range(len(self.columns))):
            if isinstance(ids := examples.get(name), Ragged):
                yield name, ids, Ragged(0 * ids.values, ids.offsets)

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """A row's first two texts, which is all that a prediction reads."""
        columns = [name for name in columns if name != self._score_in(rows.source)]
        return self._streams(rows, columns[:2], tally)

    def encode_scored(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        columns, scores = self._texts_and_scores(rows, columns)
        kept = _has_texts(rows, columns)
        tally.note("dropped", EMPTY_TEXT, rows, ~kept)
        encoded = self._streams(rows, columns, tally) | {ROW: rows.start + np.arange(len(rows))}
        if scores is not None:
            tally.note("dropped", NO_SCORE, rows, kept & ~np.isfinite(scores))
            kept &= np.isfinite(scores)
            encoded["targets"] = scores.astype(np.float32)
        return {name: column[np.flatnonzero(kept)] for name, column in encoded.items()}

    def count_examples(self, source: Source) -> int:
        """As `encode_scored` would give, but with no tokenizer."""
        columns, count = self.find_columns(source), 0
        for rows in read(source, columns):
            names, scores = self._texts_and_scores(rows, columns)
            count += int(np.sum(_has_texts(rows, names) & (scores is None or np.isfinite(scores))))
        return count

    def range_of(self, scores: np.ndarray, source: Source | None) -> tuple[float, float]:
        """Train's, unless another column is plainly on another scale, as 0 or 1 is to 0 to 5."""
        own, trains = score_range(scores), self.score_range
        if trains is None or source is None:
            return trains or own
        is_same = self._score_in(source) in (source.find(self.score or ""), *source.targets)
        return trains if is_same or (own == _COSINES) == (trains == _COSINES) else own

    def _texts_in(self, source: Source) -> list[str]:
        """A text's place is its role, so a missing name must not move the others up."""
        found = [source.find(name) for name in self.columns]
        if not any(found):
            return []
        score = self._score_in(source)
        spare = not_ids(of_kind(source, source.columns, "text"))
        spare = [name for name in spare if name not in (*found, *self.unused, score)]
        negatives = [name for name in spare if _NEGATIVE.fullmatch(column_key(name))]
        spare = [name for name in spare if name not in negatives]
        for place, (plain, possible) in enumerate(_ROLES[: len(found)]):
            # Beside other texts, `answer` or `sentence2` may belong with one of those.
            usual = [*plain, *possible] if len(spare) == 1 else plain
            if found[place] is None:
                named = (name for name in all_named(source, usual) if name in spare)
                found[place] = next((n for n in named if not holds_lists(source, n)), None)
                spare = [name for name in spare if name != found[place]]
        columns = [*filter(None, found)]
        is_lone = len(columns) == 1 and (any(found[:2]) or not spare)
        if None in found[:2] and not is_lone:
            find_column(source, self.columns[found.index(None)], "data.inputs")  # It refuses.
        is_whole = len(columns) == 1 or score or (self.are_named and None not in found[2:])
        return columns if is_whole else columns + negatives

    def _score_in(self, source: Source) -> str | None:
        usual = [name for name in _SCORES if name not in map(column_key, self.unused)]
        names = [self.score, *usual] if self.score else usual
        return given_y(source, "number") or first_named(source, names)

    def _texts_and_scores(
        self, rows: Chunk, columns: list[str]
    ) -> tuple[list[str], np.ndarray | None]:
        source, score = rows.source, self._score_in(rows.source)
        columns = [name for name in columns if name != score]
        if len(columns) < 2 or (score and len(columns) > 2):
            raise UserError(
                "To train or score embeddings, a row needs a pair, a triplet, or a pair and a "
                f"score. {source.name} gives {', '.join(filter(None, [*columns, score]))}. Name "
                "the texts in data.inputs, and give them those names in every file."
            )
        if score:
            own = score == source.find(self.score or "")
            return columns, (self.score_format if own else NumberFormat()).read(rows, score)
        if self.score:
            raise UserError(
                f"{source.name} has no column {self.score!r} (data.target), so it cannot be "
                "scored. Add the scores, or use `jaxtrain predict`."
            )
        if (label := first_named(source, _LABELS)) and label not in (*self.unused, *columns):
            raise UserError(
                f"{source.name} has a column {label!r}, which the training data lacks. Rename it "
                "to `score` if it says how alike the texts are; or remove it."
            )
        return columns, None

    def _streams(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        note_blanks(rows, columns, tally)
        streams: Columns = {}
        prompt, is_cut = self.settings.prompt, np.zeros(len(rows), bool)
        for number, column in enumerate(columns):
            given = [prompt + text for text in texts(rows, column)]
            whole = self.tokens.bare([t.lower() if self.settings.lower_case else t for t in given])
            is_cut |= [len(ids) > self.room for ids in whole]
            streams[side(number)] = Ragged.of([self.fitted(ids) for ids in whole])
        tally.truncated(rows, is_cut)
        return streams


def score_range(scores: np.ndarray) -> tuple[float, float]:
    """Scores that could be cosines are taken as such. Any others are stretched from 0 to 1."""
    low, high = float(scores.min()), float(scores.max())
    return _COSINES if -1 <= low <= high <= 1 or low == high else (low, high)


def is_for_embedding(source: Source) -> bool:
    """Whether the names of the columns leave no doubt. A pair with a label could be classified."""
    columns = _retrieval_columns(source) or named_text(source, list(source.columns))
    if len(columns) < 2 or first_named(source, ["answer", "answers"]) not in (None, *columns):
        return False
    is_named = column_key(columns[0]) == "anchor" or column_key(columns[1]) in _POSITIVES[:2]
    rest = not_ids(name for name in source.columns if name not in columns)
    return not rest or (is_named and not first_named(source, [*_LABELS, *_SCORES]))


def _retrieval_columns(source: Source) -> list[str]:
    """An anchor, its positive and any negatives, if their names say so."""
    anchor, positive = first_named(source, _ANCHORS), first_named(source, _POSITIVES)
    negatives = [name for name in source.columns if _NEGATIVE.fullmatch(column_key(name))]
    if negatives:
        positive = positive or source.find("answer")
    found = [anchor, positive, *negatives] if anchor and positive else []
    return found if of_kind(source, found, "text", "list") == found else []


def _text_columns(source: Source, candidates: list[str]) -> list[str]:
    if source.layout not in ("table", "arrays"):
        raise UserError(
            f"{source.name} is not a table. For embedding, give a CSV, JSON Lines or Parquet file "
            "with a column for each text."
        )
    if named := _retrieval_columns(source) or first_group(source, PAIRS, among=source.columns):
        return named
    others = not_ids(of_kind(source, candidates, "text"))
    others = [c for c in others if column_key(c) not in (*_LABELS, *_SCORES)]
    # Three or more could be a triplet, or a pair and something else.
    found = others if len(others) < 3 else named_text(source, others)
    if not found:
        held = f"the text columns {', '.join(others)}" if others else "no column of texts"
        raise UserError(
            f"{source.name} has {held}. Name those to embed in data.inputs: an anchor, its "
            "positive and any negatives."
        )
    return sorted(found, key=lambda name: name not in named_text(source, found))


def _likely_score(source: Source, others: list[str], are_texts_named: bool) -> str | None:
    """Using dissimilar pairs as positives would ruin a model, so unclear data is refused."""
    if named := next((c for c in map(source.find, _SCORES) if c in others), None):
        return named
    label = next((c for c in map(source.find, _LABELS) if c in others), None)
    if label and (names := source.about(label).names):  # GLUE's 0 may be `entailment`.
        raise UserError(
            f"{source.name}: {label!r} numbers the classes {listing([*names])} from 0. If a higher "
            f"number means more alike, set data.target: [{label}]. If not, renumber them so."
        )
    if label and source.columns[label] == "number":
        values = _numbers(source, label, NumberFormat())
        if np.isin(values, (0, 1)).all() or (values % 1).any():
            return label
    numbers = not_ids(of_kind(source, others, "number"))
    verdicts = (name for name in of_kind(source, others, "text") if _is_verdict(source, name))
    label = label or next(verdicts, None)
    if doubtful := label or (numbers and not are_texts_named and numbers[0]):
        fix = "If a higher number means more alike,"
        if source.columns[doubtful] != "number":
            fix = "If so, write it as numbers that are higher for more alike, and"
        raise UserError(
            f"{source.name}: {doubtful!r} may say how alike the texts are. {fix} set data.target: "
            f"[{doubtful}]. If every row's texts belong together, write `target: []` under data."
        )
    return None


def _is_verdict(source: Source, column: str) -> bool:
    texts = {text.strip().lower() for text in next(read(source, [column], 200)).texts(column)}
    meanings = {*map(meaning, texts - {""})}
    return column_key(column) == "gold_label" or meanings in ({0, 1}, {"yes", "no"})


def _has_texts(rows: Chunk, columns: Sequence[str]) -> np.ndarray:
    filled = [[bool(text.strip()) for text in texts(rows, name)] for name in columns]
    return np.all([[True] * len(rows), *filled], axis=0)


def _numbers(
    source: Source, column: str, format: NumberFormat, beside: Sequence[str] = ()
) -> np.ndarray:
    """Those of rows that have all these texts. A row of totals, say, has not."""
    parts = read(source, [column, *beside])
    values = np.concatenate([format.read(rows, column)[_has_texts(rows, beside)] for rows in parts])
    if not np.isfinite(values).any():
        raise UserError(
            f"{source.name}: no row has both its texts and a number in {column!r}. "
            "Check data.inputs and data.target."
        )
    return values[np.isfinite(values)]
