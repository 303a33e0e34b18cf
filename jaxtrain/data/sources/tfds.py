"""`tfds:NAME@SPLIT`, prepared once with TensorFlow, and read without it."""

import importlib.util
import inspect
import json
import logging
import math
import os
import re
import shutil
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxtrain.data.sources.base import Chunk, Outline, Source, require_rows
from jaxtrain.data.sources.cells import in_blocks
from jaxtrain.data.sources.files import DataChangedError, File, files_in, hash_files
from jaxtrain.data.sources.libraries import importing, name_and_split
from jaxtrain.data.sources.survey import ColumnSurvey
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.helper import IMPORT_SECONDS, Helper, HelperError, import_after_trial, load

log = logging.getLogger(__name__)

_TFDS = "tensorflow_datasets.public_api"
"""All that TFDS offers. The package itself swallows a failure to import this, and is left empty."""

_ANY_PROTOBUF = "TEMPORARILY_DISABLE_PROTOBUF_VERSION_CHECK"
"""Colab pairs protobuf 5 with a tensorflow-metadata built for 6, whose messages it reads well."""

_ENVIRONMENT = {_ANY_PROTOBUF: "true", "TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
_DOWNLOAD_ERRORS = {
    "ConnectionError",
    "DownloadError",
    "HTTPError",
    "NonMatchingChecksumError",
    "RequestException",
    "URLError",
}


def runs_code(location: str) -> bool:
    """Whether opening this source may import a builder of the user's own."""
    return location.startswith("tfds:") and _is_path(name_and_split(location[5:])[0])


class TfdsSource(Source):
    located_by_index = True

    def __init__(self, spec: str, key: str) -> None:
        self.name, self._key = f"tfds:{spec}", key
        name, split = name_and_split(spec)
        self._split = split or ("train" if key == "data.train" else "test")
        self._folder = _prepared_folder(name, key)
        self.files = [*files_in(self._folder).values()]

    @cached_property
    def fingerprint(self) -> str:
        return hash_files(self.files, self._split)

    @cached_property
    def _tfds(self) -> Any:
        return _import_tfds(self._key)

    @cached_property
    def _builder(self) -> Any:
        # TFDS advises installing OpenCV, which gains little when images are decoded only once.
        logging.getLogger("absl").addFilter(lambda record: "OpenCV" not in str(record.msg))
        return self._tfds.builder_from_directory(self._folder)

    @cached_property
    def _rows(self) -> Any:
        splits = self._builder.info.splits
        try:
            return splits[self._split]
        except (ValueError, KeyError, AssertionError):
            raise UserError(
                f"{self._key}: {self.name} has no split {self._split!r}. After the @, put one of "
                f"{', '.join(splits)}, or a slice such as train[:10%]."
            ) from None

    @cached_property
    def _names(self) -> dict[str, str]:
        """The column for each feature that is read. A supervised set gives its input and label."""
        info = self._builder.info
        keys = list(info.supervised_keys or ())
        if len(keys) != 2 or not all(isinstance(key, str) for key in keys) or keys[0] == keys[1]:
            return {name: name for name in info.features}
        feature = info.features[keys[0]]
        shape = getattr(feature, "shape", ())
        is_array = isinstance(shape, tuple) and shape and None not in shape
        return {keys[0]: "inputs" if is_array else keys[0], keys[1]: "label"}

    @property
    def layout(self) -> Any:  # type: ignore[override]
        return "arrays" if set(self._names.values()) == {"inputs", "label"} else "table"

    @cached_property
    def outline(self) -> Outline:
        # Features have one type throughout, so the first rows tell it.
        rows = require_rows(self._rows.num_examples, self.name)
        first, kinds = self._block(list(islice(self._records(), 64)), 0), {}
        for name, cells in first.cells.items():
            survey = ColumnSurvey()
            survey.add(cells, first.place)
            kinds[name] = survey.kind(name)
        return Outline(rows, kinds)

    def _records(self) -> Iterator[bytes]:
        self.check_files()
        if "array_record" in self._builder.info.file_format.value:
            with importing("array-record", self._key):
                reader = import_after_trial("array_record.python.array_record_data_source")
            records = reader.ArrayRecordDataSource(self._rows.file_instructions)
            for start in range(0, len(records), 256):
                yield from records.__getitems__(range(start, min(start + 256, len(records))))
            return
        if self._builder.info.file_format.value != "tfrecord":
            raise UserError(f"{self._key}: prepare {self.name} as tfrecord or array_record.")
        for part in self._rows.file_instructions:
            stop = None if part.take < 0 else part.skip + part.take
            yield from islice(_tfrecords(File(Path(part.filename))), part.skip, stop)

    def blocks(self) -> Iterator[Chunk]:
        start = 0
        for records in in_blocks(self._records(), len):
            yield self._block(records, start)
            start += len(records)

    def _block(self, records: list[bytes], start: int) -> Chunk:
        tfds, features = self._tfds, self._builder.info.features
        # Pictures of varying size stay as bytes, to be decoded like any image file.
        decoders = {
            name: tfds.decode.SkipDecoding()
            for name, column in self._names.items()
            if isinstance(features[name], tfds.features.Image) and column != "inputs"
        }
        rows = [features.deserialize_example_np(record, decoders=decoders) for record in records]
        cells: dict[str, Any] = {}
        for name, column in self._names.items():
            values = [row[name] for row in rows]
            if name in decoders or column == "inputs":
                cells[column] = values if name in decoders else np.stack(values)
            else:
                cells |= _columns(column, values, features[name])
        return Chunk(cells, f"{self.name}, index", range(start, start + len(rows)))


def _tfrecords(file: File) -> Iterator[bytes]:
    """Each record is its length, a checksum, its bytes and another checksum."""
    with file.open(unpack=False) as stream:
        while head := stream.read(12):
            size = min(struct.unpack("<Q4x", head.ljust(12))[0], file.size)
            record = stream.read(size + 4)
            if len(record) < size + 4:
                raise UserError(f"{file} is cut short. Delete its folder to prepare it again.")
            yield record[:size]


def _columns(name: str, values: list[Any], feature: Any) -> dict[str, list[Any]]:
    if not isinstance(values[0], Mapping):
        labels = getattr(feature, "names", None)
        return {name: [_plain(value, labels) for value in values]}
    columns: dict[str, list[Any]] = {}
    for key in values[0]:
        columns |= _columns(f"{name}.{key}", [value[key] for value in values], feature[key])
    return columns


def _plain(value: Any, labels: list[str] | None) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_plain(item, labels) for item in value]
    if labels:
        return labels[value] if value >= 0 else ""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _import_tfds(key: str) -> ModuleType:
    if _TFDS not in sys.modules:  # A notebook's failed import leaves modules that break the next.
        for name in list(sys.modules):
            if name.split(".")[0] == "tensorflow_datasets":
                del sys.modules[name]
    is_ours = _ANY_PROTOBUF not in os.environ
    os.environ.setdefault(_ANY_PROTOBUF, "true")
    try:
        with importing("tensorflow-datasets", key):
            return import_after_trial(_TFDS)
    finally:
        if is_ours:  # The user's other libraries keep the check.
            del os.environ[_ANY_PROTOBUF]


