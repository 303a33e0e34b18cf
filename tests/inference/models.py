"""Tokenizers of each kind that GGUF holds, and saved models that cost no training."""

import functools
import json
import random
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as cuts

import jaxtrain
from jaxtrain.config.load import load_config
from jaxtrain.data.prepare import prepare
from jaxtrain.loading.find import find_source
from jaxtrain.run_dir.formats import CARD, ModelCard, Plan

ROWS = 704
"""More than any of these tokenizers has, so the embedding is padded."""
AWKWARD = [
    "Hello, world! It's 12345.678, isn't it? I'LL say 1 2  3   4.",
    "def f(x):\n\tif x:\n        return {'a': [1, 2]}\r\n\n\n    # done  ",
    "naïve café Zürich ĳ ǅ ß İ ½ ٣٤ Ⅷ",
    "日本語のテキスト、한국어, Привет мир, ελληνικά, עברית, हिन्दी",
    "🙂👩‍👩‍👧 🇳🇱\u00a0\u200b\u3000 a\x7fb\x01",
    "http://example.com/a_b?c=d&e=%20 camelCaseWord HTTPServer ----- ===== .....",
    "the" + " " * 40 + "end" + "\n" * 9 + "aaaaaaaaaaaaa",
    '<notatoken> <| |> $1,000,000.00 3.14e-10 \\n "quoted"',
    "x",
]
CHAT = [
    {"role": "user", "content": "What is 12 and 30?"},
    {"role": "assistant", "content": "It is 42."},
    {"role": "user", "content": "Say it in words"},
]
PAIRS = [{"prompt": CHAT[:1], "chosen": "It is 42.", "rejected": "No."}]
TURNS = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<turn>' + m.role + '\\n' + m.content + '<over>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    "llama3": _CONTRACTIONS + r"\p{N}{1,3}" + _REST,
    "qwen": _CONTRACTIONS + r"\p{N}" + _REST,
    "tekken": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}
_PLAN = Plan(precision="float32", sharding="data", microbatch_size=1, remat=False)
_SPECIAL = ["<unk>", "<s>", "</s>", "<turn>", "<over>"]


def shuffled_texts(count):
    """Pieces of the awkward texts, in a seeded order, so that every kind meets every other."""
    seeded, whole = random.Random(0), "".join(AWKWARD)

    def piece():
        start = seeded.randrange(len(whole))
        return whole[start : start + seeded.randint(1, 4)]

    return ["".join(piece() for _ in range(40)) for _ in range(count)]


def shipped_template(name):
    from importlib.util import find_spec

    trl = find_spec("trl") or pytest.skip("trl has the real chat templates")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def _learned(byte_level):
    """Merges that cross every kind of boundary, so that a wrong cut gives wrong tokens."""
    learner = Tokenizer(models.BPE())
    if byte_level:
        learner.pre_tokenizer = cuts.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"vocab_size": 680, "initial_alphabet": cuts.ByteLevel.alphabet()}
    else:
        learner.normalizer = normalizers.Replace(" ", "▁")
        options = {"vocab_size": 420, "limit_alphabet": 70}
    trainer = trainers.BpeTrainer(
        special_tokens=_SPECIAL, max_token_length=5, show_progress=False, **options
    )
    learner.train_from_iterator([*AWKWARD * 3, *(turn["content"] for turn in CHAT)], trainer)
    model = json.loads(learner.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    tokens += [] if byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    return {token: n for n, token in enumerate(tokens)}, [tuple(pair) for pair in model["merges"]]


def tokenizer(kind, template=TURNS):
    """`gemma` and `llama2` are transformers' classes. The rest are their tokenizer.json."""
    import transformers

    is_byte_level = kind not in ("gemma", "llama2", "prepend")
    vocabulary, merges = _learned(is_byte_level)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    named["add_bos_token"] = kind not in ("qwen", "smollm", "gpt2")
    if kind == "gemma":
        made = transformers.GemmaTokenizer(vocabulary, merges, **named)
        made.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    elif kind == "llama2":
        made = transformers.LlamaTokenizer(vocabulary, merges, **named)
    else:
        options = {
            "ignore_merges": kind in ("llama3", "tekken"),
            "byte_fallback": not is_byte_level,
        }
        backend = Tokenizer(models.BPE(vocabulary, merges, **options))
        as_bytes = cuts.ByteLevel(add_prefix_space=False, use_regex=kind not in _PATTERNS)
        if kind == "prepend":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            backend.normalizer, backend.decoder = normalizers.Sequence(steps), decoders.Metaspace()
        else:
            first = [cuts.Digits(individual_digits=True)] if kind == "smollm" else []
            first += [cuts.Split(Regex(_PATTERNS[kind]), "isolated")] if kind in _PATTERNS else []
            backend.pre_tokenizer = cuts.Sequence([*first, as_bytes])
            backend.decoder = decoders.ByteLevel()
        made = transformers.TokenizersBackend(tokenizer_object=backend, **named)
    made.update_post_processor()
    made.add_tokens([AddedToken(text, special=True, normalized=False) for text in _SPECIAL[3:]])
    made.add_tokens([AddedToken("<think>", normalized=False)])
    made.chat_template = template
    return made


def random_model(family, **changes):
    """Every tensor is random, and wide enough for blocks of 32."""
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": ROWS,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    } | json.loads(json.dumps(changes))
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 1}
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        is_scale = name.endswith("norm.weight") and not family.startswith("gemma")
        tensor.copy_(is_scale + 0.25 * torch.randn(tensor.shape, generator=generator))
    return model


def as_saved(folder, model, tokenizer, rows=None):
    """The `model/` of a run that took no step, opened."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    describe_as_saved(folder, {"pretrained": str(folder)}, rows)
    return jaxtrain.load(folder)


def describe_as_saved(folder, model, rows=None):
    """Adds the files that a run on `rows`, with this `model` section, writes beside its weights."""
    data = folder.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows or [{"messages": CHAT[:2]}]))
    sections = {"model": model, "data": {"train": str(data)}}
    task = "preference" if rows and "chosen" in rows[0] else "causal_lm"
    config = load_config({"task": task, "output": "unused", **sections})
    source = find_source(config, None)
    prepare(config, source.task, source.needs()).encoder.save(folder)
    (folder / CARD).write_text(ModelCard.of(config, config.model, 0, _PLAN).model_dump_json())
