"""What a report reads from a run folder. Any of the files may be missing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxtrain.errors import UserError
from jaxtrain.passwords import without_passwords
from jaxtrain.reporting.advice import lookup
from jaxtrain.reporting.curves import Curves
from jaxtrain.reporting.metrics_file import METRICS_FILE, SYSTEM_FILE, Record, read_records


class RunFiles:
    def __init__(self, folder: Path, name: str) -> None:
        if not any((folder / file).is_file() for file in ("summary.json", METRICS_FILE)):
            raise UserError(
                f"{folder} is not a run: it has no summary.json or metrics.jsonl. "
                "Give the folder that the config's `output` names."
            )
        self.name = name
        self.summary: dict[str, Any] = _parse(folder / "summary.json") or {}
        self.mistakes: list[dict[str, Any]] = _parse(folder / "mistakes.json") or []
        self.augmented: list[dict[str, Any]] = _parse(folder / "augmented.json") or []
        self.answers: list[dict[str, Any]] = _parse(folder / "sample_answers.json") or []
        self.settings = _flatten(_parse(folder / "config.yaml") or {})
        self.records = read_records(folder)
        self.samples = read_records(folder, SYSTEM_FILE)
        self.curves = Curves(self.records)

    def get(self, path: str) -> Any:
        """A value of the summary, such as `seconds.train`, or None."""
        return lookup(self.summary, path)

    def last(self, split: str) -> Record:
        return next((r for r in reversed(self.records) if r["split"] == split), {})

    def results(self, split: str) -> Record:
        """The summary's figures, or the latest record's where the run did not get to write them."""
        results = self.get(split) or {}
        return results if "loss" in results else {**self.last(split), **results}

    def seconds_per_epoch(self) -> float | None:
        last = self.last("train")
        return last["seconds"] / last["epoch"] if last.get("seconds") and last["epoch"] else None


def _parse(path: Path) -> Any:
    if not path.is_file():
        return None
    try:
        content = path.read_bytes()
        return yaml.safe_load(content) if path.suffix == ".yaml" else json.loads(content)
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged. Restore it, or delete it to go on without.") from error


def _flatten(section: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, as `--set` takes them, without those that are unset."""
    settings: dict[str, str] = {}
    for key, value in section.items():
        if isinstance(value, Mapping):
            settings |= _flatten(value, f"{prefix}{key}.")
        elif value not in (None, []):
            text = json.dumps(value, ensure_ascii=False, default=str)
            settings[f"{prefix}{key}"] = (
                without_passwords(value) if isinstance(value, str) else text
            )
    return settings
