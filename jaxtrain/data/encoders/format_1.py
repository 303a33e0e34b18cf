"""The encoders of format 1 that have been replaced. A run that was trained with one keeps it."""

from collections import Counter
from typing import Any, ClassVar, Literal

import numpy as np

from jaxtrain.data.encoders.base import Columns, InputEncoder, Tally, find_column, texts
from jaxtrain.data.encoders.columns import MOST_CATEGORIES, Profile
from jaxtrain.data.encoders.labels import LabelIds, distinct, meaning
from jaxtrain.data.encoders.language import CUT_OFF, MARK, LanguageModelInput, answered_columns
from jaxtrain.data.encoders.subwords import Subwords
from jaxtrain.data.encoders.turns import Conversation, Form, Turn, assistant_places
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.errors import UserError

_ROLES = {"human": "user", "gpt": "assistant"}


class ChatInput(LanguageModelInput):
    """With two columns, a prompt's turns and a completion's, only the second is scored."""

    kind: Literal["chat"] = "chat"
    reads_nested: ClassVar[bool] = True
    closer: str = ""
    """What the template writes to end the assistant's turn."""

    @classmethod
    def fit(cls, columns: list[str], max_length: int, tokens: Subwords) -> "ChatInput":
        if tokens.learned or not tokens.pretrained.chat_template:
            raise UserError(
                "The data holds chat messages, but the model's tokenizer has no chat template. "
                "Set model.pretrained to an instruct model, or give prompt and completion columns."
            )
        chat = cls(columns=columns, shape=(max_length,), tokens=tokens)
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        ending = chat._render(probe).rpartition(MARK)[2]
        chat.closer = ending.rstrip() or ending
        special = [token for token in tokens.bare([chat.closer])[0] if token in tokens.special_ids]
        chat.closer_ids = tuple(special[:1])
        return chat

    def conversation_form(self) -> Form:
        return Form(prompt=self.columns[:-1], answer=self.columns[-1])

    def _encode_text(self, text: str) -> list[int]:
        return self.tokens.bare([self._render([{"role": "user", "content": text}], ask=True)])[0]

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        conversations = self._conversations(rows, columns)
        rendered = [text for text, _ in conversations]
        encodings = self.tokens.backend.encode_batch(rendered, add_special_tokens=False)
        examples, (length,) = {}, self.shape
        for row, ((_, spans), encoding) in enumerate(zip(conversations, encodings, strict=True)):
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            scored = np.zeros(len(starts), bool)
            for start, end in spans:
                scored |= (ends > start) & (starts < end)
            if not scored.any():
                tally.dropped("there is no assistant turn", rows, row)
            elif scored[length:].any():
                tally.dropped(CUT_OFF, rows, row)
            else:
                examples[row] = encoding.ids[:length], scored[:length]
        return answered_columns(rows, examples)

    def _conversations(
        self, rows: Chunk, columns: list[str]
    ) -> list[tuple[str, list[tuple[int, int]]]]:
        """Each row's text, and where in it the answers are."""
        from jinja2 import TemplateError

        conversations = []
        for index, cells in enumerate(zip(*map(rows.values, columns), strict=True)):
            try:
                parts = [_turns(cell) for cell in cells]
                turns = [turn for part in parts for turn in part]
                text = self._render(turns)
                first = max(len(turns) - len(parts[-1]), 1)
                answers = [place for place in assistant_places(turns) if place >= first]
                conversations.append((text, [self._span(turns, p, text) for p in answers]))
            except (TemplateError, TypeError, ValueError) as error:
                raise UserError(
                    f"{rows.locate(index)}: this conversation does not fit the model's chat "
                    f"template: {error}. Correct or remove the row."
                ) from None
        return conversations

    def _span(self, turns: list[Turn], place: int, text: str) -> tuple[int, int]:
        before = self._render(turns[:place], ask=True)
        through = text if place == len(turns) - 1 else self._render(turns[: place + 1])
        if text.startswith(through) and through.startswith(before):
            closed = through.rstrip().endswith(self.closer)
            return len(before), len(through.rstrip() if closed else through)
        # Some templates, such as Qwen3's, write a turn differently once others follow it.
        head, found, tail = self._render_marked(turns, place).partition(MARK)
        if not (found and text.startswith(head) and text.endswith(tail)):
            raise ValueError("the assistant's words cannot be found in what it writes")
        closer = len(self.closer) if tail.startswith(self.closer) else 0
        return len(head), len(text) - len(tail) + closer


