"""`Seq2SeqGenerator`: an encoder-decoder's answers, in the largest useful batches that fit."""

from collections.abc import Callable, Iterator, Sequence
from operator import ge
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.compiler import Compiler, Program
from jaxtrain.data.packing import round_up
from jaxtrain.data.progress import with_progress
from jaxtrain.errors import UserError
from jaxtrain.hardware.sharding import batch_sharding, to_host
from jaxtrain.inference.forward import CutShortError, MustStop
from jaxtrain.inference.generator import GREEDY, BaseGenerator, power_of_two
from jaxtrain.inference.schedule import NotFiniteError, draw_seeds
from jaxtrain.models import search
from jaxtrain.models.encoder_decoder import EncoderDecoder
from jaxtrain.models.generation import NOT_FINITE, Sampler
from jaxtrain.tasks.seq2seq import Seq2Seq

_AMPLE_TEXTS_ON_CPU, _AMPLE_TEXTS = 32, 128
"""On each device, counting every beam."""
_WORTH_A_SHAPE_ON_CPU, _WORTH_A_SHAPE = 64, 20_000
"""The number of inputs that justifies compiling a program of half the length."""

Inputs = Sequence[Any]
"""Each is a text's tokens, or a sound's samples."""


class Shape(NamedTuple):
    rows: int
    length: int
    capacity: int


class Seq2SeqGenerator(BaseGenerator):
    """It is called as a `Generator` is."""

    def __init__(
        self,
        module: Callable[[Any], EncoderDecoder],
        weights: Any,
        compiler: Compiler,
        task: Seq2Seq,
        idle_bytes: int = 0,
    ) -> None:
        super().__init__(module, weights, compiler, idle_bytes)
        self._task, self._rules, self._beams = task, task.rules, task.config.generation.beams
        self._programs: dict[tuple[Shape, Sampler], Program] = {}

    def __call__(
        self,
        weights: Any,
        prompts: Inputs,
        max_new_tokens: int,
        sampler: Sampler = GREEDY,
        seed: int = 0,
        must_stop: MustStop = lambda: False,
    ) -> list[list[int]]:
        """The tokens of each answer, up to but not including its end."""
        self._check(sampler)
        most, answers = min(max_new_tokens, self.room(())), [list[int]() for _ in prompts]
        seeds = np.fromiter(draw_seeds(prompts, sampler, seed), np.uint32)

        def batches() -> Iterator[tuple[int, None]]:
            for group, likeliest in self._groups(prompts, most, sampler):
                shape = self._fitting(likeliest, sampler)
                for some in np.split(group, range(shape.rows, len(group), shape.rows)):
                    if must_stop():
                        raise CutShortError
                    batch = self._batch([prompts[i] for i in some], seeds[some], most, shape)
                    written = to_host(self._program(shape, sampler)(weights, *self._upload(batch)))
                    if (written == NOT_FINITE).any():
                        raise NotFiniteError
                    for index, tokens in zip(some, written, strict=False):
                        answers[index] = tokens[tokens >= 0].tolist()
                    yield len(some), None

        for _ in with_progress(batches(), "Generating", len(prompts)):
            pass
        return answers

    def start_compiling(
        self, prompts: Inputs, max_new_tokens: int, sampler: Sampler = GREEDY
    ) -> None:
        self._check(sampler)
        for _, shape in self._groups(prompts, max_new_tokens, sampler):
            self._program(shape, sampler)

    def programs(self, prompts: Inputs, max_new_tokens: int) -> list[Program]:
        """Waits to learn how many rows fit."""
        shapes = [shape for _, shape in self._groups(prompts, max_new_tokens, GREEDY)]
        return [self._program(self._fitting(shape, GREEDY), GREEDY) for shape in shapes]

    @property
    def positions(self) -> int:
        """The most tokens that the decoder takes."""
        return self._outline.decoder.max_positions or 2**30

    def room(self, prompt: Sequence[int]) -> int:
        """For the answer."""
        return self.positions - len(self._rules.opening)

    def check(self, prompt: Sequence[int], locate: Callable[[], str] = lambda: "prompt") -> None:
        """An input has been cut to fit, as in training."""

    def _check(self, sampler: Sampler) -> None:
        sampler.check()
        if sampler.temperature and self._beams > 1:
            raise UserError(
                f"Beam search does not sample, and generation.beams is {self._beams}. Set that "
                "to 1, or the temperature to 0."
            )

    def _groups(
        self, prompts: Inputs, most: int, sampler: Sampler
    ) -> Iterator[tuple[np.ndarray, Shape]]:
        """The longest first. Sizes are rounded up, so that similar calls share their programs."""
        lengths = np.array([self._task.padded_length(len(prompt)) for prompt in prompts], int)
        left, chip = np.argsort(-lengths, kind="stable"), self._compiler.chip
        capacity = round_up(min(most, self.room(())) + len(self._rules.opening), 32)
        ample = max((_AMPLE_TEXTS if chip else _AMPLE_TEXTS_ON_CPU) // self._beams, 1)
        worth = _WORTH_A_SHAPE if chip else _WORTH_A_SHAPE_ON_CPU
        while len(left) and most > 0:
            length = int(lengths[left[0]])
            shorter = int((2 * lengths[left] <= length).sum())
            later = shorter * (shorter >= worth)
            group, left = np.split(left, [len(left) - later])
            rows = min(power_of_two(-(-len(group) // self._devices)), ample) * self._devices
            shape = Shape(rows, length, capacity)
            # Idle rows cost less than compiling does, and so does padding a few inputs.
            most_rows = rows * (ample if chip else 8)
            too_long = 2 * length if len(group) >= worth else np.inf
            known = (s for s, own in self._programs if own == sampler and all(map(ge, s, shape)))
            usable = (s for s in known if s.rows <= most_rows and s.length < too_long)
            yield group, min(usable, default=shape)

    def _fitting(self, shape: Shape, sampler: Sampler) -> Shape:
        rows = self._rows_that_fit(
            shape.rows,
            lambda rows: [self._program(shape._replace(rows=rows), sampler)],
            "Writing one answer",
            "Lower generation.beams or generation.max_new_tokens",
        )
        return shape._replace(rows=rows)

    def _batch(self, prompts: Inputs, seeds: np.ndarray, most: int, shape: Shape) -> tuple:
        filler = 0, shape.rows - len(prompts)
        limits = np.pad(np.full(len(prompts), most, np.int32), filler)
        return self._task.padded(prompts, *shape[:2]), np.pad(seeds, filler), limits

    def _program(self, shape: Shape, sampler: Sampler) -> Program:
        def write(weights: Any, *batch: Any) -> Any:
            options: dict[str, Any] = {"rules": self._rules, "beams": self._beams}
            return search.write(
                self._module(weights), *batch, capacity=shape.capacity, sampler=sampler, **options
            )

        if (shape, sampler) not in self._programs:
            batch = self._abstract(self._batch([], np.zeros(0, np.uint32), 0, shape))
            name = f"generate, {shape.rows}x{shape.length} into {self._beams}x{shape.capacity}"
            self._programs[shape, sampler] = self._compiler.compile(
                write, self._like, *batch, outputs=batch_sharding(self._compiler.mesh), name=name
            )
        return self._programs[shape, sampler]
