"""Llama and its close relatives."""

from collections.abc import Iterable
from dataclasses import replace

from flax import nnx

from jaxtrain.hf import rotary
from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, causal_lm, text_classifier, token_classifier
from jaxtrain.hf.settings import Settings, activation, first_set, not_implemented
from jaxtrain.hf.weight_map import Row, each_block, embedding, linear, rms_norm
from jaxtrain.models.blocks import Block, GatedFeedForward, PreNormBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import TextStem
from jaxtrain.models.transformer import TextTransformer

FULL, SLIDING = "full_attention", "sliding_attention"


class Llama(Family):
    """Causal pre-norm blocks with RMS norms, a gated MLP, grouped heads and rotary positions."""

    name = "Llama"
    prefix = "model"
    processor = "TokenizersBackend"
    causal = True
    defaults = {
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
    fixed = {"is_causal": True}
    dropouts = ["classifier_dropout", "hidden_dropout"]
    attention_dropouts = ["attention_dropout"]
    ignored = ["*rotary_emb.inv_freq", "qa_outputs.*"]
    block: type[Block] = PreNormBlock
    partial_rotary = False
    """Whether a config may leave part of each head unrotated."""

    def spec(self, s: Settings) -> TransformerSpec:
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
            **rotary.rotation(s, head_width, self.partial_rotary),
            query_key_value_bias=s["attention_bias"],
            output_bias=s["attention_bias"],
            mlp_bias=s["mlp_bias"],
            attention_dropout=s["attention_dropout"] or 0.0,
        )

    def layers(self, s: Settings) -> list[TransformerSpec]:
        """A spec for each block."""
        return [self.spec(s)] * s["num_hidden_layers"]

    def check(self, s: Settings) -> object:
        return self.layers(s)

    def max_positions(self, s: Settings) -> int:
        return rotary.max_positions(s)

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> TextTransformer:
        layers = self.layers(s)
        shared = replace(layers[0], window=None)
        stem = TextStem(shared, rngs, vocabulary=s["vocab_size"], positions=self.max_positions(s))
        return TextTransformer(shared, stem, rngs, self.block, GatedFeedForward, layers)

    def block_rows(self, spec: TransformerSpec) -> list[Row]:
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
        return block

    def backbone_rows(self, s: Settings) -> list[Row]:
        blocks = each_block(s["num_hidden_layers"], "layers", self.block_rows(self.spec(s)))
        return embedding("stem/tokens", "embed_tokens") + blocks + rms_norm("norm", "norm")

    def heads(self, s: Settings) -> dict[str, Head]:
        width, rate = s["hidden_size"], first_set(s, "classifier_dropout", "hidden_dropout")
        bias = s["token_classification_bias"]
        return {
            "classification": text_classifier(width, "score", bias=False),
            "token_classification": token_classifier(width, "score", dropout=rate, bias=bias),
            "causal_lm": causal_lm("ForCausalLM", s),
        }


def with_windows(
    s: Settings, spec: TransformerSpec, window: int | None, slides: Iterable[object]
) -> list[TransformerSpec]:
    """A spec for each layer. `slides` says which have the window, unless `layer_types` does."""
    kinds = s.get("layer_types") or [SLIDING if each else FULL for each in slides]
    if unknown := [kind for kind in kinds if kind not in (FULL, SLIDING)]:
        raise not_implemented("layer_types", unknown[0], f"{FULL} and {SLIDING}")
    if len(kinds) != spec.layers:
        raise ValueError(f"layer_types names {len(kinds)} layers, not {spec.layers}")
    if SLIDING in kinds and not (window and window > 0):
        raise ValueError(f"layer_types has {SLIDING}, but no sliding_window is in use")
    return [replace(spec, window=window if kind == SLIDING else None) for kind in kinds]


class Mistral(Llama):
    """Without biases, and perhaps with a sliding window."""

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


class Phi3(Mistral):
    """Phi-3, 3.5 and 4 have fused matrices, and may rotate only part of each head."""

    name = "Phi3"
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
        spec, rate = super().spec(_with_longrope(s)), s["resid_pdrop"]
        return replace(spec, attention_output_dropout=rate, mlp_dropout=rate)

    def layers(self, s: Settings) -> list[TransformerSpec]:
        return super().layers({**s, "layer_types": None})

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
    """Its queries, keys and values have biases."""

    name = "Qwen2"
    overrides_tokenizer = True

    def spec(self, s: Settings) -> TransformerSpec:
        like_llama = super().spec(s)
        return replace(like_llama, query_key_value_bias=True, output_bias=False, mlp_bias=False)


class Qwen3(_Qwen):
    """It normalises queries and keys."""

    name = "Qwen3"
    defaults = _Qwen.defaults | {"head_dim": 128}

    def spec(self, s: Settings) -> TransformerSpec:
        return replace(super().spec(s), query_key_norm=True, mlp_bias=False)


class SmolLM3(Llama):
    """Every fourth layer has no positional encoding."""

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
        uses_rope = [listed[i] if listed else (i + 1) % interval for i in range(spec.layers)]
        slides = (s["use_sliding_window"] and window and not rope for rope in uses_rope)
        return [
            own if rope else replace(own, rotary=(), rotary_gain=1.0)
            for own, rope in zip(with_windows(s, spec, window, slides), uses_rope, strict=True)
        ]
