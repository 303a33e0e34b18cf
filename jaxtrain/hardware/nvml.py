"""What NVIDIA's driver says about the GPUs, whether or not JAX uses them."""

import functools
import logging
import os
from contextlib import closing, suppress
from typing import Any, NamedTuple

from jaxtrain.helper import Helper, HelperError

logger = logging.getLogger(__name__)

DRIVER_SECONDS = 15.0


class Gpu(NamedTuple):
    name: str
    utilisation: int | None
    """Percent."""


def visible_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order. Empty without a working driver."""
    try:
        with closing(Helper()) as helper:
            return ask_driver(helper)
    except HelperError as error:
        logger.warning("NVML cannot list the GPUs; nothing else is affected: %s.", error)
        return []


def ask_driver(helper: Helper) -> list[Gpu]:
    """The driver is slow to start, so repeated readings should share a helper."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [Gpu(*gpu) for gpu in helper.call(_read, allowed, seconds=DRIVER_SECONDS)]


@functools.cache
def _start() -> None:
    import pynvml

    pynvml.nvmlInit()


def _read(allowed: str | None) -> list[Gpu]:
    import pynvml

    def read(handle: Any) -> Gpu:
        utilisation = None
        with suppress(pynvml.NVMLError):  # A partitioned GPU has no such reading.
            utilisation = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return Gpu(pynvml.nvmlDeviceGetName(handle), utilisation)

    gpus = []
    with suppress(pynvml.NVMLError):
        _start()
        if allowed is None:
            allowed = ",".join(str(index) for index in range(pynvml.nvmlDeviceGetCount()))
        for name in allowed.replace(" ", "").split(","):
            if name.isdecimal():
                gpus.append(read(pynvml.nvmlDeviceGetHandleByIndex(int(name))))
            elif name.startswith(("GPU-", "MIG-")):
                gpus.append(read(pynvml.nvmlDeviceGetHandleByUUID(name)))
            else:
                break  # CUDA, too, ignores everything from an entry such as -1 on.
    return gpus
