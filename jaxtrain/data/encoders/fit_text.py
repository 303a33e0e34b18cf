"""Chooses and fits the input encoder for a model that reads tokens."""

from collections.abc import Iterator

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.arrays import IdInput
from jaxtrain.data.encoders.base import InputEncoder
from jaxtrain.data.encoders.columns import of_kind, text_columns, with_query
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.language import passages
from jaxtrain.data.encoders.subwords import Subwords, TokenInput
from jaxtrain.data.encoders.text import FieldsInput, TextInput
from jaxtrain.data.encoders.words import WordInput, texts
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

DEFAULT_MAX_LENGTH = 1024
_WORDS, _SUBWORDS = 10_000, 4096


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


def fit_text(
    config: Config, needs: ModelNeeds, train: Source, named: list[str], candidates: list[str]
) -> InputEncoder:
    """For a model with one output a row: of a text, a pair, or text with other columns.

    `named` are the columns that the user chose; if there are none, `candidates` are searched.
    """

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
