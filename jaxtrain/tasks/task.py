"""`Task`: every decision that depends on what the model is to learn.

The defaults suit a task with one target for each example. The class methods choose and encode the
columns. An instance has the fitted encoder, and makes batches, the loss, metrics and predictions.
"""

import inspect
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.compiler import Compiler
from jaxtrain.config.limits import check_limits
from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config, GenerationConfig
from jaxtrain.data.augment import NOT_IMAGES, Augmenter, TokenMasking
from jaxtrain.data.batches import Batches, DenseBatches
from jaxtrain.data.dataset import IGNORE, WEIGHT, Dataset
from jaxtrain.data.display import augmented
from jaxtrain.data.encoders.base import InputEncoder, TargetEncoder
from jaxtrain.data.encoders.columns import named_inputs, target_columns
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.data.encoders.fit import InputChoice, fit_inputs
from jaxtrain.data.encoders.fit_labels import Labelled
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.packed_batches import PackedBatches
from jaxtrain.data.packing import PassCosts, Shape
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.prompts import PromptReader
from jaxtrain.data.sources import open_source
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.files import DataChangedError
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.hardware.sharding import DATA, local_rows
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.kernels.images import blended
from jaxtrain.models.parts import Network
from jaxtrain.tasks.changes import changed_streams, changed_target
from jaxtrain.tasks.metrics import Averages, Metric, Scores, finite_or_none, unless_undefined
from jaxtrain.tasks.optional_metrics import check_names
from jaxtrain.tasks.own_metrics import OwnMetric, directions, own_metrics

logger = logging.getLogger(__name__)

OnBatch = Callable[[Any, Batch], Any]
"""A function of a module and a batch, which runs on the devices."""
Outputs = Iterable[tuple[Any, np.ndarray]]
"""Each batch's outputs on the host, with their indices in the whole; -1 for filler."""

FEATURES = "backbone.features"
"""The stream of a frozen backbone's outputs. Given it, only the head runs."""
_AUGMENTED_SHOWN = 8
_OPTIONS = {
    "training.class_weights": "classification",
    "training.label_smoothing": "classification",
    "data.labels": "classification",
    "data.label_separator": "classification",
    "data.target_transform": "regression",
    "training.beta": "preference",
    "data.language": "speech_recognition",
    "data.prefix": "seq2seq",
    "data.max_target_length": "seq2seq",
}


class ModelTraits(NamedTuple):
    """What a task needs to know of its model."""

    reads_at: Literal["first", "last"] | None = None
    """The token at which a classifier reads a text. None if the model takes no packed rows."""
    attends: bool = False
    head_has_bias: bool = True
    pools_all: bool = False
    """Whether an example's one output needs the last block's work at every token."""


class FirstPass(NamedTuple):
    """Work that is done once for each split, before the task sees it."""

    name: str
    title: str
    function: OnBatch
    dataset: Callable[[Dataset, np.ndarray], Dataset]
    """What the task is then given, from a split and the function's output for each example."""
    of_starting_weights: bool = False
    """If so it cannot be run again later, so it is run for every split at once, and is saved."""


