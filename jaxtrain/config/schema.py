"""Every config key, with its type, default and meaning."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from jaxtrain.config.model import ModelConfig, Names, Rate
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.section import Section
from jaxtrain.config.units import parse_duration, parse_size

TaskName = Literal[
    "classification", "regression", "token_classification", "causal_lm", "masked_lm", "custom"
]
Precision = Literal["float32", "bfloat16", "float16"]
Share = Annotated[float, Field(gt=0, lt=1)]
Location = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]
Duration = Annotated[str, AfterValidator(lambda text: parse_duration(text) and text)]
Size = Annotated[str, AfterValidator(lambda text: parse_size(text) and text)]


class DataConfig(ReadOptions):
    train: Location
    """A file, folder or glob, `tfds:NAME@SPLIT`, `hf:OWNER/NAME[:CONFIG]@SPLIT` or
    `sklearn:digits`."""
    validation: Share | Location | None = None
    """A source, or a seeded, stratified share of train."""
    test: Location | None = None
    """A source that is scored once, at the end."""
    inputs: Names | None = None
    """The input columns. Default: the obvious text column, else every column but the target."""
    target: str | list[str] | None = None
    """The target column; default `label`. A list gives multi-label classification, or regression
    on several outputs."""
    categorical: Names | None = None
    """Input columns to encode as categories although they hold numbers."""
    shape: Annotated[list[PositiveInt], Field(min_length=2, max_length=3)] | None = None
    """Height, width and channels. Reads pixel columns as images, or resizes image files."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens kept of each text. Default: the smaller of the model's limit and 1,024."""
    limit: PositiveInt | None = None
    """A seeded, stratified sample of train, taken before the split."""
    augment: list[Literal["flip", "crop"]] = Field(default=[])
    """Seeded changes to training images."""
    mask_probability: Share = 0.15
    """The share of tokens that `masked_lm` hides."""

    @field_validator("validation", mode="before")
    @classmethod
    def _number_is_a_share(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"\s*\d*[.,]\d+\s*", value):
            value = float(value.replace(",", "."))
        if isinstance(value, int | float) and not 0 <= value < 1:
            raise ValueError("a share of train is between 0 and 1, such as 0.2")
        return None if value == 0 else value

    @field_validator("augment", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []


class OptimizerConfig(Section):
    name: Literal["adamw", "adam", "sgd", "adafactor", "lion", "muon"] = "adamw"
    """The Optax optimiser."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: 1e-3 from scratch or head only, 5e-5 to fine-tune, 2e-4 with LoRA."""
    weight_decay: NonNegativeFloat = 0.0
    """Never applied to biases and norms. Decoupled, except with adam and sgd, where it is L2."""
    momentum: Rate = 0.0
    """For sgd."""
    clip_norm: PositiveFloat | None = None
    """The limit on the gradient's global norm. Default: 1.0 to fine-tune, else none."""
    schedule: Literal["constant", "linear", "cosine"] | None = None
    """How the rate falls to zero. Default: linear to fine-tune, else constant."""
    warmup: NonNegativeFloat = 0.0
    """Below 1, a share of the run; otherwise steps."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.momentum and self.name != "sgd":
            raise ValueError(f"momentum is for sgd, not {self.name}. Remove it, or set name: sgd")
        return self


class EarlyStoppingConfig(Section):
    patience: PositiveInt = 5
    """Evaluations without improvement after which training stops."""
    min_delta: NonNegativeFloat = 0.0
    """A smaller gain does not reset the patience."""


class PlateauConfig(Section):
    factor: Share = 0.5
    """What the learning rate is multiplied by."""
    patience: PositiveInt = 3
    """Evaluations without improvement after which it is."""


class TrainingConfig(Section):
    epochs: PositiveInt = 3
    """Passes over the training set."""
    steps: PositiveInt | None = None
    """Updates in all. Wins over `epochs`."""
    batch_size: PositiveInt | None = None
    """Examples per update, over all devices. Default: 32."""
    per_device_batch_size: PositiveInt | None = None
    """Turned into a global batch size at the first start."""
    evaluate_every: Literal["epoch"] | PositiveInt = "epoch"
    """`epoch`, or a number of steps."""
    monitor: str = "loss"
    """The validation metric to follow. Losses and errors are minimised, the rest maximised."""
    restore_best: bool = True
    """Keep the best model in `model/`, not the last."""
    early_stopping: EarlyStoppingConfig | None = None
    """Stop when `monitor` no longer improves."""
    plateau: PlateauConfig | None = None
    """Lower the learning rate when `monitor` no longer improves."""
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    """`balanced`, or a weight for each label. Applies to the training loss."""
    label_smoothing: Rate = 0.0
    """The share of each target spread over all classes. Applies to the training loss."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch_size and self.per_device_batch_size:
            raise ValueError("give batch_size or per_device_batch_size, not both")
        return self


class DistributedConfig(Section):
    coordinator: str
    """`host:port` of process 0."""
    processes: PositiveInt
    """The number of processes."""
    process_id: NonNegativeInt
    """This process, counted from 0."""


class HardwareConfig(Section):
    platform: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """`auto` takes a TPU, then a GPU, then the CPU. Naming one that is absent is an error."""
    precision: Literal["auto"] | Precision = "auto"
    """`auto` is bfloat16 where it is native, float16 on older GPUs, and float32 on the CPU."""
    sharding: Literal["auto", "data", "fsdp"] = "auto"
    """`data` copies the model to each device; `fsdp` splits it between them."""
    tensor_parallel: PositiveInt = 1
    """Devices that share each transformer layer's matrices."""
    microbatch_size: Literal["auto"] | PositiveInt = "auto"
    """Rows (after packing) per pass, over all devices; rounded up to fit the mesh."""
    remat: Literal["auto"] | bool = "auto"
    """Recompute each block in the backward pass, to save memory."""
    memory_limit: Literal["auto"] | Size = "auto"
    """Per device: 2GB is decimal, 2GiB binary."""
    time_limit: Duration | None = None
    """Pause, saved, within this time of the command's start, such as 11h."""
    deterministic: bool = False
    """Make GPU runs repeat bit for bit, at a cost in speed."""
    distributed: DistributedConfig | None = None
    """Joins several hosts. A Cloud TPU pod, Slurm or MPI job is detected without it."""


class CheckpointConfig(Section):
    every: Literal["epoch"] | PositiveInt | Duration = "5min"
    """A duration, a number of steps, or `epoch`."""
    keep: PositiveInt = 2
    """Recent checkpoints to keep. The best is kept as well."""
    mirror: Location | None = None
    """A second, slower, lasting place: a folder, or a URL such as `gs://bucket/run`."""


class WandbConfig(Section):
    project: str
    """The Weights & Biases project."""
    entity: str | None = None
    """The team or user that owns it."""


class LoggingConfig(Section):
    every: PositiveInt = 50
    """Steps between training records."""
    tensorboard: bool = True
    """Write TensorBoard events."""
    wandb: WandbConfig | None = None
    """Log to Weights & Biases."""
    profile: tuple[PositiveInt, PositiveInt] | None = None
    """The first and last step of a JAX profiler trace, written to `tensorboard/`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.profile and self.profile[0] > self.profile[1]:
            raise ValueError("profile is [first step, last step], such as [10, 15]")
        return self


class Config(Section):
    """A run's settings. Only `output`, `model` and `data.train` are required."""

    task: TaskName = "classification"
    """What the model learns."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the first weights, the split, the example order and dropout."""
    output: Location
    """The run folder."""
    model: ModelConfig
    data: DataConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    training: TrainingConfig = TrainingConfig()
    hardware: HardwareConfig = HardwareConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("early_stopping", "plateau"):
            if getattr(self.training, key) and self.data.validation is None:
                raise ValueError(f"training.{key} needs data.validation. Set it, such as to 0.2")
        for key in ("class_weights", "label_smoothing"):
            if getattr(self.training, key) and not self.task.endswith("classification"):
                raise ValueError(f"training.{key} is for classification, not {self.task}")
        return self
