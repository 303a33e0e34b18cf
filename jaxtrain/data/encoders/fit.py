"""Chooses and fits the input encoder that suits a model and a source."""

import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.arrays import ArrayInput, IdInput, are_ids
from jaxtrain.data.encoders.audio import AudioInput
from jaxtrain.data.encoders.base import InputEncoder, cells, find_column, texts
from jaxtrain.data.encoders.columns import (
    audio_columns,
    is_id_name,
    named_text,
    not_ids,
    of_kind,
    pixel_columns,
    profile,
    text_columns,
    with_query,
)
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.features import FeatureInput
from jaxtrain.data.encoders.format_1 import TableInput
from jaxtrain.data.encoders.image_processor import processor_settings, resized
from jaxtrain.data.encoders.images import ImageInput, natural_shape
from jaxtrain.data.encoders.language import passages
from jaxtrain.data.encoders.named import NamedInputs
from jaxtrain.data.encoders.subwords import Subwords, TokenInput
from jaxtrain.data.encoders.text import FieldsInput, TextInput
from jaxtrain.data.encoders.words import WordInput
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import Subset, read
from jaxtrain.errors import UserError

logger = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 1024
_WORDS, _SUBWORDS = 10_000, 4096


class InputChoice(NamedTuple):
    """The columns of train from which a task takes its inputs."""

    train: Source
    named: list[str]
    """Those that the user chose, if any."""
    candidates: list[str]
    """All but the targets."""
    reasons: dict[str, str]
    """The task may say here why it leaves one out."""


