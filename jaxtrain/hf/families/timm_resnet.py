"""timm's ResNets: plain, wide and ResNeXt, with its deeper stems and pooling shortcuts."""

from typing import Any

from jaxtrain.data.encoders.image_processor import TIMM, processor_settings
from jaxtrain.hf import timm
from jaxtrain.hf.families.resnet import ResNet, conv_and_norm
from jaxtrain.hf.heads import Head, image_classifier
from jaxtrain.hf.settings import Settings, not_implemented
from jaxtrain.hf.weight_map import Row, within
from jaxtrain.models.resnet import ResNetSpec

_LAYERS = {
    10: (1, 1, 1, 1),
    14: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    26: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
_BASIC = (10, 18, 34)
_D = {"stem_type": "deep", "stem_width": 32, "avg_down": True}
_VARIANTS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "resnet{}": ((18, 26, 34, 50, 101, 152, 200), {}),
    "resnet{}c": ((50, 101, 152), _D | {"avg_down": False}),
    "resnet{}d": ((18, 26, 34, 50, 101, 152, 200), _D),
    "resnet{}s": ((50, 101, 152), {"stem_type": "deep"}),
    "resnet{}t": ((10, 14, 26, 50), _D | {"stem_type": "deep_tiered"}),
    "wide_resnet{}_2": ((50, 101), {"base_width": 128}),
    "resnext{}_32x4d": ((50, 101), {"cardinality": 32, "base_width": 4}),
    "resnext{}d_32x4d": ((50,), _D | {"cardinality": 32, "base_width": 4}),
    "resnext{}_32x8d": ((101,), {"cardinality": 32, "base_width": 8}),
    "resnext{}_32x16d": ((101,), {"cardinality": 32, "base_width": 16}),
    "resnext{}_32x32d": ((101,), {"cardinality": 32, "base_width": 32}),
    "resnext{}_64x4d": ((101,), {"cardinality": 64, "base_width": 4}),
}
ARCHITECTURES = {
    name.format(depth): {"layers": _LAYERS[depth], "bottleneck": depth not in _BASIC, **arguments}
    for name, (depths, arguments) in _VARIANTS.items()
    for depth in depths
}
_ARGUMENTS = {
    "layers": None,
    "channels": (64, 128, 256, 512),
    "cardinality": 1,
    "base_width": 64,
    "stem_type": "",
    "stem_width": 64,
    "avg_down": False,
    "drop_rate": 0.0,
    "drop_path_rate": 0.0,
    "zero_init_last": True,  # Only for fresh weights.
}


class TimmResNet(ResNet):
    library = "timm"
    prefix = ""
    processor = TIMM
    defaults = {}
    fixed = {}
    dropouts = [*timm.DROPOUTS]

    def spec(self, s: Settings) -> ResNetSpec:
        a = arguments(s)
        width = a["stem_width"]
        stems = {"": (), "deep": (width, width), "deep_tiered": (3 * (width // 4), width)}
        if a["stem_type"] not in stems:
            raise not_implemented("stem_type", a["stem_type"], "'', deep and deep_tiered")
        return ResNetSpec(
            channels=a["in_chans"],
            deep_stem=stems[a["stem_type"]],
            stem_width=2 * width if a["stem_type"] else 64,
            widths=tuple(planes * (4 if a["bottleneck"] else 1) for planes in a["channels"]),
            depths=tuple(a["layers"]),
            bottleneck=a["bottleneck"],
            groups=a["cardinality"],
            group_width=a["base_width"],
            pools_shortcut=a["avg_down"],
            path_dropout=a["drop_path_rate"],
        )

    def check(self, s: Settings) -> object:
        processor_settings(timm.image_processor(s))
        timm.labels(s)
        return self.backbone_rows(s)

    def backbone_rows(self, s: Settings) -> list[Row]:
        def step(ours: str, conv: str, norm: str) -> list[Row]:
            return within(ours, "", conv_and_norm(conv, norm))

        spec = self.spec(s)
        table = step("stem", "conv1", "bn1")
        if spec.deep_stem:
            table = step("stem/steps/0", "conv1.0", "conv1.1")
            table += step("stem/steps/1", "conv1.3", "conv1.4")
            table += step("stem/steps/2", "conv1.6", "bn1")
        first = int(spec.pools_shortcut)
        shortcut = step("shortcut", f"downsample.{first}", f"downsample.{first + 1}")
        for index, (stage, place, shape) in enumerate(spec.blocks()):
            block = list(shortcut) if shape.changes else []
            for n in range(len(spec.convolutions(shape))):
                block += step(f"steps/{n}", f"conv{n + 1}", f"bn{n + 1}")
            table += within(f"blocks/layers/{index}", f"layer{stage + 1}.{place}", block)
        return table

    def heads(self, s: Settings) -> dict[str, Head]:
        width, rate = self.spec(s).widths[-1], arguments(s)["drop_rate"]
        return {"classification": image_classifier(width, "fc", dropout=rate)}


def arguments(s: Settings) -> dict[str, Any]:
    return _ARGUMENTS | ARCHITECTURES[s["architecture"]] | timm.model_arguments(s, _ARGUMENTS)
