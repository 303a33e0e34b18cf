"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalises queries and keys."""

from dataclasses import replace

from jaxtrain.hf.families import llama
from jaxtrain.hf.family import Settings, not_implemented
from jaxtrain.models.layers import TransformerSpec

DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
}


def shared_spec(s: Settings) -> TransformerSpec:
    if s.get("use_sliding_window"):
        raise not_implemented("use_sliding_window", True, "False")
    for kind in s.get("layer_types") or ():
        if kind != "full_attention":
            raise not_implemented("layer_types", kind, "full_attention")
    return replace(llama.spec(s), mlp_bias=False)


def qwen2_spec(s: Settings) -> TransformerSpec:
    return replace(shared_spec(s), query_key_value_bias=True, output_bias=False)


def qwen3_spec(s: Settings) -> TransformerSpec:
    return replace(shared_spec(s), query_key_norm=True)


QWEN2 = llama.like_llama("Qwen2", "Qwen2Tokenizer", qwen2_spec, DEFAULTS)
QWEN3 = llama.like_llama("Qwen3", "Qwen2Tokenizer", qwen3_spec, {**DEFAULTS, "head_dim": 128})