def _is_path(name: str) -> bool:
    """Whether `name` is the user's own builder or prepared folder, not one of the catalogue."""
    return name.startswith((".", "/", "~")) or name.endswith(".py") or Path(name).is_absolute()


def _prepared_folder(name: str, key: str) -> Path:
    """Where the data set lies on disk, preparing it first if need be. Imports no TFDS."""
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    if not _is_path(name):
        return _find(name, data_dir) or _prepare(name, data_dir, key)
    path = Path(name).expanduser().resolve()
    if (path / "dataset_info.json").exists():
        return path
    script = _builder_script(path, key)
    # A folder for each state of the builder, so that editing it prepares the data again.
    files = files_in(path).values() if path.is_dir() else [File(script)]
    data_dir = data_dir / "jaxtrain" / hash_files(files)[:16]
    if prepared := _newest(data_dir, "**/*"):
        return prepared
    prepared = _prepare(str(script), data_dir, key)
    try:
        for file in files:
            file.check()
    except DataChangedError:
        shutil.rmtree(prepared)
        raise
    return prepared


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
        for package, module in (("tensorflow", "tensorflow"), ("tensorflow-datasets", _TFDS)):
            with importing(package, key):
                helper.call(load, module, seconds=IMPORT_SECONDS)
        try:  # A download may take hours, and shows its bars.
            folder = helper.call(_download, name, str(data_dir), seconds=math.inf, echo=sys.stderr)
        except HelperError as error:
            raise _explained(error, name, key) from None
    return Path(folder)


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


def _own_builder(tfds: Any, path: Path) -> Any:
    sys.path.insert(0, str(path.parent))
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    with tfds.core.registered.skip_registration():  # its name may be one that TFDS has too
        spec.loader.exec_module(module)
    for _, value in inspect.getmembers(module, inspect.isclass):
        ours = value.__module__ == module.__name__ and not inspect.isabstract(value)
        if ours and issubclass(value, tfds.core.DatasetBuilder):
            return value
    raise ValueError(f"{path} defines no tfds.core.DatasetBuilder")


def _download(name: str, data_dir: str) -> str:
    """A helper runs this, because preparing needs TensorFlow, which would take the accelerator."""
    import tensorflow_datasets as tfds

    # Some versions ask Google's bucket about every name, and hang where they cannot reach it.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    if name.endswith(".py"):
        builder = _own_builder(tfds, Path(name))(data_dir=data_dir)
    else:
        plain, settings = tfds.core.naming.parse_builder_name_kwargs(name)
        builder = tfds.core.registered.imported_builder_cls(plain.name)(
            data_dir=data_dir, **settings
        )
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return str(builder.data_dir)
