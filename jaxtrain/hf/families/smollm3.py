"""SmolLM3 is Llama in which every fourth layer has no positional encoding."""

from dataclasses import replace

from jaxtrain.hf.families.llama import Llama, with_windows
from jaxtrain.hf.settings import Settings
from jaxtrain.models.layers import TransformerSpec


class SmolLM3(Llama):
    name = "SmolLM3"
    defaults = Llama.defaults | {
        "vocab_size": 128256,
        "max_position_embeddings": 32768,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000.0,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "tie_word_embeddings": True,
    }

    def layers(self, s: Settings) -> list[TransformerSpec]:
        spec, window = self.spec(s), s["sliding_window"]
        # Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE.
        listed, interval = s["no_rope_layers"], s["no_rope_layer_interval"]
        turns = [listed[i] if listed else (i + 1) % interval for i in range(spec.layers)]
        slides = (s["use_sliding_window"] and window and not turning for turning in turns)
        return [
            own if turning else replace(own, rotary=(), rotary_gain=1.0)
            for own, turning in zip(with_windows(s, spec, window, slides), turns, strict=True)
        ]
