"""ResNet, with basic or bottleneck blocks."""

from jaxtrain.hf.family import Family
from jaxtrain.hf.heads import Head, image_classifier
from jaxtrain.hf.settings import Settings, not_implemented
from jaxtrain.hf.weight_map import CONVOLUTION, Row, batch_norm, linear, within
from jaxtrain.models.resnet import ResNet, ResNetSpec


def spec(s: Settings) -> ResNetSpec:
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


def rows(s: Settings) -> list[Row]:
    conv = linear("conv", "convolution", False, CONVOLUTION) + batch_norm("norm", "normalization")
    table = within("stem", "embedder.embedder", conv)
    for index, (stage, place, shape) in enumerate(spec(s).blocks()):
        block = within("shortcut", "shortcut", conv) if shape.changes else []
        for step in range(len(spec(s).convolutions(shape))):
            block += within(f"steps/{step}", f"layer.{step}", conv)
        table += within(f"blocks/layers/{index}", f"encoder.stages.{stage}.layers.{place}", block)
    return table


def heads(s: Settings) -> dict[str, Head]:
    width, rate = s["hidden_sizes"][-1], s["classifier_dropout"]
    head = image_classifier(width, "classifier.1", dropout=rate)
    return {"classification": head}


RESNET = Family(
    name="ResNet",
    prefix="resnet",
    modality="image",
    processor="ConvNextImageProcessor",
    attends=False,
    causal=False,
    defaults={
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
        "classifier_dropout": 0.0,  # Not transformers' setting: it gives model.dropout a place.
    },
    fixed={"hidden_act": "relu"},
    dropouts=("classifier_dropout",),
    check=spec,
    backbone=lambda s, rngs: ResNet(spec(s), rngs),
    backbone_rows=rows,
    heads=heads,
    carried=("*.num_batches_tracked",),
)
