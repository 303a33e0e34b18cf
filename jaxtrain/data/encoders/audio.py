"""Recordings, brought to one rate and kept as 16-bit samples, each at its own length."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import ClassVar, Literal, TypeVar

import numpy as np

from jaxtrain.data.dataset import AUDIO, ROW, SAMPLE_RATE, Dataset, Ragged
from jaxtrain.data.encoders.base import Columns, InputEncoder, InputKind, Tally
from jaxtrain.data.encoders.columns import audio_columns
from jaxtrain.data.sources.base import Chunk, Source

Item = TypeVar("Item")
_PAUSE = SAMPLE_RATE // 10


class AudioInput(InputEncoder):
    """`shape` is the most samples that the model takes at once. Batches are padded to it."""

    input_kind: ClassVar[InputKind] = "audio"
    kind: Literal["audio"] = "audio"
    dtype: str = "int16"

    @property
    def rows_at_once(self) -> int:
        return 8  # Each may be an hour long, and then takes 115 MB.

    def find_columns(self, source: Source) -> list[str]:
        found = audio_columns(source, list(source.columns))
        return [own if (own := source.find(self.columns[0])) in found and own else found[0]]

    def show(self, example: np.ndarray) -> str:
        peak = np.abs(example / 32768).max()
        return f"{len(example) / SAMPLE_RATE:.2f} s of audio, peaking at {peak:.0%} of full scale"

    def encode(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """A long clip gives several examples, in order."""
        clips = _decoded(rows, columns[0], tally, math.inf)
        return _examples(rows, [_pieces(clip, self.shape[0]) for clip in clips])

    def encode_scored(self, rows: Chunk, columns: list[str], tally: Tally) -> Columns:
        """A long clip gives none, since its target need not be true of any one piece."""
        (most,) = self.shape
        clips = _decoded(rows, columns[0], tally, most)
        is_long = [len(clip) > most for clip in clips]
        tally.note("dropped", f"the clip is over {most / SAMPLE_RATE:g} s", rows, is_long)
        return _examples(rows, [[clip] * (len(clip) <= most) for clip in clips])

    def by_row(self, outputs: np.ndarray, examples: Dataset) -> np.ndarray:
        """The mean over a clip's pieces, in which each counts by its length."""
        starts = examples.row_starts()
        if len(starts) == len(examples):
            return outputs
        weights = examples.lengths().reshape(-1, *[1] * (outputs.ndim - 1))
        means = np.add.reduceat(outputs * weights, starts) / np.add.reduceat(weights, starts)
        return means.astype(outputs.dtype)


def by_clip(items: Sequence[Item], examples: Dataset) -> list[Sequence[Item]]:
    """Something of each piece, such as its transcript, grouped by the row that it comes from."""
    return [items[start:end] for start, end in pairwise([*examples.row_starts(), len(items)])]


def _decoded(rows: Chunk, column: str, tally: Tally, most: float) -> list[np.ndarray]:
    # libsndfile and scipy let other threads run while they work.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sounds = list(
            pool.map(lambda i: rows.sound(column, i, SAMPLE_RATE, most), range(len(rows)))
        )
    rates = np.array([sound.original_rate for sound in sounds])
    for rate in np.unique(rates):
        tally.note("rate", str(rate), rows, rates == rate)
    return [sound.samples for sound in sounds]


def _pieces(clip: np.ndarray, most: int) -> list[np.ndarray]:
    """Each is cut at the quietest moment of its last sixth, which is seldom within a word."""
    pieces, moments = [], max(most // 6 // _PAUSE, 1)
    while len(clip) > most:
        start = most - moments * _PAUSE
        power = np.square(clip[start:most], dtype=np.float32).reshape(moments, _PAUSE).sum(axis=1)
        end = most - int(power[::-1].argmin()) * _PAUSE - _PAUSE // 2
        pieces.append(clip[:end])
        clip = clip[end:]
    return [*pieces, clip]


def _examples(rows: Chunk, by_row: list[list[np.ndarray]]) -> Columns:
    pieces = [piece for own in by_row for piece in own]
    origins = np.repeat(rows.start + np.arange(len(rows)), [len(own) for own in by_row])
    return {AUDIO: Ragged.of(pieces, np.int16), ROW: origins}
