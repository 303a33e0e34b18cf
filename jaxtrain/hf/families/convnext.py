"""ConvNeXt: depthwise convolutions and MLPs, with layer scale and stochastic depth."""

from flax import nnx

from jaxtrain.hf.families.vit import pair
from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, image_classifier
from jaxtrain.hf.settings import Settings, activation, not_implemented
from jaxtrain.hf.weight_map import CONVOLUTION, Row, layer_norm, linear, tensor, within
from jaxtrain.models import convnext
from jaxtrain.models.convnext import ConvNextSpec


class ConvNext(Family):
    name = "ConvNext"
    prefix = "convnext"
    modality = "image"
    processor = "ConvNextImageProcessor"
    attends = False
    defaults = {
        "num_channels": 3,
        "patch_size": 4,
        "num_stages": 4,
        "hidden_sizes": [96, 192, 384, 768],
        "depths": [3, 3, 9, 3],
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "layer_scale_init_value": 1e-6,
        "drop_path_rate": 0.0,
    }
    dropouts = ["drop_path_rate"]
    aliases = {"num_hidden_layers": "num_stages"}

    def spec(self, s: Settings) -> ConvNextSpec:
        if not s["num_stages"] == len(s["depths"]) == len(s["hidden_sizes"]):
            raise not_implemented("num_stages", s["num_stages"], "one for each of depths")
        return ConvNextSpec(
            channels=s["num_channels"],
            patch=pair(s["patch_size"]),
            widths=tuple(s["hidden_sizes"]),
            depths=tuple(s["depths"]),
            activation=activation(s, "hidden_act"),
            last_epsilon=s["layer_norm_eps"],
            layer_scale=s["layer_scale_init_value"] > 0,
            path_dropout=s["drop_path_rate"],
        )

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> nnx.Module:
        return convnext.ConvNext(self.spec(s), rngs)

    def backbone_rows(self, s: Settings) -> list[Row]:
        block = [
            *linear("depthwise", "dwconv", codec=CONVOLUTION),
            *layer_norm("norm", "layernorm"),
            *linear("mlp/up", "pwconv1"),
            *linear("mlp/down", "pwconv2"),
            *tensor("mlp_scale/scale", "layer_scale_parameter") * self.spec(s).layer_scale,
        ]
        downsample = layer_norm("norm", "0") + linear("conv", "1", codec=CONVOLUTION)
        table = [
            *linear("stem/conv", "embeddings.patch_embeddings", codec=CONVOLUTION),
            *layer_norm("stem/norm", "embeddings.layernorm"),
            *layer_norm("norm", "layernorm"),
        ]
        for index, (stage, place) in enumerate(self.spec(s).blocks()):
            ours, theirs = f"blocks/layers/{index}", f"encoder.stages.{stage}"
            table += within(ours, f"{theirs}.layers.{place}", block)
            if stage and not place:
                table += within(f"{ours}/downsample", f"{theirs}.downsampling_layer", downsample)
        return table

    def heads(self, s: Settings) -> dict[str, Head]:
        return {"classification": image_classifier(s["hidden_sizes"][-1], "classifier")}
