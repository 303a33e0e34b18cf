"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from jaxtrain.config.section import MayBeUrl, Section

Rate = Annotated[float, Field(ge=0, lt=1)]
Pooling = Literal["first", "mean", "last"]
Rounding = Literal["stochastic", "nearest"]
"""How a merged adapter is brought to its base's precision."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


Sizes = Annotated[list[PositiveInt], BeforeValidator(_listed)]
Names = Annotated[list[str], BeforeValidator(_listed)]

BUILT_IN_OPTIONS: dict[str, dict[str, Any]] = {
    "mlp": {"hidden": [256, 128], "dropout": 0.0},
    "cnn": {"channels": [32, 64], "hidden": [128], "dropout": 0.0, "batch_norm": False},
    "vgg16": {"hidden": [512, 512], "dropout": 0.0, "batch_norm": True},
    "resnet18": {},
    "resnet50": {},
    "lstm": {"vocabulary": 10_000, "embedding": 128, "hidden": [32], "dropout": 0.0},
    "gpt": {
        "vocabulary": 4096,
        "embedding": 256,
        "layers": 4,
        "heads": 4,
        "dropout": 0.0,
        "attention_dropout": None,
    },
}
_OPTIONS = sorted({option for options in BUILT_IN_OPTIONS.values() for option in options})


class LoraConfig(Section):
    rank: PositiveInt = 8
    """The width of each adapter."""
    alpha: PositiveFloat = 16
    """An adapter's output is scaled by alpha / rank."""
    dropout: Rate = 0.0
    """Dropout on each adapter's input."""
    targets: Names | None = None
    """The linear layers to adapt, by name. Default: every one in the blocks."""


class ModelConfig(Section):
    """Give one of `name`, `pretrained` and `factory`."""

    name: Literal["mlp", "cnn", "vgg16", "resnet18", "resnet50", "lstm", "gpt"] | None = None
    """A built-in model, with fresh weights."""
    pretrained: MayBeUrl | None = None
    """A hub name, a transformers or peft folder, or an earlier run."""
    revision: str | None = None
    """The hub branch, tag or commit of `pretrained`."""
    factory: str | None = None
    """Your own `build(spec, rngs)`, as `module:function`."""
    dropout: Rate | None = None
    """The dropout rate. With `pretrained`, it overrides every rate."""
    attention_dropout: Rate | None = None
    """The rate on attention's probabilities (pretrained, gpt); it wins over `dropout`. Only 0 lets
    a fused attention kernel train the model."""
    hidden: Sizes | None = None
    """Widths of the dense layers (mlp, cnn, vgg16) or the recurrent ones (lstm)."""
    channels: Sizes | None = None
    """Channels of each convolution (cnn)."""
    batch_norm: bool | None = None
    """BatchNorm after each convolution (cnn, vgg16)."""
    vocabulary: Annotated[int, Field(ge=3)] | None = None
    """The size of the vocabulary learned from train (lstm, gpt, factory)."""
    embedding: PositiveInt | None = None
    """The width of a token's vector (lstm, gpt)."""
    layers: PositiveInt | None = None
    """Transformer blocks (gpt)."""
    heads: PositiveInt | None = None
    """Attention heads (gpt)."""
    freeze: Literal["backbone"] | Names | None = None
    """`backbone` trains the head alone. A list gives patterns of parameter paths to freeze."""
    lora: LoraConfig | None = None
    """Train low-rank adapters and the head; freeze the rest."""
    quantize: Literal["int8", "int4"] | None = None
    """How a pretrained transformer's frozen matrices are held. It changes the result."""
    pooling: Pooling | None = None
    """Which of a text's tokens make its one vector. Default: the checkpoint's own choice."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [key for key in ("name", "pretrained", "factory") if getattr(self, key)]
        if len(given) != 1:
            found = f", not {' and '.join(given)}" if given else ", such as `name: mlp`"
            raise ValueError(f"give one of name, pretrained and factory{found}")
        others = {"pretrained": ["dropout", "attention_dropout"], "factory": ["vocabulary"]}
        allowed = list(BUILT_IN_OPTIONS[self.name]) if self.name else others[given[0]]
        for option in _OPTIONS:
            if getattr(self, option) is not None and option not in allowed:
                raise ValueError(
                    f"{option} is not an option of {self.name or given[0]}. Remove it. "
                    f"The options are: {', '.join(allowed) or 'none'}"
                )
        for key in ("lora", "revision", "quantize", "pooling"):
            if getattr(self, key) and not self.pretrained:
                raise ValueError(f"{key} needs a pretrained model. Set pretrained, or remove {key}")
        if self.lora and self.freeze:
            raise ValueError("lora already freezes the backbone. Remove freeze")
        if self.quantize and not (self.lora or self.freeze):
            raise ValueError("quantize is for frozen weights. Add `lora: {}`, or set freeze")
        if self.factory and ":" not in self.factory:
            raise ValueError("write factory as module:function, such as my_models:build")
        if self.name == "gpt" and self.option("embedding") % self.option("heads"):
            raise ValueError("embedding must be a multiple of heads")
        if self.name == "lstm" and self.hidden == []:
            raise ValueError("an lstm needs at least one width in hidden")
        return self

    def option(self, key: str) -> Any:
        """A built-in model's option, or its default."""
        value = getattr(self, key)
        return BUILT_IN_OPTIONS.get(self.name or "", {}).get(key) if value is None else value
