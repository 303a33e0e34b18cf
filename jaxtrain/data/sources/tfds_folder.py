"""Where a TFDS data set lies on disk, preparing it first if need be. Imports no TFDS."""

import importlib.util
import json
import logging
import math
import os
import re
import sys
from contextlib import closing
from pathlib import Path

from jaxtrain.data.sources import tfds_prepare
from jaxtrain.data.sources.files import File, files_in, hash_files
from jaxtrain.data.sources.libraries import ANY_PROTOBUF, TFDS, importing
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.helper import IMPORT_SECONDS, Helper, HelperError, load

log = logging.getLogger(__name__)

_ENVIRONMENT = {ANY_PROTOBUF: "true", "TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
_DOWNLOAD_ERRORS = {
    "ConnectionError",
    "DownloadError",
    "HTTPError",
    "NonMatchingChecksumError",
    "RequestException",
    "URLError",
}


def is_path(name: str) -> bool:
    """Whether `name` is the user's own builder or prepared folder, not one of the catalogue."""
    return name.startswith((".", "/", "~")) or name.endswith(".py") or Path(name).is_absolute()


def prepared_folder(name: str, key: str) -> Path:
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    if not is_path(name):
        return _find(name, data_dir) or _prepare(name, data_dir, key)
    path = Path(name).expanduser().resolve()
    if (path / "dataset_info.json").exists():
        return path
    script = _builder_script(path, key)
    # A folder for each state of the builder, so that editing it prepares the data again.
    files = files_in(path).values() if path.is_dir() else [File(script)]
    data_dir = data_dir / "jaxtrain" / hash_files(files)[:16]
    return _newest(data_dir, "**/*") or _prepare(str(script), data_dir, key)


def _builder_script(path: Path, key: str) -> Path:
    # These are the names that `tfds new` gives, now and formerly.
    for script in (path, *path.glob("*_dataset_builder.py"), path / f"{path.name}.py"):
        if script.is_file():
            return script
    raise UserError(f"{key}: no TFDS builder is at {path}. Name its .py file.")


def _find(name: str, data_dir: Path) -> Path | None:
    name, _, version = name.partition(":")
    default = data_dir / name / ".config" / "metadata.json"
    config = json.loads(default.read_text())["default_config_name"] if default.exists() else ""
    return _newest(data_dir / name / config, version or "*")


def _newest(folder: Path, pattern: str) -> Path | None:
    # TFDS gives a folder a bare version number only once it is complete.
    found = [info.parent for info in folder.glob(f"{pattern}/dataset_info.json")]
    whole = [version for version in found if re.fullmatch(r"\d+\.\d+\.\d+", version.name)]
    return max(whole, key=lambda version: [int(n) for n in version.name.split(".")], default=None)


def _prepare(name: str, data_dir: Path, key: str) -> Path:
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"{key}: preparing tfds:{name} needs TensorFlow. Run: pip install tensorflow-cpu "
            "(the jaxtrain[tfds] extra), or set TFDS_DATA_DIR to where it is already prepared."
        )
    log.info(f"Preparing tfds:{name} in {data_dir}. This happens once.")
    with closing(Helper(**_ENVIRONMENT)) as helper:
        for package, module in (("tensorflow", "tensorflow"), ("tensorflow-datasets", TFDS)):
            with importing(package, key):
                helper.call(load, module, seconds=IMPORT_SECONDS)
        try:  # A download may take hours, and shows its bars.
            prepare = tfds_prepare.prepare
            return Path(
                helper.call(prepare, name, str(data_dir), seconds=math.inf, echo=sys.stderr)
            )
        except HelperError as error:
            raise _explained(error, name, key) from None


def _explained(error: HelperError, name: str, key: str) -> JaxtrainError:
    if "DatasetNotFoundError" in error.raised:
        return UserError(f"{key}: TFDS has no data set {name!r}. Check the name in its catalogue.")
    failure = f"{key}: TFDS could not prepare {name} ({error})."
    instead = f"set {key} to local files."
    if not error.raised:
        return JaxtrainError(f"{failure} Run again, or {instead}")
    if _DOWNLOAD_ERRORS.intersection(error.raised):
        return UserError(
            f"{failure} The download failed. Check the connection (on Kaggle, turn on Internet in "
            f"the notebook's settings), or {instead}"
        )
    if "ImportError" in error.raised:
        return UserError(f"{failure} Install the package that it needs, or {instead}")
    return UserError(f"{failure} Mend that, or {instead}")
