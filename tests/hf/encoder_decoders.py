"""Tiny T5s and Whispers with their tokenizers, and what transformers writes with them."""

import json

import numpy as np
import pytest

from tests.hf import tiny

END, START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, NO_TIMES = range(256, 263)
_CONTROL = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "notimestamps"]
WHISPER = {"eos_token_id": END, "bos_token_id": END, "pad_token_id": END}
WHISPER |= {"decoder_start_token_id": START, "vocab_size": 263}
GENERATION = {
    **{key: value for key, value in WHISPER.items() if key.endswith("_id")},
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": ENGLISH, "<|fr|>": FRENCH},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    "no_timestamps_token_id": NO_TIMES,
    "suppress_tokens": [3, 4, 5, *range(START, NO_TIMES + 1)],
    "begin_suppress_tokens": [END],
}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def write_whisper_processor(folder):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    control = [f"<|{name}|>" for name in _CONTROL]
    vocabulary = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), *control])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [])
    tokenizer.add_special_tokens({"additional_special_tokens": control[1:]})
    tokenizer.save_pretrained(folder)
    tiny.feature_extractor().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))


def folder_of(folder, family, **settings):
    """Saves a random model whose answers end at various lengths, and returns it as reloaded."""
    torch = pytest.importorskip("torch")
    settings = (WHISPER if family == "whisper" else {"vocab_size": 72}) | settings
    model = tiny.tiny_model(family, "seq2seq", **settings)
    if settings.get("tie_word_embeddings") is False:  # transformers 5 ties every new T5.
        noise = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(1))
        model.lm_head.weight = torch.nn.Parameter(0.3 * noise)
    model.save_pretrained(folder)
    if family == "whisper":
        write_whisper_processor(folder)
    else:
        tiny.write_preprocessor(folder, family)
    return loaded(folder, family)


def loaded(folder, family):
    return tiny.auto_class(family, "seq2seq").from_pretrained(folder).eval()


def written_by_t5(model, folder, texts, **options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **options)
    return [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]


def written_by_whisper(model, folder, clips, **options):
    """`clips` are 16-bit samples at 16 kHz."""
    from transformers import WhisperProcessor

    processor = WhisperProcessor.from_pretrained(folder)
    clips = [np.asarray(clip) / 32768 for clip in clips]
    heard = processor.feature_extractor(clips, sampling_rate=16_000, return_tensors="pt")
    tokens = model.generate(**heard, **options)
    return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]
