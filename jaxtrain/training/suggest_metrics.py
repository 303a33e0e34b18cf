"""What `init` says about the metrics that suit a target."""

import re
from collections import Counter

import numpy as np
from jaxtyping import Float

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.base import TargetEncoder
from jaxtrain.data.encoders.labels import ClassTarget, MultiLabelTarget, meaning
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import read, spread
from jaxtrain.tasks.classification import positive_class
from jaxtrain.tasks.optional_metrics import are_grades

_ROWS_SAMPLED = 20_000
_UNBALANCED = 3
"""The commonest class, over the rarest."""
_MOST_GRADES = 20
_GRADE_WORDS = re.compile(
    "(very.)?(low|medium|high|none|mild|moderate|severe|poor|fair|good|excellent|bad|negative"
    "|neutral|positive|easy|hard|small|large)|[0-9]+.stars?",
    re.IGNORECASE,
)


def metric_advice(config: Config, target: TargetEncoder | None, train: Source) -> list[str]:
    """Comments for the config. There are none once the user has named a metric to follow."""
    if config.training.monitor != "loss":
        return []
    if not isinstance(target, ClassTarget | MultiLabelTarget | ScaledTarget):
        return []
    sample, columns = spread(train, _ROWS_SAMPLED), target.columns
    encoded = np.concatenate([target.encode(rows, columns) for rows in read(sample, columns)])
    if isinstance(target, ScaledTarget):
        return _for_quantities(target.as_written(encoded), target.is_log)
    if isinstance(target, ClassTarget):
        return _for_classes(Counter(str(target.labels[index]) for index in np.sort(encoded)))
    if (share := encoded.mean()) < 1 / (1 + _UNBALANCED):
        return [
            f"A label is on {_percent(share)} of the rows, on average, so accuracy says little. "
            "Try training.monitor: average_precision, or f1."
        ]
    return []


def _for_classes(counts: Counter[str]) -> list[str]:
    notes, (rarest, fewest) = [], counts.most_common()[-1]
    if max(counts.values()) >= _UNBALANCED * fewest:
        # These two score the positive class, which says little if that is the common one.
        labels = [*counts]
        is_positive = len(labels) == 2 and rarest == labels[positive_class(labels)]
        suited = "average_precision, f1" if is_positive else "macro_f1"
        notes.append(
            f"The classes are unbalanced: {rarest!r} is {_percent(fewest / counts.total())} of the "
            f"rows. Try training.monitor: balanced_accuracy, {suited} or mcc."
        )
    if 2 < len(counts) <= _MOST_GRADES:
        if not any(isinstance(meaning(label), str) for label in counts):
            notes.append("If the labels are ordered, as ratings are, try training.monitor: qwk.")
        elif all(map(_GRADE_WORDS.fullmatch, counts)):
            notes.append(
                "The labels look ordered. Try training.monitor: qwk, and list them in data.labels "
                "from the lowest to the highest."
            )
    return notes


def _for_quantities(values: Float[np.ndarray, "rows targets"], is_logged: bool) -> list[str]:
    if are_grades(values) and np.ptp(values, axis=0).max() <= _MOST_GRADES:
        return ["If the target is a grade, try training.monitor: qwk, which rounds predictions."]
    if is_logged or values.min() < 0:
        return []
    skew = _skew(values)
    if skew > 1 and abs(_skew(np.log1p(values))) < 0.75 * skew:
        return [
            "The target is skewed: a few large values will decide the squared error. If relative "
            "errors matter more, set data.target_transform: log1p and training.monitor: rmsle."
        ]
    return []


def _skew(values: Float[np.ndarray, "rows targets"]) -> float:
    centred, std = values - values.mean(axis=0), values.std(axis=0)
    return float(((centred / np.where(std > 0, std, 1)) ** 3).mean())


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%"
