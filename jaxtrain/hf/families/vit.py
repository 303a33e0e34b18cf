"""ViT: pre-norm blocks over the patches of an image."""

from dataclasses import replace
from typing import Any

from flax import nnx

from jaxtrain.hf.families import bert
from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import image_classifier
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import (
    CONVOLUTION,
    UNDER_ONE_AXIS,
    UNDER_TWO_AXES,
    Row,
    each_block,
    layer_norm,
    linear,
    tensor,
)
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import PatchStem
from jaxtrain.models.transformer import ImageTransformer

STEM_ROWS = [
    *linear("stem/patches", "embeddings.patch_embeddings.projection", codec=CONVOLUTION),
    *tensor("stem/class_token", "embeddings.cls_token", UNDER_TWO_AXES),
    *tensor("stem/positions/embedding", "embeddings.position_embeddings", UNDER_ONE_AXIS),
]
RENAMED_ATTENTION = {
    "attention.query": "q_proj",
    "attention.key": "k_proj",
    "attention.value": "v_proj",
    "attention.output.dense": "attention.o_proj",
}


def pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def spec(s: Settings) -> TransformerSpec:
    like_bert = bert.spec(s)
    head_width = s.get("head_dim") or like_bert.head_width
    return replace(like_bert, query_key_value_bias=s["qkv_bias"], head_width=head_width)


def patching(s: Settings) -> dict[str, Any]:
    """The arguments of a `PatchStem`."""
    image_shape = (*pair(s["image_size"]), s["num_channels"])
    return {"image_shape": image_shape, "patch": pair(s["patch_size"])}


def patch_grid(s: Settings) -> tuple[int, int]:
    (height, width), patch = pair(s["image_size"]), pair(s["patch_size"])
    return height // patch[0], width // patch[1]


def backbone(s: Settings, rngs: nnx.Rngs) -> ImageTransformer:
    return ImageTransformer(spec(s), PatchStem(spec(s), rngs, **patching(s)), rngs)


def attention_rows(s: Settings) -> list[Row]:
    return [
        *linear("attention/query", "attention.attention.query", s["qkv_bias"]),
        *linear("attention/key", "attention.attention.key", s["qkv_bias"]),
        *linear("attention/value", "attention.attention.value", s["qkv_bias"]),
        *linear("attention/output", "attention.output.dense"),
    ]


def rows(s: Settings) -> list[Row]:
    block = [
        *layer_norm("attention_norm", "layernorm_before"),
        *attention_rows(s),
        *layer_norm("mlp_norm", "layernorm_after"),
        *linear("mlp/up", "intermediate.dense"),
        *linear("mlp/down", "output.dense"),
    ]
    blocks = each_block(s["num_hidden_layers"], "encoder.layer", block)
    return [*STEM_ROWS, *blocks, *layer_norm("norm", "layernorm")]


VIT = Family(
    name="ViT",
    prefix="vit",
    modality="image",
    processor="ViTImageProcessor",
    attends=True,
    causal=False,
    defaults={
        **bert.BLOCK_DEFAULTS,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
    },
    dropouts=("hidden_dropout_prob",),
    attention_dropouts=("attention_probs_dropout_prob",),
    patch_grid=patch_grid,
    check=spec,
    backbone=backbone,
    backbone_rows=rows,
    heads=lambda s: {"classification": image_classifier(s["hidden_size"], "classifier")},
    ignored=("*pooler.dense.*", "*embeddings.mask_token", "decoder.0.*"),
    renamed={
        "encoder.layer.": "layers.",
        **RENAMED_ATTENTION,
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    },
)
