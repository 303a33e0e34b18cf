"""Phi-3, 3.5 and 4 are Llama with fused matrices, and may rotate only part of each head."""

from dataclasses import replace

from jaxtrain.hf import rotary
from jaxtrain.hf.families.llama import Llama, with_windows
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import Row, linear, rms_norm
from jaxtrain.models.layers import TransformerSpec


class Phi3(Llama):
    name = "Phi3"
    overrides_tokenizer = True
    built_in_code = "modeling_phi3"
    defaults = Llama.defaults | {
        "vocab_size": 32064,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "resid_pdrop": 0.0,
    }
    dropouts = [*Llama.dropouts, "resid_pdrop"]
    partial_rotary = True

    def spec(self, s: Settings) -> TransformerSpec:
        unbiased = {**_with_longrope(s), "attention_bias": False, "mlp_bias": False}
        rate = s["resid_pdrop"]
        return replace(super().spec(unbiased), attention_output_dropout=rate, mlp_dropout=rate)

    def layers(self, s: Settings) -> list[TransformerSpec]:
        spec, window = self.spec(s), s["sliding_window"]
        return with_windows({}, spec, window, [window is not None] * spec.layers)

    def max_positions(self, s: Settings) -> int:
        return super().max_positions(_with_longrope(s))

    def block_rows(self, spec: TransformerSpec) -> list[Row]:
        fused = ["attention/query", "attention/key", "attention/value"]
        [attention] = linear(fused, "self_attn.qkv_proj", bias=False)
        return [
            *rms_norm("attention_norm", "input_layernorm"),
            attention._replace(shares=(spec.heads, spec.key_heads, spec.key_heads)),
            *linear("attention/output", "self_attn.o_proj", bias=False),
            *rms_norm("mlp_norm", "post_attention_layernorm"),
            *linear(["mlp/gate", "mlp/up"], "mlp.gate_up_proj", bias=False),
            *linear("mlp/down", "mlp.down_proj", bias=False),
        ]


def _with_longrope(s: Settings) -> Settings:
    """The first checkpoints had other names for it."""
    rope = rotary.parameters(s)
    if rope["rope_type"] not in ("su", "yarn"):
        return s
    return {**s, "rope_scaling": rope | {"rope_type": "longrope"}}
