"""One whole version of a run, which stays readable while training replaces the run's own files.

It is a temporary folder that is laid out as the run is, so any reader can be given it. Small files
are copied. A large one is a link to an open descriptor, and Linux keeps a deleted file while one is
open, so no weights are copied.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints.drive import drive_of
from jaxtrain.checkpoints.locate import locate_run
from jaxtrain.checkpoints.ownership import RECORD, RECORDS, SAMPLES, read_json
from jaxtrain.checkpoints.remote import local_path
from jaxtrain.errors import JaxtrainError, UserError, writing
from jaxtrain.run_dir.folder import SUMMARY, RunDir
from jaxtrain.run_dir.formats import CARD

_ATTEMPTS, _COPIED_BYTES = 20, 2**20
_DESCRIPTORS = Path("/proc/self/fd")

Stamps = dict[Path, tuple[int, int]]
"""Each file's size, and when it was written."""


class Snapshot(RunDir):
    def __init__(self, folder: Path) -> None:
        """`folder` is a run, or a model alone. It may be changing, so use `of`."""
        self.folder, self._exits = folder, ExitStack()
        weakref.finalize(self, self._exits.close)
        model = _model_in(folder)
        self._home, self._weights = model.parent, _stamps(_weight_files(model))
        temporary = tempfile.mkdtemp(prefix="jaxtrain-")
        self._exits.callback(shutil.rmtree, temporary, ignore_errors=True)
        root = self._root = Path(temporary).resolve() / (self._home.name or "run")
        super().__init__(root / folder.relative_to(self._home))

        root.mkdir()
        if (model / CARD).is_file():
            self._keep(model, root / model.name)
        for name in (*RECORDS, SAMPLES):
            self._keep(self._home / name, root / name)
        if (base := RunDir(self._home).base) != model and base.is_dir():
            (root / base.name).symlink_to(base)  # Adapters name it by its path, so it is not held.
        self._kept = _stamps(file for part in root.glob("*/") for file in _model_files(part))

    @classmethod
    def of(cls, location: str | os.PathLike[str]) -> "Snapshot":
        """A run's folder, its mirror or its `model/`, at a moment when no save was landing."""
        place = local_path(os.fspath(location))
        for _ in range(_ATTEMPTS):
            before = place and _stamps_of_run(place)
            folder = locate_run(location)
            if folder != place:  # It was fetched.
                before = _stamps_of_run(folder)
            with suppress(FileNotFoundError), writing(tempfile.gettempdir()):
                snapshot = cls(folder)
                if _stamps_of_run(folder) == before:
                    return snapshot
        raise JaxtrainError(f"{location} keeps changing while it is read. Try again later.")

    def with_edits(self) -> "Snapshot":
        """A new one if the folder has the same weights, beside which a user may have edited."""
        model = _model_in(self.folder)
        with suppress(OSError):
            if self._weights and _stamps(_weight_files(model)) == self._weights:
                newer = Snapshot(self.folder)
                if newer.id == self.id and _stamps(_weight_files(model)) == self._weights:
                    return newer
        return self

    def summary(self) -> dict[str, Any]:
        """It is written a moment after the model, so it may have an earlier model's scores."""
        summary = super().summary()
        step = summary.get("best_step" if summary.get("status") == "running" else "model_step")
        if step is None or step == read_json(self.model / CARD).get("step", step):
            return summary
        return summary | {"validation": None, "test": None}

    def original(self, path: Path) -> Path:
        """Where this part of the snapshot came from."""
        return self._home / path.relative_to(self._root)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Refuses if a file was written over, or was not held. Errors name the run's own files."""
        self._check()
        try:
            yield
        except JaxtrainError as error:
            error.args = (str(error).replace(str(self._root), str(self._home)),)
            raise
        finally:
            self._check()

    def _check(self) -> None:
        now = _stamps(self._kept)
        for file in (file for file in self._kept if now.get(file) != self._kept[file]):
            raise UserError(
                f"{self.original(file)} has changed since the run was opened. Open it again. After "
                "a restart, the old run is in a folder beside it."
            )

    def _keep(self, path: Path, copy: Path) -> None:
        if not os.access(path, os.R_OK):
            return
        if path.is_dir() and any((path / name).is_file() for name in (CARD, "config.json")):
            copy.mkdir()
            for inner in path.iterdir():
                self._keep(inner, copy / inner.name)
        elif not path.is_file():  # The user's own, such as .git.
            copy.symlink_to(path)
        elif (path.name in RECORDS or _is_small(path)) and _is_copied(path, copy):
            pass  # A link would not do as well: metrics.jsonl grows in place.
        elif drive_of(path) or not _DESCRIPTORS.is_dir():  # Drive is unmounted to flush it.
            copy.symlink_to(path)
        else:
            descriptor = os.open(path, os.O_RDONLY)
            self._exits.callback(os.close, descriptor)
            copy.symlink_to(_DESCRIPTORS / str(descriptor))


def _is_copied(path: Path, copy: Path) -> bool:
    """A run must open on a full disk too."""
    try:
        shutil.copyfile(path, copy)
    except OSError:
        copy.unlink(missing_ok=True)
    return copy.exists()


def _is_small(file: Path) -> bool:
    return file.suffix != ".safetensors" and file.stat().st_size < _COPIED_BYTES


def _model_in(folder: Path) -> Path:
    model = RunDir(folder).model
    return folder if (folder / CARD).is_file() and not (model / CARD).is_file() else model


def _weight_files(model: Path) -> list[Path]:
    return [model / CARD, *model.glob("*.safetensors")]


def _model_files(model: Path) -> list[Path]:
    return [*model.glob("*.json"), *model.glob("*.safetensors")]


def _stamps_of_run(folder: Path) -> Stamps:
    with suppress(OSError):  # Opening it says what is wrong.
        return _stamps([folder / RECORD, folder / SUMMARY, *_model_files(_model_in(folder))])
    return {}


def _stamps(files: Iterable[Path]) -> Stamps:
    found = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            found[file] = status.st_size, status.st_mtime_ns
    return found
