import os
from pathlib import Path


def mount(mountpoint):
    if mountpoint != os.environ["JAXTRAIN_DRIVE"]:
        raise ValueError(f"{mountpoint} is not the stand-in Drive.")
    Path(mountpoint, "MyDrive").mkdir(parents=True, exist_ok=True)
