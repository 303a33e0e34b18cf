"""Makes the C library reuse memory between steps, when the CPU is the device.

XLA's CPU back end allocates a step's temporaries afresh at each call. glibc maps blocks that large
from the kernel and unmaps them after, so every page is faulted in and zeroed again at every step.
"""

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # mallopt's names for its settings
_DEFAULT_MMAP_MAX, _DEFAULT_TRIM_THRESHOLD = 65536, 128 * 1024
_HUGE_PAGES = 14  # madvise's MADV_HUGEPAGE
_MOST_CORES_ON_ONE_HEAP = 8
_MOST_IDLE_BYTES = 2**30


def _applies() -> bool:
    has_accelerator = find_spec("jax_plugins") or find_spec("libtpu")
    only_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    is_small = (os.cpu_count() or 1) <= _MOST_CORES_ON_ONE_HEAP
    return platform.libc_ver()[0] == "glibc" and only_cpu and is_small


def share_one_heap() -> None:
    """Call before JAX starts its threads. A thread's own heap cannot hold more than 64 MB."""
    if _applies():
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Freed memory stays in the heap until the block ends."""
    if not _applies():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    done = threading.Event()
    threading.Thread(target=_tend_heap, args=(libc, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        libc.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        libc.malloc_trim(0)


def _tend_heap(libc: ctypes.CDLL, done: threading.Event) -> None:
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_void_p, [ctypes.c_ssize_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    process, start = psutil.Process(), libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
    settled = process.memory_info().rss
    while not done.wait(0.1):
        # Huge pages take far fewer faults and address lookups. Most kernels want to be asked.
        libc.madvise(start, max(libc.sbrk(0) - start, 0), _HUGE_PAGES)
        # An aligned block does not always fit the hole that the last one left, so holes pile up.
        if process.memory_info().rss > settled + _MOST_IDLE_BYTES:
            libc.malloc_trim(0)
            settled = process.memory_info().rss
