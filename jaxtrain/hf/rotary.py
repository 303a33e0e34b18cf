"""Reading the rotary settings of a config.json."""

import math
from typing import Any

import numpy as np

from jaxtrain.hf.settings import Settings, not_implemented
from jaxtrain.models.positions import frequencies, slow_by_pair, slow_long_waves


def parameters(s: Settings) -> dict[str, Any]:
    """As `rope_parameters`, which transformers 5 writes. Version 4 wrote `rope_scaling`."""
    own = s.get("rope_scaling") or s.get("rope_parameters") or {}
    rope = {key: s.get(key) for key in ("rope_theta", "partial_rotary_factor")} | dict(own)
    rope.setdefault("rope_type", rope.get("type", "default"))
    context = "original_max_position_embeddings"
    rope[context] = s.get(context) or rope.get(context) or s["max_position_embeddings"]
    return rope


def max_positions(s: Settings) -> int:
    rope, limit = parameters(s), s["max_position_embeddings"]
    context = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        # Once a batch has a longer text, transformers rotates all its texts at other frequencies.
        return min(limit, context)
    if rope["rope_type"] == "yarn":  # Qwen's configs leave the limit as it was before the stretch.
        return max(limit, int(context * (rope["factor"] or 1)))
    return limit


def rotation(s: Settings, head_width: int, partial: bool = False) -> dict[str, Any]:
    """The spec's `rotary` and `rotary_gain`. Only a `partial` family may leave some unrotated."""
    rope = parameters(s)
    share, context = rope["partial_rotary_factor"] or 1, rope["original_max_position_embeddings"]
    if share != 1 and not (partial and 0 < share < 1):
        raise not_implemented("partial_rotary_factor", share, "up to 1" if partial else "1")
    speeds, gain = frequencies(int(head_width * share), float(rope["rope_theta"])), 1.0
    stretch = rope.get("factor") or s["max_position_embeddings"] / context
    match rope["rope_type"]:
        case "default":
            pass
        case "linear":
            speeds /= rope["factor"]
        case "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            speeds = slow_long_waves(speeds, rope["factor"], context, *turns)
        case "yarn":
            turns = rope.get("beta_slow") or 1, rope.get("beta_fast") or 32
            whole_pairs = rope.get("truncate", True)
            speeds = slow_by_pair(speeds, stretch, context, *turns, whole_pairs)
            gain = rope.get("attention_factor") or _yarn_gain(rope, rope["factor"] or stretch)
        case "longrope":
            speeds /= np.reshape(rope["short_factor"], speeds.shape)
            gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(stretch, 1), context))
        case other:
            raise not_implemented("rope_type", other, "default, linear, llama3, yarn and longrope")
    return {"rotary": tuple(speeds.tolist()), "rotary_gain": float(gain)}


def _yarn_gain(rope: Settings, stretch: float) -> float:
    rise = 0.1 * math.log(max(stretch, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + rise * rope["mscale"]) / (1 + rise * rope["mscale_all_dim"])
    return 1 + rise
