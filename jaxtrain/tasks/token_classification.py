"""A tag for each word, read at the word's first token."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config
from jaxtrain.data.dataset import IGNORE, Dataset
from jaxtrain.data.encoders.base import InputEncoder, TargetEncoder
from jaxtrain.data.encoders.columns import (
    TAG_NAMES,
    WORD_NAMES,
    all_named,
    named_inputs,
    of_kind,
    text_columns,
)
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.fit import InputChoice, at_most, fit_subwords, max_length
from jaxtrain.data.encoders.fit_labels import Labelled, fit_tags, match_tags, output_names
from jaxtrain.data.encoders.labels import check_tag_counts, holds_lists, lists
from jaxtrain.data.encoders.text import SentenceInput
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.word_rows import in_sentences
from jaxtrain.data.splits import read
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.tasks.classification import Classification, Verdicts
from jaxtrain.tasks.metrics import HIGH, Metric, Scores
from jaxtrain.tasks.task import OnBatch

logger = logging.getLogger(__name__)


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, start and end, by the CoNLL rules for BIO, BIOES and BILOU tags.

    A tag with no prefix, such as a part of speech, is an entity of one word.
    """
    current, start = None, 0
    for index, tag in enumerate([*tags, "O"]):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" else ("S", tag)
        if current is not None and (kind != current or prefix in "BSU"):
            yield current, start, index
            current = None
        if tag != "O" and current is None:
            current, start = kind, index
        if current is not None and prefix in "ELSU":
            yield current, start, index + 1
            current = None


class TokenClassification(Classification):
    """`f1`, `precision` and `recall` count whole entities; the other metrics count words."""

    head = "token_classification"
    target_names: ClassVar = [*TAG_NAMES, "tag"]
    outputs_at = "each"
    shows_mistakes = averages = False
    metrics: ClassVar = Classification.metrics | {"f1": HIGH, "precision": HIGH, "recall": HIGH}
    on_request: ClassVar = {}

    @classmethod
    def open(cls, data: Any, options: ReadOptions, key: str) -> Source:
        return in_sentences(super().open(data, options, key))

    @classmethod
    def fit_labels(
        cls, config: Config, needs: ModelNeeds, source: Source, columns: list[str]
    ) -> TargetEncoder:
        return fit_tags(config.data, needs, source, columns[0])

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        train = choice.train
        columns = _word_columns(config, train, choice.named, choice.candidates)
        length, tokens = max_length(config, needs), fit_subwords(config, needs, train, columns)
        literals = needs.format_version > 1 and holds_lists(train, columns[0])
        first = lists(next(read(train, columns, 200)), columns[0], literals)
        if len(first) > 20 and max(map(len, first)) == 1:
            logger.warning(
                "%s: each row is one word, and is read without its sentence. Keep a sentence's "
                "rows together and in order, with the columns `word` and `sentence_id`.",
                train.name,
            )
        return SentenceInput(columns=columns, shape=(length,), tokens=tokens, literals=literals)

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        others = [name for name in train.columns if name not in targets]
        columns = _word_columns(config, train, named_inputs(config, train, targets), others)
        literals = holds_lists(train, columns[0])
        for rows in read(train, columns + targets):
            tags = lists(rows, targets[0], True, config.data.label_separator)
            check_tag_counts(
                rows, [len(words) for words in lists(rows, columns[0], literals)], tags
            )
        return columns

    @classmethod
    def target_as_is(
        cls, config: Config, needs: ModelNeeds, head: TrainedHead, scored: Labelled | None
    ) -> TargetEncoder:
        return match_tags(config.data, output_names(head.labels, config.data), scored)

    @classmethod
    def problem_type(cls, encoder: Encoder) -> None:
        return None

    def list_metrics(self, trace: Callable[[OnBatch], Any]) -> Mapping[str, Metric]:
        return self.metrics if self._has_names else Classification.metrics

    @property
    def _has_names(self) -> bool:
        """Numbers do not say which tag is `O`. A run of format 1 may be following that F1."""
        is_followed = (
            self.encoder.format_version == 1
            and self.config.training.monitor not in Classification.metrics
        )
        return isinstance(self.labels[0], str) or is_followed

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        starts, rows = dataset.ragged("inputs+word_starts"), dataset.source_rows()
        rows = np.unique(rows, return_inverse=True)[1]
        tags: list[list[Any]] = [[] for _ in range(rows[-1] + 1)]
        is_first = starts.values == 1
        guesses = run(self.outputs)[is_first].argmax(axis=-1)
        for row, guess in zip(np.repeat(rows, starts.lengths())[is_first], guesses, strict=True):
            tags[row].append(self.labels[guess])
        return Predictions(tags)

    def score(self, outputs: Verdicts, dataset: Dataset) -> Scores:
        targets, scored = dataset.ragged("targets"), outputs.truth != IGNORE
        words = Verdicts(*(part[scored] for part in outputs))
        if not self._has_names:
            return super().score(words, dataset)
        names = np.array([str(label) for label in self.labels])
        true_tags, guessed_tags = names[words.truth].tolist(), names[words.guesses].tolist()

        # A long sentence is several examples, and an entity may lie across two of them.
        sentences = targets.offsets[[*dataset.row_starts(), -1]]
        counts: Counter[str] = Counter()
        for start, end in pairwise(np.concatenate([[0], np.cumsum(scored)])[sentences]):
            actual = set(entities(true_tags[start:end]))
            guessed = set(entities(guessed_tags[start:end]))
            counts.update(actual=len(actual), guessed=len(guessed), right=len(actual & guessed))
        return {
            "f1": 2 * counts["right"] / max(counts["actual"] + counts["guessed"], 1),
            "precision": counts["right"] / max(counts["guessed"], 1),
            "recall": counts["right"] / max(counts["actual"], 1),
        } | super().score(words, dataset)


def _word_columns(config: Config, train: Source, named: list[str], others: list[str]) -> list[str]:
    listed = of_kind(train, [*all_named(train, WORD_NAMES), *others], "list")
    found = [*all_named(train, WORD_NAMES[:2]), *listed][:1]
    return at_most(1, named, config) or found or text_columns(train, others, 1)
