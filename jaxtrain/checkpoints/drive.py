"""Google Drive, as Colab mounts it."""

import os
from pathlib import Path

from jaxtrain.errors import UserError

_MOUNT_POINTS = (Path("/content/drive"), Path("/content/gdrive"))


def drive_of(path: Path) -> Path | None:
    """The mount point that `path` is under, mounted or not. `JAXTRAIN_DRIVE` names another."""
    other = os.environ.get("JAXTRAIN_DRIVE")
    points = (Path(os.path.realpath(other)),) if other else _MOUNT_POINTS
    return next((point for point in points if path.is_relative_to(point)), None)


def check_mounted(path: Path) -> None:
    """Writing under an unmounted Drive would fill the local disk and block the next mount."""
    drive = drive_of(path)
    if drive is None:
        return
    # A mount that has dropped raises OSError, which `os.path` reads as "no".
    mounted = os.path.isdir(drive / "MyDrive")  # noqa: PTH112
    if not mounted or (drive in _MOUNT_POINTS and not os.path.ismount(drive)):
        raise UserError(
            f"{path} is on Google Drive, which is not mounted. Run this in a notebook cell: "
            f"from google.colab import drive; drive.mount('{drive}')"
        )
    inside = path.relative_to(drive).parts
    if not inside or not (drive / inside[0]).is_dir():
        raise UserError(f"Drive has no place for {path}. Name a folder under {drive}/MyDrive.")
