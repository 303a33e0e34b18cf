"""Prepares and uploads batches on a thread, while the devices work on earlier ones."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")

DEPTH = 2
_END: Any = object()


def prefetched(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items in the same order, each made before it is asked for."""
    with ThreadPoolExecutor(1, "jaxtrain-prefetch") as thread:
        waiting = deque(thread.submit(next, items, _END) for _ in range(DEPTH))
        while (item := waiting.popleft().result()) is not _END:
            waiting.append(thread.submit(next, items, _END))
            yield item
