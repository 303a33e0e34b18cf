"""Chooses and fits the encoders that suit a task, a model and a source."""

import math

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.arrays import ArrayInput
from jaxtrain.data.encoders.base import ModelNeeds, cells, find_column
from jaxtrain.data.encoders.classes import ClassTarget, fit_classes, fit_tags
from jaxtrain.data.encoders.columns import named_inputs, named_text, of_kind
from jaxtrain.data.encoders.encoder import AnyInput, AnyTarget
from jaxtrain.data.encoders.fit_text import fit_text, max_length
from jaxtrain.data.encoders.image_processor import processor_settings
from jaxtrain.data.encoders.images import ImageInput, natural_shape
from jaxtrain.data.encoders.quantities import RawTarget
from jaxtrain.data.encoders.table import TableInput, is_id_name, profile
from jaxtrain.data.source import Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

_USE_A_TEXT_MODEL = (
    "Set model.name: lstm, or a pretrained model such as distilbert/distilbert-base-uncased."
)


def fit_labels(
    config: Config, needs: ModelNeeds, source: Source, columns: list[str]
) -> AnyTarget | None:
    """The targets that take no statistics, and so are read from the source before it is split."""
    if not columns or config.task == "regression":
        return None
    if config.task == "token_classification":
        return fit_tags(source, columns[0], needs.labels)
    if config.task == "custom" and not of_kind(source, columns, "text"):
        return RawTarget.fit(source, columns)
    return fit_classes(source, columns, needs.labels)


def strata(source: Source, target: AnyTarget | None) -> np.ndarray:
    """Each row's class, or zeros."""
    if not isinstance(target, ClassTarget):
        return np.zeros(len(source), np.int32)
    return np.concatenate([target.encode(r, target.columns) for r in read(source, target.columns)])


def fit_inputs(
    config: Config, needs: ModelNeeds, train: Source, targets: list[str]
) -> tuple[AnyInput, dict[str, str]]:
    """The input encoder, and why each column that it leaves out is left out."""
    named = named_inputs(config, train, targets)
    candidates = [name for name in train.columns if name not in targets]
    if not candidates:
        raise UserError(f"{train.name} has no column but the target. Check data.separator.")
    reasons: dict[str, str] = {}
    if needs.earlier:
        inputs = needs.earlier.attach(needs.tokenizer).inputs.model_copy()
        if named and train.layout == "table":
            inputs.columns = _in_place_of(inputs, named, train)
        if inputs.input_kind == "tokens" and config.data.max_length:
            inputs.shape = (max_length(config, needs),)
    else:
        inputs = _fit_fresh(config, needs, train, named, candidates, reasons)
    unused = [] if named else [name for name in candidates if name not in inputs.columns]
    return inputs, {name: reasons.get(name, "not used") for name in unused}


def _in_place_of(earlier: AnyInput, named: list[str], train: Source) -> list[str]:
    """Other columns may feed an earlier run's model, unless it learned each one's meaning."""
    if {train.find(name) for name in earlier.columns} == set(named):
        return earlier.columns
    if isinstance(earlier, TableInput) or len(named) != len(earlier.columns):
        raise UserError(
            f"data.inputs: the run in model.pretrained reads {', '.join(earlier.columns[:12])}. "
            "Name the same columns, or train a new model."
        )
    return named


def _fit_fresh(
    config: Config,
    needs: ModelNeeds,
    train: Source,
    named: list[str],
    candidates: list[str],
    reasons: dict[str, str],
) -> AnyInput:
    columns = named or candidates
    by_token = config.task.endswith("_lm") or config.task == "token_classification"
    if by_token or needs.reads in ("words", "subwords", "tokenizer"):
        return fit_text(config, needs, train, named, candidates)
    if pictures := of_kind(train, columns, "image"):
        return _fit_pictures(config, needs, train, _sole(pictures, named))
    if arrays := of_kind(train, columns, "array"):
        return _fit_arrays(config, needs, train, _sole(arrays, named))
    if config.data.shape:
        pixels = named or [c for c in of_kind(train, columns, "number") if not is_id_name(c)]
        return _fit_arrays(config, needs, train, pixels)
    if needs.reads == "images":
        raise UserError(
            f"This model reads images, but {train.name} has none. If its columns are pixels, set "
            "data.shape, such as [28, 28, 1]; if one names image files, set data.images."
        )
    if len(columns) == 1 and train.columns[columns[0]] == "list":
        if needs.reads == "anything" and not _is_rectangular(train, columns[0]):
            return fit_text(config, needs, train, columns, candidates)
        return _fit_arrays(config, needs, train, columns)
    if needs.reads == "anything" and not named and named_text(train, columns):
        return fit_text(config, needs, train, named, candidates)
    if table := _fit_table(config, train, named, columns, reasons):
        return table
    texts = [name for name, reason in reasons.items() if reason == "free text"]
    if needs.reads == "anything" and texts:
        return fit_text(config, needs, train, named, candidates)
    if texts:
        raise UserError(
            f"{train.name}: {texts[0]!r} is free text, which this model cannot read. "
            f"{_USE_A_TEXT_MODEL}"
        )
    found = ", ".join(f"{name} ({reason})" for name, reason in reasons.items())
    raise UserError(f"{train.name} has no column to learn from: {found}. Set data.inputs.")


