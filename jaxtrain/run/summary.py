"""`summary.json`: a run's outcome."""

import json
from pathlib import Path
from typing import Any, Literal

from jaxtrain.checkpoints.atomic import write_text
from jaxtrain.run.versioned import FORMAT_VERSION

SUMMARY = "summary.json"

Status = Literal["running", "finished", "early_stopped", "paused", "interrupted", "failed"]


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty if none can be read: the checkpoints, not this, say where a run stands."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION} | summary, indent=2, ensure_ascii=False)
    write_text(folder / SUMMARY, text + "\n")
