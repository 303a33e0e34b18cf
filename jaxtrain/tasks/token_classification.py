"""A tag for each word, read at the word's first token."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jaxtrain.data.dataset import IGNORE, Dataset, Ragged
from jaxtrain.tasks.classification import Classification
from jaxtrain.tasks.task import Metrics


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, start and end, by the CoNLL rules for BIO, BIOES and BILOU tags.

    A tag with no prefix, such as a part of speech, is an entity of one word.
    """
    current, start = None, 0
    for place, tag in enumerate([*tags, "O"]):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" else ("S", tag)
        if current is not None and (kind != current or prefix in "BSU"):
            yield current, start, place
            current = None
        if tag != "O" and current is None:
            current, start = kind, place
        if current is not None and prefix in "ELSU":
            yield current, start, place + 1
            current = None


@dataclass(frozen=True)
class TokenClassification(Classification):
    """`f1`, `precision` and `recall` count whole entities; the other metrics count words."""

    monitors = ("loss", "accuracy", "macro_f1", "f1", "precision", "recall")

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Metrics:
        targets = dataset.column("targets")
        assert isinstance(targets, Ragged)
        scored = targets.values != IGNORE
        logits, truth = outputs[scored], targets.values[scored]
        names = np.array([str(label) for label in self.labels])
        true_tags, guessed_tags = names[truth].tolist(), names[logits.argmax(axis=-1)].tolist()

        counts: Counter[str] = Counter()
        for start, end in pairwise(np.concatenate([[0], np.cumsum(scored)])[targets.offsets]):
            actual = set(entities(true_tags[start:end]))
            guessed = set(entities(guessed_tags[start:end]))
            counts.update(actual=len(actual), guessed=len(guessed), right=len(actual & guessed))
        return {
            "f1": 2 * counts["right"] / max(counts["actual"] + counts["guessed"], 1),
            "precision": counts["right"] / max(counts["guessed"], 1),
            "recall": counts["right"] / max(counts["actual"], 1),
        } | self._score(logits, truth)
