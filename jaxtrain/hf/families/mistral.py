"""Mistral is Llama without biases, and perhaps with a sliding window."""

from dataclasses import replace

from jaxtrain.hf.families import llama
from jaxtrain.hf.settings import Settings
from jaxtrain.models.layers import TransformerSpec

DEFAULTS = {
    "max_position_embeddings": 131072,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}


def layers(s: Settings) -> list[TransformerSpec]:
    spec = llama.spec({**s, "attention_bias": False, "mlp_bias": False})
    window = s["sliding_window"]
    return llama.with_windows(s, spec, window, [window is not None] * spec.layers)


MISTRAL = replace(
    llama.like_llama("Mistral", "TokenizersBackend", layers, DEFAULTS), overrides_tokenizer=True
)