def _fit_table(
    config: Config, train: Source, named: list[str], columns: list[str], reasons: dict[str, str]
) -> TableInput | None:
    """None if no column is of use, or if one that the user named is not."""
    categorical = [find_column(train, c, "data.categorical") for c in config.data.categorical or []]
    scalars = of_kind(train, columns, "number", "text")
    reasons |= {name: f"{train.columns[name]} cells" for name in columns if name not in scalars}
    text_by_name, kept = named_text(train, columns), []
    for column in profile(train, scalars, categorical):
        is_text = column.name in text_by_name and column.words >= 2
        flaw = None if column.name in categorical else "free text" if is_text else column.flaw()
        if flaw and (not named or flaw == "free text"):
            reasons[column.name] = flaw
        else:
            kept.append(column)
    return TableInput.fit(kept) if kept and not (named and reasons) else None


def _fit_pictures(config: Config, needs: ModelNeeds, train: Source, columns: list[str]) -> AnyInput:
    if needs.image_processor is not None:
        return ImageInput(columns=columns, **processor_settings(needs.image_processor))
    shape = tuple(config.data.shape or ())
    if len(shape) < 3:
        shape += natural_shape(train, columns[0])[len(shape) :]
    return ImageInput.plain(columns, shape)


def _fit_arrays(config: Config, needs: ModelNeeds, train: Source, columns: list[str]) -> AnyInput:
    sample = cells(next(read(train, columns, at_once=1)), columns) if columns else np.zeros((1, 0))
    wanted, built_in = tuple(config.data.shape or ()), needs.reads != "anything"
    stored = sample.shape[1:]
    if wanted and len(stored) == 1:
        if stored[0] != math.prod(wanted):
            raise UserError(
                f"data.shape {list(wanted)} needs {math.prod(wanted):,} values a row, but "
                f"{train.name} has {stored[0]:,}. Correct data.shape, or set data.inputs."
            )
        stored, is_bytes = wanted, _holds_bytes(train, columns)
    else:
        is_bytes = sample.dtype == np.uint8
    is_grid = len(stored) in (2, 3)
    flipped = built_in and len(stored) == 3 and stored[0] in (1, 3) and stored[2] > 4
    stored = (*stored[1:], stored[0]) if flipped and not wanted else stored
    flipped = flipped and sample.ndim == 4 and not wanted
    if needs.reads == "images" and not is_grid:
        raise UserError(
            f"This model reads images, but each row of {train.name} has the shape "
            f"{list(stored)}. Set data.shape, such as [28, 28, 1], or set model.name: mlp."
        )
    if len(stored) == 2 and (needs.reads == "images" or (built_in and is_bytes)):
        stored = (*stored, 1)
    if is_grid and is_bytes:
        reading = {"stored_shape": stored, "channels_first": flipped}
        if needs.image_processor is not None:
            return ImageInput(
                columns=columns, **reading, **processor_settings(needs.image_processor)
            )
        return ImageInput.plain(columns, wanted + stored[len(wanted) :], **reading)
    if needs.image_processor is not None:
        raise UserError(
            f"A pretrained model scales pixels in its own way, but those of {train.name} are "
            f"{sample.dtype}. Give them as uint8, from 0 to 255."
        )
    whole = not built_in and sample.dtype.kind in "iu" and sample.dtype != np.uint8
    shape = wanted + stored[len(wanted) :]
    dtype = "int32" if whole else "float32"
    return ArrayInput(columns=columns, shape=shape, dtype=dtype, channels_first=flipped)


def _holds_bytes(train: Source, columns: list[str]) -> bool:
    """Whether flat rows are pixels from 0 to 255, rather than ones that the user has scaled."""
    largest = 0
    for rows in read(train, columns, at_once=1024):
        values = cells(rows, columns)
        if not ((values >= 0) & (values <= 255) & (values == np.round(values))).all():
            return False
        largest = max(largest, values.max())
    return largest > 1


def _is_rectangular(train: Source, column: str) -> bool:
    lists = [items or [] for items in next(read(train, [column])).values(column)]
    return len(set(map(len, lists))) == 1 and not any(isinstance(item, str) for item in lists[0])


def _sole(columns: list[str], named: list[str]) -> list[str]:
    if len(named) > 1:
        raise UserError(
            f"{columns[0]!r} holds arrays or images, and cannot be combined with other columns. "
            "Name it alone in data.inputs."
        )
    return columns[:1]
