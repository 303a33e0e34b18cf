"""Whether a run that starts from another holds out rows that the other has learned."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.columns import as_names
from jaxtrain.data.prepare import PreparedData
from jaxtrain.data.sources.base import column_key
from jaxtrain.errors import UserError
from jaxtrain.run_dir.formats import RunRecord


def rows_seen_before(config: Config, data: PreparedData) -> Iterator[str]:
    """Warnings. A record knows its data only by fingerprint, so of other data it cannot be sure."""
    earlier = _record_of(start) if (start := config.model.pretrained) else None
    if earlier is None or _problem(earlier.config) != _problem(config):
        return
    in_blocks = data.train.source is not None and data.train.source.layout == "text"
    splits_alike = _split_rule(config, in_blocks) == _split_rule(earlier.config, in_blocks)
    is_drawn = config.data.folds or isinstance(config.data.validation, float)
    for split in (name for name in data.fingerprints if name != "train"):
        is_its_train = data.fingerprints[split] == earlier.data["train"]
        is_share = is_drawn and split == "validation"
        if is_its_train and not (is_share and splits_alike):
            fix = "Split as it did, with the same seed, or name" if is_share else "Name"
            yield (
                f"The run in model.pretrained may have trained on rows that are now in {split}, "
                f"and those score too well. {fix} rows that it never saw."
            )
        elif is_share and not is_its_train:
            yield (
                "If data.train has rows that the run in model.pretrained trained on, some are now "
                "held out, and score too well. Then give data.validation a file that it never saw."
            )


def _record_of(start: str) -> RunRecord | None:
    """None for a hub name, a URL, or a `model/` away from its run."""
    folder = Path(start).expanduser()
    with suppress(UserError):
        return RunRecord.read(folder.parent if folder.name == "model" else folder)
    return None


def _problem(config: Config) -> object:
    return config.task, {*map(column_key, as_names(config.data.target) or ["label"])}


def _split_rule(config: Config, in_blocks: bool) -> object:
    """Plain text is split by blocks of `max_length`."""
    keys = {"validation", "folds", "fold", "group", "limit", *["max_length"] * in_blocks}
    return config.seed, config.data.model_dump(include=keys)
