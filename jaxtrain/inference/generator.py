"""`Generator`: continues many prompts at once, in as many rows as fit."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from operator import ge
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.compiler import Compiler, Program, abstract, shardings_of
from jaxtrain.config.units import format_size
from jaxtrain.data.progress import with_progress
from jaxtrain.data.streams import Tokens
from jaxtrain.errors import UserError
from jaxtrain.hardware.planner import choose_evaluation_rows, peak_bytes
from jaxtrain.hardware.sharding import (
    DATA,
    MODEL,
    batch_sharding,
    bytes_per_device,
    free,
    replicated,
    to_device,
    to_host,
)
from jaxtrain.inference.forward import CutShortError, MustStop
from jaxtrain.inference.schedule import Request, Schedule, draw_seeds
from jaxtrain.models import generation
from jaxtrain.models.cache import Arrivals, Ring, Rings, ring_shapes
from jaxtrain.models.generation import Sampler, Texts
from jaxtrain.models.heads import LanguageModel

GREEDY = Sampler()
_AMPLE_ROWS_ON_CPU, _AMPLE_ROWS = 64, 128
"""On each device. More are no faster a token, and more of them idle at the end."""
_FEWER_ROWS_ON_CPU = 32, 16
_PACK_ON_CPU, _PACK = 256, 512
"""Tokens. In a longer pack, more of attention's work is between different prompts."""
_WORTH_A_SHAPE = 256
"""Prompts."""


class Shape(NamedTuple):
    rows: int
    capacity: int
    """Tokens in a row of the cache."""
    pack: int
    """Tokens of prompts that each device reads at once."""


class BaseGenerator:
    """What `Generator` and `Seq2SeqGenerator` share: a model, and the devices that it runs on."""

    def __init__(
        self, module: Callable[[Any], Any], weights: Any, compiler: Compiler, idle_bytes: int
    ) -> None:
        """`module` makes the model from weights like `weights`. `idle_bytes` is what else each
        device holds, such as the optimiser's state."""
        self._module, self._like, self._compiler = module, weights, compiler
        self._memory, self._devices = compiler.memory_limit - idle_bytes, compiler.mesh.shape[DATA]

    @cached_property
    def _outline(self) -> Any:
        """The model, for its sizes. Its weights are not to be read."""
        found: list[Any] = []
        jax.eval_shape(lambda weights: found.append(self._module(weights)), self._like)
        return found[0]

    def _rows_that_fit(
        self, most: int, programs: Callable[[int], Sequence[Program]], work: str, fixes: str
    ) -> int:
        """`programs` gives those for a number of rows. The texts are for when none fits."""
        return choose_evaluation_rows(
            rows=most,
            data_devices=self._devices,
            limit=self._memory,
            measure=lambda rows: max(peak_bytes(program.compiled) for program in programs(rows)),
            state_bytes=bytes_per_device(self._like),
            refusal=f"{work} needs more than the {format_size(max(self._memory, 0))} that each "
            f"device has for it. {fixes}, or use a device with more memory.",
        )[0]

    def _sharding(self, rank: int) -> NamedSharding:
        return (batch_sharding if rank else replicated)(self._compiler.mesh)

    def _abstract(self, tree: Any) -> Any:
        return abstract(tree, jax.tree.map(lambda array: self._sharding(array.ndim), tree))

    def _upload(self, tree: Any) -> Any:
        return jax.tree.map(lambda array: to_device(array, self._sharding(array.ndim)), tree)


