"""A Drive that uploads nothing until it is flushed."""

import os
import shutil
from pathlib import Path

import user


class MessageError(Exception):
    pass


def mount(mountpoint):
    user.log("mount")
    if user.is_on_kaggle():
        raise NotImplementedError("Mounting drive is unsupported in this environment.")
    if mountpoint != os.environ["JAXTRAIN_DRIVE"]:
        raise ValueError(f"{mountpoint} is not the stand-in Drive.")
    if user.setting("declines_drive"):
        raise MessageError("Error: credential propagation was unsuccessful")
    if not Path(mountpoint, "MyDrive").is_dir():
        shutil.copytree(user.setting("cloud"), Path(mountpoint, "MyDrive"))


def flush_and_unmount():
    user.log("flush")
    if user.setting("drive_is_full"):
        raise ValueError("flush_and_unmount failed")
    shutil.rmtree(user.setting("cloud"))
    Path(os.environ["JAXTRAIN_DRIVE"], "MyDrive").rename(user.setting("cloud"))
