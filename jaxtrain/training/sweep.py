"""`jaxtrain sweep`: an ordinary run for each combination of some settings, and the best of them."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints.ownership import DONE
from jaxtrain.config.changes import fixed_settings
from jaxtrain.config.load import load_config
from jaxtrain.config.schema import Config
from jaxtrain.data.predictions import write_csv
from jaxtrain.errors import UserError
from jaxtrain.hardware.distributed import from_main
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.group import SWEEP_TABLE
from jaxtrain.tasks import TASKS
from jaxtrain.training.folds import Series, member, warn_if_unprotected, write_page
from jaxtrain.training.job import UserObjects
from jaxtrain.training.trainer import DivergedError

logger = logging.getLogger(__name__)

_MOST_RUNS, _LONGEST_NAME = 1000, 100
_SHARED = {
    "output": "each run gets a folder inside it",
    "checkpoint.mirror": "each run gets a folder inside it",
    "task": "the runs are ranked by one metric",
    "training.monitor": "the runs are ranked by it",
    "training.maximize": "the runs are ranked by it",
}
_UNITS_OF_LOSS = "data.target", "data.mask_probability"


def sweep(
    config: Config, tries: Mapping[str, Any], restart: bool, started: float
) -> tuple[dict[str, Any], int | None]:
    """The summary, and the signal that stopped the sweep, if one did."""
    combinations = _combinations(config, tries)
    series = Series(UserObjects(), started, restart=restart)
    configs = {name: member(config, name, settings) for name, settings in combinations.items()}
    for own in configs.values():
        TASKS[own.task].check(own, None)
    warn_if_unprotected(config)
    _check_comparable(list(configs.values()))
    rows = {
        name: {"run": own.output, "settings": combinations[name], "status": "waiting"}
        | {"steps": 0, "validation": None, "digest": _digest(own)}
        for name, own in configs.items()
    }
    summary: dict[str, Any] = {"status": "running", "monitor": config.training.monitor}
    summary |= {"maximize": None, "best": None, "runs": list(rows.values())}
    folders, signal = {}, None
    with series.open_group(config, "sweep", configs) as group:
        earlier: dict[str, Any] = from_main(group.summary() if group else {})
        summary["maximize"] = earlier.get("maximize")
        outcomes = {(Path(r["run"]).name, r.get("digest")): r for r in earlier.get("runs", [])}
        for name, row in rows.items():
            row |= _still_holds(outcomes.get((name, row["digest"]), {}), configs[name])
        for number, (name, row) in enumerate(rows.items(), 1):
            if row["status"] == "diverged":
                logger.info("%s diverged before, and is left out until something changes.", name)
                continue
            if series.is_out_of_time(configs[name]):
                summary["status"] = "paused"
                break
            logger.info("\nRun %d of %d: %s", number, len(rows), name)
            try:
                folder, signal, _ = series.train(configs[name])
            except DivergedError:
                logger.warning("%s diverged. The sweep goes on.", name)
                row |= {"status": "diverged", "validation": None, "data": _data(configs[name])}
            else:
                own_summary = RunDir(folder).summary()
                row |= {key: own_summary.get(key) for key in ("status", "steps", "validation")}
                summary["maximize"] = own_summary.get("maximize")
                folders[name] = folder
                if signal or row["status"] not in DONE:
                    summary["status"] = "interrupted" if signal else "paused"
                    break
            summary["best"] = _best(summary)
            if group:
                group.write_summary(summary)
        else:
            summary["status"] = "finished"
        summary["best"] = _best(summary)
        if group:
            group.write_summary(summary)
            group.write_table(SWEEP_TABLE, partial(_write_table, summary))
            if folders:
                write_page(group, summary, folders)
    return summary, signal


def _combinations(config: Config, tries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By names that say what each is, so that more values can be tried later."""
    for key, values in tries.items():
        if not (isinstance(values, list) and values):
            raise UserError(f"--try {key}: give a list of values, such as '{key}=[A,B]'.")
        if repeated := [value for n, value in enumerate(values) if value in values[:n]]:
            raise UserError(f"--try {key}: {repeated[0]!r} is given twice. Remove one.")
    if "training.epochs" in tries and all(tries.get("training.steps", [config.training.steps])):
        raise UserError(
            "--try training.epochs would change nothing, as training.steps wins over it. Try "
            "only that, or add --set training.steps=null."
        )
    found, keys = {}, sorted(tries)
    ends = [key.rpartition(".")[2] for key in keys]
    shown = ends if len(set(ends)) == len(ends) else keys
    for values in itertools.product(*tries.values()):
        settings = dict(zip(tries, values, strict=True))
        own = load_config(config, settings)
        for key, reason in _SHARED.items():
            if attrgetter(key)(own) != attrgetter(key)(config):
                raise UserError(f"--try cannot change {key}, as {reason}. Use --set for it.")
        if not own.data.is_validated:
            raise UserError("A sweep ranks its runs on data.validation or data.folds. Set one.")
        name = ",".join(f"{s}={as_text(settings[k])}" for s, k in zip(shown, keys, strict=True))
        found[_folder_name(name)] = settings
        if len(found) > _MOST_RUNS:
            raise UserError(f"--try makes over {_MOST_RUNS:,} runs. Give fewer values.")
    return found


