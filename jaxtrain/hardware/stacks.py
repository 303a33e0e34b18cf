"""The weights of like blocks, held on the devices as one array with a leading axis of layers.

A stack is what `lax.scan` walks, and it makes a program's arguments few. Its path names its
layers: `blocks/layers/[0:5]/mlp/up/kernel`. Files never hold one; they keep a path for each layer.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax

_STACKED = re.compile(r"(.*)/\[(\d+):(\d+)\]/")


class Stack(NamedTuple):
    folder: str
    """The path of the list that holds the blocks."""
    layers: range

    @property
    def prefix(self) -> str:
        return f"{self.folder}/[{self.layers.start}:{self.layers.stop}]/"


def stack_of(path: str) -> Stack | None:
    found = _STACKED.match(path)
    return Stack(found[1], range(int(found[2]), int(found[3]))) if found else None


def stack_at(path: jax.tree_util.KeyPath) -> Stack | None:
    """For a leaf of any tree that holds dicts of weights, such as an optimiser's state."""
    return stack_of(jax.tree_util.keystr(path[-1:], simple=True))


def layer_paths(path: str) -> list[str]:
    """The paths that a stack stands for. Any other path stands for itself."""
    if (stack := stack_of(path)) is None:
        return [path]
    return [path.replace(stack.prefix, f"{stack.folder}/{layer}/") for layer in stack.layers]


def like_layers(folder: str, layers: range, describe: Callable[[str], Any]) -> list[Stack]:
    """Each run of two or more blocks whose prefixes `describe` gives the same answer for."""
    runs = [list(run) for _, run in groupby(layers, lambda i: describe(f"{folder}/{i}/"))]
    return [Stack(folder, range(run[0], run[-1] + 1)) for run in runs if len(run) > 1]


def stacked(
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    stacks: Sequence[Stack],
    wanted: Callable[[str], bool] = lambda path: True,
) -> dict[str, jax.ShapeDtypeStruct]:
    result = dict(shapes)
    for stack in stacks:
        first = f"{stack.folder}/{stack.layers.start}/"
        for path in [path for path in shapes if path.startswith(first) and wanted(path)]:
            name = path.replace(first, stack.prefix)
            like, *_ = [result.pop(each) for each in layer_paths(name)]
            result[name] = jax.ShapeDtypeStruct((len(stack.layers), *like.shape), like.dtype)
    return result
