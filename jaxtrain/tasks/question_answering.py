"""Extractive question answering: the answer is a span of the context, or there is none.

A long context becomes several overlapping windows, each an example. One that lacks the answer
points at its first token.
"""

import logging
import re
import string
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import log_softmax

from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config
from jaxtrain.data.dataset import IGNORE, ROW, Dataset, Ragged
from jaxtrain.data.encoders.base import Columns, InputEncoder, Tally, find_column, texts
from jaxtrain.data.encoders.columns import all_named, first_named, given_y
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.fit import InputChoice, fit_subwords, max_length
from jaxtrain.data.encoders.subwords import Subwords, TokenInput
from jaxtrain.data.encoders.words import spaced
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.sources.cells import as_text, parse_literal
from jaxtrain.data.sources.in_memory import ColumnSource
from jaxtrain.data.splits import Subset, read
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.tasks.metrics import HIGH, RUNNING_LOW, Averages, Scores, average
from jaxtrain.tasks.task import OnBatch, Task

logger = logging.getLogger(__name__)

LONGEST_ANSWER = 30
"""In tokens, as in BERT's own evaluation."""
_SHORTEST_WINDOW, _MOST_OVERLAP = 16, 128
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answer(NamedTuple):
    text: str
    start: int


class SquadSource(ColumnSource):
    """SQuAD's articles, paragraphs and questions, as a row for each question."""

    def __init__(self, articles: Source) -> None:
        nested = (
            each for rows in read(articles, ["paragraphs"]) for each in rows.values("paragraphs")
        )
        try:
            rows = [
                (str(asked.get("id", "")), asked["question"], part["context"], asked.get("answers"))
                for paragraphs in nested
                for part in paragraphs
                for asked in part["qas"]
            ]
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(
                f"{articles.name} is not in SQuAD's form ({error!r}). Each paragraph needs a "
                "`context` and `qas`, and each of those a `question`."
            ) from None
        names = "id", "question", "context", "answers"
        columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
        if all(answers is None for answers in columns["answers"]):
            del columns["answers"]
        super().__init__(articles.name, columns)
        self.paths, self.fingerprint = articles.paths, articles.fingerprint
        self._articles = articles

    def followed_options(self) -> set[str]:
        return self._articles.followed_options()

    def locate(self, row: int) -> str:
        return f"{self.name}, question {self._columns['id'][row] or row + 1}"


