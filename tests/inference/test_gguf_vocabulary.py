"""A tokenizer that llama.cpp would not reproduce is refused, by the step that differs."""

import json

import pytest
from tokenizers import Tokenizer

from jaxtrain.errors import UserError
from tests.inference.models import ROWS, tokenizer

pytest.importorskip("gguf")
from jaxtrain.hf.gguf.vocabulary import Vocabulary

pytestmark = pytest.mark.core

SPLIT = {"type": "Split", "pattern": {"Regex": r"\p{N}+"}, "behavior": "Isolated", "invert": False}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
WORDS = {"type": "WordLevel", "vocab": {"<unk>": 0}, "unk_token": "<unk>"}


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("qwen", lambda t: t.update(model=WORDS), "WordLevel"),
        ("qwen", lambda t: t.update(normalizer={"type": "Lowercase"}), "normalizer Lowercase"),
        ("qwen", lambda t: t["pre_tokenizer"]["pretokenizers"].insert(0, SPLIT), r"p\{N\}\+"),
        ("qwen", lambda t: t["model"].update(ignore_merges=True), "with ignore_merges"),
        ("gpt2", lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(add_prefix_space=True),
         "add_prefix_space"),
        ("qwen", lambda t: t["added_tokens"][-1].update(rstrip=True), "rstrip.*<think>"),
        ("gemma", lambda t: t.update(normalizer={"type": "NFKC"}), "NFKC"),
        ("gemma", lambda t: t["model"]["vocab"].update(z9=t["model"]["vocab"].pop("<0xF0>")),
         "0xF0"),
        ("gemma", lambda t: t["model"]["merges"].pop(0), "but no merge"),
        ("llama2", lambda t: t.update(pre_tokenizer=METASPACE | {"split": True}), '"split": true'),
        ("llama2", lambda t: t.update(pre_tokenizer=METASPACE), "after some.*and not others"),
    ],
)  # fmt: skip
def test_refusals_name_the_step(kind, change, message):
    definition = json.loads(tokenizer(kind).backend_tokenizer.to_str())
    prompts = ["<s>a<over> b"]
    assert (
        len(Vocabulary.of(Tokenizer.from_str(json.dumps(definition)), ROWS, prompts).types) == ROWS
    )
    change(definition)
    with pytest.raises(UserError, match=message):
        Vocabulary.of(Tokenizer.from_str(json.dumps(definition)), ROWS, prompts)
