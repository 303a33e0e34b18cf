"""Conversations as tokens: rendered by the model's template, scored on what the assistant wrote.

A template may mark those tokens with `{% generation %}`. Few do, so otherwise their places are
found by rendering the conversation up to each answer.
"""

import re
from collections.abc import Iterator
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from jaxtrain.data.encoders.base import Columns, Tally
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.language import (
    CUT_OFF,
    MARK,
    Example,
    LanguageModelInput,
    answered_columns,
    models_template,
)
from jaxtrain.data.encoders.subwords import Subwords
from jaxtrain.data.encoders.text import SPELLED_LISTS, spells_texts
from jaxtrain.data.encoders.turns import Conversation, Form, Turn, assistant_places, bad_verdict
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

Span = tuple[int, int]
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class ConversationInput(LanguageModelInput):
    kind: Literal["conversation"] = "conversation"
    reads_nested: ClassVar[bool] = True
    form: Form
    layout: Literal["template", "plain", "joined"]
    """With no template, turns get plain headings; or a prompt and its completion are joined."""
    today: date
    """For a template that prints the date, which must not change while the run continues."""
    closers: list[str] = Field(default_factory=list)
    """What the template writes to end the assistant's turn: at the end of a chat, and within it."""
    verdicts: str | None = None
    """A column that marks some answers as bad."""
    spells_lists: bool = False
    prompts_end_in_space: bool = False

    @classmethod
    def fit(
        cls,
        train: Source,
        form: Form,
        length: int,
        tokens: Subwords,
        earlier: Encoder | None = None,
    ) -> Self:
        """A model that learned headings in an `earlier` run keeps them."""
        sample = list(form.read(next(read(train, form.columns, at_once=100))))
        has_template = models_template(tokens)
        turns = 2 if form.answer else 1
        is_pair = form.is_spaced and all(len(each.turns) == turns for each in sample)
        # A prompt that holds the template's own tokens has been through it already.
        prompts = tokens.bare([each.turns[0]["content"] for each in sample])
        is_rendered = is_pair and all(tokens.control_ids.intersection(ids) for ids in prompts)
        if earlier and getattr(earlier.inputs, "layout", None) == "plain":
            is_pair &= is_rendered or all("### User:" in e.turns[0]["content"] for e in sample)
        layout: Any = "joined" if is_pair else "plain"
        if has_template and not is_rendered:
            layout = "template"
        fields = {"columns": form.columns, "shape": (length,), "tokens": tokens, "form": form}
        encoder = cls(**fields, layout=layout, today=date.today())
        if verdict := bad_verdict(train, form):
            _, encoder.verdicts, _ = verdict
        encoder.spells_lists = any(spells_texts(train, name) for name in encoder.answer_columns)
        encoder.prompts_end_in_space = any(encoder.leaves_space(e.turns[:1]) for e in sample)
        if has_template:
            encoder._find_closers()
        if not has_template or "strftime_now" not in str(has_template):
            encoder.today = date(2000, 1, 1)  # So that the cache key does not change with the date.
        return encoder

    @property
    def answer_columns(self) -> list[str]:
        return [self.form.answer] if self.form.answer and self.form.prompt else []

    def _find_closers(self) -> None:
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        for turns in (probe, [*probe, probe[0] | {"content": MARK}]):
            ending = [*self._render(turns).split(MARK), ""][1]
            encoding = self.tokens.backend.encode(ending, add_special_tokens=False)
            places = zip(encoding.ids, encoding.offsets, strict=True)
            controls = ((t, end) for t, (_, end) in places if t in self.tokens.control_ids)
            token, end = next(controls, (None, 0))
            if token is None and turns is probe:
                self.closers.append(ending.rstrip() or ending)
            # Within a chat, the first such token may be the one that opens the user's turn.
            elif token is not None and (turns is probe or self.closer_ids):
                self.closers.append(ending[:end].rstrip())
                self.closer_ids = (*self.closer_ids, token)

    def find_columns(self, source: Source) -> list[str]:
        return self.form.within(source).columns

    def warnings(self) -> Iterator[str]:
        if self.spells_lists:
            yield SPELLED_LISTS.format(self.form.answer)
        if self.verdicts:
            yield f"{self.verdicts!r} marks some answers as bad, and they are trained on too."

    def column_types(self) -> dict[str, str]:
        form = self.form
        types = dict.fromkeys(form.prompt, "prompt")
        types[form.answer] = "answer" if form.prompt else "chat"
        return types | {name: role for role, name in form.beside.items()}

    def conversation_form(self) -> Form:
        return self.form

    def encode_chat(self, chat: Conversation) -> tuple[list[int], str]:
        if self.layout == "joined" and self._is_bare_text(chat):
            return self._before_completion(chat.turns[0]["content"]), ""
        if self.layout != "plain" and self.has_template:
            return self._through_template(chat)
        _refuse_tools(chat)
        *earlier, last = plain_pieces([*chat.turns, {"role": "assistant", "content": ""}])
        answers = [turn["content"] for turn in chat.turns if turn["role"] == "assistant"]
        *ended, asking = self.tokens.bare([*map(str.__add__, earlier, answers), last])
        return self.started([token for ids in ended for token in self.ended(ids)] + asking), ""

    def written(self, chat: Conversation, place: int) -> str:
        if "tool_calls" not in chat.turns[place]:
            return chat.turns[place]["content"]
        text = self._render(chat.turns, chat.tools)
        [ids] = self.tokens.bare([text[slice(*self._span(chat, place, text))]])
        ends = self.end_ids
        return self.tokens.backend.decode([token for token in ids if token not in ends])

    def leaves_space(self, turns: list[Turn]) -> bool:
        return self.layout == "joined" and len(turns) == 1 and turns[0]["content"].endswith(" ")

    def _before_completion(self, text: str) -> list[int]:
        ids, backend = self._encode_text(text), self.tokens.backend
        if len(ids) > 1 and text.endswith(" ") and not backend.decode(ids[-1:]).strip():
            # Where words carry the space before them, it was the completion's in training.
            space = backend.id_to_token(ids[-1])
            if any(backend.token_to_id(space + letter) for letter in "aeinst"):
                return ids[:-1]
        return ids

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        examples = {}
        for index, chat in enumerate(self.form.within(rows.source).read(rows)):
            if example := self.example(chat, rows, index, tally):
                examples[index] = example
        return answered_columns(rows, examples)

    def example(self, chat: Conversation, rows: Chunk, index: int, tally: Tally) -> Example | None:
        """That of one of `rows`, unless it is dropped."""
        from jinja2 import TemplateError

        if not any(_is_filled(chat.turns[place]) for place in chat.scored):
            why = "the answer is empty" if chat.scored else "there is no assistant turn"
            tally.dropped(why, rows, index)
            return None
        try:
            ids, scored, losses = self._tokenise(chat)
        except (TemplateError, TypeError, ValueError) as error:
            what = "chat template" if self.layout == "template" else "lack of a chat template"
            raise UserError(
                f"{rows.locate(index)}: this conversation does not fit the model's {what}: "
                f"{str(error).rstrip('.')}. Correct or remove the row, or choose another model."
            ) from None
        if scored[self.shape[0] :].any():
            tally.dropped(CUT_OFF, rows, index)
            return None
        for loss in losses:
            tally.note_rows(("unrendered", loss), np.array([rows.start + index]))
        return ids[: self.shape[0]], scored[: self.shape[0]]

    def _tokenise(self, chat: Conversation) -> tuple[list[int], np.ndarray, set[str]]:
        """The ids, which of them are scored, and what the template left out."""
        if self.layout != "template":
            return (*self._without_template(chat), set())
        text = self._render(chat.turns, chat.tools)
        if self._marks_answers:
            ids, scored = self._as_marked(chat, text)
        else:
            text, spans = self._answers(chat, text)
            ids, scored = self._scoring(text, spans)
        return ids, scored, set(left_out(chat, text))

    def _scoring(self, text: str, spans: list[Span]) -> Example:
        encoding = self.tokens.backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        scored = np.zeros(len(starts), bool)
        for start, end in spans:
            # A token of spaces may have no width, so a span is taken from its first to its last.
            if len(touched := np.flatnonzero((ends > start) & (starts < end))):
                scored[touched[0] : touched[-1] + 1] = True
        return encoding.ids, scored

    def _without_template(self, chat: Conversation) -> Example:
        """Each answer is tokenised with the text before it, and followed by the end token."""
        _refuse_tools(chat)
        answers = assistant_places(chat.turns)
        is_joined = self.layout == "joined" and answers == [1] and len(chat.turns) == 2
        before = [chat.turns[0]["content"]] if is_joined else plain_pieces(chat.turns)
        ids, scored = list[int](), list[bool]()
        for place, prompt in zip(answers, before, strict=True):
            text = prompt + chat.turns[place]["content"]
            own, flags = self._scoring(text, [(len(prompt), len(text))])
            if is_joined and not prompt[-1:].isspace():
                own, flags = self._parted(prompt, chat.turns[place]["content"], own) or (own, flags)
            ended, counts = self.ended(own), place in chat.scored
            ids += ended
            scored += [counts and flag for flag in [*flags, True][: len(ended)]]
        started = self.started(ids)
        if scored[0] and len(started) == len(ids):  # Something must come before the first target.
            started = [self.tokens.filler_id, *ids]
        return started, np.array([False] * (len(started) - len(ids)) + scored)

    def _parted(self, prompt: str, answer: str, joined: list[int]) -> Example | None:
        """If a token spans the join. A model is asked with the prompt's own tokens."""
        [asked] = self.tokens.bare([prompt])
        if joined[: len(asked)] == asked:
            return None
        for lead in "\n0":  # Alone, some tokenizers would put a space before the answer.
            before, led = self.tokens.bare([lead, lead + answer])
            if led[: len(before)] == before:
                ids = asked + led[len(before) :]
                return ids, np.arange(len(ids)) >= len(asked)
        return None

    @cached_property
    def _marks_answers(self) -> bool:
        template = self.tokens.pretrained.get_chat_template()
        return bool(re.search(r"\{%-?\s*generation\s*-?%\}", template))

    def _as_marked(self, chat: Conversation, text: str) -> Example:
        marked = self._apply(
            chat.turns, chat.tools, return_assistant_tokens_mask=True, return_dict=True
        )
        ids, scored = list(marked["input_ids"]), np.array(marked["assistant_masks"], bool)
        answers = assistant_places(chat.turns)
        stretches = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2)
        if answers != chat.scored and len(stretches) == len(answers):
            for place, (start, end) in zip(answers, stretches, strict=True):
                scored[start:end] = place in chat.scored
        elif answers != chat.scored:
            scored &= self._scoring(text, [self._span(chat, p, text) for p in chat.scored])[1]
        written = self.tokens.backend.decode(np.array(ids)[scored].tolist(), False)
        for place in chat.scored:
            _check_calls(chat.turns[place], written)
        return ids, scored

    def _answers(self, chat: Conversation, text: str) -> tuple[str, list[Span]]:
        last = chat.turns[-1]
        # Some templates strip reasoning, as they would from a chat's history. It is to be learned.
        reasons = "</think>" in last["content"] and "tool_calls" not in last
        if reasons and len(chat.turns) - 1 in chat.scored and _reasoning(last) not in text:
            marked = self._render_marked(chat.turns, len(chat.turns) - 1, chat.tools)
            text = marked.replace(MARK, last["content"])
        spans = [self._span(chat, place, text) for place in chat.scored]
        for place, (start, end) in zip(chat.scored, spans, strict=True):
            turn = chat.turns[place]
            _check_calls(turn, text[start:end])
            answer = turn["content"].rpartition("</think>")[2].strip()
            if "tool_calls" not in turn and answer and answer.split()[-1] not in text[start:end]:
                raise ValueError("the assistant's words cannot be found in what it writes")
        return text, spans

    def _span(self, chat: Conversation, place: int, text: str) -> Span:
        """From where generation would start, through the token that ends the turn."""
        turns, turn = chat.turns, chat.turns[place]
        before = self._render(turns[:place], chat.tools, ask=True) if place else MARK
        is_prefix = text.startswith(before)
        # A closer's first appearance ends the turn, unless the turn's own words hold one.
        closers = self.closers if self.closer_ids else []
        closers = [] if any(closer in turn["content"] for closer in closers) else closers

        def closed(start: int) -> int | None:
            found = [(at, closer) for closer in closers if (at := text.find(closer, start)) >= 0]
            return min(found)[0] + len(min(found)[1]) if found else None

        if is_prefix and "tool_calls" not in turn and (end := closed(len(before))):
            return len(before), end
        # Otherwise, replace the turn with a marker and see which part of the text changes.
        marked = [*turns[:place], {"role": "assistant", "content": MARK}, *turns[place + 1 :]]
        head, found, tail = self._render(marked, chat.tools).partition(MARK)
        if not found:
            raise ValueError("the assistant's words cannot be found in what it writes")
        start = len(before) if is_prefix else _shared(head, text)
        end = max(start, len(text) - _shared(tail[::-1], text[::-1]))
        end += max((len(c) for c in self.closers if text.startswith(c, end)), default=0)
        if place + 1 < len(turns):  # Some templates write a tool's answer inside this turn.
            end = min(end, _shared(self._render_marked(turns, place + 1, chat.tools), text))
        return start, min(end, closed(start) or end)

    def _apply(self, turns: list[Turn], tools: Any, **options: Any) -> Any:
        tokenizer = self.tokens.pretrained
        template = self.dated(tokenizer.get_chat_template(None, tools))
        return tokenizer.apply_chat_template(turns, tools=tools, chat_template=template, **options)

    def dated(self, template: str) -> str:
        """transformers passes no function of ours to a template, so the date goes into its text."""
        return _NOW.sub(lambda call: repr(self.today.strftime(call[2])), template)


