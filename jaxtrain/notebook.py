"""What a notebook needs from Colab or Kaggle, once its set-up cell has installed jaxtrain."""

import filecmp
import itertools
import logging
import os
import re
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from jaxtrain import atomic
from jaxtrain.checkpoints.drive import Backlog, is_mounted, unmounted
from jaxtrain.checkpoints.manifest import newest_whole, saved_steps
from jaxtrain.checkpoints.ownership import INDEX, is_run_folder
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.reporting.console import show_messages
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.group import RunGroup
from jaxtrain.versions import require_jax_and_flax

__all__ = ["Runtime"]

logger = logging.getLogger(__name__)

_RUNS = "jaxtrain-runs"
_SECRETS = ("HF_TOKEN", "WANDB_API_KEY")
_ZIPPED_OUTPUT = "_output_.zip"
"""All that Kaggle attaches of a version that wrote many files."""

Service = Literal["colab", "kaggle"] | None


class Runtime:
    """The machine that a notebook runs on: its secrets, and its persistent storage."""

    def __init__(self, drive: Path | None = None, *, installed_from: Path | None = None) -> None:
        """Puts the user's secrets in the environment, and sets JAX's share of a GPU.

        Args:
            drive: Where Drive is mounted, if runs are to be kept there.
            installed_from: If this is a zip or a wheel, Drive gets a copy for the next runtime.
        """
        require_jax_and_flax()
        from jaxtrain.hardware.devices import set_gpu_flags

        show_messages()
        set_gpu_flags()  # The user's own cells may use JAX before `train` does.
        if not find_spec("ipywidgets"):  # Hugging Face's bars would then be red text.
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        self.service = _find_service()
        if self.service == "kaggle":  # Its hf-xet is older than 1.5.2, and can stall for ever.
            os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
        self._drive = drive
        self._kaggle = Path(os.environ.get("JAXTRAIN_KAGGLE", "/kaggle"))
        _pass_on_secrets(self.service)
        if drive and installed_from and installed_from.is_file():
            _keep_installer(installed_from, drive)
        if drive:
            self._runs = drive / "MyDrive" / _RUNS
        elif self.service == "kaggle":
            self._runs = self._kaggle / "working" / _RUNS
        else:
            self._runs = Path("runs").absolute()
        is_lost = self.service == "colab" and not drive
        logger.info("Runs go to %s%s.", self._runs, ", and are lost with this runtime" * is_lost)

    def output(self, name: str) -> Path:
        """The folder of the run called `name`, ready to be trained in or loaded."""
        if name in ("", ".", "..") or "/" in name:
            raise UserError(f"{name!r} cannot name a run. Use one word, such as 'reviews'.")
        if self._drive:
            _mount_again(self._drive)
        elif self.service == "kaggle":
            _bring_earlier_run(self._kaggle / "input", self._runs / name)
        return self._runs / name

    def finish(self) -> None:
        """Waits until Drive has uploaded everything, or says how else to keep the runs."""
        if self._drive:
            _flush(self._drive)
        elif self.service == "kaggle":
            logger.info(
                "Kaggle keeps %s as the output of a saved version. To continue a run, add that "
                "output as an input of the next version.",
                self._runs,
            )
        elif self.service == "colab":
            logger.warning("%s is not in Drive. Download it before the runtime ends.", self._runs)


def _find_service() -> Service:
    # Kaggle's GPU image is built on Colab's, and Colab has a /kaggle folder.
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "kaggle"
    try:
        import google.colab  # noqa: F401
    except ImportError:
        return None
    return "colab"


def _pass_on_secrets(service: Service) -> None:
    """Child processes cannot ask the service, so they need the environment."""
    for name in _SECRETS if service else ():
        with suppress(Exception):  # Each service has errors of its own for a secret that is unset.
            if not os.environ.get(name):
                os.environ[name] = _secret(service, name).strip()
                logger.info("Using your secret %s.", name)


def _secret(service: Service, name: str) -> str:
    if service == "kaggle":
        from kaggle_secrets import UserSecretsClient

        return UserSecretsClient().get_secret(name)
    from google.colab import userdata

    try:
        return userdata.get(name)
    except userdata.NotebookAccessError:
        logger.warning("This notebook may not read your secret %s. Allow it under Secrets.", name)
        raise


def _keep_installer(file: Path, drive: Path) -> None:
    """At the top of Drive, where the set-up cell takes the newest. It replaces no other file."""
    if file.resolve().is_relative_to(drive.resolve()):
        return
    stem = re.sub(r" ?\(\d+\)", "", file.stem) if file.suffix == ".whl" else "jaxtrain"
    marks = itertools.chain([""], (f" ({number})" for number in itertools.count(1)))
    places = (drive / "MyDrive" / f"{stem}{mark}{file.suffix}" for mark in marks)
    try:
        kept = next(p for p in places if not p.exists() or filecmp.cmp(p, file, shallow=False))
        if kept.exists():
            kept.touch()
        else:
            shutil.copyfile(file, kept)
    except OSError as error:
        logger.warning("Could not keep %s in Drive (%s).", file.name, error.strerror)
    else:
        logger.info("Kept jaxtrain as %s, for the next runtime.", kept)