class Generator(BaseGenerator):
    def __init__(
        self,
        module: Callable[[Any], LanguageModel],
        weights: Any,
        compiler: Compiler,
        end_ids: Collection[int],
        idle_bytes: int = 0,
    ) -> None:
        super().__init__(module, weights, compiler, idle_bytes)
        self._end_ids = tuple(sorted(end_ids))
        self._shapes: list[Shape] = []
        self._programs: dict[object, Program] = {}

    def __call__(
        self,
        weights: Any,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampler: Sampler = GREEDY,
        seed: int = 0,
        must_stop: MustStop = lambda: False,
    ) -> list[list[int]]:
        """The tokens that follow each prompt, up to but not including an end token, or until
        the model has no more positions."""
        requests = self._requests(prompts, max_new_tokens, sampler, seed)
        shaped = [(group, self._fitting(group, sampler)) for group in _groups(requests)]
        rounds = (
            (ended, None)
            for group, shape in shaped
            for ended in self._answer(weights, group, shape, sampler, must_stop)
        )
        for _ in with_progress(rounds, "Generating", len(requests)):
            pass
        return [request.answer for request in requests]

    def start_compiling(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampler: Sampler = GREEDY
    ) -> None:
        for group in _groups(self._requests(prompts, max_new_tokens, sampler)):
            self._both(self._likeliest(group), sampler)

    def programs(self, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[Program]:
        """Waits to learn how many rows fit."""
        found: list[Program] = []
        for group in _groups(self._requests(prompts, max_new_tokens)):
            found += self._both(shape := self._fitting(group, GREEDY), GREEDY)
            found += [self._writer(each, GREEDY) for each in self._narrower(shape, group)]
        for program in found:
            _ = program.compiled
        return found

    @property
    def positions(self) -> int:
        """The most tokens that the model takes, prompt and answer together."""
        return self._outline.backbone.stem.max_positions

    def room(self, prompt: Sequence[int]) -> int:
        """For the answer."""
        return self.positions - len(prompt)

    def check(self, prompt: Sequence[int], locate: Callable[[], str] = lambda: "prompt") -> None:
        if not 0 < len(prompt) < self.positions:
            raise UserError(
                f"{locate()}: the prompt has {len(prompt):,} tokens, and none is ever cut. Give "
                f"one of 1 to {self.positions - 1:,} tokens."
            )

    def _requests(
        self, prompts: Sequence[Sequence[int]], most: int, sampler: Sampler = GREEDY, seed: int = 0
    ) -> list[Request]:
        sampler.check()
        for prompt in prompts:
            self.check(prompt)
        seeded = zip(prompts, draw_seeds(prompts, sampler, seed), strict=True)
        return [Request(prompt, min(most, self.room(prompt)), own) for prompt, own in seeded]

    def _answer(
        self,
        weights: Any,
        group: list[Request],
        shape: Shape,
        sampler: Sampler,
        must_stop: MustStop,
    ) -> Iterator[int]:
        """Yields how many answers each round has ended."""
        (read, write), schedule = self._both(shape, sampler), Schedule(group, shape.rows)
        narrower = self._narrower(shape, group)
        rings = jax.tree.map(
            lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), self._rings(shape)
        )
        try:
            while not schedule.is_done:
                for packs in schedule.admit(self._devices, shape.pack):
                    if must_stop():
                        raise CutShortError
                    rings = jax.block_until_ready(read(weights, rings, *self._upload(packs)))
                if must_stop():
                    raise CutShortError
                while narrower and (kept := schedule.narrow(narrower[0].rows)):
                    shape, wide = narrower.pop(0), rings
                    rings = jax.tree.map(partial(_some_rows, kept), wide, self._rings(shape))
                    write = self._writer(shape, sampler)
                    free(wide)
                state = self._upload((schedule.texts(), schedule.now()))
                rings, written = write(weights, rings, *state)
                yield schedule.note(to_host(written))
        finally:
            free(rings)

    # Shapes

    def _likeliest(self, group: list[Request]) -> Shape:
        """Sizes are rounded up, so that similar calls share their programs."""
        each = -(-len(group) // self._devices)
        rows = min(power_of_two(each), _AMPLE_ROWS if self._compiler.chip else _AMPLE_ROWS_ON_CPU)
        places, lengths = max(r.places for r in group), [len(r.prompt) for r in group]
        # Every step reads the whole cache, which among many rows is worth keeping small.
        grain = power_of_two(places) // 16 if rows > 8 else power_of_two(places)
        grain = max(grain, 128 if self._compiler.chip else 32)
        pack = min(sum(lengths) // self._devices, _PACK if self._compiler.chip else _PACK_ON_CPU)
        pack = power_of_two(max(*lengths, pack, 32))
        shape = Shape(self._devices, -(-places // grain) * grain, pack)
        # Compiling is slow, so no size is tried whose cache leaves the program too little.
        spare = 0.8 * (self._memory - bytes_per_device(self._like))
        rows = max(min(rows, int(spare / bytes_per_device(self._rings(shape)))), 1)
        shape = shape._replace(rows=rows * self._devices)
        # Idle rows cost the CPU their full arithmetic, and an accelerator little.
        spare_rows = _AMPLE_ROWS if self._compiler.chip else 8
        for known in self._shapes:
            if all(map(ge, known, shape)) and known.rows <= spare_rows * shape.rows:
                return known
        self._shapes.append(shape)
        return shape

    def _fitting(self, group: list[Request], sampler: Sampler) -> Shape:
        shape = self._likeliest(group)
        rows = self._rows_that_fit(
            shape.rows,
            lambda rows: self._both(shape._replace(rows=rows), sampler),
            f"Generating a text of {max(r.places for r in group) + 1:,} tokens",
            "Lower generation.max_new_tokens, shorten the prompts",
        )
        return shape._replace(rows=rows)

    def _narrower(self, shape: Shape, group: list[Request]) -> list[Shape]:
        """For the last answers, since idle rows cost a CPU more than compiling these does."""
        both = bytes_per_device(self._like) + 2 * bytes_per_device(self._rings(shape))
        are_long = max(request.most for request in group) > 2 * generation.STEPS
        if self._compiler.chip or self._devices > 1 or both > self._memory or not are_long:
            return []
        return [shape._replace(rows=rows) for rows in _FEWER_ROWS_ON_CPU if 2 * rows <= shape.rows]

    def _rings(self, shape: Shape) -> list[Rings]:
        mesh = self._compiler.mesh
        rings = ring_shapes(self._outline.backbone.blocks.layers, shape.rows, shape.capacity)

        def sharding(ring: Any) -> NamedSharding:
            heads = None if ring.shape[-3] % mesh.shape[MODEL] else MODEL
            return NamedSharding(mesh, PartitionSpec(*[None] * (ring.ndim - 4), DATA, heads))

        return abstract(rings, jax.tree.map(sharding, rings))

    # Programs

    def _both(self, shape: Shape, sampler: Sampler) -> tuple[Program, Program]:
        write = self._writer(shape, sampler)  # It takes longer to compile, so it starts first.
        return self._reader(shape), write

    def _reader(self, shape: Shape) -> Program:
        def read(weights: Any, rings: list[Rings], prompts: Tokens, arrivals: Arrivals) -> Any:
            return generation.read(self._module(weights), rings, prompts, arrivals)

        if shape not in self._programs:
            rings, example = self._rings(shape), Schedule([Request([0], 1, 0)], shape.rows)
            packs = next(example.admit(self._devices, shape.pack))
            name = f"read prompts, {self._devices}x{shape.pack} into {shape.rows}x{shape.capacity}"
            self._programs[shape] = self._compile(read, name, shardings_of(rings), rings, *packs)
        return self._programs[shape]

    def _writer(self, shape: Shape, sampler: Sampler) -> Program:
        def write(weights: Any, rings: list[Rings], texts: Texts, clock: jax.Array) -> Any:
            model = self._module(weights)
            return generation.write(model, rings, texts, clock, self._end_ids, sampler)

        name = f"generate, {shape.rows}x{shape.capacity}"
        if (name, sampler) not in self._programs:
            rings, idle = self._rings(shape), Schedule([], shape.rows)
            outputs, state = (shardings_of(rings), self._sharding(0)), (idle.texts(), idle.now())
            self._programs[name, sampler] = self._compile(write, name, outputs, rings, *state)
        return self._programs[name, sampler]

    def _compile(self, function: Any, name: str, outputs: Any, rings: Any, *rest: Any) -> Program:
        arguments = self._like, rings, *self._abstract(rest)
        return self._compiler.compile(function, *arguments, outputs=outputs, donate=(1,), name=name)


def _groups(requests: list[Request]) -> list[list[Request]]:
    """A few long prompts must not make every row of the cache long."""
    ordered = sorted((r for r in requests if r.most > 0), key=lambda request: -request.places)
    groups: list[list[Request]] = []
    for index, request in enumerate(ordered):
        are_many = len(ordered) - index >= _WORTH_A_SHAPE
        if not groups or (are_many and 2 * request.places <= groups[-1][0].places):
            groups.append([])
        groups[-1].append(request)
    return groups


def _some_rows(rows: list[int], ring: Ring, like: jax.ShapeDtypeStruct) -> Ring:
    return jax.device_put(jnp.take(ring, jnp.array(rows), axis=-4), like.sharding)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
