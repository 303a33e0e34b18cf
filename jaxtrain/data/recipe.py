"""What a task decides about its data: the rows to use, their split, and the encoder."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config
from jaxtrain.data.cache import Store
from jaxtrain.data.earlier_run import earlier_inputs, earlier_text, keeps_inputs
from jaxtrain.data.encoders.base import (
    InputEncoder,
    TargetEncoder,
    cells,
    find_column,
    finite_float32,
    texts,
)
from jaxtrain.data.encoders.columns import named_inputs
from jaxtrain.data.encoders.encoder import NO_TARGET, Encoder, ModelNeeds, rows_with_targets
from jaxtrain.data.encoders.fit import InputChoice
from jaxtrain.data.encoders.labels import ClassTarget
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.cells import is_missing
from jaxtrain.data.splits import Subset, choose_folds, choose_rows, read
from jaxtrain.errors import UserError

SPLITS = ("train", "validation", "test")
_NO_WEIGHT = "its weight is 0"


class Recipe(Protocol):
    """What a task decides about its data, in the order in which it is asked. `Task` says more."""

    @property
    def takes_weights(self) -> bool: ...
    @property
    def options(self) -> Sequence[str]: ...
    def open(self, data: Any, options: ReadOptions, key: str) -> Source: ...
    def target_columns(self, config: Config, source: Source) -> list[str]: ...
    def fit_labels(
        self, config: Config, needs: ModelNeeds, source: Source, columns: list[str]
    ) -> TargetEncoder | None: ...
    def fit_inputs(
        self, config: Config, needs: ModelNeeds, choice: InputChoice
    ) -> InputEncoder: ...
    def fit_scale(
        self, config: Config, train: Source, columns: list[str]
    ) -> TargetEncoder | None: ...


class Chosen(NamedTuple):
    """The rows to use, and what was learned of the targets on the way."""

    sources: dict[str, Source]
    """Each split's rows to encode. Train's include any share for validation."""
    train: Source
    targets: list[str]
    labels: TargetEncoder | None
    dropped: dict[str, dict[str, int]]
    """Each split's rows that are left out, by the reason."""


def choose_examples(
    config: Config,
    task: Recipe,
    needs: ModelNeeds,
    sources: dict[str, Source],
    share: float | None,
    store: Store,
    fitted: Encoder | None = None,
) -> Chosen:
    whole, samples = sources["train"], {}
    dropped: dict[str, dict[str, int]] = {name: {} for name in SPLITS}
    if not len(whole):
        raise UserError(f"{whole.name} has no rows. Check data.train.")
    if (config.data.weight or whole.weights) and not task.takes_weights:
        fix = "Remove data.weight" if config.data.weight else "Give train=(x, y)"
        raise UserError(f"{config.task} takes no sample weights. {fix}, and repeat rows instead.")
    targets = task.target_columns(config, whole)
    if fitted:
        labels = fitted.target
    else:
        labels = task.fit_labels(config, needs, whole, targets) if targets else None
    lacks_value = labels.lacks_value if labels else lambda text, _: is_missing(text)
    for name, source in sources.items():
        columns = [column for column in map(source.find, targets) if column]
        if (kept := rows_with_targets(source, columns, lacks_value)) is not None:
            samples[name], dropped[name][NO_TARGET] = kept, len(source) - len(kept)
        if source.weights and name != "train":
            raise UserError(f"{name}= has weights, but each of its rows counts once. Give (x, y).")
    train = Subset(whole, samples["train"]) if "train" in samples else whole
    if whole.layout != "text":
        sample, rows, dropped["train"][_NO_WEIGHT] = _split(config, train, labels, share, store)
        if len(sample) < len(train):  # The rest is never encoded.
            samples["train"] = samples["train"][sample] if "train" in samples else sample
        train = Subset(train, rows) if len(rows) < len(train) else train
    elif config.data.group or config.data.weight:
        raise UserError(f"{whole.name} is plain text, so it has no data.group or data.weight.")
    for name, sample in samples.items():
        store.append(f"{name}.sample", sample)
    sampled = {name: Subset(sources[name], sample) for name, sample in samples.items()}
    return Chosen(sources | sampled, train, targets, labels, dropped)


