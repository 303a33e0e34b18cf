"""Llama: causal pre-norm blocks with RMS norms, a gated MLP, grouped heads and rotary positions."""

from collections.abc import Callable

from flax import nnx

from jaxtrain.hf.family import (
    Family,
    Head,
    Settings,
    activation,
    causal_lm,
    classifier,
    first_set,
    not_implemented,
)
from jaxtrain.hf.weight_map import Row, each_block, embedding, linear, rms_norm
from jaxtrain.models import rotary
from jaxtrain.models.blocks import GatedFeedForward
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

DEFAULTS = {
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": 11008,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "classifier_dropout": None,
    "hidden_dropout": 0.1,
    "token_classification_bias": True,
    "tie_word_embeddings": False,
}


def rotary_speeds(s: Settings, head_width: int) -> tuple[float, ...]:
    # transformers 4 wrote rope_theta and rope_scaling. Version 5 writes rope_parameters.
    rope = {**s, **(s.get("rope_scaling") or s.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise not_implemented("partial_rotary_factor", rope["partial_rotary_factor"], "1")
    speeds = rotary.frequencies(head_width, float(rope["rope_theta"]))
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            speeds /= rope["factor"]
        case "llama3":
            context = first_set(rope, "original_max_position_embeddings", "max_position_embeddings")
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            speeds = rotary.slow_long_waves(speeds, rope["factor"], context, *turns)
        case other:
            raise not_implemented("rope_type", other, "default, linear and llama3")
    return tuple(speeds.tolist())


def spec(s: Settings) -> TransformerSpec:
    head_width = s["head_dim"] or s["hidden_size"] // s["num_attention_heads"]
    return TransformerSpec(
        width=s["hidden_size"],
        layers=s["num_hidden_layers"],
        heads=s["num_attention_heads"],
        key_heads=first_set(s, "num_key_value_heads", "num_attention_heads"),
        head_width=head_width,
        mlp_width=s["intermediate_size"],
        activation=activation(s, "hidden_act"),
        epsilon=s["rms_norm_eps"],
        norm="rms",
        causal=True,
        rotary=rotary_speeds(s, head_width),
        query_key_value_bias=s["attention_bias"],
        output_bias=s["attention_bias"],
        mlp_bias=s["mlp_bias"],
        attention_dropout=s["attention_dropout"] or 0.0,
    )


def backbone(spec: TransformerSpec, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
    stem = TextStem(spec, rngs, vocabulary=s["vocab_size"], positions=s["max_position_embeddings"])
    return TextTransformer(spec, stem, rngs, mlp=GatedFeedForward)


def rows(spec: TransformerSpec) -> list[Row]:
    block = [
        *rms_norm("attention_norm", "input_layernorm"),
        *linear("attention/query", "self_attn.q_proj", spec.query_key_value_bias),
        *linear("attention/key", "self_attn.k_proj", spec.query_key_value_bias),
        *linear("attention/value", "self_attn.v_proj", spec.query_key_value_bias),
        *linear("attention/output", "self_attn.o_proj", spec.output_bias),
        *rms_norm("mlp_norm", "post_attention_layernorm"),
        *linear("mlp/gate", "mlp.gate_proj", spec.mlp_bias),
        *linear("mlp/up", "mlp.up_proj", spec.mlp_bias),
        *linear("mlp/down", "mlp.down_proj", spec.mlp_bias),
    ]
    if spec.query_key_norm:
        block += rms_norm("attention/query_norm", "self_attn.q_norm")
        block += rms_norm("attention/key_norm", "self_attn.k_norm")
    return [
        *embedding("stem/tokens", "embed_tokens"),
        *each_block(spec.layers, "layers", block),
        *rms_norm("norm", "norm"),
    ]


def heads(s: Settings) -> dict[str, Head]:
    width, rate = s["hidden_size"], first_set(s, "classifier_dropout", "hidden_dropout")
    return {
        "classification": classifier("ForSequenceClassification", width, "score", bias=False),
        "token_classification": classifier(
            "ForTokenClassification",
            width,
            "score",
            dropout=rate,
            bias=s["token_classification_bias"],
        ),
        "causal_lm": causal_lm("ForCausalLM", s),
    }


def like_llama(
    name: str, tokenizer: str, spec: Callable[[Settings], TransformerSpec], defaults: Settings
) -> Family:
    """A family with Llama's dataflow and names, and numbers of its own."""
    return Family(
        name=name,
        prefix="model",
        preprocessor=tokenizer,
        defaults={**DEFAULTS, **defaults},
        fixed={"is_causal": True},
        check=spec,
        backbone=lambda s, rngs: backbone(spec(s), s, rngs),
        backbone_rows=lambda s: rows(spec(s)),
        heads=heads,
        max_positions=lambda s: s["max_position_embeddings"],
        ignored=("*rotary_emb.inv_freq", "qa_outputs.*"),
    )


LLAMA = like_llama("Llama", "LlamaTokenizer", spec, {})
