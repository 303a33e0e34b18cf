"""Downloads and prepares a TFDS data set.

A helper runs this, because preparing needs TensorFlow, which would take the accelerator.
"""

import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any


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


def prepare(name: str, data_dir: str) -> str:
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
