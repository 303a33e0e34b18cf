"""Makes the C library reuse memory between steps, when the CPU is the device.

XLA's CPU back end allocates a step's temporaries afresh at each call. glibc maps blocks that large
from the kernel and unmaps them after, so every page is faulted in and zeroed again at every step.
"""

import ctypes
import mmap
import os
import platform
import threading
import time
from importlib.util import find_spec

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # mallopt's names for its settings
_HUGE_PAGES = 14  # madvise's MADV_HUGEPAGE
_MOST_CORES_ON_ONE_HEAP = 8
_MOST_IDLE_BYTES = 2**30


def _applies() -> bool:
    has_accelerator = find_spec("jax_plugins") or find_spec("libtpu")
    only_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    is_small = (os.cpu_count() or 1) <= _MOST_CORES_ON_ONE_HEAP
    return platform.libc_ver()[0] == "glibc" and only_cpu and is_small


def keep_freed_memory() -> None:
    """Lasts as long as the process, so it is only for one that runs only jaxtrain.

    Call it before JAX starts its threads: a thread's own heap cannot hold more than 64 MB.
    """
    if not _applies():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_ARENA_MAX, 1)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    threading.Thread(target=_tend_heap, args=(libc,), daemon=True).start()


def _tend_heap(libc: ctypes.CDLL) -> None:
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_void_p, [ctypes.c_ssize_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    process, start = psutil.Process(), libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
    settled = process.memory_info().rss
    while True:
        time.sleep(0.1)
        # Huge pages take far fewer faults and address lookups. Most kernels make them opt-in.
        libc.madvise(start, max(libc.sbrk(0) - start, 0), _HUGE_PAGES)
        # An aligned block does not always fit the hole that the last one left, so holes pile up.
        if process.memory_info().rss > settled + _MOST_IDLE_BYTES:
            libc.malloc_trim(0)
            settled = process.memory_info().rss
