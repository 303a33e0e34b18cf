"""Rough times for steps and for compiling them, by which shapes and loops are chosen.

The constants are fitted to the TPU compiler's figures for DistilBERT and SmolLM2 on a v5e, and to
both on the CPU. A factor of two in one moves only the length of run at which a choice changes.
"""

from dataclasses import dataclass

from jaxtrain.compiler import Compiler, total_bytes
from jaxtrain.data.packing import PassCosts
from jaxtrain.hardware.chips import Chip
from jaxtrain.hardware.sharding import DATA
from jaxtrain.loading.model import DEEP, Model
from jaxtrain.training.job import Job

_SHARE_OF_PEAK, _SHARE_OF_PEAK_IN_ATTENTION = 0.45, 0.3
_SECONDS_PER_LAYER = 100e-6
"""What a layer's hundred or so operations cost at any size."""
_SECONDS_PER_RECURRENT_STEP = 10e-6
_COMPILING_SECONDS, _COMPILING_SECONDS_PER_LAYER = 30.0, 3.0
_SLOWER_IN_A_LOOP = 0.8
_SLOWER_IN_SMALL_TILES, _COMPILING_SAVED_BY_SMALL_TILES = 0.2, 0.65
_FLOAT32_SLOWDOWN = 6
_OPTIMISER_TRAFFIC = {"sgd": 4, "adafactor": 4, "lion": 6}
"""Times that an update reads or writes an array the size of the weights. For Adam, 8."""
_CORE_FLOPS, _CORE_FLOPS_IN_ATTENTION, _CORE_BYTES_PER_SECOND = 90e9, 40e9, 2e9
_CPU_SLOWER_IN_A_LOOP, _CPU_SECONDS_PER_RECURRENT_STEP = 0.15, 100e-6
_CPU_COMPILING_SECONDS, _CPU_COMPILING_SECONDS_PER_LAYER = 4.0, 1.5


def pass_costs(model: Model, compiler: Compiler, scan: bool) -> PassCosts:
    if compiler.chip:
        return Costs(model, compiler.chip, compiler.precision).of_a_pass(scan)
    # In CPU seconds, as more cores speed up both the steps and the compiler.
    slower = 1 + _CPU_SLOWER_IN_A_LOOP * scan
    return PassCosts(
        fixed=total_bytes(model.params) / _CORE_BYTES_PER_SECOND,
        per_token=slower * 2 * _products(model) / _CORE_FLOPS,
        per_pair=slower * 12 * _attended(model) / _CORE_FLOPS_IN_ATTENTION,
        per_position=_recurrent(model) * _CPU_SECONDS_PER_RECURRENT_STEP,
        looping=0,
        compiling=_CPU_COMPILING_SECONDS
        + _CPU_COMPILING_SECONDS_PER_LAYER * (3 if scan else model.layers),
    )


def scan_saves_time(job: Job, compiler: Compiler) -> bool:
    model = job.model
    if model.layers < DEEP or job.record.caches_features:  # Then no gradient passes through it.
        return model.layers >= DEEP
    tokens = job.order.seen_before(job.calendar.total) * model.tokens_each(job.data.train)
    tokens /= compiler.mesh.shape[DATA] if compiler.chip else 1
    looped, unrolled = (pass_costs(model, compiler, scan) for scan in (True, False))
    return tokens * (looped.per_token - unrolled.per_token) < unrolled.compiling - looped.compiling


def small_tiles_save_time(job: Job, compiler: Compiler, scan: bool) -> bool:
    if compiler.chip is None or compiler.platform != "tpu" or not job.model.layers:
        return False
    costs, steps = Costs(job.model, compiler.chip, compiler.precision), job.calendar.total
    prices, devices = costs.of_a_pass(scan), compiler.mesh.shape[DATA]
    tokens = job.order.seen_before(steps) * job.model.tokens_each(job.data.train) / devices
    each_step = prices.fixed + costs.update_seconds(job.config.optimizer.name, devices)
    lost = _SLOWER_IN_SMALL_TILES * (steps * each_step + tokens * prices.per_token)
    return lost < _COMPILING_SAVED_BY_SMALL_TILES * prices.compiling


def _products(model: Model) -> int:
    """The multiplications that one token takes, forward and backward."""
    return sum(
        like.size * (2 + (path in model.trainable))
        for path, like in model.params.items()
        if like.ndim == 2 and not path.endswith("embedding")
    )


def _attended(model: Model) -> int:
    """The channels of every attention layer."""
    return sum(like.shape[1] for p, like in model.params.items() if p.endswith("query/kernel"))


def _recurrent(model: Model) -> int:
    return sum(path.endswith("/recurrent") for path in model.params)


@dataclass(frozen=True)
class Costs:
    model: Model
    chip: Chip
    precision: str

    def of_a_pass(self, scan: bool) -> PassCosts:
        trains = self.model.trainable
        layers, slower = self.model.layers, 1 + _SLOWER_IN_A_LOOP * scan
        products, attended = _products(self.model), _attended(self.model)
        return PassCosts(
            fixed=(layers + 1) * _SECONDS_PER_LAYER + 2 * products / self.chip.bandwidth,
            per_token=slower * 2 * products / (self._peak * _SHARE_OF_PEAK),
            per_pair=slower * 12 * attended / (self._peak * _SHARE_OF_PEAK_IN_ATTENTION),
            per_position=_recurrent(self.model) * _SECONDS_PER_RECURRENT_STEP,
            looping=8 * total_bytes(trains) / self.chip.bandwidth,
            compiling=_COMPILING_SECONDS + _COMPILING_SECONDS_PER_LAYER * (1 if scan else layers),
        )

    def update_seconds(self, optimizer: str, sharers: int) -> float:
        moved = _OPTIMISER_TRAFFIC.get(optimizer, 8) * total_bytes(self.model.trainable) / sharers
        return moved / self.chip.bandwidth

    def optimiser_share(self, optimizer: str, flops: float, sharers: int) -> float:
        """Of a step with this much arithmetic on each device, if `sharers` split the state."""
        update = self.update_seconds(optimizer, sharers)
        rest = (self.model.layers + 1) * _SECONDS_PER_LAYER
        return update / (update + rest + flops / (self._peak * _SHARE_OF_PEAK))

    @property
    def _peak(self) -> float:
        return self.chip.peak_flops / (_FLOAT32_SLOWDOWN if self.precision == "float32" else 1)
