"""Phi-3, 3.5 and 4 are Llama with fused matrices, and may rotate only part of each head."""

from dataclasses import replace

from jaxtrain.hf import rotary
from jaxtrain.hf.families import llama
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import Row, linear, rms_norm
from jaxtrain.models.layers import TransformerSpec

DEFAULTS = {
    "vocab_size": 32064,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "resid_pdrop": 0.0,
}


def with_longrope(s: Settings) -> Settings:
    """The first checkpoints had other names for it."""
    rope = rotary.parameters(s)
    if rope["rope_type"] not in ("su", "yarn"):
        return s
    return {**s, "rope_scaling": rope | {"rope_type": "longrope"}}


def layers(s: Settings) -> list[TransformerSpec]:
    unbiased = {**with_longrope(s), "attention_bias": False, "mlp_bias": False}
    spec = replace(
        llama.spec(unbiased, partial_rotary=True),
        attention_output_dropout=s["resid_pdrop"],
        mlp_dropout=s["resid_pdrop"],
    )
    window = s["sliding_window"]
    return llama.with_windows({}, spec, window, [window is not None] * spec.layers)


def block_rows(spec: TransformerSpec) -> list[Row]:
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


_LIKE_LLAMA = llama.like_llama("Phi3", "TokenizersBackend", layers, DEFAULTS, block_rows=block_rows)
PHI3 = replace(
    _LIKE_LLAMA,
    dropouts=(*_LIKE_LLAMA.dropouts, "resid_pdrop"),
    backbone=lambda s, rngs: _LIKE_LLAMA.backbone(with_longrope(s), rngs),
    max_positions=lambda s: rotary.max_positions(with_longrope(s)),
    overrides_tokenizer=True,
    built_in_code="modeling_phi3",
)
