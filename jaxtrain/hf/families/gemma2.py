"""Gemma 2: norms before and after attention and the MLP, soft caps, and alternating windows."""

from collections.abc import Callable
from dataclasses import replace

from jaxtrain.hf.families import llama
from jaxtrain.hf.family import Family
from jaxtrain.hf.settings import Settings, activation
from jaxtrain.hf.weight_map import Row, rms_norm
from jaxtrain.models.blocks import SandwichNormBlock
from jaxtrain.models.layers import TransformerSpec

DEFAULTS = {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}


def spec(s: Settings) -> TransformerSpec:
    return replace(
        llama.spec({**s, "hidden_act": "silu"}),  # Older configs have one, which nothing reads.
        activation=activation(s, "hidden_activation"),
        norm="offset_rms",
        mlp_bias=False,
        embedding_scale=s["hidden_size"] ** 0.5,
        score_scale=s["query_pre_attn_scalar"] ** -0.5,
        score_cap=s["attn_logit_softcapping"],
        logit_cap=s["final_logit_softcapping"],
    )


def layers(s: Settings) -> list[TransformerSpec]:
    slides = (index % 2 == 0 for index in range(s["num_hidden_layers"]))
    return llama.with_windows(s, spec(s), s["sliding_window"], slides)


def block_rows(spec: TransformerSpec) -> list[Row]:
    # Llama's name for the norm before the MLP is here that of the norm after attention.
    return [
        *(row for row in llama.block_rows(spec) if row.ours != ("mlp_norm/scale",)),
        *rms_norm("attention_output_norm", "post_attention_layernorm"),
        *rms_norm("mlp_norm", "pre_feedforward_layernorm"),
        *rms_norm("mlp_output_norm", "post_feedforward_layernorm"),
    ]


def like_gemma(
    name: str, layers: Callable[[Settings], list[TransformerSpec]], defaults: Settings
) -> Family:
    family = llama.like_llama(
        name, "GemmaTokenizer", layers, {**DEFAULTS, **defaults}, SandwichNormBlock, block_rows
    )
    return replace(family, fixed={**family.fixed, "use_bidirectional_attention": False})


GEMMA2 = like_gemma("Gemma2", layers, {})
