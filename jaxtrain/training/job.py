"""Everything about a run that is settled before a device is used: config, data, model, length."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import optax

from jaxtrain.checkpoints.manifest import newest_whole
from jaxtrain.config.changes import given_settings
from jaxtrain.config.load import resolve
from jaxtrain.config.schema import Config
from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.prepare import PreparedData, prepare
from jaxtrain.data.recipe import SPLITS
from jaxtrain.data.sources.iterables import WHY_IT_VARIES, ReadOnce
from jaxtrain.errors import UserError
from jaxtrain.loading.factory import import_factory
from jaxtrain.loading.find import starting_source
from jaxtrain.loading.identity import code_changes, data_changes
from jaxtrain.loading.model import Model
from jaxtrain.loading.own_code import OwnCode, rows_of
from jaxtrain.loading.source import ModelSource
from jaxtrain.models.pure_model import Mode
from jaxtrain.passwords import without_passwords
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import Fingerprint, ModelCard, RunRecord
from jaxtrain.tasks import TASKS
from jaxtrain.tasks.metrics import Metric
from jaxtrain.tasks.optional_metrics import check_names
from jaxtrain.tasks.task import Comparison, FirstPass, Task
from jaxtrain.training.flops import flops_per_example
from jaxtrain.training.optimizer import build_optimizer, rate_shares, warmup_steps
from jaxtrain.training.own_model import check_habits
from jaxtrain.training.own_optimizer import OwnOptimizer, check_form, try_out
from jaxtrain.training.progress import Callback
from jaxtrain.training.same_run import (
    check_data_beside,
    first_device_count,
    refusal,
    refuse_shorter,
    same_settings,
    source_beside,
)
from jaxtrain.training.seen_rows import rows_seen_before
from jaxtrain.training.step import TrainStep
from jaxtrain.training.triggers import Calendar

logger = logging.getLogger(__name__)

_MOST_CACHED_EXAMPLES = 500_000
"""Their features stay in host memory: 1.5 GB at a width of 768."""


@dataclass(frozen=True)
class UserObjects:
    """What a caller in Python gives beside the config."""

    factory: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    splits: Mapping[str, object] = field(default_factory=dict)
    optimizer: Callable[[Any], optax.GradientTransformation] | None = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()
    _imported: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def factory_for(self, config: Config) -> Callable[..., Any] | None:
        """One that the config names is imported once, so an edit never reaches a later fold."""
        if self.factory or not (named := config.model.factory):
            return self.factory
        if named not in self._imported:
            self._imported[named] = import_factory(named)
        return self._imported[named]


@dataclass(frozen=True)
class Job:
    config: Config
    data: PreparedData
    model: Model
    task: Task
    metrics: Mapping[str, Metric]
    order: ExampleOrder
    calendar: Calendar
    record: RunRecord
    given: UserObjects
    code: OwnCode

    @cached_property
    def base_sample(self) -> str | None:
        """A hub model has been downloaded by the time that this is asked for."""
        return self.record.base_sample or self.model.source.base_sample()

    @property
    def attends(self) -> bool:
        return self.task.traits.attends

    @property
    def runs_own_code(self) -> bool:
        """Whether the user's code has a part in the scores."""
        return bool(self.model.source.settings.factory or self.given.loss or self.given.metrics)

    @property
    def maximize(self) -> bool:
        return self.metrics[self.config.training.monitor].maximize

    @property
    def running_metrics(self) -> list[str]:
        return [name for name, metric in self.metrics.items() if metric.running]

    @cached_property
    def optimizer(self) -> optax.GradientTransformation | OwnOptimizer:
        if self.given.optimizer:
            return OwnOptimizer(self.given.optimizer, self.config.optimizer.clip_norm)
        return build_optimizer(self.config.optimizer, compact=self.config.model.lora is not None)

    def train_step(self, precision: str, remat: bool) -> TrainStep:
        return TrainStep(
            model=self.model,
            mode=Mode(True, precision, remat, self.model.frozen_modules),
            loss=self.task.loss,
            metric_names=self.running_metrics,
            optimizer=self.optimizer,
            schedule=self.config.optimizer.schedule,
            comparison=self.comparison,
            table=self._table,
            rate_shares=_rate_shares(self.config, self.model),
            ema=self.config.training.ema,
        )

    @cached_property
    def comparison(self) -> Comparison | None:
        return self.task.comparison(min(self.order.batch_size, len(self.data.train)))

    @cached_property
    def _table(self) -> Any:
        if (comparison := self.comparison) is None:
            return None
        batch = self.task.batches(self.data.train).one_row()
        return self.model.trace(lambda model, batch: comparison.filled(model, batch, None), batch)

    @cached_property
    def first_pass(self) -> FirstPass | None:
        return self.task.first_pass(frozen_backbone=self.record.caches_features)

    @cached_property
    def flops_per_example(self) -> float:
        return flops_per_example(self.model, self.task, self.dataset("train"))

    def dataset(self, split: str, first_outputs: np.ndarray | None = None) -> Dataset:
        """What the task is given. Until its first pass has run, those outputs read as zeros."""
        dataset = getattr(self.data, split)
        if self.first_pass is None:
            return dataset
        if first_outputs is None:
            first_outputs = np.broadcast_to(np.float32(0), (len(dataset), *self._first_shape))
        return self.first_pass.dataset(dataset, first_outputs)

    @cached_property
    def _first_shape(self) -> tuple[int, ...]:
        assert self.first_pass
        batch = self.task.batches(self.data.train).one_row()
        return self.model.trace(self.first_pass.function, batch).shape[batch.weights.ndim :]


