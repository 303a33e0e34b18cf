"""From a config to encoded splits: open, split, fit, encode, and keep the result.

The cache holds two kinds of entry. One is a source, encoded. The other is small: which of its rows
are held out, and what was fitted to the rest. Splits are views of the first, so runs that differ
only in their seed share it, unless the inputs' encoder itself learns from the training rows.
"""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.config.reading import PLACES, ReadOptions
from jaxtrain.config.schema import Config, DataConfig
from jaxtrain.data.cache import Arrays, Store, cached, columns_of
from jaxtrain.data.dataset import WEIGHT, Dataset
from jaxtrain.data.display import first_examples, first_place
from jaxtrain.data.earlier_run import earlier_run_warnings
from jaxtrain.data.encoders.base import Tally
from jaxtrain.data.encoders.columns import as_names
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds, no_examples
from jaxtrain.data.encoders.features import FeatureInput
from jaxtrain.data.encoders.format_1 import TableInput
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.recipe import SPLITS, Recipe, choose_examples, fit_encoder, store_rows
from jaxtrain.data.report import DataReport, count_overlap, describe_split
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.iterables import ReadOnce
from jaxtrain.data.splits import Subset, choose_rows
from jaxtrain.errors import UserError, listing

logger = logging.getLogger(__name__)

_TALLIED_AT_ONCE = 2**20


class Fold(NamedTuple):
    train: Dataset
    validation: Dataset


@dataclass(frozen=True)
class PreparedData:
    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    encoder: Encoder
    report: DataReport
    fingerprints: dict[str, str]
    """A hash of each split's source. Moving the files does not change it."""
    folds: Sequence[Fold] = ()
    """Every fold's rows, as this one encodes them. They decide the shapes that all will share."""

    def splits(self) -> dict[str, Dataset]:
        """Those that there are."""
        return {name: getattr(self, name) for name in SPLITS if getattr(self, name) is not None}


class _Encoded(NamedTuple):
    """A whole source."""

    dataset: Dataset
    events: list[tuple[str, str]]
    tally: np.ndarray


