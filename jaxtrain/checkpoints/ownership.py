"""How jaxtrain tells that a folder or a file is its own, and still as it was written.

Names are not enough, since other tools write a `run.json` and a `model/` too. What cannot be shown
to be ours is kept where it is, or moved to `replaced/` in the run, and never deleted.
"""

import itertools
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxtrain import atomic
from jaxtrain.checkpoints.checksums import (
    Checksum,
    DamagedError,
    checksum_of_path,
    checksums_in,
    seal,
    unseal,
)
from jaxtrain.checkpoints.manifest import CHECKPOINT_FILE, MANIFEST, read_manifest
from jaxtrain.config.cache import MARKER

logger = logging.getLogger(__name__)

BOOKKEEPING = ".mirror"
CLAIM = f"{BOOKKEEPING}/claim"
RECORD = "run.json"
RECORDS = (RECORD, "config.yaml", "metrics.jsonl", "summary.json")
"""The files that a run cannot continue without."""
DONE = ("finished", "early_stopped")
"""The statuses in summary.json of a run that has ended."""
COPIED = (RECORD, "metrics.jsonl")
"""Each checkpoint holds these as they were when it was saved."""
SAMPLES = "sample_answers.json"
PREDICTIONS = {"validation": "validation_predictions.csv", "test": "fold_on_test.csv"}
WRITTEN = "prediction_checksums.json"
"""Tells our files of predictions from those that a user has edited, or has put in their place."""
MISTAKES = "mistakes.json"
RESULTS = ("report.html", MISTAKES, "augmented.json", *PREDICTIONS.values(), WRITTEN)
FILES = (*RECORDS, SAMPLES, *RESULTS, "system.jsonl")
FOLDERS = ("tensorboard", "base", "model")
OUTCOME = ("summary.json", *RESULTS, "model")
"""These describe one step's weights, so a copy must never have them ahead of its checkpoints."""
SEALED = ("base", "model")
SEAL = "checksums.json"
"""Lists what we wrote in a sealed folder. Runs of format 1 may have none."""
REPLACED = "replaced"
INDEX = "jaxtrain_runs.json"
"""Lists the runs in a folder of folds, or of a sweep."""
OWN_NAMES = frozenset({*FILES, *FOLDERS, MARKER, BOOKKEEPING, REPLACED, "checkpoints"})
CLUTTER = {".DS_Store", ".ipynb_checkpoints", "lost+found"}

_RECORD_KEYS = {"format_version", "id", "config", "given", "total_steps"}
_SEALED_FOR = ".run_id"
"""A key of a seal. No file that it lists is hidden, so none has this name."""


def is_run(
    names: Collection[str], read: Callable[[str], bytes], steps: Callable[[], Collection[str]]
) -> bool:
    """Whether a folder with these `names` at its top is a run. `steps` lists its checkpoints."""
    if MARKER in names or BOOKKEEPING in names:
        return True
    if RECORD in names and parsed(read(RECORD)).keys() >= _RECORD_KEYS:
        return True
    for step in steps() if "checkpoints" in names else ():
        with suppress(DamagedError, OSError):
            return "format_version" in unseal(read(f"checkpoints/{step}/{MANIFEST}"), MANIFEST)
    return False


def is_run_folder(folder: Path) -> bool:
    return is_run(
        [name for name in OWN_NAMES if (folder / name).exists()],
        lambda name: (folder / name).read_bytes(),
        lambda: [path.name for path in (folder / "checkpoints").glob("[0-9]*")],
    )


def is_hidden(name: str) -> bool:
    """Such a file, or all of a `.git`, is the user's. It is neither sealed nor mirrored."""
    return "/." in f"/{name}"


def signed(record: dict[str, Any]) -> str:
    """The text of `run.json`, with a checksum of the rest as one more key."""
    return json.dumps(record | {"crc32": _crc32(record)}, indent=2) + "\n"


def is_whole_record(content: bytes) -> bool:
    record = parsed(content)
    stated = record.pop("crc32", None)
    return "id" in record and stated in (None, _crc32(record))


def has_whole_record(folder: Path) -> bool:
    return (folder / RECORD).is_file() and is_whole_record((folder / RECORD).read_bytes())


def read_run_id(folder: Path) -> str | None:
    return read_json(folder / RECORD).get("id")


def parse_seal(content: bytes) -> dict[str, Checksum]:
    return {n: Checksum(*pair) for n, pair in unseal(content, SEAL).items() if n != _SEALED_FOR}


def sealed_for(content: bytes) -> str | None:
    """The id of the run that wrote this seal, if it is whole and says."""
    with suppress(DamagedError):
        return unseal(content, SEAL).get(_SEALED_FOR)
    return None


def sealed_files(folder: Path) -> dict[str, Checksum]:
    """What the folder's seal lists; nothing, if that is missing or damaged."""
    with suppress(DamagedError, OSError):
        listed = parse_seal((folder / SEAL).read_bytes())
        return {n: c for n, c in listed.items() if not {"", ".."} & set(n.split("/"))}
    return {}


