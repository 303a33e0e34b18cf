"""Embeddings: one vector for a text, near to those of the texts that belong with it.

The losses are sentence-transformers' `MultipleNegativesRankingLoss`, for pairs and triplets, and
its `CosineSimilarityLoss`, for pairs with a score.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import logsumexp

from jaxtrain.config.schema import Config
from jaxtrain.data.batches import Batches
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.base import InputEncoder
from jaxtrain.data.encoders.embedding import EMPTY_TEXT, NO_SCORE, EmbeddingInput, side
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds, no_examples
from jaxtrain.data.encoders.fit import InputChoice, fit_subwords, max_length
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.predictions import Predictions
from jaxtrain.data.separate_texts import separately
from jaxtrain.data.sources.base import Source
from jaxtrain.data.streams import Batch
from jaxtrain.errors import UserError
from jaxtrain.hf.heads import EMBEDDING
from jaxtrain.hf.sentence_files import MODULES, sentence_holder
from jaxtrain.hf.trained_head import TrainedHead
from jaxtrain.models.parts import pooled
from jaxtrain.tasks.metrics import HIGH, RUNNING_LOW, Averages, Scores, average
from jaxtrain.tasks.task import Comparison, ModelTraits, OnBatch, Task

SCALE = 20
"""Cosines are multiplied by this before the softmax."""
_RANKED_TOGETHER = 10_000
"""A larger split is ranked in parts of no more rows, as the time grows with their square."""
_RANKED_AT_ONCE = 512
_DEFAULT_BATCH_SIZE = 32
_EXACT = jax.lax.Precision.HIGHEST


class Embedding(Task):
    head = EMBEDDING
    target_names: ClassVar = []
    predicts_features = True
    takes_weights = False
    # A larger batch has more negatives, and so a higher loss.
    loss_settings = "training.batch_size", "training.per_device_batch_size"
    metrics: ClassVar = {"loss": RUNNING_LOW, "spearman": HIGH, "recall_at_1": HIGH, "mrr": HIGH}

    @classmethod
    def claims(cls, head: TrainedHead) -> bool:
        """sentence-transformers' files override the architecture, unless that is a reranker's."""
        return not head.labels and bool(sentence_holder(head.model).fetch([MODULES]))

    @classmethod
    def fit_unscored(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        """Whatever numbers lie beside the texts, none is taken for a score."""
        data = config.data.model_copy(update={"target": []})
        return cls.fit_inputs(config.model_copy(update={"data": data}), needs, choice)

    @classmethod
    def fit_inputs(cls, config: Config, needs: ModelNeeds, choice: InputChoice) -> InputEncoder:
        # Every row, so that the scale of the scores does not follow the split.
        whole = getattr(choice.train, "whole", choice.train)
        inputs = EmbeddingInput.of(config.data, whole, choice.named)
        inputs.tokens = fit_subwords(config, needs, whole, inputs.columns[:1])
        length, tokenizer = max_length(config, needs), inputs.tokens.pretrained
        settings = inputs.settings.model_validate(needs.sentences)
        if settings.max_length and not config.data.max_length:
            length = min(settings.max_length, needs.max_positions or settings.max_length)
        settings.max_length = length
        settings.pad_token = None if tokenizer.pad_token else tokenizer.eos_token
        inputs.shape, inputs.settings = (length,), settings
        return inputs

    @classmethod
    def read_through(cls, config: Config, train: Source, targets: list[str]) -> list[str]:
        inputs = EmbeddingInput.of(config.data, train, super().read_through(config, train, targets))
        if not inputs.count_examples(train):
            raise no_examples(train, [EMPTY_TEXT, NO_SCORE])
        return inputs.find_columns(train)

    @classmethod
    def of(cls, config: Config, encoder: Encoder, traits: ModelTraits, loss: Any = None) -> Task:
        assert isinstance(encoder.inputs, EmbeddingInput)
        if (pooling := encoder.inputs.settings.pooling) != "mean":
            traits = traits._replace(reads_at=pooling)
        return super().of(config, encoder, traits, loss)

    @property
    def _inputs(self) -> EmbeddingInput:
        assert isinstance(self.encoder.inputs, EmbeddingInput)
        return self.encoder.inputs

    def check_splits(self, splits: Mapping[str, Dataset]) -> None:
        train, training = splits["train"], self.config.training
        if self._inputs.score:
            if not np.ptp(np.asarray(train.column("targets"))):
                raise UserError(
                    f"Every training row has the same {self._inputs.score!r}. If the texts of each "
                    "belong together, write `target: []` under data."
                )
        elif len(train.streams) == 2 and min(training.batch_size or 2, len(train)) == 1:
            raise UserError(
                "A pair's negatives are the other pairs of its batch, and a batch has only one. "
                "Raise training.batch_size; hardware.microbatch_size is what saves memory."
            )
        asked = [("metrics", name, ["validation", "test"]) for name in training.metrics or ()]
        for key, name, judges in [*asked, ("monitor", training.monitor, ["validation"])]:
            had = {metric for s in splits.keys() & judges for metric in _metric_names(splits[s])}
            if had and name in self.metrics.keys() - had:
                needs = "pairs with a score" if name == "spearman" else "rows without a score"
                raise UserError(
                    f"training.{key}: {name} needs held-out {needs}. "
                    f"These have: {', '.join(sorted(had))}."
                )

    def batches(self, dataset: Dataset, *arguments: Any, **options: Any) -> Batches:
        packed: Any = super().batches(dataset, *arguments, **options)
        return separately(packed)

    def outputs_per_example(self, dataset: Dataset) -> float:
        if self._inputs.settings.pooling != "mean":
            return len(dataset.streams)
        return sum(dataset.ragged(name).lengths().mean() for name in dataset.streams)

    def apply(self, model: Any, batch: Batch) -> Float[Array, "rows slots width"]:
        tokens, settings = batch.first, self._inputs.settings
        if settings.pooling == "mean":
            hidden = model.backbone(tokens._replace(reads=None))
            vectors = pooled(hidden.astype(jnp.float32), tokens, "mean")
        else:  # The last block then works only where it is read.
            vectors = model.backbone(tokens).astype(jnp.float32)
        return _unit(vectors) if settings.normalize else vectors

    def comparison(self, examples: int) -> Comparison:
        return _WholeStep(self.apply, examples, len(self._inputs.columns), self._inputs.score_range)

    def loss(self, model: Any, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        """Of a batch that is a whole step."""
        step = self.comparison(-(-batch.weights.size // len(self._inputs.columns)))
        return step.loss(step.filled(model, batch, None), batch)

    def score(self, outputs: np.ndarray, dataset: Dataset) -> Scores:
        if not np.isfinite(outputs).all():
            return dict.fromkeys(_metric_names(dataset))
        vectors = _unit(outputs, np).reshape(len(dataset), len(dataset.streams), -1)
        if "targets" in dataset.columns:
            return self._correlation(vectors, dataset)
        # In shuffled batches of the training's size, so that the two losses can be compared.
        size = self.config.training.batch_size or _DEFAULT_BATCH_SIZE
        order = ExampleOrder(len(dataset), size, 0)
        losses = [_batch_losses(vectors[order.at(step)]) for step in range(order.steps_per_epoch)]
        parts = np.array_split(np.arange(len(dataset)), -(-len(dataset) // _RANKED_TOGETHER))
        ranks = np.concatenate([r for p in parts for r in _ranks(vectors[p], dataset.select(p))])
        return {
            "loss": float(np.concatenate(losses).mean()),
            "recall_at_1": float((ranks == 1).mean()),
            "mrr": float((1 / ranks).mean()),
        }

    def predict(self, dataset: Dataset, run: Callable[[OnBatch], Any]) -> Predictions:
        """The vector of each row's first text, and its cosine with any second."""
        vectors = run(self.outputs).reshape(len(dataset), len(dataset.streams), -1)
        extras = {"similarity": _cosines(_unit(vectors, np))} if vectors.shape[1] > 1 else {}
        features = vectors[:, 0]
        return Predictions(features, features=features, extras=extras)

    def read_ahead(self, held_out: Dataset) -> None:
        if held_out.source and "targets" in held_out.columns:
            _ = held_out.source.columns  # They tell which scale its scores are on.

    def _correlation(self, vectors: np.ndarray, dataset: Dataset) -> Scores:
        from scipy.stats import spearmanr

        cosines, scores = _cosines(vectors), np.asarray(dataset.column("targets"), np.float64)
        low, high = self._inputs.range_of(scores, dataset.source)
        return {
            "loss": float(np.square(cosines - (scores - low) / (high - low)).mean()),
            "spearman": float(spearmanr(scores, cosines).statistic),
        }