class Comparison(ABC):
    """A loss that compares a step's examples with each other, whichever passes they are in.

    It is a function of a small table of all their outputs. The step fills that first, and then
    takes the gradient through each pass's own part of it: the gradient cache of Gao et al., 2021.
    """

    @abstractmethod
    def filled(self, model: Any, batch: Batch, table: Any) -> Any:
        """`table` with this batch's part made anew. It may be None, or all zeros, to start."""

    @abstractmethod
    def loss(self, table: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        """The weighted sum of the whole step's losses, and this batch's share of the metrics."""


@dataclass(frozen=True, eq=False)
class Task(ABC):
    config: Config
    encoder: Encoder
    traits: ModelTraits
    user_loss: Callable[..., Any] | None = None
    user_metrics: Mapping[str, OwnMetric] = field(default_factory=dict)

    head: ClassVar[str] = "classification"
    """Which of a model's heads it trains."""
    target_names: ClassVar[list[str]] = ["label", "labels"]
    """The usual names of the target's column. Empty if the inputs hold their own targets."""
    outputs_at: ClassVar[Literal["example", "each", "next"]] = "example"
    """One output an example; or one a token, for that token's target or for the next one's."""
    scores_vocabulary: ClassVar[bool] = False
    """Whether the head is the pretrained one over all tokens."""
    loss_settings: ClassVar[tuple[str, ...]] = ()
    """Keys that change what its loss means, besides those that do so for any task."""
    opens_model: ClassVar[bool] = False
    """Whether it may look inside the model, which must then keep its plain form."""
    options: ClassVar[Sequence[str]] = ()
    """The config keys that only some tasks honour, and this one does."""
    generates: ClassVar[bool] = False
    """Whether it predicts by writing an answer to each prompt of its `prompter`."""
    has_encoder: ClassVar[bool] = False
    """Whether it writes with a decoder, from what an encoder has read."""
    instead_of_predict: ClassVar[str] = ""
    """The advice, if a row has no one prediction."""
    predicts_features: ClassVar[bool] = False
    """Whether a row's prediction is its vector."""
    shows_mistakes: ClassVar[bool] = False
    averages: ClassVar[bool] = False
    """Whether a row's prediction is numbers, so that several runs' can be averaged."""
    predicts_from_outputs: ClassVar[bool] = False
    """Whether `predict` needs only what scoring has run, so that validation's can be written."""
    takes_weights: ClassVar[bool] = True
    """Whether its batches and its loss honour a weight for each row."""
    metrics: ClassVar[Mapping[str, Metric]]
    on_request: ClassVar[Mapping[str, Metric]] = {}
    """Metrics that a run has only if its config names them."""

    # The data

    @classmethod
    def check(cls, config: Config, user_loss: Callable[..., Any] | None) -> None:
        """Refuses settings that do not suit the task, before anything is read or moved."""
        check_limits(config)
        for key, home in _OPTIONS.items():
            if attrgetter(key)(config) and key not in cls.options:
                raise UserError(f"{key} is for {home}, not {config.task}.")
        if config.data.folds and not cls.averages:
            raise UserError(
                f"data.folds is for classification and regression, as {config.task} has no "
                "predictions to average. Set data.validation instead."
            )
        if config.generation != GenerationConfig() and not cls.generates:
            raise UserError(f"generation is for a model that writes text, not {config.task}.")

    @classmethod
    def open(cls, data: Any, options: ReadOptions, key: str) -> Source:
        return open_source(data, options, key=key)

    @classmethod
    def target_columns(cls, config: Config, source: Source) -> list[str]:
        return target_columns(config, source, cls.target_names) if cls.target_names else []

    @classmethod
    def fit_labels(
        cls, config: Config, needs: ModelNeeds, source: Source, columns: list[str]
    ) -> TargetEncoder | None:
        """Targets that take no statistics, and so are read from the source before it is split."""
        return None

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        return fit_inputs(config, needs, choice)

    @classmethod
    def fit_scale(cls, config: Config, train: Source, columns: list[str]) -> TargetEncoder | None:
        """Targets that are scaled by the training rows alone."""
        return None

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        """For `init`, which has no tokenizer: refuses bad rows, and returns the inputs."""
        return named_inputs(config, train, targets)

    @classmethod
    def problem_type(cls, encoder: Encoder) -> str | None:
        """For transformers' config, where a head serves several losses."""
        return None

    @classmethod
    def of(cls, config: Config, encoder: Encoder, traits: ModelTraits, loss: Any = None) -> "Task":
        """The task for encoded data, which may call for a subclass."""
        if config.data.augment and (traits.reads_at or encoder.input_kind in ("tokens", "audio")):
            raise UserError(NOT_IMAGES)
        return cls(config, encoder, traits, loss)

    def with_metrics(self, metrics: Mapping[str, Callable[..., Any]]) -> "Task":
        """With the user's own, each a function of a split's targets and predictions."""
        if self.averages:
            own = own_metrics(metrics, self.metrics, has_classes=bool(self.encoder.labels))
            return replace(self, user_metrics=own)
        if metrics:
            raise UserError(
                f"metrics= is for classification and regression, not {self.config.task}."
            )
        return self

    @classmethod
    def check_target(cls, config: Config, target: TargetEncoder | None) -> None:
        """Refuses settings that do not suit the labels. `init` can ask this with no model."""
        return None

    def check_splits(self, splits: Mapping[str, Dataset]) -> None:
        """Refuses settings that do not suit the encoded data."""
        self.check_target(self.config, self.encoder.target)
        augmenter = self.augmenter(splits["train"])
        for warning in augmenter.warnings if augmenter else ():
            logger.warning(warning)

    def augmenter(self, train: Dataset) -> Augmenter | None:
        kinds = self.config.data.augment
        return Augmenter.of(kinds, self.encoder, train) if kinds else None

    def first_pass(self, frozen_backbone: bool) -> FirstPass | None:
        """A frozen backbone gives the same features in every epoch, so once is enough."""

        def of_features(split: Dataset, features: np.ndarray) -> Dataset:
            kept = [name for name in ("targets", WEIGHT) if name in split.columns]
            return Dataset.of({FEATURES: features} | {name: split.column(name) for name in kept})

        title = "Running the frozen backbone once"
        return FirstPass("features", title, self.features, of_features) if frozen_backbone else None

    def batches(
        self,
        dataset: Dataset,
        compiler: Compiler | None = None,
        *,
        training: bool = False,
        peers: Sequence[Dataset] = (),
        is_foreseen: bool = False,
        sized_for: int = 0,
        costs: PassCosts | None = None,
        shaped_by: Sequence[Dataset] = (),
    ) -> Batches:
        """For the compiler's devices, or else for one CPU."""
        config, length = self.config, self.encoder.input_shape[0]
        shared: dict[str, Any] = {
            "dataset": dataset,
            "order": ExampleOrder(len(dataset), config.training.batch_size or 1, config.seed),
            "class_weights": self.class_weights(dataset) if training else None,
            "is_weighted": training and WEIGHT in dataset.columns,
            "peers": peers,
            "is_foreseen": is_foreseen,
        }
        if compiler:
            shared |= {
                "row_multiple": compiler.mesh.shape[DATA],
                "accelerated": bool(compiler.chip),
            }
            if jax.process_count() > 1:
                shared["local_rows"] = partial(local_rows, compiler.mesh)
        if not (self.traits.reads_at and dataset.is_text):
            return DenseBatches(
                **shared,
                augmenter=self.augmenter(dataset) if training else None,
                padded_length=length,
                output_width=self.encoder.outputs,
            )
        # A TPU's matrix unit and its attention kernel both work in tiles of 128.
        tiled = self.traits.attends and compiler and compiler.platform == "tpu"
        return PackedBatches(
            **shared,
            outputs_at=self.traits.reads_at if self.outputs_at == "example" else self.outputs_at,
            masking=self.masking(),
            max_length=length,
            length_multiple=128 if tiled else 8,
            sized_for=sized_for,
            costs=costs or PackedBatches.costs,
            shaped_by=shaped_by,
        )

    def class_weights(self, train: Dataset) -> np.ndarray | None:
        return None

    def masking(self) -> TokenMasking | None:
        return None

    def outputs_per_example(self, dataset: Dataset) -> float:
        """How many the loss needs, on average."""
        if self.outputs_at == "example":
            return 1
        return (dataset.ragged("targets").values != IGNORE).sum() / len(dataset)

    # A pretrained model that is used as it is

    @classmethod
    def claims(cls, head: TrainedHead) -> bool:
        """Whether a checkpoint is for this task, and not for the first one that has its head."""
        return False

    @classmethod
    def targets_as_is(cls, config: Config, head: TrainedHead, source: Source) -> list[str]:
        return cls.target_columns(config, source)

    @classmethod
    def fit_unscored(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        """As `fit_inputs`, for rows that need not have their answers."""
        return cls.fit_inputs(config, needs, choice)

    @classmethod
    def target_as_is(
        cls, config: Config, needs: ModelNeeds, head: TrainedHead, scored: Labelled | None
    ) -> TargetEncoder | None:
        """In terms of the head's own outputs. With nothing to be `scored`, it only names those."""
        return None

    # On the devices

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        """The weighted sum of the losses, and the running metrics."""

    def comparison(self, examples: int) -> Comparison | None:
        """What stands in for `loss` in steps of up to this many examples, if it compares them."""
        return None

    def outputs(self, model: Any, batch: Batch) -> Any:
        """What `score` needs of a batch."""
        return self.apply(model, batch)

    def exported(self, model: Any, batch: Batch) -> Any:
        """What the model gives, outside jaxtrain."""
        return self.apply(model, batch)

    def apply(self, model: Any, batch: Batch) -> Any:
        if FEATURES in batch.streams:
            return _widened(model.head(batch.streams[FEATURES]))
        return jax.tree.map(_widened, self._call(model, batch))

    def features(self, model: Any, batch: Batch) -> Float[Array, "rows *slots width"]:
        hidden = _widened(self._call(model.backbone, batch))
        return model.pool(hidden) if isinstance(model, Network) else hidden

    def inputs(self, batch: Batch) -> Any:
        """What the model is called with: a lone stream, or a dict of several."""
        change = jax.vmap(partial(changed_streams, self.encoder))
        streams = change(batch) if batch.changes else batch.streams
        streams = {name: self._scaled(name, stream) for name, stream in streams.items()}
        return self.encoder.inputs.from_streams(streams)

    def targets(self, batch: Batch, as_values: Callable[[Array], Array] = jnp.asarray) -> Array:
        """What a loss aims at. `as_values` turns the stored targets into numbers that can mix."""
        assert batch.targets is not None
        if not batch.changes:
            return as_values(batch.targets)
        if batch.targets.ndim > 2:
            return as_values(jax.vmap(partial(changed_target, self.encoder))(batch))
        if not (partner := batch.changes.partner):
            return as_values(batch.targets)
        pair = as_values(batch.targets), self.targets(partner, as_values)
        return jax.vmap(blended)(*pair, batch.changes.target_share)  # type: ignore[arg-type]

    def _scaled(self, name: str, stream: Any) -> Any:
        """Pixels travel as bytes, a quarter of the size, and are scaled on the device."""
        part: Any = self.encoder.inputs.part(name)
        if part.input_kind != "image":
            return stream
        mean, std = np.array(part.mean, np.float32), np.array(part.std, np.float32)
        return (stream.astype(jnp.float32) - mean) / std

    def _call(self, module: Any, batch: Batch) -> Any:
        if not batch.is_packed and "mask" in inspect.signature(module.__call__).parameters:
            return module(self.inputs(batch), mask=batch.weights > 0)
        return module(self.inputs(batch))

    # On the host

    def list_metrics(self, trace: Callable[[OnBatch], Any]) -> Mapping[str, Metric]:
        """Those that this run has. `trace` gives the shapes of what a function returns."""
        return self._with_named(self.metrics)

    def _with_named(self, usual: Mapping[str, Metric]) -> dict[str, Metric]:
        """Adds the user's own, and those that the config asks for."""
        always = {**usual, **directions(self.config, self.user_metrics)}
        check_names(self.config, [*always, *self.on_request])
        return always | {name: self.on_request[name] for name in self._requested}

    @property
    def _requested(self) -> list[str]:
        return [name for name in self.config.named_metrics if name in self.on_request]

    @property
    def text_metrics(self) -> list[str]:
        """Those of its metrics that score generated answers."""
        return self.config.text_metrics if self.generates else []

    @property
    def max_new_tokens(self) -> int:
        return self.encoder.max_new_tokens(self.config.generation)

    @property
    def prompter(self) -> PromptReader:
        raise UserError(
            f"Only a causal_lm or seq2seq run writes text, and this one is {self.config.task}."
        )

    def collect(self, outputs: Outputs, dataset: Dataset) -> Any:
        """What `score` needs of a whole data set. Wide outputs should be reduced as they come."""
        return in_order(outputs)

    @abstractmethod
    def score(self, outputs: Any, dataset: Dataset) -> Scores: ...

    def evaluate(self, outputs: Any, dataset: Dataset) -> Scores:
        # A diverged model, or a class with no example, gives nulls and not warnings.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            scores = unless_undefined(self.score(outputs, dataset))
        return {"examples": len(dataset)} | finite_or_none(scores)

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        """One for each row that `dataset` comes from. `run` gives a function's outputs for it."""
        outputs = run(self._by_row)  # A list of several would be taken for rows.
        return Predictions(tuple(outputs) if isinstance(outputs, list) else outputs)

    def _by_row(self, model: Any, batch: Batch) -> Any:
        """A lone number among the outputs, such as a penalty, is repeated for each row."""
        rows, outputs = batch.weights.shape, self.apply(model, batch)
        return jax.tree.map(lambda x: x if jnp.ndim(x) else jnp.full(rows, x), outputs)

    def outputs_for(self, numbers: Float[np.ndarray, "rows outputs"]) -> np.ndarray:
        """The outputs that `predict` turns into these probabilities or values, if it `averages`."""
        raise NotImplementedError

    def read_ahead(self, held_out: Dataset) -> None:  # noqa: B027
        """Keeps what scoring needs from the source, whose files may change during training."""

    def augmented_examples(self, train: Dataset) -> list[dict[str, Any]]:
        """A few of the first step's images, before and after their changes, for the report.

        NumPy changes them, so nothing is compiled, and no other host need take part.
        """
        try:
            batches = self.batches(train, training=True)
        except DataChangedError:  # Targets that move with their images take their shape from it.
            return []
        assert isinstance(batches, DenseBatches) and batches.augmenter
        batch, encoder, shown = batches.example(Shape(_AUGMENTED_SHOWN, 0)), self.encoder, []
        count = min(_AUGMENTED_SHOWN, len(train), self.config.training.batch_size or 1)
        for row in (jax.tree.map(itemgetter(index), batch) for index in range(count)):
            target = changed_target(encoder, row) if batches.augmenter.target_shape else None
            shown.append(augmented(row, changed_streams(encoder, row), target, encoder))
        return shown

    def mistakes(self, outputs: Any, dataset: Dataset) -> list[dict[str, Any]]:
        """The worst, for the report, if the task `shows_mistakes`."""
        return []


def checked(outputs: Any, batch: Batch, width: int) -> Float[Array, "rows *slots width"]:
    """A user's model with the wrong output shape would otherwise broadcast silently."""
    wanted, shape = (*batch.weights.shape, width), getattr(outputs, "shape", None)
    if shape != wanted and not (width == 1 and shape == wanted[:-1]):
        found = f"shape {shape}" if shape is not None else f"a {type(outputs).__name__}"
        raise UserError(
            f"The model returned {found} where the task needs shape {wanted}. "
            "End it with a layer of spec.outputs units, or use task: custom."
        )
    return outputs.reshape(wanted)


def in_order(batches: Outputs) -> Any:
    """Joins batches of outputs, drops the filler, and restores the examples' order."""
    kept, found = [], []
    for outputs, indices in batches:
        real = indices >= 0
        kept.append(jax.tree.map(lambda part, real=real: part[real], outputs))
        found.append(indices[real])
    order = np.argsort(np.concatenate(found))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *kept)


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