def prepare(
    config: Config,
    task: Recipe,
    needs: ModelNeeds,
    given: Mapping[str, object] = {},
    fitted: Encoder | None = None,
    check: Callable[[dict[str, str]], None] = lambda fingerprints: None,
) -> PreparedData:
    """Encodes every split. `given` holds Python objects that stand in for the config's splits.

    `fitted` is the encoder of a run that continues, which must not change. `check` may refuse
    other data by its fingerprints, before that encoder finds some other fault in it.
    """
    sources, share = open_splits(config, task, given)
    if (fitted or needs).format_version == 1:
        sources = {name: source.in_format_1() for name, source in sources.items()}
        if fitted:  # It took any DataFrame but pandas' for an array.
            sources = {name: fitted.matched(source) for name, source in sources.items()}
    elif inherited := fitted or needs.earlier:
        sources = {name: inherited.as_inherited(source) for name, source in sources.items()}
    fingerprints = {name: source.fingerprint for name, source in sources.items()}
    is_split = share or config.data.folds
    of_splits = fingerprints | ({"validation": fingerprints["train"]} if is_split else {})
    check(of_splits)
    # Copying the caller's arrays is cheaper than reading them back from a disk.
    is_held = not isinstance(given.get("train", ""), str | ReadOnce)
    in_memory = is_held and sources["train"].layout == "arrays"
    is_slow = needs.reads == "tokenizer" or needs.image_processor is not None
    keep = _in_memory if in_memory and not is_slow else cached
    encoded: dict[str, _Encoded] = {}

    def encode(encoder: Encoder, arrays: Arrays) -> dict[str, _Encoded]:
        # Train comes last because it is the slowest, and a fault in the others should not wait.
        for name in reversed([name for name in sources if name not in encoded]):
            rows = arrays.get(f"{name}.sample")
            own = columns_of(f"scaled_{name}", arrays)
            encoded[name] = _encode(config, needs, encoder, sources[name], rows, own, keep)
        return encoded

    def build(store: Store) -> dict[str, Any]:
        chosen = choose_examples(config, task, needs, sources, share, store, fitted)
        encoder = (fitted or fit_encoder(config, task, needs, chosen)).attach(needs.tokenizer)
        if isinstance(encoder.target, ScaledTarget):  # These follow the split; the rest need not.
            for name in reversed(sources):
                store.write(f"scaled_{name}", encoder.targets(chosen.sources[name]))
        wholes = encode(encoder, store.arrays())
        if sources["train"].layout == "text":  # Its rows are the blocks that encoding has made.
            strata = np.zeros(len(wholes["train"].dataset), np.int32)
            store_rows(store, *choose_rows(strata, config.data.limit, share, config.seed))
        if isinstance(encoder.inputs, TableInput) and encoder.format_version == 1:
            # That format did not record why it left columns out.
            as_then = dataclasses.replace(needs, format_version=1, earlier=None)
            encoder.left_out = fit_encoder(config, task, as_then, chosen).left_out
        report = _report(encoder, wholes, store.arrays(), chosen.dropped)
        for source in sources.values():
            source.check_files()
        return {"encoder": encoder.model_dump_json(), "report": report.model_dump()}

    key = _key(config, needs, share), fingerprints, sources["train"].names_inputs
    details, arrays = keep([*key, fitted and fitted.model_dump_json()], build)
    encoder = Encoder.model_validate_json(details["encoder"]).attach(needs.tokenizer)
    datasets = _views(encode(encoder, arrays), arrays)
    report = DataReport.model_validate(details["report"])
    if sources["train"].layout == "images":  # Not cached, as the files may move.
        report.example += f"\n{first_place(datasets['train'])}"
    _log_findings(config, task, needs, [*sources.values()], encoder, report)
    _check_order_of_y(encoder, *sources.values())
    if sources["train"].weights:  # A loader of (x1, x2, y) would otherwise be misread silently.
        logger.info(
            "train= is read as (x, y, weights), with weights from %.3g to %.3g. "
            "Several inputs go in a dict: ({'a': a, 'b': b}, y).",
            *(arrays["train.weights"].min(), arrays["train.weights"].max()),
        )
    return PreparedData(
        train=datasets["train"],
        validation=datasets.get("validation"),
        test=datasets.get("test"),
        encoder=encoder,
        report=report,
        fingerprints=of_splits,
        folds=_folds(encoded["train"].dataset, arrays),
    )


def open_splits(
    config: Config, task: Recipe, given: Mapping[str, object] = {}
) -> tuple[dict[str, Source], float | None]:
    """The sources, and the share of train that is for validation."""
    wanted: dict[str, Any] = {name: getattr(config.data, name) for name in SPLITS}
    wanted |= {name: value for name, value in given.items() if value is not None}
    share = wanted.pop("validation") if isinstance(wanted["validation"], float) else None
    named = {name: value for name, value in wanted.items() if value is not None}
    sources = {name: task.open(named[name], config.data, f"data.{name}") for name in named}
    targets = as_names(config.data.target) if sources["train"].layout == "table" else []
    return {name: source.with_targets(targets) for name, source in sources.items()}, share


def _in_memory(
    key: object, build: Callable[[Store], Any], size: object = None
) -> tuple[Any, Arrays]:
    with Store() as store:
        return build(store), store.arrays()


def _key(config: Config, needs: ModelNeeds, share: float | None) -> object:
    """Every setting that decides the splits and the encoder, and nothing that does not."""
    data = config.data.model_dump(exclude={*SPLITS, "augment", "mask_probability", *PLACES})
    model = {field.name: getattr(needs, field.name) for field in dataclasses.fields(needs)}
    model |= {k: each.model_dump_json() for k, each in model.items() if isinstance(each, Encoder)}
    model["tokenizer"] = None
    seed = config.seed if share or config.data.limit or config.data.folds else None
    return [config.task, config.model.vocabulary, data, model, share, seed]