def _check_comparable(configs: list[Config]) -> None:
    def varies(key: str) -> bool:
        return any(attrgetter(key)(own) != attrgetter(key)(configs[0]) for own in configs)

    data = configs[0].data
    if varies("seed") and (data.folds or isinstance(data.validation, float)):
        logger.warning("seed also chooses the held-out rows, so each run is scored on its own.")
    if configs[0].training.monitor not in ("loss", "perplexity"):
        return
    task = TASKS[configs[0].task]
    for key in filter(varies, (*_UNITS_OF_LOSS, *task.loss_settings)):
        raise UserError(
            f"--try {key} changes what the loss means, so that cannot rank the runs. "
            "Add --set training.monitor=METRIC."
        )
    if varies("model.pretrained") and task.scores_vocabulary:
        logger.warning("These losses are per token, so they rank only models of one tokenizer.")


def as_text(value: Any) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )


def _folder_name(name: str) -> str:
    plain = re.sub(r"[^\w.,=+-]+", "_", name).strip("_.")[:_LONGEST_NAME]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _digest(config: Config) -> str:
    """Changes with any setting that could save a run from diverging."""
    settings = fixed_settings(config), config.data.train, config.hardware.precision
    lengths = config.training.epochs, config.training.steps, config.model.pretrained
    return hashlib.sha256(json.dumps([settings, lengths]).encode()).hexdigest()[:16]


def _data(config: Config) -> str:
    return TASKS[config.task].open(config.data.train, config.data, "data.train").fingerprint


def _still_holds(row: dict[str, Any], config: Config) -> dict[str, Any]:
    """Of an earlier command's row for the same settings: this one may stop before it is reached."""
    if row.get("status") in DONE:
        return {key: row[key] for key in ("status", "steps", "validation")}
    # Nothing shows whether the code behind a user's own model has been mended.
    is_hopeless = row.get("status") == "diverged" and not config.model.factory
    if is_hopeless and row.get("data") == _data(config):
        return {key: row[key] for key in ("status", "data")}
    return {}


def _best(summary: dict[str, Any]) -> str | None:
    done = [row for row in summary["runs"] if row["status"] in DONE]
    scores = {row["run"]: row["validation"].get(summary["monitor"]) for row in done}
    known = {run: score for run, score in scores.items() if score is not None}
    return (max if summary["maximize"] else min)(known, key=known.__getitem__, default=None)


def _write_table(summary: dict[str, Any], path: Path) -> None:
    lines = [
        {"run": row["run"], "status": row["status"]}
        | {key: as_text(value) for key, value in row["settings"].items()}
        | {name: v for name, v in (row["validation"] or {}).items() if isinstance(v, float)}
        for row in summary["runs"]
    ]
    names = dict.fromkeys(name for line in lines for name in line)
    write_csv(path, [{name: [line.get(name, "") for line in lines] for name in names}])
