"""Published specifications of each accelerator."""

import re
from typing import NamedTuple

GIB = 2**30


class Chip(NamedTuple):
    memory: int
    """Bytes per device that a program can address."""
    peak_flops: float
    """Dense 16-bit operations per second, per device."""
    bandwidth: float
    """Bytes a second, to and from its memory."""
    clock: float = 0.0
    """Cycles a second, for the TPUs that can be planned for."""


# Keys are words of `device_kind`. The first row whose words are all there wins.
CHIPS = {
    "TPU v2": Chip(8 * GIB, 23e12, 350e9),
    "TPU v3": Chip(16 * GIB, 61.5e12, 450e9),
    "TPU v4": Chip(32 * GIB, 275e12, 1200e9),
    "TPU v5 lite": Chip(int(15.75 * GIB), 197e12, 819e9, 1.5e9),
    "TPU v5e": Chip(int(15.75 * GIB), 197e12, 819e9, 1.5e9),
    "TPU v5": Chip(95 * GIB, 459e12, 2765e9),
    "TPU v5p": Chip(95 * GIB, 459e12, 2765e9),
    "TPU v6 lite": Chip(int(31.25 * GIB), 918e12, 1640e9, 1.75e9),
    "TPU v6e": Chip(int(31.25 * GIB), 918e12, 1640e9, 1.75e9),
    "T4": Chip(15 * 10**9, 65e12, 320e9),
    "V100": Chip(16 * 10**9, 125e12, 900e9),
    "L4": Chip(23 * 10**9, 121e12, 300e9),
    "A100 80GB": Chip(80 * 10**9, 312e12, 1935e9),
    "A100": Chip(40 * 10**9, 312e12, 1555e9),
    "H100 HBM3": Chip(80 * 10**9, 989e12, 3350e9),
}


def find_chip(kind: str) -> Chip | None:
    words = set(re.split(r"[ -]", kind))
    return next((chip for name, chip in CHIPS.items() if words.issuperset(name.split())), None)


def peak_flops(kind: str) -> float | None:
    """Dense 16-bit operations per second of one device, if its `device_kind` is known."""
    chip = find_chip(kind)
    return chip.peak_flops if chip else None
