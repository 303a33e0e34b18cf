"""Durations and sizes as people write them."""

import re

_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_SECONDS |= {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_SECONDS |= {f"{unit}s": n for unit, n in _SECONDS.items() if unit != "m"}  # `ms` is no plural.
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_QUANTITY = r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


def parse_duration(text: str) -> float:
    """Seconds in `30s`, `5min` or `1h30m`."""
    parts = re.findall(_QUANTITY, text.lower())
    if re.fullmatch(f"(?:{_QUANTITY})+", text.lower()) and all(u in _SECONDS for _, u in parts):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
        if seconds > 0:
            return seconds
    raise ValueError("write a duration with its unit, such as 30s, 5min or 11h")


def parse_size(text: str) -> int:
    """Bytes in `2GB` (decimal) or `2GiB` (binary)."""
    match = re.fullmatch(_QUANTITY, text.lower())
    if match and match[2] in _BYTES and float(match[1]) > 0:
        return int(float(match[1]) * _BYTES[match[2]])
    raise ValueError("write a size with its unit, such as 500MB, 2GB or 2GiB")


def format_size(size: float) -> str:
    for unit in ("TB", "GB", "MB", "kB"):
        if size >= _BYTES[unit.lower()]:
            return f"{size / _BYTES[unit.lower()]:.1f} {unit}"
    return f"{size:.0f} B"
