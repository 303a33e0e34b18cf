import shutil
from pathlib import Path

import user


def upload():
    """Like the dialog, it also saves the files in the working folder."""
    user.log("upload")
    saved = [Path(shutil.copy(file, ".")) for file in user.setting("uploads", [])]
    return {file.name: file.read_bytes() for file in saved}