def sealed_weights(folder: Path, without: str) -> list[int]:
    """The checksums of its weights, without reading them. Empty for a folder that is not ours."""
    listed = sealed_files(folder)
    names = sorted(listed.keys() - {without})
    return [listed[name].crc32 for name in names if name.endswith(".safetensors")]


def changed_files(folder: Path) -> list[str]:
    """Those that are missing from a sealed folder, or are not as they were written."""
    listed = sealed_files(folder)
    if not listed and (folder / SEAL).exists():
        return [SEAL]
    return [name for name in listed if checksum_of_path(folder / name) != listed[name]]


@contextmanager
def replacing_sealed(
    folder: Path, check: Callable[[], None] = lambda: None, run_id: str | None = None
) -> Iterator[Path]:
    """Yields an empty folder, which is sealed and then takes the place of `folder`."""
    with atomic.replacing_folder(folder) as new:
        yield new
        files = {n: c for n, c in checksums_in(new).items() if n != SEAL and not is_hidden(n)}
        (new / SEAL).write_bytes(seal(files | ({_SEALED_FOR: run_id} if run_id else {})))
        check()
        rescue(folder, new)


def rescue(old: Path, new: Path) -> None:
    """Before `new` replaces `old`: carries over what a user added, and keeps what they changed."""
    listed = sealed_files(old)
    for name in _entries(old, listed) if old.is_dir() else ():
        if name not in listed and name != SEAL and not (new / name).exists():
            carry_over(old / name, new / name)
        elif listed and name != SEAL:
            now = checksum_of_path(old / name)
            if now and now not in (listed.get(name), checksum_of_path(new / name)):
                set_aside(old.parent, f"{old.name}/{name}")


def carry_over(source: Path, target: Path) -> None:
    """By hard links where it can, since a `.git` may hold every earlier model."""
    target.parent.mkdir(exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            carry_over(path, target / path.name)
    else:
        try:
            os.link(source, target)
        except OSError:
            shutil.copy(source, target)


def _entries(folder: Path, listed: Collection[str]) -> list[str]:
    """The names in a sealed folder. A subfolder that we wrote gives those inside it instead."""
    ours = {name.partition("/")[0] for name in listed if "/" in name}
    tops = (p.iterdir() if p.name in ours and p.is_dir() else [p] for p in folder.iterdir())
    return [path.relative_to(folder).as_posix() for top in tops for path in top]


def discard(folder: Path) -> None:
    """Deletes a sealed folder that holds only what we wrote. Any other is set aside."""
    listed = sealed_files(folder)
    if {*_entries(folder, listed)} <= {*listed, SEAL} and not changed_files(folder):
        atomic.remove_folder(folder)
    else:
        set_aside(folder.parent, folder.name)


def discard_checkpoint(folder: Path) -> None:
    """Deletes it, but for any file that the user has put there."""
    listed: Collection[str] = ()
    with suppress(DamagedError):
        listed = read_manifest(folder).files
    run = folder.parents[1]
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        name = path.relative_to(folder).as_posix()
        if name not in listed and not CHECKPOINT_FILE.fullmatch(name):
            set_aside(run, path.relative_to(run).as_posix())
    atomic.remove_folder(folder)


def spare_users_predictions(run: Path, name: str) -> None:
    """Before a file of the run is replaced. A user may well have given this name to their own."""
    if name in PREDICTIONS.values() and not is_our_predictions(run / name):
        set_aside(run, name)


def is_our_predictions(path: Path) -> bool:
    found = checksum_of_path(path)
    return found is not None and [*found] in _written(path.parent).get(path.name, ())


@contextmanager
def replacing_predictions(path: Path) -> Iterator[Path]:
    spare_users_predictions(path.parent, path.name)
    with atomic.replacing_file(path) as new:
        yield new
        # A kill may leave either the old file or the new one, so both are listed.
        both = [*filter(None, map(checksum_of_path, (path, new)))]
        listed = _written(path.parent) | {path.name: both}
        atomic.write_bytes(path.with_name(WRITTEN), seal(listed))


def _written(run: Path) -> dict[str, Any]:
    with suppress(DamagedError, OSError):
        return unseal((run / WRITTEN).read_bytes(), WRITTEN)
    return {}


def set_aside(run: Path, name: str) -> None:
    """Moves a file or folder of the run, which may be damaged or may be a user's edit."""
    path = run / name
    if path.is_file() and not path.stat().st_size:
        path.unlink()
    elif path.exists():
        places = (run / REPLACED / str(number) / name for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.parent.mkdir(parents=True, exist_ok=True)
        logger.warning("%s was not as jaxtrain wrote it, and is now %s.", name, path.rename(aside))


def read_json(path: Path) -> dict[str, Any]:
    """Empty unless it is a file that holds a JSON object."""
    return parsed(path.read_bytes()) if path.is_file() else {}


def parsed(content: bytes) -> dict[str, Any]:
    """Empty unless it is a JSON object."""
    with suppress(ValueError):
        if isinstance(value := json.loads(content), dict):
            return value
    return {}


def _crc32(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())
