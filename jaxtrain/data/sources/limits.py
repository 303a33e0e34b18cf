"""Sizes that no real data set reaches, so that a wrong file is refused before memory fills."""

IMAGE_PIXELS = 150_000_000
SAMPLE_RATES = range(1_000, 1_000_001)
FIELD_CHARACTERS = 16_000_000
"""The longest cell or line."""
JSON_CHARACTERS = 256_000_000
"""The longest JSON record. A file that is one object, not a list, is one record."""
EXPANSION = 500
"""How many times its own size an archive may unpack to, once that passes `SMALL_ARCHIVE`."""
SMALL_ARCHIVE = 256_000_000
UNSIZED_ITEMS = 10_000_000
"""The most items of an iterable that has no length."""
REPEATS, REPEATS_ITEMS, REPEATS_BYTES = 5, 500_000, 500_000_000
"""Such an iterable is endless if, past either size, its examples have come that many times each."""

CHUNK_ROWS = 8192
CHUNK_BYTES = 4_000_000


def rows_per_chunk(rows: int, size: int) -> int:
    """For a table of that many rows and bytes."""
    return min(CHUNK_ROWS, 1 + CHUNK_BYTES * rows // max(size, 1))
