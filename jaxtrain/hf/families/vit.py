"""ViT and DINOv2: pre-norm blocks over the patches of an image."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.families.bert import BLOCK_DEFAULTS, Bert
from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, image_classifier
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import CONVOLUTION, Codec, Row, each_block, layer_norm, linear, tensor
from jaxtrain.models.blocks import FeedForward, GatedFeedForward, LayerScaleBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import AnySizePatchStem, PatchStem
from jaxtrain.models.transformer import ImageTransformer, PoolingImageTransformer

UNDER_ONE_AXIS = Codec(lambda x: x[0], lambda x: x[None])
UNDER_TWO_AXES = Codec(lambda x: x[0, 0], lambda x: x[None, None])
RENAMED_ATTENTION = {
    "attention.query": "q_proj",
    "attention.key": "k_proj",
    "attention.value": "v_proj",
    "attention.output.dense": "attention.o_proj",
}


class ViT(Family):
    name = "ViT"
    prefix = "vit"
    modality = "image"
    processor = "ViTImageProcessor"
    defaults = BLOCK_DEFAULTS | {
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
    }
    dropouts = ["hidden_dropout_prob"]
    attention_dropouts = ["attention_probs_dropout_prob"]
    ignored = ["*pooler.dense.*", "*embeddings.mask_token", "decoder.0.*"]
    renamed = {
        "encoder.layer.": "layers.",
        **RENAMED_ATTENTION,
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    }

    def spec(self, s: Settings) -> TransformerSpec:
        like_bert = Bert().spec(s)
        head_width = s.get("head_dim") or like_bert.head_width
        return replace(like_bert, query_key_value_bias=s["qkv_bias"], head_width=head_width)

    def patch_grid(self, s: Settings) -> tuple[int, int] | None:
        (height, width), patch = pair(s["image_size"]), pair(s["patch_size"])
        return height // patch[0], width // patch[1]

    def stem(self, kind: type[PatchStem], s: Settings, rngs: nnx.Rngs) -> PatchStem:
        shape = (*pair(s["image_size"]), s["num_channels"])
        return kind(self.spec(s), rngs, image_shape=shape, patch=pair(s["patch_size"]))

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> nnx.Module:
        return ImageTransformer(self.spec(s), self.stem(PatchStem, s, rngs), rngs)

    def block_rows(self, s: Settings) -> list[Row]:
        return [
            *layer_norm("attention_norm", "layernorm_before"),
            *attention_rows(s),
            *layer_norm("mlp_norm", "layernorm_after"),
            *linear("mlp/up", "intermediate.dense"),
            *linear("mlp/down", "output.dense"),
        ]

    def backbone_rows(self, s: Settings) -> list[Row]:
        return [
            *linear("stem/patches", "embeddings.patch_embeddings.projection", codec=CONVOLUTION),
            *tensor("stem/class_token", "embeddings.cls_token", UNDER_TWO_AXES),
            *tensor("stem/positions/embedding", "embeddings.position_embeddings", UNDER_ONE_AXIS),
            *each_block(s["num_hidden_layers"], "encoder.layer", self.block_rows(s)),
            *layer_norm("norm", "layernorm"),
        ]

    def heads(self, s: Settings) -> dict[str, Head]:
        return {"classification": image_classifier(s["hidden_size"], "classifier")}


class Dinov2(ViT):
    """With layer scale and stochastic depth. It reads images of any size."""

    name = "Dinov2"
    prefix = "dinov2"
    processor = "BitImageProcessor"
    defaults = ViT.defaults | {
        "patch_size": 14,
        "layer_norm_eps": 1e-6,
        "mlp_ratio": 4,
        "use_swiglu_ffn": False,
        "drop_path_rate": 0.0,
    }
    dropouts = ["hidden_dropout_prob", "drop_path_rate"]
    ignored = []
    carried = ["*embeddings.mask_token"]
    renamed = {**RENAMED_ATTENTION, "weights_out": "down_proj"}
    split = {"weights_in": ("gate_proj", "up_proj")}

    def spec(self, s: Settings) -> TransformerSpec:
        width, gated = int(s["hidden_size"] * s["mlp_ratio"]), s["use_swiglu_ffn"]
        mlp = {  # SwiGLU's three matrices have about the weights of two.
            "intermediate_size": (int(width * 2 / 3) + 7) // 8 * 8 if gated else width,
            "hidden_act": "silu" if gated else s["hidden_act"],
        }
        like_vit, rate = super().spec({**s, **mlp}), s["drop_path_rate"]
        return replace(like_vit, attention_output_dropout=0.0, mlp_dropout=0.0, path_dropout=rate)

    def patch_grid(self, s: Settings) -> None:
        return None

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> nnx.Module:
        stem = self.stem(AnySizePatchStem, s, rngs)
        mlp = GatedFeedForward if s["use_swiglu_ffn"] else FeedForward
        return PoolingImageTransformer(self.spec(s), stem, rngs, LayerScaleBlock, mlp)

    def block_rows(self, s: Settings) -> list[Row]:
        gated = s["use_swiglu_ffn"]
        up = (["mlp/gate", "mlp/up"], "mlp.weights_in") if gated else (["mlp/up"], "mlp.fc1")
        return [
            *layer_norm("attention_norm", "norm1"),
            *attention_rows(s),
            *tensor("attention_scale/scale", "layer_scale1.lambda1"),
            *layer_norm("mlp_norm", "norm2"),
            *linear(*up),
            *linear("mlp/down", "mlp.weights_out" if gated else "mlp.fc2"),
            *tensor("mlp_scale/scale", "layer_scale2.lambda1"),
        ]

    def heads(self, s: Settings) -> dict[str, Head]:
        return {"classification": image_classifier(2 * s["hidden_size"], "classifier")}


def pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def attention_rows(s: Settings) -> list[Row]:
    return [
        *linear("attention/query", "attention.attention.query", s["qkv_bias"]),
        *linear("attention/key", "attention.attention.key", s["qkv_bias"]),
        *linear("attention/value", "attention.attention.value", s["qkv_bias"]),
        *linear("attention/output", "attention.output.dense"),
    ]
