"""How busy the accelerators are. Their libraries can crash or hang, so a helper asks them."""

import logging
import statistics
from collections.abc import Sequence

from jaxtrain.hardware import nvml
from jaxtrain.helper import Helper, HelperError

log = logging.getLogger(__name__)

MOST_ERRORS_IN_A_ROW = 10
"""libtpu has no reading until the chips have worked for a while."""
_LIBRARIES = {"gpu": "NVML", "tpu": "libtpu.sdk"}


class Utilisation:
    def __init__(self, platform: str, indices: Sequence[int]) -> None:
        """`indices` are the devices' places among this host's."""
        self._platform, self._indices = platform, indices
        self._helper = Helper()
        self._is_wanted = platform in _LIBRARIES
        self._errors = 0

    def read(self) -> float | None:
        """The devices' mean, from 0 to 1."""
        if not self._is_wanted:
            return None
        try:
            known = [percent for percent in self._percents() if percent is not None]
        except HelperError as error:
            self._errors += 1
            if self._is_wanted and (error.is_lasting or self._errors >= MOST_ERRORS_IN_A_ROW):
                message = "%s utilisation is not logged; the run is not affected. %s failed: %s."
                log.warning(message, self._platform.upper(), _LIBRARIES[self._platform], error)
                self.close()
            return None
        self._errors = 0
        return statistics.fmean(known) / 100 if known else None

    def close(self) -> None:
        self._is_wanted = False
        self._helper.close()

    def _percents(self) -> Sequence[float | None]:
        if self._platform == "tpu":
            return self._helper.call(_duty_cycles, seconds=nvml.DRIVER_SECONDS)
        gpus = nvml.ask_driver(self._helper)
        return [gpus[index].utilisation for index in self._indices if index < len(gpus)]


def _duty_cycles() -> list[float]:
    """This works outside the process that holds the TPU, as it does for `tpu-info`."""
    from libtpu.sdk import tpumonitoring

    return [float(text) for text in tpumonitoring.get_metric("duty_cycle_pct").data()]
