"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalises queries and keys."""

from dataclasses import replace

from jaxtrain.hf.families.llama import Llama, with_windows
from jaxtrain.hf.settings import Settings
from jaxtrain.models.layers import TransformerSpec


class _Qwen(Llama):
    processor = "Qwen2Tokenizer"
    defaults = Llama.defaults | {
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "max_window_layers": 28,
    }

    def layers(self, s: Settings) -> list[TransformerSpec]:
        """Despite its name, `max_window_layers` counts the first layers, which have no window."""
        spec = self.spec(s)
        window = s.get("sliding_window", 4096) if s["use_sliding_window"] else None
        slides = (window and index >= s["max_window_layers"] for index in range(spec.layers))
        return with_windows(s, spec, window, slides)


class Qwen2(_Qwen):
    name = "Qwen2"
    overrides_tokenizer = True

    def spec(self, s: Settings) -> TransformerSpec:
        like_llama = super().spec(s)
        return replace(like_llama, query_key_value_bias=True, output_bias=False, mlp_bias=False)


class Qwen3(_Qwen):
    name = "Qwen3"
    defaults = _Qwen.defaults | {"head_dim": 128}

    def spec(self, s: Settings) -> TransformerSpec:
        return replace(super().spec(s), query_key_norm=True, mlp_bias=False)