def _split(
    config: Config, source: Source, labels: TargetEncoder | None, share: float | None, store: Store
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows to encode, those of them to train on, and how many weigh nothing and so are not.

    What it stores is by the place of a row among the first.
    """
    data, rows, held_out = config.data, np.arange(len(source)), None
    if data.limit or share or data.folds:
        strata, groups = _strata(source, labels), _groups(source, data.group)
        rows, held_out = choose_rows(strata, data.limit, share, config.seed, groups)
    sample = rows if held_out is None else np.union1d(rows, held_out)
    if data.folds:
        own_groups = None if groups is None else groups[rows]
        folds = choose_folds(strata[rows], data.folds, config.seed, own_groups)
        store.append("train.folds", folds)
        rows, held_out = rows[folds != (data.fold or 1)], rows[folds == (data.fold or 1)]
    count = len(rows)
    if column := weight_column(config, source):
        weights = _weights(Subset(source, sample), column)
        store.append("train.weights", weights)
        if not len(rows := rows[weights[np.searchsorted(sample, rows)] > 0]):
            raise UserError(f"Every training row of {source.name} has the weight 0. Raise some.")
    if len(rows) < len(sample):
        parts = (np.searchsorted(sample, part) for part in (rows, held_out) if part is not None)
        store_rows(store, *parts)
    return sample, rows, count - len(rows)


def weight_column(config: Config, source: Source) -> str | None:
    own = (source.whole if isinstance(source, Subset) else source).weights
    if own and config.data.weight:
        raise UserError("train= has its own weights. Remove data.weight, or give (x, y).")
    return find_column(source, config.data.weight, "data.weight") if config.data.weight else own


def _weights(source: Source, column: str) -> np.ndarray:
    parts = []
    for rows in read(source, [column]):
        is_flat = source.columns[column] in ("number", "text", "array")
        values = cells(rows, [column]).reshape(len(rows), -1) if is_flat else np.zeros((1, 0))
        if values.shape[1] != 1:
            raise UserError(f"{source.name}: {column!r} must hold one weight for each row.")
        parts.append(finite_float32(values[:, 0], rows, "the weight"))
        if (negative := parts[-1] < 0).any():
            raise UserError(
                f"{rows.locate(negative.argmax())}: the weight is negative. Make it 0 or more."
            )
    return np.concatenate(parts)


def _groups(source: Source, name: str | None) -> np.ndarray | None:
    """Each row's group, as the first row that has its value. A row with none is its own."""
    if name is None:
        return None
    column = find_column(source, name, "data.group")
    are_numbers, firsts, groups = source.columns[column] == "number", dict[object, int](), []
    for rows in read(source, [column]):
        for row, cell in enumerate(texts(rows, column), rows.start):
            if not cell.strip() or (are_numbers and is_missing(cell)):
                groups.append(row)
            else:  # 7 and 7.0 are one group.
                key = re.sub(r"[.,]0+$", "", cell.strip()) if are_numbers else cell.strip()
                groups.append(firsts.setdefault(key, row))
    return np.array(groups)


def fit_encoder(config: Config, task: Recipe, needs: ModelNeeds, chosen: Chosen) -> Encoder:
    _, train, targets, labels, _ = chosen
    group = config.data.group and find_column(train, config.data.group, "data.group")
    roles = {group: "the groups", weight_column(config, train): "the weights"}
    others = [name for name in train.columns if name not in targets]
    candidates = [name for name in others if name not in roles]
    candidates = earlier_text(needs, train, candidates) or candidates
    choice = InputChoice(train, named_inputs(config, train, targets), candidates, {})
    if not (candidates or choice.named):
        raise UserError(f"{train.name} has no column but the target. Check data.separator.")
    if keeps_inputs(config, needs, train, choice.named, targets):
        inputs = earlier_inputs(config, needs, train, choice.named)
    else:
        inputs = task.fit_inputs(config, needs, choice)
    used = set(inputs.find_columns(train)) | ({"path"} if train.layout == "images" else set())
    target = task.fit_scale(config, train, targets) or labels
    if needs.earlier and target and needs.format_version > 1:
        if leaked := [name for name in targets if name in used]:
            raise UserError(
                f"The target {leaked[0]!r} is an input of the run in model.pretrained, so the "
                "model would be given the answer. Train a new model, or name another data.target."
            )
        if isinstance(target, ScaledTarget):
            target = target.scaled_as(needs.earlier.target)
    reasons = roles | choice.reasons
    left_out = {name: reasons.get(name, "not used") for name in others if name not in used}
    return Encoder(
        format_version=needs.format_version,
        inputs=inputs,
        target=target,
        left_out={} if choice.named else left_out,
    )


def _strata(source: Source, target: TargetEncoder | None) -> np.ndarray:
    """Each row's class, or zeros."""
    if not isinstance(target, ClassTarget):
        return np.zeros(len(source), np.int32)
    return np.concatenate([target.encode(r, target.columns) for r in read(source, target.columns)])


def store_rows(store: Store, train: np.ndarray, validation: np.ndarray | None = None) -> None:
    """How the encoded rows of `data.train` are split."""
    store.append("train.rows", train)
    if validation is not None:
        store.append("validation.rows", validation)
