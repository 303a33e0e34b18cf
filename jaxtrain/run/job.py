"""Everything about a run that is settled before a device is used: config, data, model, length."""

import hashlib
import inspect
import logging
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain.config.changes import differences, given_settings, with_first_defaults
from jaxtrain.config.defaults import resolve
from jaxtrain.config.schema import Config
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.prepare import PreparedData, prepare
from jaxtrain.errors import UserError
from jaxtrain.run.blueprint import Blueprint
from jaxtrain.run.origins import BASE, blueprint_for, import_factory
from jaxtrain.run.record import RunRecord, refusal
from jaxtrain.run.request import Request
from jaxtrain.run.workload import Workload
from jaxtrain.training.calendar import Calendar
from jaxtrain.training.optimizer import warmup_steps

logger = logging.getLogger(__name__)

_MOST_CACHED_EXAMPLES = 500_000
"""Their features stay in host memory: 1.5 GB at a width of 768."""


@dataclass(frozen=True)
class Job:
    config: Config
    workload: Workload
    data: PreparedData
    order: ExampleOrder
    calendar: Calendar
    record: RunRecord


def new_job(request: Request, device_count: int, run_id: str | None = None) -> Job:
    config = resolve(request.config, device_count)
    factory = _factory(request)
    workload, data, order, calendar = _assemble(request, config, blueprint_for(config, factory))
    record = RunRecord(
        id=run_id or secrets.token_hex(8),
        config=config,
        given=given_settings(request.config),
        data=data.fingerprints,
        revision=workload.blueprint.revision,
        code=_code_hashes(workload, factory, request.loss),
        total_steps=calendar.total,
        warmup_steps=warmup_steps(config.optimizer, calendar.total),
        caches_features=_can_cache_features(workload, len(data.train), calendar),
    )
    return Job(config, workload, data, order, calendar, record)


def continued_job(request: Request, device_count: int, first: RunRecord, folder: Path) -> Job:
    """The run in `folder`, if the request is for the same one."""
    config = with_first_defaults(request.config, first.config, first.given, device_count)
    if changes := differences(first.config, config):
        raise refusal(config.output, changes)
    factory, named = _factory(request), config.model.pretrained
    if (
        named != first.config.model.pretrained
        and blueprint_for(config, factory).base_identity() != first.base
    ):
        raise refusal(
            config.output, [f"model.pretrained: {first.config.model.pretrained!r} -> {named!r}"]
        )
    kept_base = folder / BASE if (folder / BASE).is_dir() else None
    blueprint = blueprint_for(config, factory, kept_base, first.revision)
    if named and not first.revision and not kept_base and blueprint.base_identity() != first.base:
        raise refusal(config.output, [f"model.pretrained: the files in {named} have changed"])

    workload, data, order, calendar = _assemble(request, config, blueprint)
    changes = _data_changes(first.data, data.fingerprints)
    if not changes and calendar.total < first.total_steps:
        lengths = f"{first.total_steps} steps -> {calendar.total}"
        changes = [f"training.epochs or steps: {lengths}; a run can only grow"]
    if changes:
        raise refusal(config.output, changes)
    code = _code_hashes(workload, factory, request.loss)
    for name in (name for name in code if code[name] != first.code.get(name)):
        logger.warning(
            "Your %s has been edited since this run last trained. Continuing with the new one.",
            name,
        )
    record = first.model_copy(
        update={"config": config, "total_steps": calendar.total, "code": code}
    )
    return Job(config, workload, data, order, calendar, record)


def _assemble(
    request: Request, config: Config, blueprint: Blueprint
) -> tuple[Workload, PreparedData, ExampleOrder, Calendar]:
    if config.task == "custom" and request.loss is None:
        raise UserError(
            "task: custom needs your loss. Call jaxtrain.train(config, loss=...) from Python."
        )
    data = prepare(config, blueprint.needs(), request.given)
    order = ExampleOrder(len(data.train), config.training.batch_size or 1, config.seed)
    workload = Workload(config, blueprint, data.encoder, request.loss)
    return workload, data, order, Calendar.of(config, order.steps_per_epoch)


def _factory(request: Request) -> Any:
    named = request.config.model.factory
    return request.factory or (import_factory(named) if named else None)


def _can_cache_features(workload: Workload, examples: int, calendar: Calendar) -> bool:
    """A frozen backbone gives the same features in every epoch, so once is enough."""
    config, model = workload.config, workload.blueprint.settings
    # The user's own module may do more than hand its backbone's output to its head.
    fixed = model.freeze == "backbone" and not model.factory and not config.data.augment
    one_vector_each = config.task in ("classification", "regression")
    worthwhile = calendar.total >= calendar.epoch and examples <= _MOST_CACHED_EXAMPLES
    return fixed and one_vector_each and worthwhile


def _data_changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    def change(split: str) -> str:
        return (
            "added"
            if split not in before
            else "removed"
            if split not in after
            else "has other content"
        )

    return [
        f"data.{split}: {change(split)}"
        for split in before | after
        if before.get(split) != after.get(split)
    ]


def _code_hashes(workload: Workload, factory: Any, loss: Any) -> dict[str, str]:
    classes = {
        k
        for k in workload.model.modules.values()
        if not k.__module__.startswith(("flax.", "jaxtrain."))
    }
    methods = [
        m for k in sorted(classes, key=repr) for m in vars(k).values() if inspect.isfunction(m)
    ]
    parts = {"model": [factory, *methods] if factory else [], "loss": [loss] if loss else []}
    return {
        name: hashlib.sha256("".join(map(_source, functions)).encode()).hexdigest()
        for name, functions in parts.items()
        if functions
    }


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # Typed at a prompt, or not a plain function.
        code = getattr(function, "__code__", None)
        constants = [c for c in code.co_consts if not inspect.iscode(c)] if code else None
        return repr((code and code.co_code, constants))