def _turns(cell: Any) -> list[Turn]:
    """Turns with a role and content, from those or from ShareGPT's `from` and `value`."""
    if not isinstance(cell, list) or not cell or not all(isinstance(t, dict) for t in cell):
        raise ValueError("it must be a list of turns, each with a role and content")
    turns = []
    for given in cell:
        turn = {key: value for key, value in given.items() if value is not None}
        role = turn.get("role", turn.get("from"))
        content = turn.get("content", turn.get("value", "" if "tool_calls" in turn else None))
        if not isinstance(role, str) or not isinstance(content, str):
            raise ValueError("each turn needs a role and content, both text")
        turns.append(turn | {"role": _ROLES.get(role.lower(), role.lower()), "content": content})
    return turns


class CompletionInput(LanguageModelInput):
    """Scores the completion and the end-of-text token, but not the prompt."""

    kind: Literal["completion"] = "completion"

    def encode_chat(self, chat: Conversation) -> tuple[list[int], str]:
        """Its prompts never went through the model's template."""
        return super().encode_chat(chat._replace(is_text=True))

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        examples = {}
        # Tokenised apart, so that a prompt has the same tokens here as when generating.
        prompts, completions = (self.tokens.bare(texts(rows, column)) for column in columns)
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            prompt = self.tokens.prefix + prompt or [self.tokens.filler_id]
            ids = prompt + completion + self.end_ids
            if len(ids) > self.shape[0]:
                tally.dropped(CUT_OFF, rows, row)
            else:
                examples[row] = ids, np.arange(len(ids)) >= len(prompt)
        return answered_columns(rows, examples)


class TableInput(InputEncoder):
    """Numbers are standardised, and the mean stands in for a missing one. Categories are one-hot,
    with a last place for the rare and the unseen."""

    kind: Literal["table"] = "table"
    scales: dict[str, tuple[float, float]]
    categories: dict[str, list[str]]

    @classmethod
    def fit(cls, profiles: list[Profile]) -> "TableInput":
        numbers = {p.name: p.moments for p in profiles if p.numeric}
        scales = {name: (float(m.mean[0]), float(m.std[0])) for name, m in numbers.items()}
        categories = {p.name: _common(p.counts) for p in profiles if not p.numeric}
        width = len(scales) + sum(len(names) + 1 for names in categories.values())
        columns = [p.name for p in profiles]
        return cls(columns=columns, shape=(width,), scales=scales, categories=categories)

    def find_columns(self, source: Source) -> list[str]:
        return [find_column(source, name, "data.inputs") for name in self.columns]

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        parts = []
        for name, column in zip(self.columns, columns, strict=True):
            if name in self.scales:
                values, (mean, std) = rows.numbers(column), self.scales[name]
                missing = np.isnan(values)
                parts.append(np.where(missing, 0, (values - mean) / std)[:, None])
            else:
                texts, which = distinct(rows, column)
                missing = np.array([not text for text in texts])[which]
                # An unknown category has the id -1, which is the last place.
                ids = LabelIds(self.categories[name]).find(self._as_read(texts, name, rows))[which]
                tally.note("unseen", name, rows, (ids < 0) & ~missing)
                parts.append(np.eye(len(self.categories[name]) + 1, dtype=np.float32)[ids])
            tally.note("missing", name, rows, missing)
        return {"inputs": np.concatenate(parts, axis=1, dtype=np.float32)}

    def _as_read(self, texts: list[str], name: str, rows: Chunk) -> list[str]:
        """pandas turns a file's `NA` into a missing value, which is still that category."""
        if rows.source.paths or "" in self.categories[name]:
            return texts
        return [text or "NA" for text in texts]


def _common(counts: Counter[str]) -> list[str]:
    merged: Counter[str] = Counter()
    for text, count in counts.items():
        merged[str(meaning(text))] += count
    # In a large table, a category seen once teaches the model what to do with unseen ones.
    least = 2 if merged.total() >= 100 else 1
    return sorted(text for text, count in merged.most_common(MOST_CATEGORIES) if count >= least)
