"""What NVIDIA's driver says about the GPUs, whether or not JAX uses them."""

import os
from contextlib import suppress
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    name: str
    utilisation: int | None
    """Percent."""


def visible_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order. Empty without a driver."""
    import pynvml

    def read(handle: Any) -> Gpu:
        utilisation = None
        with suppress(pynvml.NVMLError):  # A partitioned GPU has no such reading.
            utilisation = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return Gpu(pynvml.nvmlDeviceGetName(handle), utilisation)

    gpus = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            every = ",".join(str(index) for index in range(pynvml.nvmlDeviceGetCount()))
            for name in os.environ.get("CUDA_VISIBLE_DEVICES", every).replace(" ", "").split(","):
                if name.isdecimal():
                    gpus.append(read(pynvml.nvmlDeviceGetHandleByIndex(int(name))))
                elif name.startswith(("GPU-", "MIG-")):
                    gpus.append(read(pynvml.nvmlDeviceGetHandleByUUID(name)))
                else:
                    break  # CUDA, too, ignores everything from an entry such as -1 on.
        finally:
            pynvml.nvmlShutdown()
    return gpus
