"""The commented config that `jaxtrain init` writes for some data."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import yaml

from jaxtrain.config.reading import ReadOptions
from jaxtrain.data.competition import folder_of_ids, submitted_columns
from jaxtrain.data.encoders.base import find_column
from jaxtrain.data.encoders.classes import looks_continuous
from jaxtrain.data.encoders.columns import (
    TAG_NAMES,
    first_named,
    free_text,
    named_text,
    of_kind,
)
from jaxtrain.data.encoders.fit_text import language_columns
from jaxtrain.data.encoders.labels import list_labels
from jaxtrain.data.encoders.table import is_id_name, profile
from jaxtrain.data.source import Source
from jaxtrain.data.sources import open_source
from jaxtrain.data.splits import read, spread
from jaxtrain.errors import UserError

TEXT_MODEL = "distilbert/distilbert-base-uncased"
IMAGE_MODEL = "google/vit-base-patch16-224"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE_MODEL = "distilbert/distilgpt2"
_TARGET_NAMES = [
    "label", "labels", "target", "class", "category", "sentiment", "species", "outcome",
    "survived", "churn", "diagnosis", "y", "score", "rating", "price", "saleprice",
]  # fmt: skip
_PICTURE_SHAPES = {784: [28, 28, 1], 1024: [32, 32, 1], 2304: [48, 48, 1], 3072: [32, 32, 3]}
_SECTIONS = ("", "model", "data", "optimizer", "training")


@dataclass
class Draft:
    """Config keys, each with a value and a comment."""

    entries: dict[str, tuple[Any, str]] = field(default_factory=dict)

    def set(self, key: str, value: Any, comment: str = "") -> None:
        self.entries[key] = (value, comment)

    def lines(self) -> list[str]:
        lines = []
        for section in _SECTIONS:
            keys = [key for key in self.entries if key.rpartition(".")[0] == section]
            lines += ["", f"{section}:"] if section and keys else []
            for key in keys:
                value, comment = self.entries[key]
                line = f"{'  ' if section else ''}{key.rpartition('.')[2]}: {_yaml(value)}"
                lines.append(f"{line:<30}  # {comment}" if comment else line)
        return lines


def suggest_config(data: str, target: str | None, output: str) -> str:
    """A config for `data` that trains well as it stands, and says what is worth changing."""
    source, draft = open_source(data, ReadOptions(), key="DATA"), Draft()
    images = folder_of_ids(source)
    if images:
        source = open_source(data, ReadOptions(images=images), key="DATA")
    draft.set("output", output, "the run folder; run the same command again to continue")
    draft.set("data.train", data)
    if images:
        draft.set("data.images", images, "where the table's ids name pictures")
    share = 0.1 if len(source) >= 2000 else 0.2
    draft.set("data.validation", share, "a share of train, or another file")
    if source.layout == "text" or (target is None and language_columns(source)):
        _language_model(draft, source)
    elif (words := first_named(source, ["tokens", "words"])) and of_kind(source, [words], "list"):
        draft.set("task", "token_classification")
        draft.set("data.target", _target(source, target, TAG_NAMES), "one tag for each word")
        _text_model(draft, source)
    else:
        _supervised(draft, source, target)
    head = [
        "# Train with: jaxtrain train --config THIS_FILE",
        "# On Colab, keep the run on Drive: checkpoint: {mirror: /content/drive/MyDrive/RUN}",
    ]
    return "\n".join([*head, *draft.lines(), ""])


def _language_model(draft: Draft, source: Source) -> None:
    draft.set("task", "causal_lm")
    if source.layout == "text":
        draft.set("model.pretrained", PROSE_MODEL, "any supported model on the hub")
        # A piece of plain text is some tens of thousands of characters.
        length = 256 if len(source) > 1 else 64
        draft.set("data.max_length", length, "the text is cut into blocks of this many tokens")
    else:
        draft.set("model.pretrained", CHAT_MODEL, "any supported model on the hub")
        draft.set("model.lora", {"rank": 16, "alpha": 32}, "remove to train every weight")
        draft.set("data.max_length", 1024, "a row whose answer does not fit is dropped")
    draft.set("training.epochs", 3)
    draft.set("training.batch_size", 8)


def _supervised(draft: Draft, source: Source, given: str | None) -> None:
    targets = _several(source, given) or [_target(source, given, _TARGET_NAMES)]
    if len(targets) > 1:
        is_quantity = not all(_is_flag(source, name) for name in targets)
    else:
        is_quantity = _is_quantity(source, targets[0])
    if is_quantity:
        draft.set("task", "regression", "the target looks like a quantity")
    else:
        draft.set("task", "classification", "or regression, if the target is a quantity")
    if source.layout == "table":
        sure = given or targets[0].casefold() in _TARGET_NAMES[:3]
        target = targets if len(targets) > 1 else targets[0]
        draft.set("data.target", target, "" if sure else "a guess: check it")
    others = [name for name in source.columns if name not in targets]
    numbers = [name for name in of_kind(source, others, "number") if not is_id_name(name)]
    if of_kind(source, others, "image"):
        _image_model(draft, source)
    elif arrays := of_kind(source, others, "array"):
        rank = next(read(source, arrays, at_once=1)).arrays(arrays[0]).ndim - 1
        _fresh_model(draft, source, "cnn" if rank == 3 else "mlp")
    elif len(numbers) in _PICTURE_SHAPES and "pix" in numbers[0].casefold():
        draft.set("data.shape", _PICTURE_SHAPES[len(numbers)], "the columns are pixels")
        _fresh_model(draft, source, "cnn")
    elif texts := _main_text(source, others, numbers):
        draft.set("data.inputs", texts, "one text column, or a pair")
        _text_model(draft, source)
    else:
        _fresh_model(draft, source, "mlp")


def _main_text(source: Source, columns: list[str], numbers: list[str]) -> list[str]:
    """The text to learn from, unless it is only a name or an address in a table of numbers."""
    if named := named_text(source, columns):
        return named
    profiles = profile(spread(source, 2000), free_text(source, columns), [])
    long_enough = [p.name for p in profiles if p.words >= 10 or len(numbers) < 2]
    return long_enough[:2]


def _text_model(draft: Draft, source: Source) -> None:
    draft.set("model.pretrained", TEXT_MODEL, "any supported model on the hub")
    draft.set("data.max_length", 256, "tokens kept of each text; up to 512")
    draft.set("optimizer.learning_rate", 5e-5)
    draft.set("optimizer.warmup", 0.06, "the share of the run in which the rate rises")
    draft.set("training.epochs", _epochs(source, 16, steps=300, least=2, most=10))
    draft.set("training.batch_size", 16)


def _image_model(draft: Draft, source: Source) -> None:
    draft.set("model.pretrained", IMAGE_MODEL, "any supported model on the hub")
    draft.set("model.freeze", "backbone", "trains only the head; remove to fine-tune it all")
    draft.set("training.epochs", _epochs(source, 16, steps=150, least=3, most=20))
    draft.set("training.batch_size", 16)


def _fresh_model(draft: Draft, source: Source, name: str) -> None:
    batch_size = 16 if len(source) < 2000 else 128
    draft.set("model.name", name)
    draft.set("model.dropout", 0.1)
    epochs = _epochs(source, batch_size, steps=3000, least=20, most=200)
    draft.set("training.epochs", epochs, "at most; the best model is kept")
    draft.set("training.batch_size", batch_size)
    patience = {"patience": max(epochs // 10, 5)}
    draft.set("training.early_stopping", patience, "epochs without a better validation loss")


def _epochs(source: Source, batch_size: int, steps: int, least: int, most: int) -> int:
    """Enough passes over a small set to make about `steps` updates."""
    return int(np.clip(round(steps * batch_size / len(source)), least, most))


def _several(source: Source, given: str | None) -> list[str]:
    """The targets of `--target a,b`, or else of a sample submission."""
    if not given:
        return submitted_columns(source)
    names = [given] if source.find(given) else given.split(",")
    return list(dict.fromkeys(find_column(source, name.strip(), "--target") for name in names))


def _is_flag(source: Source, target: str) -> bool:
    if source.columns[target] != "number":
        return True  # yes and no, or true and false
    return all(np.isin(rows.numbers(target), (0, 1)).all() for rows in read(source, [target]))


def _target(source: Source, given: str | None, usual: list[str]) -> str:
    if given:
        return find_column(source, given, "--target")
    if named := first_named(source, usual):
        return named
    names = [
        n for n in of_kind(source, list(source.columns), "number", "text") if not is_id_name(n)
    ]
    texts = free_text(source, names)
    names = [name for name in names if name not in texts]
    if not names or len(source.columns) < 2 or source.layout != "table":
        raise UserError(f"{source.name} has no column that looks like a target. Pass --target.")
    # The target is usually last, or else first; and words are likelier than numbers to be it.
    ends = [names[-1], names[0]]
    return (of_kind(source, ends, "text") or ends)[0]


def _is_quantity(source: Source, target: str) -> bool:
    if source.columns[target] == "array":
        values = next(read(source, [target])).arrays(target)
        return not np.isin(values, (0, 1)).all()
    if source.columns[target] != "number":
        return False
    (column,) = profile(source, [target], categorical=[target])
    counts = Counter({text: count for text, count in column.counts.items() if text})
    return bool(counts) and looks_continuous(list_labels(counts), counts)


def _yaml(value: Any) -> str:
    """A value on one line. Text is quoted unless every YAML reader would leave it alone."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if isinstance(value, float):
        return np.format_float_positional(value)
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**30).strip()
