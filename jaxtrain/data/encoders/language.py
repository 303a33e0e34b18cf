"""Examples for language models: running text, and documents."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from jaxtrain.data.dataset import IGNORE, ROW, Ragged
from jaxtrain.data.encoders.base import Columns, Tally, texts
from jaxtrain.data.encoders.subwords import Subwords, TokenInput
from jaxtrain.data.encoders.turns import Conversation, Form, Turn
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.splits import read

Example = tuple[list[int], np.ndarray]
"""Token ids, and which of them are scored."""
CUT_OFF = "the answer is cut off by data.max_length"
MARK = "\ue000\ue001"
"""Stands in for a turn's words, to show where a template puts them."""
_PASSAGE = 2**16
_LAYOUTS = {
    "plain": "{% for turn in messages %}"
    "{{ '### ' + turn['role'] | capitalize + ':\\n' + turn['content'] }}"
    "{{ eos_token if turn['role'] == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}",
    "joined": "{% for turn in messages %}"
    "{{ turn['content'] }}{{ eos_token if turn['role'] == 'assistant' else '' }}{% endfor %}",
}


def layout_template(layout: str, tokens: Subwords) -> str:
    """A chat template by which other tools lay out a chat as a run without one did."""
    return "{{ bos_token }}" * bool(tokens.prefix) + _LAYOUTS[layout]


def models_template(tokens: Subwords) -> Any:
    """None if it has none, or only the one that an earlier run wrote for other tools."""
    template = None if tokens.learned else tokens.pretrained.chat_template
    return None if template == layout_template("plain", tokens) else template


def _causal_columns(documents: list[list[int]], scored: np.ndarray | bool = True) -> Columns:
    inputs = Ragged.of(documents)
    targets = np.where(scored, inputs.values, IGNORE)
    targets[inputs.offsets[:-1]] = IGNORE  # Nothing comes before a first token to predict it.
    return {"inputs": inputs, "targets": Ragged(targets, inputs.offsets)}


def answered_columns(rows: Chunk, examples: Mapping[int, Example]) -> Columns:
    """From the examples of those rows that are kept, by their index in `rows`."""
    scored = Ragged.of([flags for _, flags in examples.values()], bool).values
    columns = _causal_columns([ids for ids, _ in examples.values()], scored)
    return columns | {ROW: rows.start + np.array([*examples], np.int64)}


class LanguageModelInput(TokenInput):
    """Text that is its own target."""

    closer_ids: tuple[int, ...] = ()
    """Tokens that end an answer, besides the end of a text."""

    @property
    def end_ids(self) -> list[int]:
        return sorted({*self.tokens.end_ids, *self.closer_ids})

    def started(self, ids: list[int]) -> list[int]:
        """After the start token, unless the text has its own."""
        prefix = self.tokens.prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def ended(self, ids: list[int]) -> list[int]:
        """Before the end token, unless the text has its own, perhaps with a line break after it."""
        ends, last = self.end_ids, ids[-2:]
        if len(last) == 2 and last[0] in ends and not self.tokens.backend.decode(last[1:]).strip():
            return ids
        return ids if set(ids[-1:]) & set(ends) else ids + self.tokens.end_ids

    def _encode_text(self, text: str) -> list[int]:
        return self.started(self.tokens.bare([text])[0]) or [self.tokens.filler_id]

    def conversation_form(self) -> Form:
        """The columns of the prompts and the answers. Running text has no answers."""
        return Form(prompt=self.columns[:1], answer="".join(self.columns[1:]))

    def form_in(self, source: Source, answered: bool) -> Form:
        """The same in another source, which need have no answers unless it is `answered`."""
        form = self.conversation_form()
        return form.within(source) if answered else form.asking(source)

    def encode_chat(self, chat: Conversation) -> tuple[list[int], str]:
        """The ids that ask for the next turn; and their text, if a template has rendered them."""
        if self._is_bare_text(chat):
            return self._encode_text(chat.turns[0]["content"]), ""
        if not self.has_template:
            raise ValueError("it has no chat template and saw no chats, so it takes only a text")
        return self._through_template(chat)

    def _is_bare_text(self, chat: Conversation) -> bool:
        """A question given as a turn asks for the template, unless it has been through it."""
        if [turn["role"] for turn in chat.turns] != ["user"] or chat.tools:
            return False
        if chat.is_text or not self.has_template:
            return True
        return not self.tokens.control_ids.isdisjoint(*self.tokens.bare([chat.turns[0]["content"]]))

    def written(self, chat: Conversation, place: int) -> str:
        """What the model was to write for this turn."""
        return chat.turns[place]["content"]

    def leaves_space(self, turns: list[Turn]) -> bool:
        """Whether a prompt's last space may be left for the model to write, as part of a word."""
        return False

    @property
    def has_template(self) -> bool:
        return bool(models_template(self.tokens))

    def _through_template(self, chat: Conversation) -> tuple[list[int], str]:
        text = self._render(chat.turns, chat.tools, ask=True)
        return self.tokens.bare([text])[0], text

    def _render(self, turns: list[Turn], tools: Any = None, ask: bool = False) -> str:
        return self._apply(turns, tools, tokenize=False, add_generation_prompt=ask)

    def _render_marked(self, turns: list[Turn], place: int, tools: Any = None) -> str:
        marked = [*turns[:place], turns[place] | {"content": MARK}, *turns[place + 1 :]]
        return self._render(marked, tools)

    def _apply(self, turns: list[Turn], tools: Any, **options: Any) -> Any:
        return self.tokens.pretrained.apply_chat_template(turns, tools=tools, **options)

    def dated(self, template: str) -> str:
        """A chat template with the date that the run gave it, if it fixed one."""
        return template

    @property
    def outputs(self) -> int:
        return self.vocabulary_size


