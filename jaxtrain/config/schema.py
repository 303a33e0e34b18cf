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
from jaxtrain.config.reading import SEPARATOR_NAMES, ReadOptions
from jaxtrain.config.section import MayBeUrl, Section
from jaxtrain.config.units import parse_duration, parse_size

TaskName = Literal[
    "classification",
    "regression",
    "token_classification",
    "question_answering",
    "causal_lm",
    "masked_lm",
    "preference",
    "seq2seq",
    "speech_recognition",
    "embedding",
    "custom",
]
Precision = Literal["float32", "bfloat16", "float16"]
Augmentation = Literal[
    "flip", "crop", "resized_crop", "rotate", "color", "erase", "mixup", "cutmix"
]
TEXT_METRICS = ("exact_match", "rouge_l", "bleu", "wer")
"""Those that need generated answers."""
NEW_TOKENS = 100
"""The longest answer, unless the user or the task says otherwise."""
Share = Annotated[float, Field(gt=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[
    MayBeUrl,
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
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """In place of `validation`: trains this many runs, and each row is held out from one."""
    fold: PositiveInt | None = None
    """Trains only this one of the folds, counted from 1, as an ordinary run."""
    group: Text | None = None
    """A column. Rows that share a value in it stay on one side of any split."""
    test: Location | None = None
    """A source that is scored once, at the end."""
    inputs: Names | None = None
    """The input columns. Default: the obvious text column, else every column but the target."""
    target: str | list[str] | None = None
    """The target column; default `label`. A list gives multi-label classification, or regression
    on several outputs."""
    target_transform: Literal["log1p"] | None = None
    """For `regression`: what the model learns. Predictions are in the target's own units."""
    weight: Text | None = None
    """A column that says how much each row counts in the training loss."""
    labels: Names | None = None
    """Names for labels or tags that are whole numbers, in their order."""
    label_separator: Text | None = None
    """What stands between several labels in one cell, such as `|`, or the word space."""
    categorical: Names | None = None
    """Input columns to encode as categories although they hold numbers."""
    shape: Annotated[list[PositiveInt], Field(min_length=2, max_length=3)] | None = None
    """Height, width and channels. Reads pixel columns as images, or sets the resolution."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens kept of each text. Default: the smaller of the model's limit and 1,024."""
    prefix: str | None = None
    """For `seq2seq`: put before each input, such as `"summarize: "`."""
    max_target_length: Annotated[int, Field(ge=2, lt=2**16)] | None = None
    """For `seq2seq`: tokens kept of each target. Default: 128."""
    language: Annotated[str, Field(min_length=2)] | None = None
    """For `speech_recognition`: the language that is spoken, such as `fr`. Default: English."""
    limit: PositiveInt | None = None
    """A seeded, stratified sample of train, taken before the split."""
    augment: list[Augmentation] = Field(default=[])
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

    @field_validator("labels", mode="before")
    @classmethod
    def _distinct_names(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if any(isinstance(name, bool) for name in value):
            raise ValueError(
                "YAML reads a bare yes, no, true or false as a truth; put it in quotes"
            )
        if len(set(map(str, value))) < max(len(value), 2):
            raise ValueError("give two or more names, each once")
        return value

    @field_validator("language", mode="before")
    @classmethod
    def _norwegian(cls, value: Any) -> Any:
        return "no" if value is False else value  # As YAML reads its code.

    @field_validator("label_separator")
    @classmethod
    def _named_separator(cls, value: str | None) -> str | None:
        return SEPARATOR_NAMES.get(value or "", value)

    @field_validator("augment", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.folds and self.validation is not None:
            raise ValueError("folds take the place of validation. Remove one of the two")
        if self.fold and self.fold > (self.folds or 0):
            raise ValueError(f"fold {self.fold} needs data.folds of at least {max(self.fold, 2)}")
        if self.group and not (self.folds or isinstance(self.validation, float)):
            raise ValueError(
                "group says how train is split, and it is not. Set data.folds, or a share in "
                "data.validation"
            )
        return self

    @property
    def is_validated(self) -> bool:
        return bool(self.validation or self.folds)


OPTIMIZERS_OWN = "name", "momentum", "betas", "epsilon", "weight_decay"
"""The keys that an optimiser given in Python takes the place of."""


class OptimizerConfig(Section):
    name: Literal["adamw", "adam", "sgd", "adafactor", "lion", "muon"] = "adamw"
    """The Optax optimiser."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: 1e-3 from scratch or head only, 5e-5 to fine-tune, 2e-4 with LoRA."""
    weight_decay: NonNegativeFloat = 0.0
    """Never applied to biases and norms. Decoupled, except with adam and sgd, where it is L2."""
    momentum: Rate = 0.0
    """For sgd."""
    betas: tuple[Rate, Rate] | None = None
    """For adam, adamw and lion. Default: `[0.9, 0.999]`; for lion, `[0.9, 0.99]`."""
    epsilon: PositiveFloat | None = None
    """For adam and adamw. Default: 1e-8."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The head takes the whole rate, and each layer below takes this share of the one above."""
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
    metrics: Names | None = None
    """Further metrics to report, such as f1, mcc, qwk or rmsle; for written text, bleu or wer."""
    monitor: str = "loss"
    """The validation metric to follow. Naming one here adds it."""
    maximize: bool | None = None
    """Whether a higher `monitor` is better. Needed only for a metric of your own."""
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
    ema: Share | None = None
    """The decay of a moving average of the weights. That average is evaluated and saved."""
    beta: PositiveFloat | None = None
    """For `preference`: higher keeps the model nearer to where it started. Default: 0.1."""

    @field_validator("class_weights", mode="before")
    @classmethod
    def _labels_as_text(cls, value: Any) -> Any:
        """A label may be a boolean, or one of NumPy's numbers."""
        return {str(k): weight for k, weight in value.items()} if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch_size and self.per_device_batch_size:
            raise ValueError("give batch_size or per_device_batch_size, not both")
        return self


class GenerationConfig(Section):
    max_new_tokens: Annotated[int, Field(gt=0, lt=2**24)] | None = None
    """The longest answer, for `predict`, generated metrics and the report's samples. Default: 100;
    for `seq2seq`, `data.max_target_length`; for speech, all that the model can write."""
    beams: Annotated[int, Field(gt=0, le=64)] = 1
    """Above 1, beam search, for `seq2seq` and speech. 1 takes the likeliest token each time."""
    answer_pattern: Text | None = None
    """A regular expression. `exact_match` compares its group in the answer and in the reference."""
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """Held-out prompts that the report shows answered, before and after training."""

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, value: str | None) -> str | None:
        try:
            re.compile(value or "")
        except re.error as error:
            raise ValueError(f"this is not a regular expression: {error}") from None
        return value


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
    """`auto` is bfloat16 where native, float16 on older GPUs, and float32 for tables and CPUs."""
    sharding: Literal["auto", "data", "fsdp"] = "auto"
    """`data` copies the model to each device; `fsdp` splits it between them."""
    tensor_parallel: PositiveInt = 1
    """Devices that share each transformer layer's matrices."""
    microbatch_size: Literal["auto"] | PositiveInt = "auto"
    """Rows (after packing) per pass, over all devices; rounded up to fit the mesh."""
    remat: Literal["auto"] | bool = "auto"
    """Recompute each block in the backward pass, to save memory."""
    attention: Literal["auto", "xla"] = "auto"
    """`auto` takes a fused kernel where there is one: Splash on TPUs, cuDNN on recent GPUs."""
    program_cache: Location = "auto"
    """A lasting folder for compiled programs. `auto` is one in Drive if the run is kept there."""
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
    drive_speed: Size = "1.5MB"
    """What Google Drive is trusted to upload in a second. It sets how often Drive is sent a
    checkpoint, and how early `hardware.time_limit` pauses."""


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
    generation: GenerationConfig = GenerationConfig()
    hardware: HardwareConfig = HardwareConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("early_stopping", "plateau"):
            if getattr(self.training, key) and not self.data.is_validated:
                raise ValueError(f"training.{key} needs data.validation. Set it, such as to 0.2")
        return self

    @property
    def text_metrics(self) -> list[str]:
        """The metrics of generated answers that are asked for."""
        return [name for name in TEXT_METRICS if name in self.named_metrics]

    @property
    def named_metrics(self) -> list[str]:
        return list(dict.fromkeys([*(self.training.metrics or ()), self.training.monitor]))


def settings_in_force(config: Config, own_optimizer: bool) -> dict[str, Any]:
    """For people to read, so it names no optimiser that the user's own has replaced."""
    replaced = {"optimizer": set(OPTIMIZERS_OWN)} if own_optimizer else None
    return config.model_dump(mode="json", exclude=replaced)


def named_files(config: Config) -> list[str]:
    """The files that the user has named, and that a run only reads."""
    data, factory = config.data, (config.model.factory or "").rpartition(":")[0]
    named = data.train, data.validation, data.test, data.images, config.model.pretrained, factory
    return [name for name in (*named, data.audio) if name and isinstance(name, str)]
