"""Decoding one recording, whatever its format, rate and channels."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import numpy as np

from jaxtrain.data.sources import limits
from jaxtrain.data.sources.files import File
from jaxtrain.errors import UserError

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")
UNREADABLE = (".m4a", ".aac", ".wma", ".amr", ".webm", ".mp4", ".aiff", ".aif", ".caf", ".sph")
_SIGNATURE = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.DOTALL)
_BLOCK_SECONDS = 10
_LOUDEST = 16
"""A lossy format overshoots full scale a little. Far beyond it, the samples are in other units."""
_UNKNOWN_SIZE = 0x7FFF0000
"""A WAV file that was written to a pipe claims at least this many bytes."""
_UNKNOWN_FRAMES = 2**63 - 1
_LONGEST_TRAILER = 2048
"""Bytes after the last frame that may be a tag, and in any case hold under a second of sound."""


class Sound(NamedTuple):
    samples: np.ndarray
    """One channel of int16."""
    original_rate: int


class _PartialError(Exception):
    """The file is valid, but libsndfile would not read all of it."""


def is_sound(cell: Any) -> bool:
    """Whether a cell holds a recording itself, as Parquet and Hugging Face data sets do."""
    if isinstance(cell, dict):
        return set(cell) == {"bytes", "path"} and is_sound(cell["bytes"])
    if isinstance(cell, File):
        return cell.suffix in SUFFIXES
    return isinstance(cell, bytes) and bool(_SIGNATURE.match(cell))


def decode_sound(cell: Any, place: str, rate: int, most: float = math.inf) -> Sound:
    """The recording in one channel at `rate`. Decoding stops soon after `most` samples."""
    import soundfile

    name = f"{place}: the audio"
    with ExitStack() as stack:
        if isinstance(cell, File):
            name += "" if place == str(cell) else f" in {cell}"
            stream = stack.enter_context(cell.open())
            # Seeking backwards in an archive unpacks it all again.
            if cell.archive or not stream.seekable():
                stream = io.BytesIO(stream.read())
        else:
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            stream = io.BytesIO(content if isinstance(content, bytes) else b"")
        try:
            return _decode(stream, rate, most)
        except _PartialError:
            raise UserError(
                f"{name} does not state its length, or is several files joined, so only a part "
                "can be read. Encode it again, such as with `ffmpeg -i OLD NEW.flac`."
            ) from None
        except soundfile.SoundFileError:
            problem = "is damaged, or is not WAV, FLAC, MP3 or OGG"
        except ValueError as error:
            problem = str(error)
    raise UserError(f"{name} {problem}. Replace or remove it.")


def _decode(stream: IO[bytes], rate: int, most: float) -> Sound:
    import soundfile

    if not (head := stream.read(65536)):
        raise ValueError("is empty")
    stream.seek(0)
    with soundfile.SoundFile(stream) as file:
        if file.samplerate not in limits.SAMPLE_RATES:
            raise ValueError(f"claims a rate of {file.samplerate:,} Hz, and so is damaged")
        if file.format == "FLAC" and file.frames == _UNKNOWN_FRAMES:
            raise _PartialError
        parts, count = [], 0
        for block in _resampled(_blocks(file), file.samplerate, rate):
            parts.append(np.rint(block * 32768).clip(-32768, 32767).astype(np.int16))
            if (count := count + len(block)) > most:
                break
        if not count:
            raise ValueError("is empty")
        if count <= most and _is_cut_short(file, head, count / rate):
            raise ValueError("is cut short")
        if count <= most and file.format in ("MP3", "OGG"):
            rest = stream.read()  # Only an APE tag, which may hold a picture, is that long.
            if (
                len(rest.strip(b"\0")) > _LONGEST_TRAILER
                and b"APETAGEX" not in rest[:_LONGEST_TRAILER]
            ):
                raise _PartialError
        return Sound(np.concatenate(parts), file.samplerate)


def _blocks(file: Any) -> Iterator[np.ndarray]:
    """The mean of the channels, a few seconds at a time, since a file may be hours long."""
    size = _BLOCK_SECONDS * file.samplerate
    while len(block := file.read(size, "float32", always_2d=True)):
        if not (peak := np.abs(block).max()) <= _LOUDEST:
            raise ValueError(f"has a sample of {peak:g}, where full scale is 1")
        yield block.mean(axis=1)


def _resampled(blocks: Iterator[np.ndarray], old: int, new: int) -> Iterator[np.ndarray]:
    """Each block is filtered with a second of its neighbours, so the joins do not show."""
    if old == new:
        yield from blocks
        return
    from scipy.signal import resample_poly

    before = nothing = np.zeros(0, np.float32)
    block = next(blocks, nothing)
    while len(block):
        after = next(blocks, nothing)
        whole = resample_poly(np.concatenate([before, block, after[:old]]), new, old)
        yield whole[len(before) * new // old :][: math.ceil(len(block) * new / old)]
        before, block = block[-old:], after


def _is_cut_short(file: Any, head: bytes, seconds: float) -> bool:
    """libsndfile reads what there is of such a file, and only logs that it is truncated."""
    log = file.extra_info
    if file.format == "OGG":
        return "lacks an end-of-stream" in log and "Junk after" in log
    if file.format == "MP3":  # Without one of these headers, its length is only an estimate.
        states_length = b"Xing" in head or b"Info" in head
        return states_length and seconds < file.frames / file.samplerate - 0.1
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    # Some recorders count the header in the size.
    return sizes is not None and int(sizes[2]) + 1024 < int(sizes[1]) < _UNKNOWN_SIZE
