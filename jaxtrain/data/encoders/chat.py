"""Conversations, rendered by the tokenizer's template and scored on the assistant's tokens.

Few templates mark those tokens, so their places are found by rendering parts of the conversation.
"""

from typing import Any, Literal

import numpy as np

from jaxtrain.data.dataset import IGNORE, Ragged
from jaxtrain.data.encoders.base import Columns, Tally
from jaxtrain.data.encoders.language import CUT_OFF, causal_columns
from jaxtrain.data.encoders.tokens import TokenInput, Tokens
from jaxtrain.data.splits import Rows
from jaxtrain.errors import UserError

Turn = dict[str, Any]
_MARK = "\ue000\ue001"
_ROLES = {"human": "user", "gpt": "assistant"}


class ChatInput(TokenInput):
    """With two columns, a prompt's turns and a completion's, only the second is scored."""

    kind: Literal["chat"] = "chat"
    closer: str = ""
    """What the template writes to end the assistant's turn."""
    closer_ids: tuple[int, ...] = ()

    @classmethod
    def fit(cls, columns: list[str], max_length: int, tokens: Tokens) -> "ChatInput":
        if tokens.learned or not tokens.pretrained.chat_template:
            raise UserError(
                "The data holds chat messages, but the model's tokenizer has no chat template. "
                "Set model.pretrained to an instruct model, or give prompt and completion columns."
            )
        chat = cls(columns=columns, shape=(max_length,), tokens=tokens)
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        ending = chat._render(probe).rpartition(_MARK)[2]
        chat.closer = ending.rstrip() or ending
        special = [token for token in tokens.bare([chat.closer])[0] if token in tokens.special_ids]
        chat.closer_ids = tuple(special[:1])
        return chat

    @property
    def end_ids(self) -> list[int]:
        return sorted({*super().end_ids, *self.closer_ids})

    def encode_prompt(self, text: str) -> list[int]:
        return self.tokens.bare([self._render([{"role": "user", "content": text}], ask=True)])[0]

    def encode(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        rendered = [text for text, _ in self._conversations(rows, columns)]
        return {"inputs": Ragged.of([ids[: self.shape[0]] for ids in self.tokens.bare(rendered)])}

    def encode_scored(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        conversations = self._conversations(rows, columns)
        rendered = [text for text, _ in conversations]
        encodings = self.tokens.backend.encode_batch(rendered, add_special_tokens=False)
        inputs, targets = [], []
        for (_, spans), encoding in zip(conversations, encodings, strict=True):
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            scored = np.zeros(len(starts), bool)
            for start, end in spans:
                scored |= (ends > start) & (starts < end)
            if not scored.any():
                tally.dropped["there is no assistant turn"] += 1
            elif scored[self.shape[0] :].any():
                tally.dropped[CUT_OFF] += 1
            else:
                inputs.append(encoding.ids[: self.shape[0]])
                targets.append(np.where(scored, encoding.ids, IGNORE)[: self.shape[0]].tolist())
        return causal_columns(inputs, targets)

    def _conversations(
        self, rows: Rows, columns: list[str]
    ) -> list[tuple[str, list[tuple[int, int]]]]:
        """Each row's text, and where in it the answers are."""
        from jinja2 import TemplateError

        conversations = []
        for index, cells in enumerate(zip(*map(rows.values, columns), strict=True)):
            try:
                parts = [_turns(cell) for cell in cells]
                turns = [turn for part in parts for turn in part]
                text = self._render(turns)
                last_part = range(max(len(turns) - len(parts[-1]), 1), len(turns))
                answers = [place for place in last_part if turns[place]["role"] == "assistant"]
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
        marked = [*turns[:place], turns[place] | {"content": _MARK}, *turns[place + 1 :]]
        head, found, tail = self._render(marked).partition(_MARK)
        if not (found and text.startswith(head) and text.endswith(tail)):
            raise ValueError("the assistant's words cannot be found in what it writes")
        closer = len(self.closer) if tail.startswith(self.closer) else 0
        return len(head), len(text) - len(tail) + closer

    def _render(self, turns: list[Turn], ask: bool = False) -> str:
        tokenizer = self.tokens.pretrained
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask)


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
