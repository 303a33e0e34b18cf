"""The JSON files whose layout is part of the run folder's format."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from jaxtrain.checkpoints.ownership import RECORD
from jaxtrain.config.model import ModelConfig, Rounding
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config, GenerationConfig, Precision, TaskName
from jaxtrain.errors import UserError
from jaxtrain.versions import FORMAT_VERSION, check_version

CARD = "jaxtrain.json"

Status = Literal["running", "finished", "early_stopped", "paused", "interrupted", "failed"]
Format = TypeVar("Format", bound=BaseModel)


class Plan(BaseModel):
    """How a run is laid out on one machine. It changes the result only by rounding."""

    precision: Precision
    wide_range: bool = False
    """In float16, whether the largest values are held in float32."""
    sharding: Literal["data", "fsdp"]
    microbatch_size: int
    remat: bool
    peak_bytes: int = 0
    steps_per_upload: int = 1
    """Above 1, the steps loop on the device."""
    scan: bool = False
    """Whether like blocks run as a loop."""
    small_tiles: bool = False
    """Whether a TPU's training programs are compiled sooner, to run more slowly."""
    sized_for: int = 0
    """The steps whose lengths chose the shapes. With 0, a sample of the first ones did."""


class Evaluation(BaseModel):
    step: int
    metrics: dict[str, Any]


class RunRecord(BaseModel):
    """`run.json`: what a run was started with, so that a later command can tell it from another."""

    format_version: int = FORMAT_VERSION
    id: str
    config: Config
    """With every default filled in."""
    given: dict[str, Any]
    """The keys that the user wrote."""
    data: dict[str, str]
    """Each split's fingerprint."""
    base: str | None = None
    """Identifies the starting weights."""
    rounding: Rounding = "nearest"
    """How an earlier run's adapter was merged into them. Only the same way gives `base` again."""
    revision: str | None
    code: dict[str, str]
    """Hashes of the user's own model and loss."""
    total_steps: int
    warmup_steps: int
    caches_features: bool
    machine: dict[str, Any] | None = None
    plan: Plan | None = None
    """Reused for as long as `machine` stays the same."""
    ending: Evaluation | None = None
    """Where it ended off the evaluation schedule with its best weights, before it grew."""
    grown: list[tuple[int, int]] = []
    """Each step at which it was made longer, and the new length. It tells copies apart."""

    @property
    def has_own_optimizer(self) -> bool:
        return "optimizer" in self.code

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        return _read(folder / RECORD, cls)


class ModelCard(BaseModel):
    """Says how to build a `model/` again. It names no data file, as a model is often shared."""

    format_version: int = FORMAT_VERSION
    step: int
    task: TaskName
    seed: int
    precision: Precision
    wide_range: bool = False
    beta: float | None = None
    batch_size: int | None = None
    model: ModelConfig
    data: dict[str, Any]
    generation: GenerationConfig = GenerationConfig()
    text_metrics: list[str] = []
    metrics: list[str] = []
    """The others that the config names, but for the user's own."""

    @classmethod
    def of(
        cls,
        config: Config,
        model: ModelConfig,
        step: int,
        plan: Plan,
        own_metrics: Collection[str] = (),
    ) -> "ModelCard":
        kept = {*ReadOptions.model_fields, "mask_probability", "labels"}
        data = config.data.model_dump(include=kept)
        fields = plan.model_dump(include={"precision", "wide_range"})
        fields |= {"beta": config.training.beta, "text_metrics": config.text_metrics}
        others = {*config.text_metrics, *own_metrics, "loss"}
        named = [name for name in config.named_metrics if name not in others]
        fields["metrics"] = named
        fields["generation"] = config.generation
        fields["batch_size"] = config.training.batch_size
        return cls(step=step, task=config.task, seed=config.seed, model=model, data=data, **fields)

    @classmethod
    def read(cls, folder: Path) -> "ModelCard":
        return _read(folder / CARD, cls)

    def config(self) -> Config:
        """Enough of a config to encode, batch and score data."""
        data = self.data | {"train": "(not recorded)"}
        fields = {"task": self.task, "seed": self.seed, "model": self.model, "data": data}
        metrics = self.text_metrics + self.metrics
        training = {"beta": self.beta, "metrics": metrics, "batch_size": self.batch_size}
        rest = {"training": training, "generation": self.generation, "output": "."}
        return Config.model_validate(fields | rest)


class Sample(BaseModel, extra="forbid"):
    """A held-out prompt, and what the model wrote for it."""

    prompt: str
    reference: str
    before: str | None
    after: str | None = None
    step: int | None = None
    """Of the weights that wrote `after`."""


def versioned_json(content: dict[str, Any]) -> bytes:
    """A summary, or a group's index."""
    text = json.dumps({"format_version": FORMAT_VERSION} | content, indent=2, ensure_ascii=False)
    return f"{text}\n".encode()


def _read(path: Path, kind: type[Format]) -> Format:
    try:
        content = json.loads(path.read_bytes())
        check_version(content["format_version"], path)
        return kind.model_validate(content)
    except UserError:  # It is a ValueError too.
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged. The run's training command mends it, if a checkpoint "
            "or the mirror has a whole copy. Otherwise put one back, or use --restart."
        ) from error
