"""Gemma 3 is Gemma 2 with normalised queries and keys, and five local layers to each global one.

From 4B up, it is the text part of a multimodal model. The vision tower is never loaded, and goes
into a saved model as it came.
"""

from dataclasses import replace

from jaxtrain.hf.families import gemma2, llama
from jaxtrain.hf.heads import Head, causal_lm, text_classifier
from jaxtrain.hf.settings import Settings
from jaxtrain.models.layers import TransformerSpec

DEFAULTS = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "sliding_window_pattern": 6,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def spec(s: Settings, kind: str) -> TransformerSpec:
    """Each kind of layer has its own rotary frequencies. `rope_scaling` is for the global ones."""
    by_kind = s.get("rope_parameters") or {}
    if stray := by_kind.keys() - {llama.FULL, llama.SLIDING}:
        raise ValueError(f"rope_parameters has {min(stray)} outside a kind of layer")
    rope = by_kind.get(kind) or {}
    if kind == llama.FULL:
        own = {"rope_scaling": rope | (s.get("rope_scaling") or {})}
    else:
        own = {"rope_scaling": rope, "rope_theta": s["rope_local_base_freq"]}
    return replace(gemma2.spec({**s, **own, "rope_parameters": None}), query_key_norm=True)


def layers(s: Settings) -> list[TransformerSpec]:
    slides = ((i + 1) % s["sliding_window_pattern"] for i in range(s["num_hidden_layers"]))
    local, full = spec(s, llama.SLIDING), spec(s, llama.FULL)
    windowed = llama.with_windows(s, local, s["sliding_window"], slides)
    return [own if own.window else full for own in windowed]


def text_heads(s: Settings) -> dict[str, Head]:
    classifier = text_classifier(s["hidden_size"], "score", bias=False)
    return {
        "classification": classifier._replace(suffix="TextForSequenceClassification"),
        "causal_lm": causal_lm("ForCausalLM", s),
    }


def multimodal_heads(s: Settings) -> dict[str, Head]:
    return {
        "classification": text_classifier(s["hidden_size"], "score", bias=False),
        "causal_lm": causal_lm("ForConditionalGeneration", s, "language_model.lm_head"),
    }


_LIKE_GEMMA = gemma2.like_gemma("Gemma3", layers, DEFAULTS)
GEMMA3_TEXT = replace(
    _LIKE_GEMMA,
    heads=text_heads,
    placeholder="<image_soft_token>",
    # transformers reads this cap and never applies it, so a model that sets it is ambiguous.
    fixed={**_LIKE_GEMMA.fixed, "attn_logit_softcapping": None},
)
GEMMA3 = replace(
    GEMMA3_TEXT,
    text_config="text_config",
    prefix="language_model.model",
    heads=multimodal_heads,
    fixed={**GEMMA3_TEXT.fixed, "final_logit_softcapping": None},  # Likewise, in this class.
    carried=tuple(
        f"{outer}{part}.*"
        for outer in ("", "model.")
        for part in ("vision_tower", "multi_modal_projector")
    ),
    renamed={"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head"},
)
