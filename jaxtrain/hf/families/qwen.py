"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalises queries and keys."""

from dataclasses import replace

from jaxtrain.hf.families import llama
from jaxtrain.hf.settings import Settings
from jaxtrain.models.layers import TransformerSpec

DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "max_window_layers": 28,
}


def with_windows(s: Settings, spec: TransformerSpec) -> list[TransformerSpec]:
    """Despite its name, `max_window_layers` counts the first layers, which have no window."""
    window = s.get("sliding_window", 4096) if s["use_sliding_window"] else None
    slides = (window and index >= s["max_window_layers"] for index in range(spec.layers))
    return llama.with_windows(s, replace(spec, mlp_bias=False), window, slides)


def qwen2_layers(s: Settings) -> list[TransformerSpec]:
    return with_windows(s, replace(llama.spec(s), query_key_value_bias=True, output_bias=False))


def qwen3_layers(s: Settings) -> list[TransformerSpec]:
    return with_windows(s, replace(llama.spec(s), query_key_norm=True))


QWEN2 = replace(
    llama.like_llama("Qwen2", "Qwen2Tokenizer", qwen2_layers, DEFAULTS), overrides_tokenizer=True
)
QWEN3 = llama.like_llama("Qwen3", "Qwen2Tokenizer", qwen3_layers, {**DEFAULTS, "head_dim": 128})