def new_job(
    asked: Config,
    device_count: int,
    given: UserObjects | None = None,
    siblings: Mapping[str, RunRecord] = {},
) -> Job:
    """`siblings` may have started on another machine or another day, and the same settings must
    mean to this run what they meant to them."""
    config = resolve(asked, first_device_count(siblings) or device_count)
    given = _checked(asked, given)
    source = source_beside(config, given.factory, siblings)
    data, model, task, metrics, order, calendar, code = _assemble(
        config, source, given, check=partial(check_data_beside, config, siblings)
    )
    for warning in rows_seen_before(config, data):
        logger.warning("%s", warning)
    if config.training.ema:
        _warn_if_ema_is_too_slow(config.training.ema, calendar.total)
    record = RunRecord(
        id=secrets.token_hex(8),
        config=config,
        given=given_settings(asked),
        data=data.fingerprints,
        rounding="stochastic",
        revision=model.source.revision,
        code=code.fingerprints(),
        total_steps=calendar.total,
        warmup_steps=warmup_steps(config.optimizer, calendar.total),
        caches_features=_can_cache_features(model, task, len(data.train), calendar),
    )
    return Job(config, data, model, task, metrics, order, calendar, record, given, code)


def continued_job(asked: Config, device_count: int, given: UserObjects, run_dir: RunDir) -> Job:
    """The run in `run_dir`, if `asked` is the same one."""
    first, given = run_dir.record(), _checked(asked, given)
    config = same_settings(asked, first, device_count, asked.output, given.factory, given.optimizer)
    if (source := starting_source(config, given.factory, run_dir)) is None:
        named = config.model.pretrained
        raise refusal(asked.output, [f"model.pretrained: the files in {named} have changed"])

    def refuse_other(fingerprints: dict[str, str]) -> None:
        if changes := data_changes(first.data, fingerprints):
            if any(isinstance(data, ReadOnce) for data in given.splits.values()):
                changes.append(WHY_IT_VARIES)
            raise refusal(asked.output, changes)

    data, model, task, metrics, order, calendar, code = _assemble(
        config, source, given, _trained_with(run_dir), refuse_other
    )
    refuse_shorter(asked.output, first.total_steps, calendar.total)
    before = _with_numbers(first.code, run_dir)
    if changes := code_changes(before, code):
        raise refusal(asked.output, changes)
    code.keep_numbers(before)
    changed = {"config": config, "total_steps": calendar.total, "code": code.fingerprints()}
    record = first.model_copy(update=changed)
    return Job(config, data, model, task, metrics, order, calendar, record, given, code)


def check_same_run(
    asked: Config, device_count: int, given: UserObjects, record: bytes, place: str
) -> RunRecord | None:
    """Refuses a run from its `run.json` alone, before anything is downloaded. Returns that."""
    try:
        first = RunRecord.model_validate_json(record)
    except ValueError:
        return None  # Reading it from the folder will say what is wrong.
    given = _checked(asked, given)
    config = same_settings(asked, first, device_count, place, given.factory, given.optimizer)
    was, steps = first.config.training, config.training.steps
    if steps or not was.steps:  # Otherwise only the data says how long an epoch is.
        in_epochs = first.total_steps // was.epochs * config.training.epochs
        refuse_shorter(place, first.total_steps, steps or in_epochs)
    # Data in the same place is compared later, so that a usual continuation hashes it only once.
    for split in SPLITS:
        location, key = getattr(config.data, split), f"data.{split}"
        if location != getattr(first.config.data, split) and not isinstance(location, float):
            data = given.splits.get(split, location)
            now = {}
            if data is not None:
                now[split] = TASKS[config.task].open(data, config.data, key).fingerprint
            before = {name: first.data[name] for name in first.data.keys() & {split}}
            if changes := data_changes(before, now):
                raise refusal(place, changes)
    return first


