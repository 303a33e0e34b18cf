"""Our choice of a tokenizer's class, against `AutoTokenizer`'s."""

import json
import subprocess
import sys

import pytest

from jaxtrain.errors import UserError
from jaxtrain.hf.saving import write_preprocessor
from tests.hf import tiny

TEXT = "Déjà vu,  12 times\n"


def with_tokenizer(folder, family, described, **settings):
    """A model whose tokenizer_config.json names no class, unless `described` does."""
    base = tiny.configured(folder, family, **settings)
    tiny.write_preprocessor(folder, family)
    file = folder / "tokenizer_config.json"
    stored = json.loads(file.read_text())
    del stored["tokenizer_class"]
    file.write_text(json.dumps(stored | described))
    return base


@pytest.mark.core
@pytest.mark.parametrize("family", tiny.ENCODERS + tiny.DECODERS)
@pytest.mark.parametrize("place", ["tokenizer_config.json", "config.json"])
def test_the_tokenizer_is_the_one_that_auto_tokenizer_gives(tmp_path, family, place):
    from transformers import AutoTokenizer

    own = type(tiny.tiny_tokenizer(family)).__name__
    for name in (None, own, f"{own}Fast", "PreTrainedTokenizerFast", "UnheardOfTokenizer"):
        named = {"tokenizer_class": name} if name else {}
        described, settings = ({}, named) if place == "config.json" else (named, {})
        base = with_tokenizer(tmp_path / str(name), family, described, **settings)
        try:
            theirs = AutoTokenizer.from_pretrained(base.name)
        except Exception:  # Some of these names do not suit the tiny vocabulary.
            with pytest.raises(UserError, match="Cannot load the tokenizer"):
                base.tokenizer()
            continue
        ours = base.tokenizer()
        if type(theirs).__name__ == "CodeLlamaTokenizer":  # transformers 5.0 mistakes Llama for it.
            assert type(ours).__name__ == "TokenizersBackend"
            continue
        if type(theirs).__name__ == "DebertaV2Tokenizer" and not theirs("").input_ids:
            # transformers 5.0 leaves out [CLS] and [SEP], and we put them back.
            theirs.backend_tokenizer.post_processor = ours.backend_tokenizer.post_processor
        assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str(), name
        assert ours.special_tokens_map == theirs.special_tokens_map, name
        assert ours(TEXT).input_ids == theirs(TEXT).input_ids, name


@pytest.mark.core
def test_a_tokenizers_remote_code_is_never_run(tmp_path):
    remote = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    base = with_tokenizer(tmp_path, "llama", remote)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="custom code"):
        base.tokenizer()
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.core
def test_only_the_tokenizer_imports_transformers_and_it_leaves_out_the_models(tmp_path):
    tiny.configured(tmp_path, "gpt2")
    tiny.write_preprocessor(tmp_path, "gpt2")
    script = """
import importlib.util, json, sys
from jaxtrain.hf import adapter, pretrained
base = pretrained.Pretrained.open(sys.argv[1])
assert "transformers" not in sys.modules
loaded = base.tokenizer()
chat = loaded.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
assert "transformers.configuration_utils" not in sys.modules
from transformers import is_torch_available
assert is_torch_available() == bool(importlib.util.find_spec("torch"))
print(json.dumps([chat, loaded(chat).input_ids[-1], base.end_ids]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert result.stderr == ""
    assert json.loads(result.stdout) == ["user: hi<|endoftext|>", 0, [0]]


@pytest.mark.core
def test_a_byte_level_tokenizer_that_claims_to_be_llamas_keeps_its_spaces(tmp_path):
    from transformers import AutoTokenizer

    base = tiny.configured(tmp_path / "base", "llama")
    tiny.write_preprocessor(base.files.folder, "llama")
    file = base.files.folder / "tokenizer_config.json"
    file.write_text(file.read_text().replace("GPT2Tokenizer", "LlamaTokenizerFast"))
    write_preprocessor(base, tmp_path)
    expected = tiny.tiny_tokenizer("llama")("a b").input_ids
    assert base.tokenizer()("a b").input_ids == expected
    assert AutoTokenizer.from_pretrained(tmp_path)("a b").input_ids == expected
