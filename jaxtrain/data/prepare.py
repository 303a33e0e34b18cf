"""From a config to encoded splits: open, split, fit, encode, and keep the result."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.cache import Arrays, Store, cached, columns_of
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.base import ModelNeeds, Tally
from jaxtrain.data.encoders.columns import target_columns
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.fit import fit_inputs, fit_labels, strata
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.report import DataReport, count_overlap, describe_split
from jaxtrain.data.source import Source
from jaxtrain.data.sources import open_source
from jaxtrain.data.splits import Subset, choose_rows
from jaxtrain.errors import UserError

__all__ = ["ModelNeeds", "PreparedData", "prepare"]

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class PreparedData:
    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    encoder: Encoder
    report: DataReport
    fingerprints: dict[str, str]
    """A hash of each split's source. Moving the files does not change it."""
    sources: dict[str, Source]
    """For classification and regression, `dataset.rows[i]` is a row of the split's source."""


def prepare(config: Config, needs: ModelNeeds, given: Mapping[str, object] = {}) -> PreparedData:
    """Encodes every split. `given` holds Python objects that stand in for the config's splits."""
    wanted: dict[str, Any] = {name: getattr(config.data, name) for name in SPLITS}
    wanted |= {name: value for name, value in given.items() if value is not None}
    share = wanted.pop("validation") if isinstance(wanted["validation"], float) else None
    sources = {
        name: open_source(value, config.data, key=f"data.{name}")
        for name, value in wanted.items()
        if value is not None
    }
    fingerprints = {name: source.fingerprint for name, source in sources.items()}

    def build(store: Store) -> dict[str, Any]:
        return _build(config, needs, sources, share, store)

    in_memory = not isinstance(wanted["train"], str) and sources["train"].layout == "arrays"
    if in_memory and needs.reads != "tokenizer" and needs.image_processor is None:
        # Copying the caller's arrays is cheaper than reading them back from a disk.
        with Store() as store:
            details, arrays = build(store), store.arrays()
    else:
        details, arrays = cached(_key(config, needs, fingerprints, share), build)

    datasets = _datasets(arrays)
    if share:
        fingerprints["validation"] = fingerprints["train"]
    return PreparedData(
        train=datasets["train"],
        validation=datasets.get("validation"),
        test=datasets.get("test"),
        encoder=Encoder.model_validate_json(details["encoder"]).attach(needs.tokenizer),
        report=DataReport.model_validate(details["report"]),
        fingerprints=fingerprints,
        sources=_chosen(sources, arrays),
    )


def _key(config: Config, needs: ModelNeeds, fingerprints: dict[str, str], share: Any) -> object:
    """All that decides the encoded data, and nothing that does not."""
    data = config.data.model_dump(exclude={*SPLITS, "augment", "mask_probability", "images"})
    model = {field.name: getattr(needs, field.name) for field in dataclasses.fields(needs)}
    model |= {"tokenizer": None, "earlier": needs.earlier and needs.earlier.model_dump_json()}
    seed = config.seed if share or config.data.limit else None
    return [config.task, config.model.vocabulary, data, model, fingerprints, share, seed]


def _build(
    config: Config, needs: ModelNeeds, whole: dict[str, Source], share: float | None, store: Store
) -> dict[str, Any]:
    source, limit = whole["train"], config.data.limit
    if not len(source):
        raise UserError(f"{source.name} has no rows. Check data.train.")
    targets = target_columns(config, source)
    target = fit_labels(config, needs, source, targets)
    # The examples of plain text are blocks of tokens, so it is split once it is encoded.
    in_blocks = source.layout == "text"
    if (limit or share) and not in_blocks:
        _store_choice(store, "rows", choose_rows(strata(source, target), limit, share, config.seed))
    sources = _chosen(whole, store.arrays("rows."))

    inputs, dropped_columns = fit_inputs(config, needs, sources["train"], targets)
    if config.task == "regression":
        target = ScaledTarget.fit(sources["train"], targets)
    encoder = Encoder(inputs=inputs, target=target)

    tallies = {name: Tally() for name in SPLITS}
    # Train comes last because it is the slowest, and a fault in the others should not wait.
    for name in filter(sources.__contains__, reversed(SPLITS)):
        columns = encoder.write(sources[name], store, name, tallies[name], targets=True)
    if (limit or share) and in_blocks:
        blocks = np.zeros(len(columns["inputs"]), np.int32)
        _store_choice(store, "blocks", choose_rows(blocks, limit, share, config.seed))

    datasets = _datasets(store.arrays())
    report = DataReport(
        splits={n: describe_split(d, tallies[n], encoder.labels) for n, d in datasets.items()},
        inputs=encoder.input_names,
        dropped_columns=dropped_columns,
        overlap=count_overlap(datasets),
    )
    return {"encoder": encoder.model_dump_json(), "report": report.model_dump()}


def _store_choice(store: Store, unit: str, choice: tuple[np.ndarray, np.ndarray | None]) -> None:
    for name, rows in zip(SPLITS, choice, strict=False):
        if rows is not None:
            store.append(f"{unit}.{name}", rows)


def _chosen(whole: dict[str, Source], arrays: Arrays) -> dict[str, Source]:
    """Each split's source, narrowed to the rows that `limit` and the validation share chose."""
    chosen = {n: arrays[f"rows.{n}"] for n in SPLITS if f"rows.{n}" in arrays}
    return whole | {name: Subset(whole["train"], rows) for name, rows in chosen.items()}


def _datasets(arrays: Arrays) -> dict[str, Dataset]:
    datasets = {}
    for name in SPLITS:
        if f"blocks.{name}" in arrays:
            datasets[name] = Dataset(columns_of("train", arrays), arrays[f"blocks.{name}"])
        elif columns := columns_of(name, arrays):
            datasets[name] = Dataset.of(columns)
    return datasets