class _Table(NamedTuple):
    """A row for each text of a step, in the order of its examples. Unfilled ones are zeros."""

    vectors: Float[Array, "texts width"]
    scores: Float[Array, " texts"]
    weights: Float[Array, " texts"]


@dataclass(frozen=True)
class _WholeStep(Comparison):
    embed: OnBatch
    examples: int
    sides: int
    score_range: tuple[float, float] | None

    def filled(self, model: Any, batch: Batch, table: _Table | None) -> _Table:
        assert batch.targets is not None
        real, places, scores = batch.weights > 0, batch.targets[..., 0], batch.targets[..., 1]
        vectors = _unit(jnp.where(real[..., None], self.embed(model, batch), 0))
        chosen = real[..., None] & (places[..., None] == jnp.arange(self.examples * self.sides))
        own = _Table(
            *(
                jnp.einsum("rst,rs...->t...", chosen.astype(jnp.float32), part, precision=_EXACT)
                for part in (vectors, scores, batch.weights)
            )
        )
        if table is None:
            return own
        is_own = own.weights > 0
        return jax.tree.map(lambda new, old: jnp.where(is_own, new.T, old.T).T, own, table)

    def loss(self, table: _Table, batch: Batch) -> tuple[Float[Array, ""], Averages]:
        vectors, scores, weights = (x.reshape(-1, self.sides, *x.shape[1:]) for x in table)
        cosines = _cosines(vectors)
        if self.score_range:
            low, high = self.score_range
            losses = jnp.square(cosines - (scores[:, 0] - low) / (high - low))
        else:
            logits = SCALE * jnp.einsum(
                "aw,bsw->abs", vectors[:, 0], vectors[:, 1:], precision=_EXACT
            )
            logits = jnp.where(weights[:, 1:] > 0, logits, -jnp.inf)
            losses = jax.nn.logsumexp(logits, axis=(1, 2)) - SCALE * cosines
        whole = average(losses, weights.sum(axis=1))
        return whole.total, {"loss": average(whole.total / whole.count, batch.weights.sum())}


