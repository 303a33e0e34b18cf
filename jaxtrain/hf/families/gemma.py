"""Gemma 2: norms before and after attention and the MLP, soft caps, and alternating windows.

Gemma 3 normalises queries and keys, and has five local layers to each global one.
"""

from dataclasses import replace

from jaxtrain.hf.families.llama import FULL, SLIDING, Llama, with_windows
from jaxtrain.hf.heads import Head, causal_lm, text_classifier
from jaxtrain.hf.settings import Settings, activation
from jaxtrain.hf.weight_map import Row, rms_norm
from jaxtrain.models.blocks import SandwichNormBlock
from jaxtrain.models.layers import TransformerSpec


class Gemma2(Llama):
    name = "Gemma2"
    processor = "GemmaTokenizer"
    defaults = Llama.defaults | {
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
    fixed = Llama.fixed | {"use_bidirectional_attention": False}
    block = SandwichNormBlock

    def spec(self, s: Settings) -> TransformerSpec:
        return replace(
            super().spec({**s, "hidden_act": "silu"}),  # Older configs have one, never read.
            activation=activation(s, "hidden_activation"),
            norm="offset_rms",
            mlp_bias=False,
            embedding_scale=s["hidden_size"] ** 0.5,
            score_scale=s["query_pre_attn_scalar"] ** -0.5,
            score_cap=s["attn_logit_softcapping"],
            logit_cap=s["final_logit_softcapping"],
        )

    def layers(self, s: Settings) -> list[TransformerSpec]:
        slides = (index % 2 == 0 for index in range(s["num_hidden_layers"]))
        return with_windows(s, self.spec(s), s["sliding_window"], slides)

    def block_rows(self, spec: TransformerSpec) -> list[Row]:
        # Llama's name for the norm before the MLP is here that of the norm after attention.
        return [
            *(row for row in super().block_rows(spec) if row.ours != ("mlp_norm/scale",)),
            *rms_norm("attention_output_norm", "post_attention_layernorm"),
            *rms_norm("mlp_norm", "pre_feedforward_layernorm"),
            *rms_norm("mlp_output_norm", "post_feedforward_layernorm"),
        ]


class Gemma3Text(Gemma2):
    name = "Gemma3"
    placeholder = "<image_soft_token>"
    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    # transformers reads this cap and never applies it, so a model that sets it is ambiguous.
    fixed = Gemma2.fixed | {"attn_logit_softcapping": None}

    def spec(self, s: Settings, kind: str = FULL) -> TransformerSpec:
        """Each kind of layer has its own rotary frequencies. `rope_scaling` is for global ones."""
        by_kind = s.get("rope_parameters") or {}
        if stray := by_kind.keys() - {FULL, SLIDING}:
            raise ValueError(f"rope_parameters has {min(stray)} outside a kind of layer")
        rope = by_kind.get(kind) or {}
        if kind == FULL:
            own = {"rope_scaling": rope | (s.get("rope_scaling") or {})}
        else:
            own = {"rope_scaling": rope, "rope_theta": s["rope_local_base_freq"]}
        return replace(super().spec({**s, **own, "rope_parameters": None}), query_key_norm=True)

    def layers(self, s: Settings) -> list[TransformerSpec]:
        slides = ((i + 1) % s["sliding_window_pattern"] for i in range(s["num_hidden_layers"]))
        local, full = self.spec(s, SLIDING), self.spec(s, FULL)
        windowed = with_windows(s, local, s["sliding_window"], slides)
        return [own if own.window else full for own in windowed]

    def heads(self, s: Settings) -> dict[str, Head]:
        classifier = text_classifier(s["hidden_size"], "score", bias=False)
        return {
            "classification": classifier._replace(suffix="TextForSequenceClassification"),
            "causal_lm": causal_lm("ForCausalLM", s),
        }


class Gemma3(Gemma3Text):
    """From 4B up, it has a vision tower. That is never loaded, and is saved as it came."""

    text_config = "text_config"
    prefix = "language_model.model"
    fixed = Gemma3Text.fixed | {"final_logit_softcapping": None}  # Likewise, in this class.
    carried = [
        f"{outer}{part}.*"
        for outer in ("", "model.")
        for part in ("vision_tower", "multi_modal_projector")
    ]
    renamed = {
        "language_model.model.": "model.language_model.",
        "language_model.lm_head": "lm_head",
    }

    def heads(self, s: Settings) -> dict[str, Head]:
        return {
            "classification": text_classifier(s["hidden_size"], "score", bias=False),
            "causal_lm": causal_lm("ForConditionalGeneration", s, "language_model.lm_head"),
        }