def _mount_again(mount_point: Path) -> None:
    if is_mounted(mount_point):
        return
    from google.colab import drive

    try:
        drive.mount(str(mount_point))
    except Exception as error:  # Colab has errors of its own, such as for a declined request.
        raise UserError(
            f"Your runs are in Drive, which could not be mounted again ({error}). Run this cell "
            "again, and allow access."
        ) from error
    logger.info("Drive is mounted again. Run runtime.finish() once more before you leave.")


def _flush(mount_point: Path) -> None:
    from google.colab import drive

    from jaxtrain.checkpoints.program_folder import FINISH_SECONDS, THREAD

    if not is_mounted(mount_point):
        logger.info("Drive is not mounted, so nothing can be flushed.")
        return
    for thread in threading.enumerate():  # What `predict` compiled is still on its way to Drive.
        if thread.name == THREAD:
            thread.join(FINISH_SECONDS)
    logger.info("Waiting for Drive to upload. Keep this runtime until that is done.")
    try:
        drive.flush_and_unmount()
    except ValueError as error:
        raise JaxtrainError(
            f"Drive did not finish uploading ({error}), so the run may not be safe. Check that "
            "Drive has room, and run this cell again."
        ) from error
    unmounted[mount_point.resolve()] = partial(_mount_again, mount_point)
    if backlog := Backlog.of(mount_point.resolve()):
        backlog.clear()
    logger.info("Drive has everything, and is unmounted. A cell that uses a run mounts it again.")


def _bring_earlier_run(inputs: Path, folder: Path) -> None:
    """Copies the furthest run of this name from Kaggle's inputs, which are read-only."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        here = _newest_step(folder)
        for other in _attached_runs(inputs, folder.name):
            if _newest_step(other) > here:
                logger.warning("%s is further on. To use it, first move %s away.", other, folder)
        return
    with tempfile.TemporaryDirectory() as scratch:
        found = [
            *_attached_runs(inputs, folder.name),
            *_zipped_runs(inputs, folder.name, Path(scratch)),
        ]
        if not found:
            return
        earlier = max(found, key=_whole_step)
        with atomic.replacing_folder(folder) as copy:
            # File by file, since `copytree` would make the copy read-only too.
            for file in filter(Path.is_file, earlier.rglob("*")):
                (copy / file.relative_to(earlier)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy / file.relative_to(earlier))
    shown = str(earlier).replace(scratch, str(inputs))
    logger.info("Copied the earlier run %s to %s.", shown, folder)


def _attached(inputs: Path) -> list[Path]:
    """Each input is at NAME, or at KIND/OWNER/NAME. None is listed, since it may be huge."""
    return sorted([*inputs.glob("*"), *inputs.glob("notebooks/*/*"), *inputs.glob("datasets/*/*")])


def _attached_runs(inputs: Path, name: str) -> Iterator[Path]:
    places = (top / inner / name for top in _attached(inputs) for inner in (_RUNS, ""))
    return filter(_is_ours, places)


def _zipped_runs(inputs: Path, name: str, scratch: Path) -> Iterator[Path]:
    for file in filter(Path.is_file, (top / _ZIPPED_OUTPUT for top in _attached(inputs))):
        unpacked = scratch / file.relative_to(inputs)
        try:
            with zipfile.ZipFile(file) as archive:
                wanted = [n for n in archive.namelist() if n.startswith(f"{_RUNS}/{name}/")]
                archive.extractall(unpacked, wanted)
        except zipfile.BadZipFile as error:
            logger.warning("Passed over %s, which is damaged (%s).", file, error)
        else:
            yield from filter(_is_ours, [unpacked / _RUNS / name])


def _is_ours(folder: Path) -> bool:
    return is_run_folder(folder) or (folder / INDEX).is_file()


def _runs_in(folder: Path) -> list[Path]:
    """Itself, or its folds, or the runs of its sweep."""
    with suppress(UserError):
        if group := RunGroup.at(folder):
            return [run for member in group.members for run in _runs_in(Path(member))]
    return [folder]


def _newest_step(folder: Path) -> int:
    return sum(max(saved_steps(run / "checkpoints"), default=0) for run in _runs_in(folder))


def _whole_step(folder: Path) -> tuple[int, bool]:
    """How far a run has got by its checksums, and whether it can go on from there."""
    found = {run: newest_whole(run / "checkpoints") for run in _runs_in(folder)}
    steps = (each.step if each else RunDir(run).model_step() or 0 for run, each in found.items())
    return sum(steps), any(found.values())
