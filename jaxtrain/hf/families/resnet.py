"""ResNet, with basic or bottleneck blocks."""

from flax import nnx

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, image_classifier
from jaxtrain.hf.settings import Settings, not_implemented
from jaxtrain.hf.weight_map import CONVOLUTION, Row, batch_norm, linear, within
from jaxtrain.models import resnet
from jaxtrain.models.resnet import ResNetSpec


class ResNet(Family):
    name = "ResNet"
    prefix = "resnet"
    modality = "image"
    processor = "ConvNextImageProcessor"
    attends = False
    defaults = {
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
        "classifier_dropout": 0.0,  # Not transformers' setting: it gives model.dropout a place.
    }
    fixed = {"hidden_act": "relu"}
    dropouts = ["classifier_dropout"]
    carried = ["*.num_batches_tracked"]

    def spec(self, s: Settings) -> ResNetSpec:
        if s["layer_type"] not in ("basic", "bottleneck"):
            raise not_implemented("layer_type", s["layer_type"], "basic and bottleneck")
        return ResNetSpec(
            channels=s["num_channels"],
            stem_width=s["embedding_size"],
            widths=tuple(s["hidden_sizes"]),
            depths=tuple(s["depths"]),
            bottleneck=s["layer_type"] == "bottleneck",
            first_stride=2 if s["downsample_in_first_stage"] else 1,
            stride_early=s["downsample_in_bottleneck"],
        )

    def backbone(self, s: Settings, rngs: nnx.Rngs) -> nnx.Module:
        return resnet.ResNet(self.spec(s), rngs)

    def backbone_rows(self, s: Settings) -> list[Row]:
        spec, step = self.spec(s), conv_and_norm("convolution", "normalization")
        table = within("stem", "embedder.embedder", step)
        for index, (stage, place, shape) in enumerate(spec.blocks()):
            block = within("shortcut", "shortcut", step) if shape.changes else []
            for n in range(len(spec.convolutions(shape))):
                block += within(f"steps/{n}", f"layer.{n}", step)
            theirs = f"encoder.stages.{stage}.layers.{place}"
            table += within(f"blocks/layers/{index}", theirs, block)
        return table

    def heads(self, s: Settings) -> dict[str, Head]:
        width, rate = s["hidden_sizes"][-1], s["classifier_dropout"]
        return {"classification": image_classifier(width, "classifier.1", dropout=rate)}


def conv_and_norm(conv: str, norm: str) -> list[Row]:
    return linear("conv", conv, False, CONVOLUTION) + batch_norm("norm", norm)
