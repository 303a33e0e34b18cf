"""Published models' settings, at their real widths, as we and transformers read them."""

import json

import numpy as np
import pytest

from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.models.pure_model import PureModel


def sized(kind, width, mlp_width, heads, key_heads, **settings):
    """Six layers show every pattern."""
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": 6}
    heads = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": kind, **sizes, **heads, **settings}


def phi(heads, key_heads, **settings):
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    shared = {"auto_map": code, "original_max_position_embeddings": 4096, "embd_pdrop": 0.0}
    return sized("phi3", 3072, 8192, heads, key_heads, **shared, **settings)


FACTORS = np.linspace(1, 3, 48).tolist()  # Made up, but as many as the real ones.
LONGROPE = {
    "max_position_embeddings": 131072,
    "sliding_window": 262144,
    "rope_scaling": {"type": "longrope", "short_factor": FACTORS, "long_factor": [30.0] * 48},
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
QWEN = {"rope_theta": 1e6, "sliding_window": 131072, "max_window_layers": 4}
PUBLISHED = {
    "gemma-3-1b-it": sized("gemma3_text", 1152, 6912, 4, 1, sliding_window=512, rope_scaling=None)
    | {"rope_local_base_freq": 10000, "rope_theta": 1000000, "sliding_window_pattern": 6},
    "gemma-3-4b-it": {  # It leaves most settings to the defaults.
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 6,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
        "vision_config": {"num_hidden_layers": 1},
    },
    "gemma-2-2b": sized("gemma2", 2304, 9216, 8, 4, hidden_act="gelu_pytorch_tanh"),
    "gemma-2-27b": sized("gemma2", 4608, 36864, 32, 16, head_dim=128, query_pre_attn_scalar=144),
    "Mistral-7B-v0.1": sized("mistral", 4096, 14336, 32, 8, sliding_window=4096),
    "Mistral-7B-v0.3": sized("mistral", 4096, 14336, 32, 8, sliding_window=None, rope_theta=1e6),
    "Phi-3-mini-4k": phi(32, 32, sliding_window=2047, rope_scaling=None),
    "Phi-3.5-mini": phi(32, 32, **LONGROPE),
    "Phi-4-mini": phi(24, 8, partial_rotary_factor=0.75, tie_word_embeddings=True, **LONGROPE),
    "SmolLM3-3B": sized("smollm3", 2048, 11008, 16, 4, rope_theta=5e6, sliding_window=None)
    | {"no_rope_layers": [1, 1, 1, 0, 1, 1], "layer_types": ["full_attention"] * 6},
    "Qwen2.5-yarn": sized("qwen2", 3584, 18944, 28, 4, rope_scaling=YARN, **QWEN),
    "Qwen2.5-windows": sized("qwen2", 3584, 18944, 28, 4, use_sliding_window=True, **QWEN),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_layer_has_transformers_shapes_window_scale_and_rotation(tmp_path, name):
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig, AutoModelForCausalLM

    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    theirs.tie_weights()  # Older releases leave that out on the meta device.
    base, blocks = Pretrained.open(tmp_path), []

    def build(rngs):
        model = base.build("causal_lm", None, None, rngs)
        blocks.extend(block.attention.spec for block in model.backbone.blocks.layers)
        return model

    sizes, stored = PureModel(build).params, dict(theirs.named_parameters())
    for row in base.family.rows(base.settings, "causal_lm"):
        size = stored.pop(base.family.module_name(row.theirs)).numel()
        assert sum(sizes[path].size for path in row.ours) == size
    assert all("vision_tower" in name or "multi_modal" in name for name in stored)

    text = getattr(theirs.model, "language_model", theirs.model)
    config, turning = text.config, type(text.rotary_emb)(text.config)
    for index, (spec, layer) in enumerate(zip(blocks, text.layers, strict=True)):
        own = layer.self_attn
        kind = f"{config.layer_types[index]}_" if name.startswith("gemma-3") else ""
        speeds = getattr(turning, f"{kind}inv_freq") if getattr(own, "use_rope", True) else []
        np.testing.assert_allclose(spec.rotary, speeds, rtol=1e-5)
        assert spec.rotary_gain == pytest.approx(getattr(turning, f"{kind}attention_scaling"))
        assert spec.window == getattr(own, "sliding_window", config.sliding_window)
        assert (spec.score_scale or spec.head_width**-0.5) == pytest.approx(own.scaling)
        assert spec.score_cap == getattr(own, "attn_logit_softcapping", None)
        assert spec.logit_cap == getattr(config, "final_logit_softcapping", None)
    assert base.max_positions == 4096 or not name.startswith("Phi")
