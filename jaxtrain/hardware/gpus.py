"""NVIDIA's cards, described as the GPU compiler needs them when the card is not there."""

from typing import NamedTuple

from jaxtrain.hardware.chips import CHIPS

KIB = 1024


class Card(NamedTuple):
    """From NVIDIA's data sheets, and the CUDA guide's table of compute capabilities."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    lanes: int
    """Float32 units in each multiprocessor. The next two are for each, too."""
    threads: int
    shared_kib: int
    l2_mib: int
    gigabytes_per_second: int
    gigahertz: float


# Keys are those of `CHIPS`.
CARDS = {
    "T4": Card("Tesla T4", (7, 5), 40, 64, 1024, 64, 4, 320, 1.59),
    "L4": Card("NVIDIA L4", (8, 9), 58, 128, 1536, 100, 48, 300, 2.04),
    "A100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 164, 40, 1555, 1.41),
    "H100 HBM3": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 228, 50, 3350, 1.98),
}


def target_config(kind: str) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    card = CARDS[kind]
    major, minor = card.capability
    reserved_kib = 1 if major >= 8 else 0  # CUDA keeps this much of each block's shared memory.
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {card.multiprocessors}
          fpus_per_core: {card.lanes}
          clock_rate_ghz: {card.gigahertz}
          device_memory_size: {CHIPS[kind].memory}
          memory_bandwidth: {card.gigabytes_per_second * 10**9}
          l2_cache_size: {card.l2_mib * KIB * KIB}
          shared_memory_per_core: {card.shared_kib * KIB}
          shared_memory_per_block: {48 * KIB}
          shared_memory_per_block_optin: {(card.shared_kib - reserved_kib) * KIB}
          registers_per_core_limit: {64 * KIB}
          registers_per_block_limit: {64 * KIB}
          threads_per_core_limit: {card.threads}
          threads_per_block_limit: 1024
          threads_per_warp: 32
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
    """