def _unit(vectors: Any, xp: Any = jnp) -> Any:
    """Of length 1. Zeros stay so, and have a finite gradient."""
    return vectors / xp.sqrt(xp.maximum((vectors * vectors).sum(axis=-1, keepdims=True), 1e-24))


def _cosines(units: Any) -> Any:
    """Of each example's first text and its second."""
    return (units[:, 0] * units[:, 1]).sum(axis=-1)


def _metric_names(dataset: Dataset) -> list[str]:
    return ["loss", "spearman"] if "targets" in dataset.columns else ["loss", "recall_at_1", "mrr"]


def _batch_losses(units: Float[np.ndarray, "examples sides width"]) -> np.ndarray:
    logits = SCALE * units[:, 0] @ units[:, 1:].reshape(-1, units.shape[-1]).T
    return logsumexp(logits.astype(np.float64), axis=1) - SCALE * _cosines(units)


def _ranks(units: Float[np.ndarray, "examples sides width"], dataset: Dataset) -> Iterator[Any]:
    """Of each anchor's positive, from 1, among all the distinct positives and negatives.

    The anchor's own text and its other positives are excluded. A tie counts against it.
    """
    numbers: dict[bytes, int] = {}
    streams = [dataset.ragged(side(n)) for n in range(units.shape[1])]
    ids = (stream.row(row).tobytes() for row in range(len(units)) for stream in streams)
    texts = np.reshape([numbers.setdefault(text, len(numbers)) for text in ids], units.shape[:2])
    distinct, firsts = np.unique(texts[:, 1:], return_index=True)
    candidates = units[:, 1:].reshape(-1, units.shape[-1])[firsts]
    positives = np.searchsorted(distinct, texts[:, 1])
    for start in range(0, len(units), _RANKED_AT_ONCE):
        rows = slice(start, start + _RANKED_AT_ONCE)
        cosines = units[rows, 0] @ candidates.T
        ahead = cosines >= np.take_along_axis(cosines, positives[rows, None], axis=1)
        asker, twin = np.nonzero(texts[rows, :1] == texts[:, 0])
        ahead[asker, positives[twin]] = False
        yield 1 + (ahead & (distinct != texts[rows, :1])).sum(axis=1)
