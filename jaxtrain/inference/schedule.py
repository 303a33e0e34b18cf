"""Which prompt is in which row of the cache. When an answer ends, a waiting prompt takes its row.

Nothing here depends on time, so every host, and every repeat, makes the same choices.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxtrain.data.streams import Tokens
from jaxtrain.errors import JaxtrainError
from jaxtrain.models.cache import Arrivals
from jaxtrain.models.generation import NOT_FINITE, STEPS, Sampler, Texts


class NotFiniteError(JaxtrainError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is not a finite number, so it cannot write. If its training "
            "diverged, train it again with a lower optimizer.learning_rate."
        )


@dataclass
class Request:
    prompt: Sequence[int]
    most: int
    """New tokens."""
    seed: int
    answer: list[int] = field(default_factory=list)

    @property
    def places(self) -> int:
        """In the cache, which the answer's last token never enters."""
        return len(self.prompt) + self.most - 1


def draw_seeds(prompts: Sequence[Sequence[int]], sampler: Sampler, seed: int) -> Iterator[int]:
    """One for each prompt. A repeated prompt gets a different sample."""
    seen = Counter[tuple[int, ...]]()
    for prompt in prompts:
        key = tuple(prompt) if sampler.temperature else ()  # A greedy prompt may be a long sound.
        yield (int(seed) + seen[key]) % 2**32
        seen[key] += 1


class Schedule:
    def __init__(self, requests: Sequence[Request], rows: int) -> None:
        self._waiting = sorted(requests, key=_unread)
        self._rows: list[Request | None] = [None] * rows
        self.clock = 0

    @property
    def is_done(self) -> bool:
        return not (self._waiting or any(self._rows))

    def admit(self, packs: int, length: int) -> Iterator[tuple[Tokens, Arrivals]]:
        """Gives free rows to waiting prompts, longest first, and packs those to be read."""
        free = [row for row, request in enumerate(self._rows) if request is None]
        # Reading a pack costs the same however empty it is.
        if len(free) < min(len(self._waiting), len(self._rows) / 8):
            return
        while free and self._waiting:
            parts: Any = np.zeros((5, packs, length), np.int32)
            for pack in range(packs):
                start = 0
                while free and (fits := bisect_right(self._waiting, length - start, key=_unread)):
                    request, row = self._waiting.pop(fits - 1), free.pop(0)
                    self._rows[row], count = request, _unread(request)
                    positions = np.arange(count)
                    own = request.prompt[:-1], row + 1, positions, row, count - positions
                    for part, values in zip(parts, own, strict=True):
                        part[pack, start : start + count] = values
                    start += count
            yield Tokens(*parts[:3]), Arrivals(self.now(), *parts[3:])

    def narrow(self, rows: int) -> list[int]:
        """Goes on with this many rows, if they can hold all that is left. Returns which."""
        if self._waiting or sum(map(bool, self._rows)) > rows:
            return []
        kept = sorted(range(len(self._rows)), key=lambda row: self._rows[row] is None)[:rows]
        self._rows = [self._rows[row] for row in kept]
        return kept

    def now(self) -> Any:
        return np.array(self.clock, np.int32)

    def texts(self) -> Texts:
        parts: Any = np.zeros((5, len(self._rows)), np.int64)
        for row, request in enumerate(self._rows):
            if request:
                start, newest = _unread(request), (request.answer or request.prompt)[-1]
                position, stop = start + len(request.answer), start + request.most
                parts[:, row] = newest, position, start, stop, request.seed
        return Texts._make([*parts[:4].astype(np.int32), parts[4].astype(np.uint32)])

    def note(self, written: np.ndarray) -> int:
        """Takes in what `write` gave. Returns how many answers that ends."""
        if (written == NOT_FINITE).any():
            raise NotFiniteError
        self.clock, ended = self.clock + STEPS, 0
        for row, (request, tokens) in enumerate(zip(self._rows, written, strict=True)):
            if request:
                request.answer += tokens[tokens >= 0].tolist()
                if tokens[-1] < 0 or len(request.answer) == request.most:
                    self._rows[row], ended = None, ended + 1
        return ended


def _unread(request: Request) -> int:
    """A prompt's last token is left to `write`, so that reading needs no logits."""
    return len(request.prompt) - 1
