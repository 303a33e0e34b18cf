"""DINOv2: a ViT with layer scale and stochastic depth, which reads images of any size."""

from dataclasses import replace

from flax import nnx

from jaxtrain.hf.families.vit import RENAMED_ATTENTION, ViT, attention_rows
from jaxtrain.hf.heads import Head, image_classifier
from jaxtrain.hf.settings import Settings
from jaxtrain.hf.weight_map import Row, layer_norm, linear, tensor
from jaxtrain.models.blocks import FeedForward, GatedFeedForward, LayerScaleBlock
from jaxtrain.models.layers import TransformerSpec
from jaxtrain.models.stems import AnySizePatchStem
from jaxtrain.models.transformer import PoolingImageTransformer


class Dinov2(ViT):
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