class QuestionInput(TokenInput):
    """Windows of a question and part of its context. `columns` names those two."""

    kind: Literal["question"] = "question"
    reads_nested: ClassVar[bool] = True
    answers: str
    token_types: bool
    may_abstain: bool = False
    """Whether train had questions with no answer. If not, every question gets one."""

    @property
    def outputs(self) -> int:
        return 2

    @property
    def answer_columns(self) -> list[str]:
        return [self.answers]

    def column_types(self) -> dict[str, str]:
        return dict(
            zip([*self.columns, self.answers], ("question", "context", "answers"), strict=True)
        )

    @property
    def rows_at_once(self) -> int:
        return 128

    @property
    def overlap(self) -> int:
        return min(self.shape[0] // 3, _MOST_OVERLAP)

    def find_columns(self, source: Source) -> list[str]:
        """Those of the answers follow, if there are any. JSON spreads an object over several."""
        name = self.answers
        spread = f"{name}.text", f"{name}.answer_start"
        names = spread if source.find(spread[0]) else (name, "answer_start")
        found = all_named(source, names) if source.find(names[0]) else []
        return super().find_columns(source) + found

    def read_answers(self, rows: Chunk, columns: list[str]) -> list[list[Answer]]:
        """Each question's accepted answers."""
        if len(columns) == 2:
            raise UserError(
                f"{rows.source.name} has no column {self.answers!r} (data.target), so it cannot be "
                "scored. Name the column of answers, or use `jaxtrain predict`."
            )
        starts = rows.values(columns[3]) if len(columns) > 3 else [None] * len(rows)
        cells = zip(texts(rows, columns[1]), rows.values(columns[2]), starts, strict=True)
        found = []
        for index, row in enumerate(cells):
            try:
                found.append(list(_answers(*row)))
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(
                    f"{rows.locate(index)}: cannot use its answer ({error}). Give words of the "
                    "context, or objects with `text` and `answer_start`; or nothing, for no answer."
                ) from None
        return found

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """`inputs+starts` and `inputs+ends` place each token in the context; others have -1."""
        windows: list[Any] = []
        origins: list[int] = []
        for row, first in enumerate(self._tokenise(rows, columns, tally), rows.start):
            windows += [first, *first.overflowing]
            origins += [row] * (len(windows) - len(origins))
        in_context = [np.array(window.sequence_ids) == 1 for window in windows]
        offsets = [
            np.where(inside[:, None], window.offsets, -1)
            for inside, window in zip(in_context, windows, strict=True)
        ]
        encoded: Columns = {
            "inputs": Ragged.of([window.ids for window in windows]),
            "inputs+starts": Ragged.of([each[:, 0] for each in offsets]),
            "inputs+ends": Ragged.of([each[:, 1] for each in offsets]),
            ROW: np.array(origins, np.int64),
        }
        if self.token_types:
            encoded["inputs+types"] = Ragged.of([window.type_ids for window in windows])
        return encoded

    def encode_scored(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """A window's one target is at the answer's first token: how many more tokens it has."""
        answers, encoded = self.read_answers(rows, columns), self.encode(rows, columns, tally)
        windows, targets = Dataset.of(encoded), []
        starts, ends = windows.ragged("inputs+starts"), windows.ragged("inputs+ends")
        for index, row in enumerate(windows.source_rows() - rows.start):
            first, last = _token_span(starts.row(index), ends.row(index), answers[row])
            targets.append(np.full(len(starts.row(index)), IGNORE))
            targets[-1][first] = last - first
        return encoded | {"targets": Ragged.of(targets)}

    def scored_tokens(self, examples: Columns) -> Iterator[tuple[str, Ragged, Ragged]]:
        """The whole answer, or the first token of a window that lacks it."""
        ids, targets = examples["inputs"], examples["targets"]
        assert isinstance(ids, Ragged) and isinstance(targets, Ragged)
        marks = np.zeros(len(ids.values), bool)
        for first in np.flatnonzero(targets.values != IGNORE):
            marks[first : first + targets.values[first] + 1] = True
        yield "inputs", ids, Ragged(marks, ids.offsets)

    def _tokenise(self, rows: Chunk, columns: list[str], tally: Tally) -> list[Any]:
        backend, length = self.tokens.backend, self.shape[0]
        questions, most = [text.strip() for text in texts(rows, columns[0])], length // 4
        alone = backend.encode_batch(questions, add_special_tokens=False)
        tally.truncated(rows, (len(question) > most for question in alone))
        questions = [
            text[: question.offsets[most - 1][1]] if len(question) > most else text
            for text, question in zip(questions, alone, strict=True)
        ]
        side, overlap = self.tokens.truncation_side, self.overlap
        backend.enable_truncation(length, stride=overlap, strategy="only_second", direction=side)
        try:
            return backend.encode_batch(list(zip(questions, texts(rows, columns[1]), strict=True)))
        finally:
            backend.no_truncation()


class QuestionAnswering(Task):
    head = "question_answering"
    target_names: ClassVar = []
    outputs_at = "each"
    predicts_from_outputs = True
    takes_weights = False
    metrics: ClassVar = {"loss": RUNNING_LOW, "exact_match": HIGH, "f1": HIGH}

    @classmethod
    def open(cls, data: Any, options: ReadOptions, key: str) -> Source:
        source = super().open(data, options, key)
        return SquadSource(source) if "paragraphs" in source.columns else source

    @classmethod
    def fit_unscored(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> QuestionInput:
        train, length = choice.train, max_length(config, needs)
        if length < _SHORTEST_WINDOW:
            raise UserError(
                f"data.max_length leaves no room. Set it to {_SHORTEST_WINDOW} or more."
            )
        inputs = _unfitted(config, train, choice.named)
        inputs.shape, inputs.token_types = (length,), needs.token_types
        inputs.tokens = fit_subwords(config, needs, train, inputs.columns)
        return inputs

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        train, inputs = choice.train, cls.fit_unscored(config, needs, choice)
        unanswered = sum(not accepted for _, accepted in _questions(inputs, train))
        if unanswered:
            message = "%d of %d questions have no answer, so the model may give none too."
            logger.info(message, unanswered, len(train))
        inputs.may_abstain = unanswered > 0
        return inputs

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        inputs = _unfitted(config, train, super().read_through(config, train, targets))
        deque(_questions(inputs, train), maxlen=0)
        return inputs.find_columns(train)

    def outputs_per_example(self, dataset: Dataset) -> float:
        return dataset.lengths().mean()

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        assert batch.targets is not None
        logits, segments = self.outputs(model, batch), batch.first.segments
        # A row holds several windows, and each has a softmax of its own.
        together = segments[:, :, None] == segments[:, None, :]
        starts, ends = (
            each - jax.nn.logsumexp(jnp.where(together, each[:, None], -jnp.inf), axis=-1)
            for each in (logits[..., 0], logits[..., 1])
        )
        last = jnp.arange(segments.shape[1]) + batch.targets
        loss = average(-(starts + jnp.take_along_axis(ends, last, axis=1)) / 2, batch.weights)
        return loss.total, {"loss": loss}

    @cached_property
    def _held_out(self) -> dict[Source | None, dict[int, tuple[str, list[Answer]]]]:
        """What `read_ahead` has kept of each source."""
        return {}

    def read_ahead(self, held_out: Dataset) -> None:
        self._held_out[held_out.source] = self._asked(held_out)

    def _asked(self, dataset: Dataset) -> dict[int, tuple[str, list[Answer]]]:
        """By row, its context and accepted answers."""
        assert dataset.source is not None and isinstance(self.encoder.inputs, QuestionInput)
        rows = np.unique(dataset.source_rows())
        asked = _questions(self.encoder.inputs, Subset(dataset.source, rows))
        return dict(zip(rows.tolist(), asked, strict=True))

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Scores:
        targets, losses = dataset.ragged("targets"), []
        for index, logits in enumerate(np.split(outputs, targets.offsets[1:-1])):
            first, likelihoods = targets.row(index).argmax(), log_softmax(logits, axis=0)
            losses.append(likelihoods[first, 0] + likelihoods[first + targets.row(index)[first], 1])
        spans, figures = self._best_spans(outputs, dataset), []
        asked = self._held_out.get(dataset.source) or self._asked(dataset)
        for row, (span, _) in spans.items():
            context, accepted = asked[row]
            each = [_agreement(context[span], text) for text, _ in accepted or [Answer("", 0)]]
            figures.append(np.max(each, axis=0))
        exact, f1 = np.mean(figures, axis=0).tolist()
        loss = -float(np.mean(losses, dtype=np.float64)) / 2
        return {"examples": len(spans), "loss": loss, "exact_match": exact, "f1": f1}

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        assert dataset.source is not None
        asked = Subset(dataset.source, np.unique(dataset.source_rows()))
        if kept := self._held_out.get(dataset.source):
            contexts = (kept[row][0] for row in asked.rows.tolist())
        else:
            column = self.encoder.inputs.find_columns(dataset.source)[1]
            contexts = (text for rows in read(asked, [column]) for text in texts(rows, column))
        spans, scores = zip(*self._best_spans(run(self.outputs), dataset).values(), strict=True)
        # Some tokenizers count the space before a word as part of it.
        answers = [context[span].strip() for context, span in zip(contexts, spans, strict=True)]
        return Predictions(answers, extras={"score": np.array(scores)})

    def _best_spans(self, outputs: np.ndarray, dataset: Dataset) -> dict[int, tuple[slice, float]]:
        """For each question's row, its answer's characters, and their chance in their window."""
        assert isinstance(self.encoder.inputs, QuestionInput)
        starts, ends = dataset.ragged("inputs+starts"), dataset.ragged("inputs+ends")
        spans: dict[int, list[tuple[float, slice, float]]] = {}
        blanks: dict[int, list[tuple[float, slice, float]]] = {}
        for index, row in enumerate(dataset.source_rows().tolist()):
            logits = outputs[starts.offsets[index] : starts.offsets[index + 1]].astype(np.float64)
            chances, inside = np.exp(log_softmax(logits, axis=0)), starts.row(index) >= 0
            opening, closing = np.where(inside[:, None], logits, -np.inf).T
            following = np.pad(closing, (0, LONGEST_ANSWER - 1), constant_values=-np.inf)
            sums = opening[:, None] + sliding_window_view(following, LONGEST_ANSWER)
            first, more = np.unravel_index(np.nan_to_num(sums, nan=-np.inf).argmax(), sums.shape)
            characters = slice(starts.row(index)[first], ends.row(index)[first + more])
            chance = chances[first, 0] * chances[first + more, 1]
            spans.setdefault(row, []).append((sums[first, more], characters, chance))
            blanks.setdefault(row, []).append((logits[0].sum(), slice(0), chances[0].prod()))
        best = {}
        for row, found in spans.items():
            # Most windows lack the answer, so "none" is scored by its lowest-scoring window.
            span, blank = max(found, key=itemgetter(0)), min(blanks[row], key=itemgetter(0))
            abstains = self.encoder.inputs.may_abstain and blank[0] > span[0]
            best[row] = (blank if abstains else span)[1:]
        return best


def answer_column(source: Source) -> str | None:
    if source.find("answers.text") and not source.find("answer"):
        return "answers"
    beside_start = ["text"] if source.find("answer_start") else []
    return first_named(source, ["answer", "answers", "answer_text", *beside_start])


def _unfitted(config: Config, train: Source, named: list[str]) -> QuestionInput:
    """It knows its columns, but has no tokenizer yet."""
    columns = named or [find_column(train, c, "data.inputs") for c in ("question", "context")]
    answers = config.data.target or given_y(train) or answer_column(train) or "answers"
    if len(columns) != 2 or not isinstance(answers, str):
        raise UserError(
            "question_answering reads data.inputs: [QUESTION, CONTEXT] and one data.target."
        )
    return QuestionInput(
        columns=columns, shape=(0,), tokens=Subwords(size=0), answers=answers, token_types=False
    )


def _questions(inputs: QuestionInput, source: Source) -> Iterator[tuple[str, list[Answer]]]:
    """Each row's context and accepted answers."""
    columns = inputs.find_columns(source)
    for rows in read(source, columns):
        yield from zip(texts(rows, columns[1]), inputs.read_answers(rows, columns), strict=True)


def _answers(context: str, cell: Any, starts: Any) -> Iterator[Answer]:
    """From a text, an object with `text` and `answer_start`, or lists of either."""
    if isinstance(cell, str) and cell.strip() not in context:  # A CSV file spells those.
        cell = cell if (parsed := parse_literal(cell)) is None else parsed
    if isinstance(starts, str) and isinstance(cell, list):
        starts = parse_literal(starts)
    if isinstance(cell, dict):
        yield from _answers(context, cell["text"], cell.get("answer_start"))
    elif isinstance(cell, list | tuple | np.ndarray):
        for index, each in enumerate(cell):
            yield from _answers(context, each, None if starts is None else starts[index])
    elif text := as_text(cell).strip():
        found = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
        if not found:
            raise ValueError(f"{text[:60]!r} is not in the context")
        # Offsets are often out by a few characters, after a change of line ends or spaces.
        near = float(as_text(starts) or 0)
        yield Answer(text, min(found, key=lambda start: abs(start - near)))


def _token_span(starts: np.ndarray, ends: np.ndarray, answers: list[Answer]) -> tuple[int, int]:
    """The first and last token of the first answer, or (0, 0) unless the window has all of it."""
    if answers and (starts >= 0).any():
        start, end = answers[0].start, answers[0].start + len(answers[0].text)
        touched = np.flatnonzero((starts >= 0) & (ends > start) & (starts < end))
        if len(touched) and starts[starts >= 0][0] <= start and end <= ends.max():
            return touched[0], touched[-1]
    return 0, 0


def _agreement(guess: str, answer: str) -> tuple[float, float]:
    """SQuAD's exact match and F1, over words without case, punctuation or English articles."""
    bare = (spaced(text).lower().translate(_NO_PUNCTUATION) for text in (guess, answer))
    ours, theirs = (re.sub(r"\b(?:an?|the)\b", " ", text).split() for text in bare)
    shared = (Counter(ours) & Counter(theirs)).total()
    return ours == theirs, 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1
