"""The README.md of a pushed model."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from jaxtrain.checkpoints.ownership import DONE
from jaxtrain.inference.signed import sign
from jaxtrain.run_dir.formats import ModelCard

COMMENT = "<!-- {} -->"


def model_card(
    repository: str,
    card: ModelCard,
    base: tuple[str, str] | None,
    config: Mapping[str, Any],
    summary: Mapping[str, Any],
    library: str,
) -> str:
    """`base` is a hub name and its commit. All of this must already be fit to publish."""
    about: dict[str, Any] = {"tags": ["jaxtrain"]}
    origin = "A model trained from scratch"
    if card.model.pretrained:
        about["library_name"] = "peft" if card.model.lora else library
        origin = "A LoRA adapter for " if card.model.lora else "Fine-tuned from "
        if base:
            relation = "adapter" if card.model.lora else "finetune"
            about |= {"base_model": base[0], "base_model_relation": relation}
            origin += f"{_code(base[0])} (commit {_code(base[1])})"
        else:
            origin += "a model whose name on the hub, if it has one, is not known"
    sections = [
        f"---\n{_yaml(about)}---",
        f"# {_code(repository)}",
        f"{origin}. It was trained with jaxtrain for the task {_code(card.task)}, and these are "
        f"the weights of step {card.step:,}.",
        *_scores(summary, card.step),
        "## Config",
        _fenced(_yaml(config), "yaml"),
    ]
    return sign("\n\n".join(sections) + "\n\n", COMMENT)


def _scores(summary: Mapping[str, Any], step: int) -> list[str]:
    has_ended = summary.get("status") in DONE
    # Train's are the means of the last steps, and would flatter earlier weights.
    splits = ["train"] * (has_ended and summary.get("steps") == step) + ["validation", "test"]
    scores = {
        split: {name: value for name, value in found.items() if isinstance(value, int | float)}
        for split in splits
        if isinstance(found := summary.get(split), dict)
    }
    rows = [
        f"| {split} | {_code(name)} | {value if isinstance(value, int) else f'{value:.4g}'} |"
        for split, found in scores.items()
        for name, value in found.items()
    ]
    if not rows:
        return []
    return [
        "## Scores",
        *["Training had not ended, so these may be of another step."] * (not has_ended),
        "\n".join(["| Split | Metric | Value |", "|---|---|---|", *rows]),
    ]


def _yaml(content: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(content), sort_keys=False, allow_unicode=True)


def _code(text: str) -> str:
    """Inline code on one line, which nothing in `text` can end, even in a table."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
