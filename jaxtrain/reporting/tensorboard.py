"""Writes TensorBoard's event files.

They need only four small protocol buffer messages, so those are encoded here. Importing
tensorboardX imports PyTorch and cloud clients wherever they are installed, as on Colab. That holds
the interpreter's lock for seconds, so it slows training even from another thread.
"""

import functools
import json
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c

from jaxtrain.reporting.metrics_file import Record, scalars

_SUFFIX = ".jaxtrain"
_FLOAT32_MAX = 3.4028234e38


class TensorBoardWriter:
    """Replaces the folder's events with those of `kept`, so that no step appears twice."""

    def __init__(self, folder: Path, config: Mapping[str, Any], kept: Sequence[Record]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            old.unlink()
        # A TensorBoard that is already running notices only a new, later name.
        now = time.time()
        self._file = (folder / f"events.out.tfevents.{now:.6f}{_SUFFIX}").open("wb")
        self._clock = now - max((record.get("seconds") or 0 for record in kept), default=0)
        self._seconds = 0.0
        self._file.write(_event(self._clock, 0, _field(3, b"brain.Event:2")))
        # Indented, Markdown shows the text as it is.
        text = "\n".join(f"    {line}" for line in json.dumps(config, indent=2).splitlines())
        self._file.write(_event(self._clock, 0, _field(5, _text("config", text))))
        self.write(kept)

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            # Wall time follows training time, so a continued run's curves have no gap or fold.
            self._seconds = record.get("seconds") or self._seconds
            values = (_scalar(f"{record['split']}/{k}", v) for k, v in scalars(record).items())
            summary = _field(5, b"".join(values))
            self._file.write(_event(self._clock + self._seconds, record["step"], summary))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _event(wall_time: float, step: int, body: bytes) -> bytes:
    """An `Event` message, framed as a TFRecord."""
    event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step) + body
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _scalar(tag: str, value: float) -> bytes:
    return _scalar_prefix(tag) + struct.pack("<f", max(-_FLOAT32_MAX, min(value, _FLOAT32_MAX)))


@functools.cache
def _scalar_prefix(tag: str) -> bytes:
    """A `Summary.Value` up to the four bytes of its `simple_value`."""
    return _field(1, _field(1, tag.encode()) + b"\x15" + bytes(4))[:-4]


def _text(tag: str, text: str) -> bytes:
    """A `Summary.Value` that holds a string tensor for the text plugin."""
    tensor = b"\x08\x07" + _field(8, text.encode())  # The dtype, DT_STRING, then the string.
    metadata = _field(1, _field(1, b"text"))
    return _field(1, _field(1, tag.encode()) + _field(8, tensor) + _field(9, metadata))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