def _log_findings(
    config: Config,
    task: Recipe,
    needs: ModelNeeds,
    sources: Sequence[Source],
    encoder: Encoder,
    report: DataReport,
) -> None:
    """At every start, since the work that found these things may come from the cache."""
    for warning in chain(
        encoder.warnings(),
        *(split.warnings(name, encoder.inputs) for name, split in report.splits.items()),
        unused_settings(config, task, encoder),
        _overruled_by_source(config, sources),
        earlier_run_warnings(config, needs, encoder, sources[0]),
        _doubts_about_y(encoder, sources[0]),
        encoder.inputs.likely_codes(sources[0]) if isinstance(encoder.inputs, FeatureInput) else (),
    ):
        logger.warning("%s", warning)
    for source in sources[1:]:
        if columns := encoder.inputs.other_columns(encoder.matched(source)):
            logger.info("%s: using %s.", source.name, ", ".join(columns))
    if matched := getattr(encoder.target, "matched", None):
        pairs = map("{} = {}".format, encoder.labels or (), matched)
        logger.info(
            "Labels matched to the starting model's, to keep its head: %s.", listing([*pairs])
        )


def unused_settings(config: Config, task: Recipe, encoder: Encoder) -> Iterator[str]:
    types = " ".join(encoder.inputs.column_types().values())
    applies = {
        "categorical": "category" in types or encoder.format_version == 1,
        "date_order": "date" in types,
        "max_length": encoder.input_kind == "tokens",
        "shape": encoder.input_kind in ("array", "image"),
    }
    for key, has_effect in applies.items():
        if getattr(config.data, key) and not has_effect:
            yield f"data.{key} has no effect on these inputs. Remove it, or check the model."
    usual = DataConfig.model_fields["mask_probability"].default  # A saved config always has one.
    if "data.mask_probability" not in task.options and config.data.mask_probability != usual:
        yield f"data.mask_probability has no effect on {config.task}. Remove it, or check the task."


def _overruled_by_source(config: Config, sources: Sequence[Source]) -> Iterator[str]:
    """Settings for which the kind of source leaves no choice."""
    followed = {"decimal", "date_order"}.union(*(each.followed_options() for each in sources))
    for key in ReadOptions.model_fields:
        if key not in followed and getattr(config.data, key) is not None:
            yield f"data.{key} has no effect on {sources[0].name}. Remove it, or check the source."
    if any(each.layout == "table" for each in sources):
        return
    if sources[0].layout == "conll" and len(config.data.inputs or ()) > 1:
        yield "data.inputs has no effect, as one column of a CoNLL file is read. Name just that."
    for key in ("inputs", "target"):
        names = as_names(getattr(config.data, key) or None)
        if unknown := [name for name in names if not any(each.find(name) for each in sources)]:
            yield (
                f"data.{key} has no effect: {sources[0].name} is not a table, so {unknown[0]!r} "
                f"chooses nothing in it. It is read as {listing([*sources[0].columns])}."
            )


def _doubts_about_y(encoder: Encoder, train: Source) -> Iterator[str]:
    inputs = {*encoder.input_names} - {*train.targets}
    if shared := [name for name in train.y_names if name in inputs]:
        yield (
            f"{shared[0]!r} is the name of both y and an input. If y is made from that column, the "
            "model is given the answer: drop it from x, or name it in data.target."
        )
    if {*train.targets} - {*encoder.target_names, *encoder.inputs.column_types()}:
        yield "This task does not use y. Pass x alone, or check the task."


def _check_order_of_y(encoder: Encoder, train: Source, *others: Source) -> None:
    """Where y is taken by position. Runs of format 1 must continue as they were."""
    if encoder.target_names != ["label"] or encoder.format_version == 1:
        return
    for other in others:
        if [*other.y_names] != [*train.y_names] and {*other.y_names} == {*train.y_names}:
            raise UserError(f"{other.name}: y has its columns in another order. Use train's.")


