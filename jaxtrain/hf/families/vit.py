"""ViT: pre-norm blocks over the patches of an image."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.families import bert
from jaxtrain.hf.family import Family, Settings, classifier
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
from jaxtrain.models.stems import PatchStem
from jaxtrain.models.transformer import ImageTransformer


def pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def backbone(s: Settings, rngs: nnx.Rngs) -> ImageTransformer:
    spec = replace(bert.spec(s), query_key_value_bias=s["qkv_bias"])
    spec = replace(spec, head_width=s.get("head_dim") or spec.head_width)
    image_shape = (*pair(s["image_size"]), s["num_channels"])
    stem = PatchStem(spec, rngs, image_shape=image_shape, patch=pair(s["patch_size"]))
    return ImageTransformer(spec, stem, rngs)


def rows(s: Settings) -> list[Row]:
    block = [
        *layer_norm("attention_norm", "layernorm_before"),
        *linear("attention/query", "attention.attention.query", s["qkv_bias"]),
        *linear("attention/key", "attention.attention.key", s["qkv_bias"]),
        *linear("attention/value", "attention.attention.value", s["qkv_bias"]),
        *linear("attention/output", "attention.output.dense"),
        *layer_norm("mlp_norm", "layernorm_after"),
        *linear("mlp/up", "intermediate.dense"),
        *linear("mlp/down", "output.dense"),
    ]
    return [
        *linear("stem/patches", "embeddings.patch_embeddings.projection", codec=CONVOLUTION),
        *tensor("stem/class_token", "embeddings.cls_token", UNDER_TWO_AXES),
        *tensor("stem/positions/embedding", "embeddings.position_embeddings", UNDER_ONE_AXIS),
        *each_block(s["num_hidden_layers"], "encoder.layer", block),
        *layer_norm("norm", "layernorm"),
    ]


VIT = Family(
    name="ViT",
    prefix="vit",
    preprocessor="ViTImageProcessor",
    defaults={
        **bert.BLOCK_DEFAULTS,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
    },
    check=bert.spec,
    backbone=backbone,
    backbone_rows=rows,
    heads=lambda s: {
        "classification": classifier("ForImageClassification", s["hidden_size"], "classifier")
    },
    ignored=("*pooler.dense.*", "*embeddings.mask_token", "decoder.0.*"),
    renamed={
        "encoder.layer.": "layers.",
        "attention.query": "q_proj",
        "attention.key": "k_proj",
        "attention.value": "v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    },
)
