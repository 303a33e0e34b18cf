"""Seeded properties of how the CPU cuts a step into passes, and of how many shapes it takes."""

from itertools import combinations

import numpy as np
import pytest

from jaxtrain.data.cpu_shapes import TOKEN_COSTS, CpuShapes, Format1Shapes, _fullest_row
from jaxtrain.data.packing import Packer, PassCosts

COSTS = PassCosts(fixed=0.2, per_token=5e-3, per_pair=5e-6, per_position=0, looping=0, compiling=10)


def chooser(steps, total_steps, devices=1):
    every = np.concatenate(steps)
    packer = Packer(int(every.max()), float(every.mean()), devices, 8)
    return CpuShapes(packer, COSTS, steps, total_steps)


@pytest.mark.parametrize("shortest", [1, 40, 86])
@pytest.mark.parametrize("seed", range(20))
def test_a_row_is_as_full_as_any_choice_of_texts_makes_it(seed, shortest):
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, 90, 9)
    first, *rest = sizes = np.sort(lengths)[::-1].tolist()
    sums = {first + sum(some) for n in range(9) for some in combinations(rest, n)}
    for length in (150, int(random.integers(first, 500))):
        row = _fullest_row(sizes, range(9), length)
        assert row[0] == 0 and len(set(row)) == len(row)
        assert sum(sizes[text] for text in row) == max(total for total in sums if total <= length)


def test_filling_a_row_does_not_read_every_text_of_a_large_batch():
    read = []

    class Sizes(list):
        def __getitem__(self, text):
            read.append(text)
            return super().__getitem__(text)

    sizes = Sizes([*range(1100, 100, -1), *[30] * 3000, 7])
    assert _fullest_row(sizes, range(len(sizes)), 1167) == [0, 4000, 1001, 1000]
    assert len(read) < 100


@pytest.mark.parametrize("seed", range(12))
def test_every_text_has_a_place_of_its_own_in_passes_that_fit_the_plan(seed):
    random = np.random.default_rng(seed)
    size, devices = int(random.integers(8, 70)), int(random.choice([1, 1, 2, 4]))
    steps = list(1 + random.exponential(random.integers(2, 150), (8, size)).astype(int))
    shapes = chooser(steps, 10**6, devices)
    rows = devices * int(random.integers(1, 3))
    largest, *others = chosen = shapes.shapes(rows)
    assert all(shape.rows % devices == 0 for shape in chosen)
    if rows < shapes.rows_per_step:
        assert all(np.prod(shape) <= np.prod(largest) for shape in others)
    for lengths in steps:
        placement, passes = shapes.cut(lengths, chosen)
        grid = [np.zeros(shape.length, int) for shape in passes for _ in range(shape.rows)]
        for length, row, start, slot in zip(lengths, *placement, strict=True):
            grid[row][start : start + length] += 1
            assert slot < shapes.packer.slots(len(grid[row]))
        assert np.concatenate(grid).sum() == lengths.sum() and np.concatenate(grid).max() == 1
        assert len({*zip(placement.row, placement.slot, strict=True)}) == len(lengths)


@pytest.mark.parametrize("rows", [2, 100], ids=["in passes", "whole"])
def test_a_shape_is_added_only_if_it_saves_more_than_its_compilation(rows):
    steps = list(np.random.default_rng(0).integers(100, 450, (64, 8)))

    def seconds(total_steps):
        shapes = chooser(steps, total_steps)
        chosen = shapes.shapes(rows)
        passes = [shape for step in steps for shape in shapes.cut(step, chosen)[1]]
        return len(chosen), sum(COSTS.of(*shape) for shape in passes) / len(steps)

    (one, slow), (several, fast) = seconds(1), seconds(1000)
    assert one == 1 < several
    assert slow - fast < COSTS.compiling < (slow - fast) * 1000 / (several - 1)


def test_a_plan_of_the_first_release_keeps_its_shapes_and_so_its_dropout():
    steps = list(np.random.RandomState(0).randint(100, 450, (64, 8)))
    shapes = Format1Shapes(chooser(steps, 0).packer, TOKEN_COSTS, steps, 100)
    assert shapes.shapes(2) == [(2, 456), (1, 384), (2, 392), (2, 328)]
    assert shapes.shapes(100) == [(7, 504), (4, 640), (4, 544), (7, 456)]
    assert shapes.cut(steps[0], shapes.shapes(2))[0].row.tolist() == [4, 0, 5, 2, 1, 3, 0, 2]