def fit_inputs(config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
    """For a model with one output a row."""
    train, named, candidates, reasons = choice
    columns = named or candidates
    if needs.reads == "audio":
        return _fit_audio(needs, train, named, columns)
    reads_text = needs.reads in ("words", "subwords", "tokenizer")
    if audio := of_kind(train, columns, "audio"):
        # A table may name a clip beside each transcript or picture that is to be learned from.
        others = of_kind(train, columns, "image") or (reads_text and named_text(train, columns))
        if named or not others:
            instead = ", or name other columns in data.inputs" if train.layout == "table" else ""
            raise UserError(
                f"{train.name}: {audio[0]!r} is audio, which this model cannot read. "
                f"Set model.pretrained: openai/whisper-tiny{instead}."
            )
    if needs.format_version > 1:
        if entries := _entries(needs, train, named, columns):
            return _fit_dict(config, needs, train, entries)
        if needs.reads == "words" and (series := _fit_sequences(config, train, named, columns)):
            return series
    if reads_text:
        return _fit_text(config, needs, choice)
    most = None if needs.format_version > 1 else 1
    if pictures := of_kind(train, columns, "image")[:most]:
        return _fit_pictures(config, needs, train, _sole(pictures, named))
    if arrays := of_kind(train, columns, "array")[:most]:
        # A file's other columns are often notes. Columns passed from Python are all inputs.
        is_meant = not (most or named or train.paths or train.about(arrays[0]).is_padded)
        others = _numbers(train, columns) if is_meant else []
        return _fit_arrays(config, needs, train, _sole(arrays + others, named))
    if config.data.shape:
        return _fit_arrays(config, needs, train, named or pixel_columns(train, columns))
    if needs.reads == "images":
        raise UserError(
            f"This model reads images, but {train.name} has none. If its columns are pixels, set "
            "data.shape, such as [28, 28, 1]; if one names image files, set data.images."
        )
    if len(columns) == 1 and train.columns[columns[0]] == "list":
        if needs.reads == "anything" and not _is_rectangular(train, columns[0]):
            return _fit_text(config, needs, choice._replace(named=columns))
        return _fit_arrays(config, needs, train, columns)
    if needs.reads == "anything" and not named and named_text(train, columns):
        return _fit_text(config, needs, choice)
    if table := _fit_table(config, needs, choice):
        return table
    prose = [name for name, reason in reasons.items() if reason == "free text"]
    if needs.reads == "anything" and prose:
        return _fit_text(config, needs, choice)
    if prose:
        raise UserError(
            f"{train.name}: {prose[0]!r} is free text, which this model cannot read. Set "
            "model.name: lstm, or a pretrained model such as distilbert/distilbert-base-uncased."
        )
    found = ", ".join(f"{name} ({reason})" for name, reason in reasons.items())
    if named:
        raise UserError(
            f"data.inputs: a table's model cannot read {found} of {train.name}. Name columns of "
            "numbers, dates or categories. For chats, set task: causal_lm."
        )
    raise UserError(f"{train.name} has no column to learn from: {found}. Set data.inputs.")


def _numbers(train: Source, columns: list[str]) -> list[str]:
    """The columns of numbers, but for ids of rows. A `store_id` that repeats is a feature."""
    numbers = of_kind(train, columns, "number")
    # Every fold and seed must give the model the same inputs.
    whole = train.whole if isinstance(train, Subset) else train
    likely = profile(whole, [*filter(is_id_name, numbers)], categorical=[])
    ids = {each.name for each in likely if each.flaw()}
    return [name for name in numbers if name not in ids]


def _entries(needs: ModelNeeds, train: Source, named: list[str], columns: list[str]) -> list[str]:
    """The columns of a dict of inputs. Empty for a table, or for one input among some notes."""
    pictures, arrays = of_kind(train, columns, "image"), of_kind(train, columns, "array")
    if not (pictures or arrays) or any(train.about(name).key is None for name in columns):
        return []
    whole = train.whole if isinstance(train, Subset) else train
    if needs.reads == "anything" and len(columns) > 1 and (named or whole.names_inputs):
        return columns
    numbers = _numbers(train, columns) if arrays or len(pictures) > 1 else []
    several = [name for name in columns if name in (*pictures, *arrays, *numbers)]
    if len(several) < 2 or named:
        return []
    if needs.reads == "anything":
        return several
    if needs.reads in ("numbers", "images") or not of_kind(train, columns, "text"):
        raise UserError(
            f"{' and '.join(map(repr, several))} would be several inputs, and this model takes "
            "one. Join them, choose one with data.inputs, or pass your own model=build, which is "
            "given the dict."
        )
    return []


def _fit_dict(config: Config, needs: ModelNeeds, train: Source, columns: list[str]) -> InputEncoder:
    """`data.shape` is for the pictures among them, and `data.max_length` for the texts."""
    unshaped = config.model_copy(update={"data": config.data.model_copy(update={"shape": None})})
    parts: dict[str, InputEncoder] = {}
    for name in columns:
        part = _fit_entry(unshaped, needs, train, name)
        if config.data.shape and part.input_kind == "image":
            part = _fit_entry(config, needs, train, name)
        parts[str(train.about(name).key)] = part
    if config.data.shape and not any(part.input_kind == "image" for part in parts.values()):
        raise UserError("data.shape is for the pictures in a dict, and this has none. Remove it.")
    return NamedInputs.of(parts, train)


def _fit_entry(config: Config, needs: ModelNeeds, train: Source, column: str) -> InputEncoder:
    kind = train.columns[column]
    if kind == "image":
        return _fit_pictures(config, needs, train, [column])
    if kind == "array":
        return _fit_arrays(config, needs, train, [column])
    if kind == "messages" or train.about(column).is_nested:
        raise UserError(
            f"{train.name}: {column!r} holds objects, or rows of different shapes. Make each "
            "input one array, or a list of texts or of pictures."
        )
    first = next(read(train, [column], at_once=1)).values(column)[0]
    if kind != "number" and not isinstance(first, bool):
        return _fit_text(config, needs, InputChoice(train, [column], [column], {}))
    is_whole = all(rows.arrays(column).dtype.kind in "iu" for rows in read(train, [column]))
    return ArrayInput(columns=[column], shape=(1,), dtype="int32" if is_whole else "float32")


def _fit_table(config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder | None:
    """None if no column is of use, or if one that the user named is not."""
    train, named, candidates, reasons = choice
    columns = named or candidates
    categorical = [find_column(train, c, "data.categorical") for c in config.data.categorical or []]
    is_new = needs.format_version > 1
    nested = [name for name in columns if is_new and train.about(name).is_nested]
    scalars = [name for name in of_kind(train, columns, "number", "text") if name not in nested]
    reasons |= {name: f"{train.columns[name]} cells" for name in columns if name not in scalars}
    reasons |= dict.fromkeys(nested, "nested cells")
    text_by_name, kept = named_text(train, columns), []
    profiles = {each.name: each for each in profile(train, scalars, categorical, typed=is_new)}
    # The mean would stand in for the blanks, and so hide all that such a column says.
    ticks = [name for name, each in profiles.items() if is_new and each.is_tick_box(len(train))]
    profiles |= {each.name: each for each in profile(train, ticks, categorical=ticks)}
    for column in profiles.values():
        is_text = column.name in text_by_name and column.words >= 2
        flaw = None if column.name in categorical else "free text" if is_text else column.flaw()
        if flaw and (not named or flaw == "free text"):
            reasons[column.name] = flaw
        else:
            kept.append(column)
    if not kept or (named and reasons):
        return None
    widens = needs.reads != "anything"
    return FeatureInput.fit(train, kept, widens) if is_new else TableInput.fit(kept)


def _fit_sequences(
    config: Config, train: Source, named: list[str], columns: list[str]
) -> ArrayInput | None:
    """Rows of `[time, features]` for an lstm. None if the inputs are texts or word ids."""
    wanted = tuple(config.data.shape or ())
    if arrays := of_kind(train, columns, "array"):
        if len(named) > 1:
            raise UserError("data.inputs: an lstm reads one column of sequences. Name it alone.")
        columns = arrays[:1]
    elif wanted and not of_kind(train, columns, "text", "list"):
        columns = named or not_ids(of_kind(train, columns, "number"))
    else:
        return None
    stored = cells(next(read(train, columns, at_once=1)), columns).shape[1:] if columns else (0,)
    if len(stored) == 1 and not wanted and _holds_ids(train, columns[0]):
        return None
    shape = wanted or stored
    if len(shape) > 2 or math.prod(shape) != math.prod(stored):
        asked = f", and data.shape is {list(wanted)}" if wanted else ""
        raise UserError(
            f"An lstm reads rows of [time] or [time, features], but each row of {train.name} has "
            f"the shape {list(stored)}{asked}. Reshape them; for images, set model.name: cnn."
        )
    return ArrayInput(columns=columns, shape=(*shape, 1)[:2]).measured_on(train)


def _holds_ids(train: Source, column: str) -> bool:
    are_floats = False
    for rows in read(train, [column], at_once=1024):
        if not are_ids(values := rows.arrays(column)):
            return False
        are_floats = values.dtype.kind == "f"
    if are_floats:  # Ids are often padded into an array of float zeros.
        logger.warning(
            "%s holds only whole numbers, which are read as word ids. If they are quantities, "
            "give them as [rows, time, 1].",
            train.name,
        )
    return True


def _fit_audio(
    needs: ModelNeeds, train: Source, named: list[str], columns: list[str]
) -> InputEncoder:
    found = audio_columns(train, columns)
    if len(several := named or found) > 1:
        raise UserError(
            f"{' and '.join(map(repr, several))} would be several inputs, and this model reads "
            "one clip. Name one column of audio in data.inputs."
        )
    return AudioInput(columns=found, shape=(needs.max_samples,))


def _fit_pictures(
    config: Config, needs: ModelNeeds, train: Source, columns: list[str]
) -> InputEncoder:
    if needs.image_processor is not None:
        return ImageInput(columns=columns, **_as_pretrained(config, needs))
    shape = tuple(config.data.shape or ())
    if len(shape) < 3:
        # The size must not depend on the split, or each seed would get a cache of its own.
        whole = train.whole if isinstance(train, Subset) and needs.format_version > 1 else train
        shape += natural_shape(whole, columns[0])[len(shape) :]
    return ImageInput.plain(columns, shape)


def _as_pretrained(
    config: Config, needs: ModelNeeds, describes_rows: bool = False
) -> dict[str, Any]:
    """`data.shape` sets the resolution, unless it says how flat rows fold into pictures."""
    processor, wanted = needs.image_processor or {}, config.data.shape
    settings = processor_settings(processor)
    own = list(settings["shape"])
    if not wanted or wanted == own[: len(wanted)] or describes_rows or needs.format_version == 1:
        return settings
    if wanted[2:] not in ([], own[2:]):
        raise UserError(
            f"data.shape is {wanted}, but this pretrained model reads pictures such as {own}. "
            f"Give just a height and a width, such as {own[:2]}."
        )
    return processor_settings(resized(processor, (wanted[0], wanted[1])))


def _fit_arrays(
    config: Config, needs: ModelNeeds, train: Source, columns: list[str]
) -> InputEncoder:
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
    flipped = built_in and not wanted and len(stored) == 3 and stored[0] in (1, 3) and stored[2] > 4
    if flipped:  # Its channels come first, as in PyTorch.
        stored = (*stored[1:], stored[0])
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
            settings = _as_pretrained(config, needs, describes_rows=sample.ndim == 2)
            return ImageInput(columns=columns, **reading, **settings)
        return ImageInput.plain(columns, wanted + stored[len(wanted) :], **reading)
    if needs.image_processor is not None:
        raise UserError(
            f"A pretrained model scales pixels in its own way, but those of {train.name} are "
            f"{sample.dtype}. Give them as uint8, from 0 to 255."
        )
    whole = not built_in and sample.dtype.kind in "iu" and sample.dtype != np.uint8
    shape = wanted + stored[len(wanted) :]
    dtype = "int32" if whole else "float32"
    arrays = ArrayInput(columns=columns, shape=shape, dtype=dtype, channels_first=flipped)
    return arrays.measured_on(train)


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
    if not named and len(columns) > 1:
        raise UserError(
            f"{' and '.join(map(repr, columns))} would be several inputs. Join them into one, "
            "choose with data.inputs, or give your own model a dict of them with strings for keys."
        )
    if len(named) > 1:
        raise UserError(
            f"{columns[0]!r} holds arrays or images, and cannot be combined with other columns. "
            "Name it alone in data.inputs."
        )
    return columns[:1]


def max_length(config: Config, needs: ModelNeeds) -> int:
    wanted, limit = config.data.max_length, needs.max_positions
    if needs.earlier and needs.reads == "subwords":
        wanted, limit = wanted or needs.earlier.input_shape[0], needs.earlier.input_shape[0]
    elif needs.reads in ("anything", "subwords"):  # Each text is padded, or each position learned.
        limit = 2**20
    if wanted and limit and wanted > limit:
        raise UserError(
            f"data.max_length is {wanted}, but the model has only {limit} positions. "
            f"Set it to {limit} or less."
        )
    return wanted or min(limit or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)


def _fit_text(config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
    """A text, a pair, or text with other columns."""
    train, named, candidates, _ = choice

    def obvious() -> list[str]:
        found = text_columns(train, candidates)
        return with_query(train, candidates, found) if needs.format_version > 1 else found

    length = max_length(config, needs)
    if needs.reads in ("words", "anything"):
        columns = named or of_kind(train, candidates, "array")[:1] or obvious()
        if _holds_numbers(train, columns[0]):
            return IdInput.fit(train, columns[0], length, config.model.vocabulary)
        size = needs.vocabulary or _WORDS
        words = WordInput.fit(train, columns, length, size)
        return words.model_copy(update={"least_size": size}) if config.data.folds else words
    numeric = [train.columns[name] == "number" for name in named]
    if len(named) > 2 or (len(named) == 2 and any(numeric) and needs.format_version > 1):
        tokens = fit_subwords(config, needs, train, named)
        return FieldsInput(columns=named, shape=(length,), tokens=tokens, numeric=numeric)
    columns = named or obvious()
    tokens = fit_subwords(config, needs, train, columns)
    types = needs.token_types and len(columns) == 2
    return TextInput(columns=columns, shape=(length,), tokens=tokens, token_types=types)


def at_most(most: int, named: list[str], config: Config) -> list[str]:
    if len(named) > most:
        allowed = "one column" if most == 1 else "one column or a pair"
        raise UserError(f"For {config.task}, this model reads {allowed}. Shorten data.inputs.")
    return named


def fit_subwords(
    config: Config,
    needs: ModelNeeds,
    train: Source,
    columns: list[str],
    corpus: Iterator[str] | None = None,
) -> Subwords:
    """The model's own tokenizer, or one learned from these columns, or from a `corpus`."""
    if needs.reads == "tokenizer":
        tokens = Subwords.pretrained_by(needs.tokenizer)
        if needs.format_version == 1:
            tokens.truncation_side = "right"
    elif needs.earlier and isinstance(needs.earlier.inputs, TokenInput):
        tokens = needs.earlier.inputs.tokens
    else:
        tokens = Subwords.learn(corpus or _all_texts(train, columns), needs.vocabulary or _SUBWORDS)
    if tokens.learned and needs.format_version > 1:
        tokens = tokens.with_pair_separator()
    special = tokens.backend.num_special_tokens_to_add(len(columns) > 1)
    if max_length(config, needs) <= special:
        raise UserError(f"data.max_length leaves no room for text. Set it above {special}.")
    return tokens


def _all_texts(train: Source, columns: list[str]) -> Iterator[str]:
    if train.layout == "text":
        yield from (passage for _, passage in passages(train))
    elif train.columns[columns[0]] != "messages":
        for rows in read(train, columns):
            for column in columns:
                yield from texts(rows, column)


def _holds_numbers(train: Source, column: str) -> bool:
    if train.columns[column] != "list":
        return train.columns[column] == "array"
    lists = next(read(train, [column])).values(column)
    return not any(isinstance(item, str) for items in lists for item in items or [])