def plain_pieces(turns: list[Turn]) -> list[str]:
    """For a model with no template: the text that comes before each of the assistant's answers."""
    pieces = [""]
    for turn in turns:
        pieces[-1] += f"### {turn['role'].capitalize()}:\n"
        if turn["role"] == "assistant":
            pieces.append("\n\n")
        else:
            pieces[-1] += f"{turn['content']}\n\n"
    return pieces[:-1]


def all_texts(train: Source, form: Form) -> Iterator[str]:
    """What a vocabulary is learned from."""
    for rows in read(train, form.columns):
        for chat in form.read(rows):
            yield from (turn["content"] for turn in chat.turns if turn["role"] == "assistant")
            yield from [chat.turns[0]["content"]] if form.is_spaced else plain_pieces(chat.turns)


def _refuse_tools(chat: Conversation) -> None:
    if chat.tools or any("tool_calls" in turn for turn in chat.turns):
        raise ValueError("tools need an instruct model's template")


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _is_filled(turn: Turn) -> bool:
    return bool(turn["content"].strip() or "tool_calls" in turn)


def _reasoning(turn: Turn) -> str:
    inline = turn["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    apart = (turn[key] for key in _REASONING_KEYS if isinstance(turn.get(key), str))
    return next(apart, inline).strip()


def _check_calls(turn: Turn, written: str) -> None:
    for call in turn.get("tool_calls", ()):
        if call["function"]["name"] not in written:
            raise ValueError(f"it does not write the call to the tool {call['function']['name']!r}")


def left_out(chat: Conversation, text: str) -> Iterator[str]:
    """What a template drops on purpose. A turn that it drops for its role is an error."""
    for place, turn in enumerate(chat.turns):
        is_absent = turn["content"].strip() not in text
        if turn["role"] not in _USUAL_ROLES and is_absent:
            raise ValueError(f"it has no place for the role {turn['role']!r}")
        if turn["role"] == "system" and is_absent:
            yield "the system turn"
        if place in chat.scored and _reasoning(turn) not in text:
            yield "reasoning"
        elif place in chat.scored and "tool_calls" in turn and is_absent and not _reasoning(turn):
            yield "the words beside a tool call"
    for tool in chat.tools or ():
        if str(tool.get("function", tool).get("name", "")) not in text:
            yield "the tools"