def _assemble(
    config: Config,
    source: ModelSource,
    given: UserObjects,
    encoder: Encoder | Literal[1, 2] = 2,
    check: Callable[[dict[str, str]], None] = lambda fingerprints: None,
) -> tuple[PreparedData, Model, Task, Mapping[str, Metric], ExampleOrder, Calendar, OwnCode]:
    """`encoder` is that of a run that continues, or else the format in which to fit one."""
    source.task.check(config, given.loss)
    for key in ("quantize", "pooling"):
        if getattr(config.model, key) and not getattr(source.settings, key):
            raise UserError(f"model.{key} needs a Hugging Face model, and this is none. Remove it.")
    if isinstance(encoder, Encoder):
        data = prepare(config, source.task, source.needs(), given.splits, encoder, check)
    else:
        needs = replace(source.needs(), format_version=encoder)
        data = prepare(config, source.task, needs, given.splits, check=check)
    task = source.task.of(config, data.encoder, source.traits, given.loss)
    task = task.with_metrics(given.metrics)
    task.check_splits(data.splits())
    model = Model(source, data.encoder, config.seed)
    _rate_shares(config, model)  # Refuses a model with no layers, before anything is moved.
    metrics = task.list_metrics(lambda f: model.trace(f, task.batches(data.train).two_rows()))
    _check_monitor(config, metrics)
    for warning in _unused_settings(config, model, given):
        logger.warning("%s", without_passwords(warning))
    code = OwnCode()
    if source.settings.factory or given.loss:
        batch = task.batches(data.train).two_rows()
        code = OwnCode.of(model, task, rows_of(batch))
        if source.settings.factory:
            check_habits(model, task, batch, code)
    if given.optimizer:
        code.probes["optimizer"] = try_out(given.optimizer, model.trainable, config)
    order = ExampleOrder(len(data.train), config.training.batch_size or 1, config.seed)
    return data, model, task, metrics, order, Calendar.of(config, order.steps_per_epoch), code


def _unused_settings(config: Config, model: Model, given: UserObjects) -> Iterator[str]:
    """These do no harm, and configs that have them must still train."""
    asked, start = config.model, config.model.pretrained
    if given.factory and not model.source.settings.factory:
        yield f"model= has no effect, as {start} was not built by it. Remove one of the two."
    if asked.dropout and not model.has_dropout:
        other = ", or set model.lora.dropout" if asked.lora else ""
        yield f"model.dropout has no effect: no layer of this model takes it. Remove it{other}."
    if asked.revision and ("://" in str(start) or Path(str(start)).expanduser().exists()):
        yield f"model.revision has no effect, as {start} is not on the hub. Remove it."
    if config.training.evaluate_every != "epoch" and not config.data.is_validated:
        yield "training.evaluate_every has no effect without data.validation. Set that too."


def _warn_if_ema_is_too_slow(decay: float, steps: int) -> None:
    if (left := decay ** (steps - 1)) > 0.05 and steps >= 20:
        logger.warning(
            "With training.ema: %s, the first step's weights are still %.0f%% of the average after "
            "all %d steps. About %s would suit a run this short.",
            *(decay, 100 * left, steps, round(1 - 10 / steps, len(str(steps)) - 1)),
        )


def _trained_with(run_dir: RunDir) -> Encoder | Literal[1, 2]:
    """Checkpoints hold the encoder, but for those of format 1."""
    checkpoint = newest_whole(run_dir.path / "checkpoints")
    folders = [run_dir.path / "checkpoints" / str(checkpoint.step)] if checkpoint else []
    for folder in (*folders, run_dir.model):
        with suppress(UserError):
            return Encoder.load(folder)
    return 1 if checkpoint else 2


def _with_numbers(code: dict[str, Fingerprint], run_dir: RunDir) -> dict[str, Fingerprint]:
    """`model/` has them. Whichever command wrote it ran code that computed the same."""
    with suppress(UserError):
        saved = ModelCard.read(run_dir.model).code
        return {name: saved.get(name, each) for name, each in code.items()}
    return code


def _check_monitor(config: Config, metrics: Mapping[str, Metric]) -> None:
    monitor, maximize = config.training.monitor, config.training.maximize
    check_names(config, metrics)
    if maximize not in (None, metrics[monitor].maximize):
        raise UserError(
            f"training.maximize: a {'lower' if maximize else 'higher'} {monitor} is better. "
            "Remove the setting, or change training.monitor."
        )


def _rate_shares(config: Config, model: Model) -> dict[str, float] | None:
    decay = config.optimizer.layer_decay
    return rate_shares(model.params, model.trainable, decay) if decay else None


def _checked(config: Config, given: UserObjects | None) -> UserObjects:
    """With the factory that the config names. Refuses a wrong form before any data is read."""
    given = given or UserObjects()
    if given.optimizer is not None:
        check_form(given.optimizer, config, given_settings(config))
    return replace(given, factory=given.factory_for(config))


def _can_cache_features(model: Model, task: Task, examples: int, calendar: Calendar) -> bool:
    settings = model.source.settings
    # The user's own module may do more than hand its backbone's output to its head.
    fixed = settings.freeze == "backbone" and not (settings.factory or task.config.data.augment)
    one_vector_each = task.outputs_at == "example" and not task.opens_model
    worthwhile = calendar.total >= calendar.epoch and examples <= _MOST_CACHED_EXAMPLES
    return fixed and one_vector_each and worthwhile
