"""timm's ResNets: plain, wide and ResNeXt, with its deeper stems and pooling shortcuts.

Their config.json is timm's own. It also holds the labels, and says how pictures are prepared.
"""

from collections.abc import Sequence
from typing import Any

from jaxtrain.data.encoders.image_processor import TIMM, processor_settings
from jaxtrain.hf.families.resnet import ResNet, conv_and_norm
from jaxtrain.hf.heads import Head, image_classifier
from jaxtrain.hf.settings import Settings, not_implemented, without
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
_OF_THE_OLD_HEAD = ("label_names", "label_descriptions", "label_offset", "problem_type")
_OF_THE_OLD_SIZE = ("test_input_size", "test_crop_pct", "test_pool_size", "pool_size")


def architecture(config: Settings) -> str | None:
    """Such as `resnet18`. None if the config is not timm's."""
    is_timms = "model_type" not in config and isinstance(config.get("architecture"), str)
    return config["architecture"] if is_timms else None


class TimmResNet(ResNet):
    prefix = ""
    processor = TIMM
    defaults = {}
    fixed = {}
    dropouts = ["drop_rate", "drop_path_rate"]

    def spec(self, s: Settings) -> ResNetSpec:
        a = self._arguments(s)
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
        processor_settings(self.image_processor(s))
        self.labels(s)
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
        width, rate = self.spec(s).widths[-1], self._arguments(s)["drop_rate"]
        return {"classification": image_classifier(width, "fc", dropout=rate)}

    def labels(self, config: Settings) -> list[str] | None:
        """Classes without names have their numbers. timm keeps ImageNet's in its own package."""
        described = {**config["pretrained_cfg"], **config}
        names = described.get("label_names") or {}
        names = dict(enumerate(names)) if isinstance(names, list) else names
        named = {str(index): str(name) for index, name in names.items()}
        numbers = map(str, range(described.get("num_classes", 1000)))
        return [named.get(number, number) for number in numbers] or None

    def image_processor(self, config: Settings) -> dict[str, Any]:
        described = dict(config["pretrained_cfg"])
        given = {key: value for key, value in described.items() if value is not None}
        channels, *sides = given.get("input_size", (3, 224, 224))
        channels = dict(config.get("model_args") or {}).get("in_chans", channels)
        return given | {"input_size": [channels, *sides], "image_processor_type": TIMM}

    def with_resolution(self, config: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        input_size = [self.image_processor(config)["input_size"][0], *size]
        described = without(config["pretrained_cfg"], _OF_THE_OLD_SIZE)
        return config | {"pretrained_cfg": described | {"input_size": input_size}}

    def with_head(
        self, config: Settings, head: str, labels: Sequence[object] | None, problem_type: str | None
    ) -> dict[str, Any]:
        if labels is None:
            return dict(config)
        count, new = {"num_classes": len(labels)}, without(config, _OF_THE_OLD_HEAD)
        new |= count | {"label_names": [str(label) for label in labels]}
        new["pretrained_cfg"] = without(config["pretrained_cfg"], _OF_THE_OLD_HEAD) | count
        if "num_classes" in (config.get("model_args") or {}):
            new["model_args"] = config["model_args"] | count
        return new | ({"problem_type": problem_type} if problem_type else {})

    def _arguments(self, s: Settings) -> dict[str, Any]:
        """What timm builds the network with, and the rates of `model.dropout`."""
        given = {"in_chans": self.image_processor(s)["input_size"][0]}
        given |= {"global_pool": s.get("global_pool", "avg")}
        given |= s.get("model_args") or {}
        for key in given.keys() - {"in_chans", "global_pool", "num_classes", *_ARGUMENTS}:
            raise not_implemented(f"model_args.{key}", given[key], ", ".join(_ARGUMENTS))
        if given["global_pool"] != "avg":
            raise not_implemented("global_pool", given["global_pool"], "'avg'")
        rates = {key: s[key] for key in self.dropouts if key in s}
        return _ARGUMENTS | ARCHITECTURES[s["architecture"]] | given | rates