def _encode(
    config: Config,
    needs: ModelNeeds,
    encoder: Encoder,
    source: Source,
    sample: np.ndarray | None,
    scaled: Mapping[str, Any],
    keep: Callable[..., tuple[Any, Arrays]],
) -> _Encoded:
    """`scaled` holds the targets, if they are encoded already."""
    shared = encoder.model_copy(update={"left_out": {}} | ({"target": None} if scaled else {}))
    source = encoder.matched(source)
    source = source if sample is None else Subset(source, sample)

    def build(store: Store) -> list[tuple[str, str]]:
        tally = Tally(store)
        shared.write(source, store, tally, targets=True)
        source.check_files()
        return list(tally.events)

    reading = config.data.model_dump(include=ReadOptions.model_fields.keys() - PLACES)
    rows = None if sample is None else hashlib.sha256(sample.tobytes()).hexdigest()
    key = [shared.model_dump_json(), needs.tokenizer_id, source.fingerprint, reading, rows]
    each = math.prod(encoder.input_shape) * np.dtype(encoder.inputs.dtype).itemsize
    is_ragged = encoder.input_kind in ("tokens", "audio")
    events, arrays = keep(key, build, lambda: 0 if is_ragged else each * len(source))
    dataset = Dataset.of(columns_of("examples", arrays) | dict(scaled), source)
    return _Encoded(dataset, [*map(tuple, events)], arrays.get("tally", np.zeros((0, 2), int)))


def _views(wholes: dict[str, _Encoded], arrays: Arrays) -> dict[str, Dataset]:
    train, views = wholes["train"].dataset, {}
    for name in SPLITS:
        if f"{name}.rows" in arrays:
            views[name] = train.select(np.isin(train.source_rows(), arrays[f"{name}.rows"]))
        elif name in wholes:
            views[name] = wholes[name].dataset
    if "train.weights" in arrays:
        weights = {WEIGHT: arrays["train.weights"][train.source_rows()]}
        views["train"] = dataclasses.replace(views["train"], columns={**train.columns, **weights})
    return views


def _folds(whole: Dataset, arrays: Arrays) -> list[Fold]:
    if "train.folds" not in arrays:
        return []
    rows = whole.source_rows()
    numbers = arrays["train.folds"][rows]
    counts = arrays["train.weights"][rows] > 0 if "train.weights" in arrays else True
    held_out = (numbers == number for number in np.unique(numbers))
    return [Fold(whole.select(~own & counts), whole.select(own)) for own in held_out]


def _report(
    encoder: Encoder,
    wholes: dict[str, _Encoded],
    arrays: Arrays,
    dropped: dict[str, dict[str, int]],
) -> DataReport:
    datasets, splits = _views(wholes, arrays), {}
    for name, dataset in datasets.items():
        _, events, tally = wholes.get(name) or wholes["train"]
        rows, totals = arrays.get(f"{name}.rows"), np.zeros(len(events), int)
        for first in range(0, len(tally), _TALLIED_AT_ONCE):
            numbers, noted = tally[first : first + _TALLIED_AT_ONCE].T
            own = numbers if rows is None else numbers[np.isin(noted, rows)]
            totals += np.bincount(own, minlength=len(events))
        counts = dict(zip(events, totals.tolist(), strict=True))
        counts |= {("dropped", reason): count for reason, count in dropped[name].items()}
        if not len(dataset):
            assert dataset.source is not None
            raise no_examples(dataset.source, [why for kind, why in events if kind == "dropped"])
        splits[name] = describe_split(dataset, counts, encoder.labels)
    target = encoder.target
    targets = dict.fromkeys(target.columns, target.describe()) if target else {}
    examples, example = first_examples(datasets["train"], encoder)
    return DataReport(
        splits=splits,
        inputs=encoder.input_names,
        column_types=encoder.inputs.column_types() | targets,
        dropped_columns=encoder.left_out,
        overlap=count_overlap(datasets),
        examples=examples,
        example=example,
    )
