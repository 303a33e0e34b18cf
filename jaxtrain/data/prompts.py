"""What a language model is asked: a text, a chat or a file's rows, laid out as in training."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.conversation import left_out
from jaxtrain.data.encoders.language import LanguageModelInput
from jaxtrain.data.encoders.turns import Conversation, Form, Turn, as_conversation
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import Subset, read
from jaxtrain.errors import UserError


class Prompt(NamedTuple):
    ids: list[int]
    turns: list[Turn]
    locate: Callable[[], str]
    """Says where it came from, which may mean reading the file again."""
    reference: str = ""
    """The answer that the data gives."""
    left_out: tuple[str, ...] = ()
    """By the chat template."""
    rest: Sequence[Any] = ()
    """Further pieces of an input that is too long. Their answers follow the first's."""


class PromptReader(Protocol):
    """How a task turns what is asked into prompts, and tokens into answers."""

    @property
    def has_references(self) -> bool: ...
    def given(self, asked: Any, system: str | None, place: str) -> Prompt: ...
    def read(self, source: Source) -> Iterator[Prompt]: ...
    def scored(self, dataset: Dataset) -> Iterator[Prompt]: ...
    def answer(self, prompt: Prompt, ids: Sequence[int]) -> str: ...


@dataclass(frozen=True)
class Prompter:
    inputs: LanguageModelInput
    system: str | None = None
    """A turn to put before each row that is `read`."""

    @property
    def has_references(self) -> bool:
        """False for a model that was trained on running text."""
        return bool(self.inputs.conversation_form().answer)

    def given(self, asked: Any, system: str | None, place: str) -> Prompt:
        """From a text, a list of turns, or a dict with `messages` and perhaps `tools`."""
        chat = _as_chat(asked, system, lambda: place)
        return self._prompt(chat, _turns_asked(chat), lambda: place)

    def read(self, source: Source) -> Iterator[Prompt]:
        """One for each row. The source need have no answers."""
        if source.layout != "table":
            raise UserError(
                f"{source.name} is not a table. Give a prompt or a chat in each row of a CSV, "
                "JSON Lines or Parquet file, or use `generate`."
            )
        for chat, locate in _chats(source, self.inputs.form_in(source, answered=False)):
            if self.system is not None:
                chat = chat._replace(turns=_as_chat(chat.turns, self.system, locate).turns)
            yield self._prompt(chat, _turns_asked(chat), locate)

    def scored(self, dataset: Dataset) -> Iterator[Prompt]:
        """One for each example, which asks for the last turn that its loss covers."""
        assert dataset.source is not None
        source = Subset(dataset.source, dataset.source_rows())
        for chat, locate in _chats(source, self.inputs.form_in(source, answered=True)):
            prompt = self._prompt(chat, chat.scored[-1], locate)
            yield prompt._replace(reference=self.inputs.written(chat, chat.scored[-1]))

    def answer(self, prompt: Prompt, ids: Iterable[int]) -> str:
        """The text of the tokens that follow the prompt, without special ones."""
        text = self.inputs.tokens.backend.decode(list(ids))
        return text.removeprefix(" ") if self.inputs.leaves_space(prompt.turns) else text

    def _prompt(self, chat: Conversation, count: int, locate: Callable[[], str]) -> Prompt:
        from jinja2 import TemplateError

        asked = chat._replace(turns=chat.turns[:count], scored=[])
        try:
            if not asked.turns:
                raise ValueError("nothing comes before the assistant's turn")
            ids, text = self.inputs.encode_chat(asked)
            lost = tuple(left_out(asked, text)) if text else ()
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"{locate()}: the model cannot be asked this: {str(error).rstrip('.')}. "
                "Correct it, or choose another model."
            ) from None
        return Prompt(ids, asked.turns, locate, left_out=lost)


def rows_as_prompts(reader: PromptReader, source: Source, system: str | None) -> list[Prompt]:
    """A model would answer an empty one too, and its answer would pass for that row's."""
    if isinstance(reader, Prompter):
        reader = replace(reader, system=system)
    prompts = list(reader.read(source))
    for prompt in prompts:
        if any(
            turn["role"] == "user" and not turn["content"].strip() for turn in prompt.turns[-1:]
        ):
            raise UserError(
                f"{prompt.locate()}: the prompt is empty. Fill it in, or remove the row."
            )
    return prompts


def _as_chat(asked: Any, system: str | None, locate: Callable[[], str]) -> Conversation:
    try:
        return as_conversation(asked, system)
    except ValueError as error:
        raise UserError(f"{locate()}: {error}.") from None


def _chats(source: Source, form: Form) -> Iterator[tuple[Conversation, Callable[[], str]]]:
    chats = (chat for rows in read(source, form.columns) for chat in form.read(rows))
    return ((chat, partial(source.locate, row)) for row, chat in enumerate(chats))


def _turns_asked(chat: Conversation) -> int:
    """All of a chat that awaits an answer; else those before the answer that it ends in."""
    return len(chat.turns) - (chat.turns[-1]["role"] == "assistant")
