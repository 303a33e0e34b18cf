"""How long a compiled program takes on a TPU, by the compiler's own figures.

`cost_analysis()` is not usable: it counts a loop's body once, and its total of seconds is negative
for real models. So this adds up the cycles that the program's text gives for each operation. The
text has none for copies that overlap other work, for traffic between devices, or for Splash, which
is counted by formula.
"""

import re
from collections import Counter
from collections.abc import Callable

from jaxtrain.hardware.chips import Chip

Trips = Callable[[str], float]
"""From the name of a loop whose length is a run-time value, to its mean length."""

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*?\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r"^  (?=ROOT |%)", re.MULTILINE)
_SPLASH = re.compile(
    r"operand_layout_constraints=.*?f\d+\[(?:\d+,){2,}(\d+)\].*"
    r'product_flops_(\d+)_(fused|split)[^"]*splash_mha_(fwd|dq|dkv).*custom_call_config',
    re.DOTALL,
)
_MATRIX_UNIT = 128


def seconds_by_operation(text: str, chip: Chip, trips: Trips) -> Counter[str]:
    """One call's seconds, by the names that JAX gave the operations. `text` is `as_text()`."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}
    seconds: Counter[str] = Counter()

    def walk(computation: str, times: float) -> None:
        for operation in _OPERATION.split(bodies[computation]):
            name = "".join(re.findall(r'op_name="([^"]*)"', operation)[:1])
            if loop := re.search(r" while\(.*condition=%([\w.-]+), body=%([\w.-]+)", operation):
                length = _fixed_length(bodies[loop[1]])
                walk(loop[2], times * (trips(name) if length is None else length))
            elif choice := re.search(r"branch_computations=\{(.*?)\}", operation):
                branches = re.findall(r"%([\w.-]+)", choice[1])
                for branch in branches:  # Which one runs is not known, so each gets an even share.
                    walk(branch, times / len(branches))
            elif cycles := re.search(r'"estimated_cycles":"(\d+)"', operation):
                seconds[name] += times * int(cycles[1]) / chip.clock  # type: ignore[assignment]
            elif "tpu_custom_call" in operation:
                seconds[name] += times * _splash_flops(operation) / chip.peak_flops  # type: ignore[assignment]

    for name in (name for is_entry, name, _ in found if is_entry):
        walk(name, 1)
    return seconds


def _fixed_length(condition: str) -> int | None:
    limit = re.search(r"s32\[\]\S* constant\((\d+)\)", condition)
    return int(limit[1]) if limit else None


def _splash_flops(operation: str) -> float:
    """A narrow head takes as long as one that fills the matrix unit."""
    if (call := _SPLASH.search(operation)) is None:
        return 0
    width, flops, backward, kernel = call.groups()
    products = {"fwd": 2, "dq": 3, "dkv": 5 if backward == "fused" else 4}[kernel]
    return products * int(flops) * max(_MATRIX_UNIT / int(width), 1)
