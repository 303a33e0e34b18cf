"""DINOv2: a ViT with layer scale and stochastic depth, which reads images of any size."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.families import vit
from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import image_classifier
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import Row, each_block, layer_norm, linear, tensor
from jaxtrain.models.blocks import FeedForward, GatedFeedForward, LayerScaleBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import AnySizePatchStem
from jaxtrain.models.transformer import PoolingImageTransformer


def spec(s: Settings) -> TransformerSpec:
    width, gated = int(s["hidden_size"] * s["mlp_ratio"]), s["use_swiglu_ffn"]
    mlp = {  # SwiGLU's three matrices have about the weights of two.
        "intermediate_size": (int(width * 2 / 3) + 7) // 8 * 8 if gated else width,
        "hidden_act": "silu" if gated else s["hidden_act"],
    }
    like_vit, rate = vit.spec({**s, **mlp}), s["drop_path_rate"]
    return replace(like_vit, attention_output_dropout=0.0, mlp_dropout=0.0, path_dropout=rate)


def backbone(s: Settings, rngs: nnx.Rngs) -> PoolingImageTransformer:
    stem = AnySizePatchStem(spec(s), rngs, **vit.patching(s))
    mlp = GatedFeedForward if s["use_swiglu_ffn"] else FeedForward
    return PoolingImageTransformer(spec(s), stem, rngs, LayerScaleBlock, mlp)


def rows(s: Settings) -> list[Row]:
    plain = linear("mlp/up", "mlp.fc1") + linear("mlp/down", "mlp.fc2")
    gated = linear(["mlp/gate", "mlp/up"], "mlp.weights_in") + linear("mlp/down", "mlp.weights_out")
    block = [
        *layer_norm("attention_norm", "norm1"),
        *vit.attention_rows(s),
        *tensor("attention_scale/scale", "layer_scale1.lambda1"),
        *layer_norm("mlp_norm", "norm2"),
        *(gated if s["use_swiglu_ffn"] else plain),
        *tensor("mlp_scale/scale", "layer_scale2.lambda1"),
    ]
    blocks = each_block(s["num_hidden_layers"], "encoder.layer", block)
    return [*vit.STEM_ROWS, *blocks, *layer_norm("norm", "layernorm")]


DINOV2 = Family(
    name="Dinov2",
    prefix="dinov2",
    modality="image",
    processor="BitImageProcessor",
    attends=True,
    causal=False,
    defaults={
        **vit.VIT.defaults,
        "patch_size": 14,
        "layer_norm_eps": 1e-6,
        "mlp_ratio": 4,
        "use_swiglu_ffn": False,
        "drop_path_rate": 0.0,
    },
    dropouts=("hidden_dropout_prob", "drop_path_rate"),
    attention_dropouts=("attention_probs_dropout_prob",),
    check=spec,
    backbone=backbone,
    backbone_rows=rows,
    heads=lambda s: {"classification": image_classifier(2 * s["hidden_size"], "classifier")},
    carried=("*embeddings.mask_token",),
    renamed={**vit.RENAMED_ATTENTION, "weights_out": "down_proj"},
    split={"weights_in": ("gate_proj", "up_proj")},
)