class LanguageInput(LanguageModelInput):
    kind: Literal["language"] = "language"
    causal: bool
    may_be_marked: bool = False
    """Whether to avoid adding a start or end token to a document that already has one."""

    @classmethod
    def fit_causal(
        cls, train: Source, columns: list[str], length: int, tokens: Subwords
    ) -> "LanguageInput":
        """Texts that a chat template has rendered all end in the token that closes a turn."""
        sample = texts(next(read(train, columns, at_once=20)), columns[0])
        lasts = {ids[-1] for ids in tokens.bare([text.rstrip()[-200:] for text in sample]) if ids}
        closers = tuple(lasts) if len(lasts) == 1 and lasts <= tokens.control_ids else ()
        fields = {"columns": columns, "shape": (length,), "tokens": tokens, "closer_ids": closers}
        return cls(**fields, causal=True, may_be_marked=True)

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        documents = self.tokens.bare(texts(rows, columns[0]))
        # A document that loses its end loses its end token, as it should: it has not ended.
        if self.may_be_marked:
            documents = [
                self.started(self.ended(ids))[len(self.tokens.prefix) :] for ids in documents
            ]
        elif self.causal:
            documents = [ids + self.end_ids for ids in documents]
        tally.truncated(rows, (len(ids) > self.room for ids in documents))
        return self._examples([self.cut(ids) for ids in documents])

    def blocks(self, source: Source) -> Iterator[tuple[int, Columns]]:
        """Running text in blocks of `max_length`, with the number of pieces read for each lot."""
        left: list[int] = []
        for pieces, passage in passages(source):
            left += self.tokens.bare([passage])[0]
            whole = len(left) - len(left) % self.room
            blocks = [left[start : start + self.room] for start in range(0, whole, self.room)]
            yield pieces, self._examples(blocks)
            left = left[whole:]
        if len(left) > self.causal:
            yield 0, self._examples([left])

    @property
    def room(self) -> int:
        return self.shape[0] - len(self.tokens.prefix) if self.causal else super().room

    def _examples(self, documents: list[list[int]]) -> Columns:
        if not self.causal:
            return {"inputs": Ragged.of([self.tokens.wrap(ids) for ids in documents])}
        prefix, filler = self.tokens.prefix, self.tokens.filler_id
        return _causal_columns([prefix + ids or [filler] for ids in documents])


def passages(source: Source) -> Iterator[tuple[int, str]]:
    """Plain text in stretches that tokenise as they would within the whole."""
    text = ""
    for rows in read(source, ["text"]):
        text, pieces, start = text + "".join(rows.texts("text")), len(rows), 0
        while len(text) - start > _PASSAGE:
            end = _break_before(text, start, start + _PASSAGE)
            yield pieces, text[start:end]
            pieces, start = 0, end
        text = text[start:]
    yield 0, text


def _break_before(text: str, start: int, end: int) -> int:
    """The last place where a word is followed by a space; no token spans that."""
    for place in range(end, start + 1, -1):
        if text[place] == " " and text[place - 1].isalnum():
            return place
    return end
