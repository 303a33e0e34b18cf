"""NumPy's `.npz` and `.npy`, MNIST's idx files, and the built-in digits."""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxtrain.data.sources.arrays import Array, ArraySource, StoredArray
from jaxtrain.data.sources.files import File, files_in, hash_files
from jaxtrain.errors import UserError

_INPUT_KEYS = ("x", "images", "image", "inputs", "input", "features", "data", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1")
_SPLITS = {
    "train": ("train",),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "t10k"),
}
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
IDX_IMAGES = re.compile(r"images[-.]idx3[-.]ubyte(\.gz)?$")


def _split_names(split: str | None, key: str) -> tuple[str, ...]:
    """The names to look for. With no `@split`, a file of several gives the one for this key."""
    if split:
        return next((names for names in _SPLITS.values() if split in names), (split,))
    if key == "data.validation":
        return _SPLITS["validation"] + _SPLITS["test"]
    return _SPLITS["train" if key == "data.train" else "test"]


def open_npy(path: Path) -> ArraySource:
    file = File(path)
    return ArraySource(str(path), _stored_array(file), None, lambda: hash_files([file]))


def open_npz(path: Path, split: str | None, key: str) -> ArraySource:
    members = {name.removesuffix(".npy").lower(): file for name, file in files_in(path).items()}
    forms = [form for s in _split_names(split, key) for form in ("{}_" + s, s + "_{}", "{}" + s)]
    for form in forms if split else ["{}", *forms]:
        x, y = (
            next((members[form.format(k)] for k in keys if form.format(k) in members), None)
            for keys in (_INPUT_KEYS, _LABEL_KEYS)
        )
        if x or (form == "{}" and len(members) == 1):
            break
    else:
        raise UserError(
            f"{key}: {path} holds {', '.join(members) or 'nothing'}. Name the arrays x and y, or "
            f"x_train, y_train, x_test and y_test and choose with {path.name}@train or @test."
        )
    files = [x or next(iter(members.values())), *([y] if y else [])]
    return ArraySource(
        f"{path}@{split}" if split else str(path),
        _stored_array(files[0]),
        _stored_array(y) if y else None,
        lambda: hash_files(files),
    )


def _stored_array(file: File) -> Array:
    with file.open() as stream:
        try:
            old = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, fortran_order, dtype = read(stream)
        except ValueError:
            raise UserError(f"{file} is not a NumPy array. Save it with numpy.save.") from None
        if dtype.hasobject or dtype.names:
            raise UserError(
                f"{file} holds Python objects or records, and jaxtrain never unpickles. "
                "Save plain arrays of numbers or strings."
            )
        if file.size - stream.tell() < math.prod(shape) * dtype.itemsize:
            raise UserError(f"{file} is cut short. Copy it again.")
        if fortran_order:  # rows are not contiguous, so it cannot be streamed
            return np.frombuffer(stream.read(), dtype, math.prod(shape)).reshape(shape, order="F")
        return StoredArray(str(file), file.open, stream.tell(), shape, dtype)


def choose_idx_images(files: Mapping[str, File], split: str | None, key: str) -> str:
    names = [name for name in files if IDX_IMAGES.search(name)]
    for word in _split_names(split, key):
        for name in names:
            if word in re.split(r"[-_.]", Path(name).name):
                return name
    if len(names) == 1 and not split:
        return names[0]
    raise UserError(f"{key}: no idx file is for that split. Name one of {', '.join(names)}.")


def open_idx(name: str, files: Mapping[str, File]) -> ArraySource:
    """The images in `files[name]`, with the labels file that lies beside it."""
    stem = IDX_IMAGES.sub("", name)
    pattern = re.compile(re.escape(stem) + r"labels[-.]idx1[-.]ubyte(\.gz)?")
    used = [files[name], *[file for other, file in files.items() if pattern.fullmatch(other)][:1]]
    images, *labels = map(_idx_array, used)
    images = replace(images, shape=(*images.shape, 1))
    return ArraySource(images.name, images, labels[0] if labels else None, lambda: hash_files(used))


def _idx_array(file: File) -> StoredArray:
    head = file.head(16).ljust(16, b"\xff")
    if head[:2] != b"\0\0" or head[2] not in _IDX_TYPES or head[3] not in (1, 3):
        raise UserError(f"{file} does not start as an idx file does. Download it again.")
    shape = struct.unpack_from(f">{head[3]}I", head, 4)
    return StoredArray(
        str(file), file.open, 4 + 4 * len(shape), shape, np.dtype(_IDX_TYPES[head[2]])
    )


def open_digits() -> ArraySource:
    """The 1,797 digits of scikit-learn's `load_digits`, as `[8, 8, 1]` in 0..1, and their labels.

    They are the test set of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak
    (UCI Machine Learning Repository, 1998). A copy lies beside this file, since importing
    scikit-learn takes longer than training on them.
    """
    with np.load(Path(__file__).with_name("digits.npz")) as stored:
        x, y = (stored["x"] / 16).astype(np.float32), stored["y"].astype(np.int64)
    return ArraySource("sklearn:digits", x, y)
