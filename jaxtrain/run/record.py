"""`run.json`: what a run was started with, so that a later command can tell if it is the same."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from jaxtrain.checkpoints.atomic import write_text
from jaxtrain.config.schema import Config, Precision
from jaxtrain.errors import UserError
from jaxtrain.hardware.planner import Layout
from jaxtrain.run.versioned import FORMAT_VERSION, read_versioned

RECORD = "run.json"


class Plan(BaseModel):
    precision: Precision
    sharding: Literal["data", "fsdp"]
    microbatch_size: int
    remat: bool
    peak_bytes: int = 0
    steps_per_upload: int = 1
    """Above 1, the steps loop on the device."""

    @property
    def layout(self) -> Layout:
        return Layout(self.sharding, self.microbatch_size, self.remat)


class RunRecord(BaseModel):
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
    revision: str | None
    code: dict[str, str]
    """Hashes of the user's own model and loss."""
    total_steps: int
    warmup_steps: int
    caches_features: bool
    machine: dict[str, Any] | None = None
    plan: Plan | None = None
    """Reused for as long as `machine` stays the same."""

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        return read_versioned(folder / RECORD, cls)

    def write(self, folder: Path) -> None:
        write_text(folder / RECORD, self.model_dump_json(indent=2) + "\n")


def refusal(output: str, changes: list[str]) -> UserError:
    listed = "".join(f"\n  {line}" for line in changes)
    return UserError(
        f"{output} holds a run that was started differently, so it cannot continue:{listed}\n"
        "Undo the change, choose another output, or use --restart to move the old run aside."
    )
