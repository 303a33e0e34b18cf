"""A tokenizer, as one of llama.cpp's two: byte-level BPE, or SentencePiece's BPE.

llama.cpp reads no definition. It has a fixed set of ways to cut a text, each with a name, so a
tokenizer is written only if its definition is one of those.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import Tokenizer

from jaxtrain.errors import UserError

Step = dict[str, Any]

_SPACE = "▁"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_LLAMA3.replace("{1,3}", ""), "bytes"), False): "qwen2",
}
"""llama.cpp's names, by the cuts, and by whether a word that is a token is taken whole.

Its `tekken` is left out: it only comes near that pattern, and cuts Hindi words apart.
"""
_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_NO_MERGE = "☃ ☃"
"""llama.cpp wants at least one merge. Bytes are never written with this character."""


@dataclass
class Vocabulary:
    tokens: list[str]
    types: list[TokenType]
    splitter: str | None = None
    """llama.cpp's name for a byte-level pre-tokenizer. None for SentencePiece's kind."""
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    adds_space: bool = False
    """Whether llama.cpp puts a space before a text, and after each special token."""
    lead: str = ""
    """What a prompt must start with, where the tokenizer adds a space and llama.cpp cannot."""

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, rows: int, prompts: Sequence[str], placeholder: str | None = None
    ) -> "Vocabulary":
        """With a token for each of the embedding's `rows`, which `placeholder` may lie beyond.

        `prompts` are like those in training.
        """
        definition = json.loads(tokenizer.to_str())
        model = definition["model"]
        if model["type"] != "BPE":
            raise _refusal(f"is a {model['type']} model, not BPE")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(option):
                raise _refusal(f"sets {option}")
        vocabulary = cls(*_listed(definition, rows, placeholder))
        if model.get("byte_fallback"):
            vocabulary._as_sentencepiece(definition)
            if _adds_space(definition):
                vocabulary._match_spaces(tokenizer, definition, prompts)
        else:
            vocabulary.splitter = _splitter(definition)
            vocabulary.merges = [" ".join(pair) for pair in model["merges"]] or [_NO_MERGE]
        return vocabulary

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(len(self.tokens))
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_token_merges(self.merges)
        writer.add_token_scores(self.scores)
        writer.add_add_space_prefix(self.adds_space)

    def _as_sentencepiece(self, definition: Step) -> None:
        """llama.cpp joins any two pieces that spell a token, taking the best score first.

        No merge reaches into a stretch that ends as one token. So a token is always made by the
        merge that makes it when it stands alone, and that merge's rank serves as its score.
        """
        model = definition["model"]
        pieces, ranks = model["vocab"], {tuple(pair): n for n, pair in enumerate(model["merges"])}
        if model.get("ignore_merges"):
            raise _refusal("sets ignore_merges beside byte_fallback")
        for byte in range(256):
            if (name := f"<0x{byte:02X}>") in pieces:
                self.types[pieces[name]] = TokenType.BYTE
            elif byte > 127 or chr(byte) not in pieces:
                raise _refusal(f"has no token for the byte {name}")
        self.scores = [-float(len(ranks))] * len(self.tokens)
        for index, token in enumerate(self.tokens):
            kind = self.types[index]
            if kind not in (TokenType.NORMAL, TokenType.USER_DEFINED):
                continue
            parts, rank = _merged(token, ranks)
            if len(parts) == 1:
                self.scores[index] = -float(rank)
                if _SPACE in token:  # Gemma adds runs of spaces, which must be written as spaces.
                    self.types[index] = TokenType.NORMAL
            elif len(parts) == 2 and kind == TokenType.NORMAL and all(p in pieces for p in parts):
                raise _refusal(f"has the token {token!r} but no merge of {parts}")

    def _match_spaces(self, tokenizer: Tokenizer, definition: Step, prompts: Sequence[str]) -> None:
        """transformers has three rules for the space before a text, and llama.cpp has one."""
        added = [token | {"normalized": False} for token in definition["added_tokens"]]

        def ids(tokenizer: Tokenizer, lead: str = "") -> list[list[int]]:
            return [tokenizer.encode(lead + text, add_special_tokens=False).ids for text in prompts]

        for adds_space, lead in ((True, ""), (False, ""), (False, " ")):
            normalizer = {"type": "Sequence", "normalizers": [_PREPEND] * adds_space + [_ESCAPE]}
            changes = {"normalizer": normalizer, "pre_tokenizer": None, "added_tokens": added}
            if ids(Tokenizer.from_str(json.dumps(definition | changes)), lead) == ids(tokenizer):
                self.adds_space, self.lead = adds_space, lead
                return
        raise _refusal("puts a space after some of its chat template's tokens and not others")


def _listed(
    definition: Step, rows: int, placeholder: str | None
) -> tuple[list[str], list[TokenType]]:
    found = {
        index: (text, TokenType.NORMAL) for text, index in definition["model"]["vocab"].items()
    }
    prepends = _PREPEND in _steps(definition["normalizer"])
    for token in definition["added_tokens"]:
        text = token["content"]
        for option in ("lstrip", "rstrip", "single_word", *["normalized"] * prepends):
            if token[option]:
                raise _refusal(f"sets {option} on the added token {text!r}")
        found[token["id"]] = text, TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if any(index >= rows and text != placeholder for index, (text, _) in found.items()):
        raise _refusal(f"has {max(found) + 1} tokens, and the embedding only {rows} rows")
    listed = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(rows)]
    tokens = [text for text, _ in listed]
    if len(set(tokens)) < rows:
        twice = next(first for first, second in pairwise(sorted(tokens)) if first == second)
        raise _refusal(f"has the token {twice!r} twice")
    return tokens, [kind for _, kind in listed]


def _splitter(definition: Step) -> str:
    # NFC changes only text whose accents were typed apart from their letters.
    if others := [step for step in _steps(definition["normalizer"]) if step["type"] != "NFC"]:
        raise _refusal(f"has the normalizer {others[0]['type']}")
    steps = _steps(definition["pre_tokenizer"])
    cuts = tuple(cut for step in steps for cut in _cuts(step))
    is_whole = bool(definition["model"].get("ignore_merges"))
    if (cuts, is_whole) not in _SPLITTERS:
        if any(r"\p{Lu}\p{Lt}" in cut for cut in cuts):
            raise _refusal("cuts words by case and at accents, as Mistral's Tekken does")
        raise _refusal(f"has the pre-tokenizer {list(cuts)}{' with ignore_merges' * is_whole}")
    return _SPLITTERS[cuts, is_whole]


def _cuts(step: Step) -> Iterator[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            yield from ["words", "bytes"] if step.get("use_regex", True) else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            yield "digits"
        case {
            "type": "Split",
            "pattern": {"Regex": regex},
            "behavior": "Isolated",
            "invert": False,
        }:
            yield regex
        case _:
            yield json.dumps(step)


def _adds_space(definition: Step) -> bool:
    """Refuses any step but writing spaces as a mark, and putting one before the text."""
    normalizers = _steps(definition["normalizer"])
    if normalizers not in ([], [_ESCAPE], [_PREPEND, _ESCAPE]):
        raise _refusal(f"has the normalizer {[step['type'] for step in normalizers]}")
    match _steps(definition["pre_tokenizer"]):
        case [] | [{"type": "Split", "pattern": {"String": " "}}] if normalizers:
            return _PREPEND in normalizers  # No space is left for that split to cut at.
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            return _PREPEND in normalizers or step["prepend_scheme"] != "never"
        case steps:
            raise _refusal(f"has the pre-tokenizer {json.dumps(steps, ensure_ascii=False)}")


def _steps(step: Step | None) -> list[Step]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    inner = step.get("normalizers") or step.get("pretokenizers") or []
    return [each for one in inner for each in _steps(one)]


def _merged(text: str, ranks: Mapping[tuple[str, ...], int]) -> tuple[list[str], int]:
    """What the merges make of a text, and the rank of the last one used."""
    parts, rank = list(text), 0
    while found := [(ranks[p], at) for at, p in enumerate(pairwise(parts)) if p in ranks]:
        rank, at = min(found)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts, rank


def _refusal(trait: str) -> UserError:
    return UserError(
        f"--format gguf: this model's tokenizer {trait}, so llama.cpp would not give the tokens "
        "that the model was trained on. Use --format hf."
    )
