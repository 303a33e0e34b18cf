"""Mistral is Llama without biases, and perhaps with a sliding window."""

from jaxtrain.hf.families.llama import Llama, with_windows
from jaxtrain.hf.settings import Settings
from jaxtrain.models.layers import TransformerSpec


class Mistral(Llama):
    name = "Mistral"
    overrides_tokenizer = True
    defaults = Llama.defaults | {
        "max_position_embeddings": 131072,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def spec(self, s: Settings) -> TransformerSpec:
        return super().spec({**s, "attention_bias": False, "mlp_bias": False})

    def layers(self, s: Settings) -> list[TransformerSpec]:
        spec, window = self.spec(s), s["sliding_window"]
        return with_windows(s, spec, window, [window is not None] * spec.layers)
