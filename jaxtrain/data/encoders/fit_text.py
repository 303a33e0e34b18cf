"""Chooses and fits the input encoder for a model that reads tokens."""

from collections.abc import Iterator

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.arrays import IdInput
from jaxtrain.data.encoders.base import ModelNeeds, find_column
from jaxtrain.data.encoders.chat import ChatInput
from jaxtrain.data.encoders.columns import first_named, of_kind, text_columns
from jaxtrain.data.encoders.encoder import AnyInput
from jaxtrain.data.encoders.language import CompletionInput, LanguageInput, passages
from jaxtrain.data.encoders.text import SentenceInput, TextInput
from jaxtrain.data.encoders.tokens import Tokens
from jaxtrain.data.encoders.words import WordInput, texts
from jaxtrain.data.source import Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

DEFAULT_MAX_LENGTH = 1024
_WORDS, _SUBWORDS = 10_000, 4096


def max_length(config: Config, needs: ModelNeeds) -> int:
    wanted, limit = config.data.max_length, needs.max_positions
    if wanted and limit and wanted > limit:
        raise UserError(
            f"data.max_length is {wanted}, but the model has only {limit} positions. "
            f"Set it to {limit} or less."
        )
    return wanted or min(limit or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)


def fit_text(
    config: Config, needs: ModelNeeds, train: Source, named: list[str], candidates: list[str]
) -> AnyInput:
    """`named` are the columns that the user chose; if there are none, `candidates` are searched."""
    length, task = max_length(config, needs), config.task
    by_token = task in ("causal_lm", "masked_lm", "token_classification")
    if by_token and needs.reads not in ("anything", "subwords", "tokenizer"):
        raise UserError(f"task: {task} needs a transformer. Set model.pretrained, or name: gpt.")
    if not by_token and needs.reads in ("words", "anything"):
        columns = (
            named or of_kind(train, candidates, "array")[:1] or text_columns(train, candidates)
        )
        if _holds_numbers(train, columns[0]):
            return IdInput.fit(train, columns[0], length, config.model.vocabulary)
        return WordInput.fit(train, columns, length, needs.vocabulary or _WORDS)

    columns = _columns(config, train, named, candidates)
    tokens = _tokens(needs, train, columns)
    if length <= (special := tokens.backend.num_special_tokens_to_add(len(columns) > 1)):
        raise UserError(f"data.max_length leaves no room for text. Set it above {special}.")
    if task == "masked_lm" and tokens.mask_id is None:
        raise UserError(
            "task: masked_lm needs a tokenizer with a mask token. Set model.pretrained to a "
            "model such as BERT, or set task: causal_lm."
        )
    if task == "token_classification":
        return SentenceInput(columns=columns, shape=(length,), tokens=tokens)
    if not by_token:
        types = needs.token_types and len(columns) == 2
        return TextInput(columns=columns, shape=(length,), tokens=tokens, token_types=types)
    if task == "causal_lm" and train.columns[columns[0]] == "messages":
        return ChatInput.fit(columns, length, tokens)
    if len(columns) == 2:
        return CompletionInput(columns=columns, shape=(length,), tokens=tokens)
    return LanguageInput(
        columns=columns, shape=(length,), tokens=tokens, causal=task == "causal_lm"
    )


def _columns(config: Config, train: Source, named: list[str], candidates: list[str]) -> list[str]:
    task, target = config.task, config.data.target
    if task == "causal_lm" and train.layout == "table":
        if isinstance(target, str):
            answer = find_column(train, target, "data.target")
            others = [name for name in candidates if name != answer]
            named = [*(named or text_columns(train, others, most=1)), answer]
        named = named or language_columns(train)
    elif task == "token_classification" and not named:
        words = first_named(train, ["tokens", "words"])
        named = [words] if words else of_kind(train, candidates, "list")[:1]
    most = 1 if task in ("masked_lm", "token_classification") else 2
    if len(named) > most:
        allowed = "one column" if most == 1 else "one column or a pair"
        raise UserError(f"For {task}, this model reads {allowed}. Shorten data.inputs.")
    return named or text_columns(train, candidates, most=1 if task.endswith("_lm") else most)


def language_columns(source: Source) -> list[str]:
    """The prompt and completion columns, or the chat column, if there are such."""
    prompt, completion = source.find("prompt"), source.find("completion")
    if prompt and completion:
        return [prompt, completion]
    return of_kind(source, list(source.columns), "messages")[:1]


def _tokens(needs: ModelNeeds, train: Source, columns: list[str]) -> Tokens:
    if needs.reads == "tokenizer":
        return Tokens.pretrained_by(needs.tokenizer)
    return Tokens.learn(_all_texts(train, columns), needs.vocabulary or _SUBWORDS)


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
