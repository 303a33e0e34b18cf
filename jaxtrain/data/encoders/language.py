"""Examples for language models: running text, documents, and prompts with completions."""

from collections.abc import Iterator
from typing import Literal

from jaxtrain.data.dataset import IGNORE, Ragged
from jaxtrain.data.encoders.base import Columns, Tally
from jaxtrain.data.encoders.tokens import TokenInput
from jaxtrain.data.encoders.words import texts
from jaxtrain.data.source import Source
from jaxtrain.data.splits import Rows, read

CUT_OFF = "the answer is cut off by data.max_length"
_PASSAGE = 2**16


def causal_columns(inputs: list[list[int]], targets: list[list[int]]) -> Columns:
    # Nothing comes before a row's first token, so nothing can predict it.
    return {"inputs": Ragged.of(inputs), "targets": Ragged.of([[IGNORE, *t[1:]] for t in targets])}


class LanguageInput(TokenInput):
    kind: Literal["language"] = "language"
    causal: bool

    def encode(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        return {"inputs": self.encode_scored(rows, columns, tally)["inputs"]}

    def encode_scored(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        documents = self.tokens.bare(texts(rows, columns[0]))
        if self.causal:
            # A document that is cut short loses this end token, as it should: it has not ended.
            documents = [ids + self.end_ids for ids in documents]
        tally.truncated += sum(len(ids) > self.room for ids in documents)
        return self._examples([ids[: self.room] for ids in documents])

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
        inputs = [self.tokens.prefix + ids or [self.tokens.filler_id] for ids in documents]
        return causal_columns(inputs, inputs)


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


class CompletionInput(TokenInput):
    """Scores the completion and the end-of-text token, but not the prompt."""

    kind: Literal["completion"] = "completion"

    def encode(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        prompts = [self.encode_prompt(text) for text in texts(rows, columns[0])]
        return {"inputs": Ragged.of([ids[: self.shape[0]] for ids in prompts])}

    def encode_scored(self, rows: Rows, columns: list[str], tally: Tally) -> Columns:
        inputs, targets = [], []
        # Tokenised apart, so that a prompt has the same tokens here as when generating.
        prompts, completions = (self.tokens.bare(texts(rows, column)) for column in columns)
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt = self.tokens.prefix + prompt or [self.tokens.filler_id]
            answer = completion + self.end_ids
            if len(prompt) + len(answer) > self.shape[0]:
                tally.dropped[CUT_OFF] += 1
            else:
                inputs.append(prompt + answer)
                targets.append([IGNORE] * len(prompt) + answer)
        return causal_columns(inputs, targets)
