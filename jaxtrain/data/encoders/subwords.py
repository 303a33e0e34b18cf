"""A subword tokenizer: a Hugging Face one, or a byte-level BPE that is learned from train."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PrivateAttr

from jaxtrain.data.dataset import ROW, Dataset, Ragged
from jaxtrain.data.encoders.base import Columns, Fitted, InputEncoder, InputKind, Tally
from jaxtrain.data.sources.base import Chunk
from jaxtrain.errors import JaxtrainError, UserError

END_OF_TEXT = "<|endoftext|>"


class Subwords(Fitted):
    """The fields hold what a run needs, so that the tokenizer is loaded only to tokenise."""

    size: int
    prefix: list[int] = Field(default_factory=list)
    suffix: list[int] = Field(default_factory=list)
    """The special tokens before and after a single text."""
    end_id: int | None = None
    mask_id: int | None = None
    filler_id: int = 0
    """Stands in for a text or word that gives no tokens."""
    special_ids: list[int] = Field(default_factory=list)
    truncation_side: Literal["left", "right"] = "right"
    """The end from which a long text loses tokens."""
    learned: dict[str, Any] | None = None
    """The BPE, as `tokenizers` writes it. A pretrained tokenizer is saved with its model."""
    _load: Callable[[], Any] | None = PrivateAttr(None)

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> "Subwords":
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts, trainer)
        learned = json.loads(tokenizer.to_str())
        return cls(size=tokenizer.get_vocab_size(), end_id=0, special_ids=[0], learned=learned)

    def with_pair_separator(self) -> "Subwords":
        """Of a learned BPE, where nothing else shows where the second text starts."""
        from tokenizers import Tokenizer, processors

        tokenizer = Tokenizer.from_str(json.dumps(self.learned))
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A", pair=f"$A {END_OF_TEXT} $B", special_tokens=[(END_OF_TEXT, 0)]
        )
        return self.model_validate(self.model_dump() | {"learned": json.loads(tokenizer.to_str())})

    @classmethod
    def pretrained_by(cls, load: Callable[[], Any] | None) -> "Subwords":
        tokens = cls(size=0)
        tokens.attach(load)
        tokenizer, probe = tokens.pretrained, tokens.backend.encode("a")
        text = [place for place, owner in enumerate(probe.sequence_ids) if owner is not None]
        if text:
            tokens.prefix, tokens.suffix = probe.ids[: text[0]], probe.ids[text[-1] + 1 :]
        tokens.size, tokens.truncation_side = len(tokenizer), tokenizer.truncation_side
        tokens.end_id, tokens.mask_id = tokenizer.eos_token_id, tokenizer.mask_token_id
        fillers = (tokenizer.unk_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, 0)
        tokens.filler_id = next(token for token in fillers if token is not None)
        added = tokens.backend.get_added_tokens_decoder()
        special = {index for index, token in added.items() if token.special}
        tokens.special_ids = sorted(special | set(tokenizer.all_special_ids))
        return tokens

    def attach(self, load: Callable[[], Any] | None) -> None:
        self._load = load

    @cached_property
    def pretrained(self) -> Any:
        """The transformers tokenizer."""
        if self._load is None:
            raise JaxtrainError("This model's text needs its Hugging Face tokenizer.")
        return self._load()

    @cached_property
    def backend(self) -> Any:
        """A `tokenizers.Tokenizer` of our own, which neither pads nor truncates."""
        from tokenizers import Tokenizer

        if self.learned:
            return Tokenizer.from_str(json.dumps(self.learned))
        if not hasattr(self.pretrained, "backend_tokenizer"):
            raise UserError(
                "The model's tokenizer has no tokenizer.json form, which jaxtrain needs. "
                "Choose another model.pretrained."
            )
        backend = Tokenizer.from_str(self.pretrained.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        return backend

    @property
    def end_ids(self) -> list[int]:
        return [] if self.end_id is None else [self.end_id]

    @property
    def unknown_id(self) -> int | None:
        """A byte-level tokenizer has none, or gives that name to its end-of-text token."""
        return None if self.filler_id == self.end_id else self.filler_id

    @cached_property
    def control_ids(self) -> set[int]:
        """Added tokens such as `<end_of_turn>`, which not every tokenizer calls special."""
        added = self.backend.get_added_tokens_decoder()
        marks = {i for i, token in added.items() if token.special or token.content[:1] == "<"}
        return marks - {self.unknown_id}

    def bare(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids, with no special tokens added."""
        return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def wrap(self, ids: list[int]) -> list[int]:
        return self.prefix + ids + self.suffix or [self.filler_id]


class TokenInput(InputEncoder):
    """The base of every input that is cut into subwords."""

    input_kind: ClassVar[InputKind] = "tokens"
    dtype: str = "int32"
    tokens: Subwords

    @property
    def rows_at_once(self) -> int:
        return 512

    @property
    def vocabulary_size(self) -> int:
        return self.tokens.size

    @property
    def room(self) -> int:
        """How many of a text's own tokens fit beside the special ones."""
        return self.shape[0] - len(self.tokens.prefix) - len(self.tokens.suffix)

    def cut(self, ids: list[int]) -> list[int]:
        """As much of a text as fits."""
        is_left = self.tokens.truncation_side == "left"
        return ids[max(len(ids) - self.room, 0) :] if is_left else ids[: self.room]

    def fitted(self, ids: list[int]) -> list[int]:
        """That, between the special tokens."""
        return self.tokens.wrap(self.cut(ids))

    def truncated(self, whole: list[list[int]], rows: Chunk, tally: Tally) -> Ragged:
        tally.truncated(rows, (len(ids) > self.room for ids in whole))
        return Ragged.of([self.fitted(ids) for ids in whole])

    def count(self, examples: Columns, rows: Chunk, tally: Tally) -> None:
        if (unknown := self.tokens.unknown_id) is None:
            return
        origins = np.asarray(examples.get(ROW, rows.start + np.arange(len(rows))))
        excess = np.zeros(len(origins))  # Of each example's unknown tokens over its known ones.
        for name in Dataset.of(examples).streams:
            if isinstance(ids := examples[name], Ragged):
                is_known = ~np.isin(ids.values, self.tokens.special_ids)
                votes = (ids.values == unknown).astype(int) - is_known
                excess += np.diff(np.append(0, votes.cumsum())[ids.offsets])
        tally.note_rows(("unreadable", ", ".join(self.columns)), origins[excess > 0])

    def show(self, example: np.ndarray) -> str:
        return self.tokens.backend.decode(example.tolist(), skip_special_tokens=False)
