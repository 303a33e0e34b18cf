"""Rough times for steps and for compiling them, by which shapes and loops are chosen.

The constants are fitted to the TPU compiler's figures for DistilBERT and SmolLM2 on a v5e, and to
both on the CPU. A factor of two in one moves only the length of run at which a choice changes.
"""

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
    params, layers = model.params, model.layers
    products = sum(  # The multiplications that one token takes, forward and backward.
        like.size * (2 + (path in model.trainable))
        for path, like in params.items()
        if like.ndim == 2 and not path.endswith("embedding")
    )
    attended = sum(like.shape[1] for path, like in params.items() if path.endswith("query/kernel"))
    recurrent = sum(path.endswith("/recurrent") for path in params)
    if chip := compiler.chip:
        slower, peak = 1 + _SLOWER_IN_A_LOOP * scan, _peak_flops(chip, compiler.precision)
        return PassCosts(
            fixed=(layers + 1) * _SECONDS_PER_LAYER + 2 * products / chip.bandwidth,
            per_token=slower * 2 * products / (peak * _SHARE_OF_PEAK),
            per_pair=slower * 12 * attended / (peak * _SHARE_OF_PEAK_IN_ATTENTION),
            per_position=recurrent * _SECONDS_PER_RECURRENT_STEP,
            looping=8 * total_bytes(model.trainable) / chip.bandwidth,
            compiling=_COMPILING_SECONDS + _COMPILING_SECONDS_PER_LAYER * (1 if scan else layers),
        )
    # In CPU seconds, as more cores speed up both the steps and the compiler.
    slower, compiled_layers = 1 + _CPU_SLOWER_IN_A_LOOP * scan, 3 if scan else layers
    return PassCosts(
        fixed=total_bytes(params) / _CORE_BYTES_PER_SECOND,
        per_token=slower * 2 * products / _CORE_FLOPS,
        per_pair=slower * 12 * attended / _CORE_FLOPS_IN_ATTENTION,
        per_position=recurrent * _CPU_SECONDS_PER_RECURRENT_STEP,
        looping=0,
        compiling=_CPU_COMPILING_SECONDS + _CPU_COMPILING_SECONDS_PER_LAYER * compiled_layers,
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
    costs, steps = pass_costs(job.model, compiler, scan), job.calendar.total
    devices = compiler.mesh.shape[DATA]
    tokens = job.order.seen_before(steps) * job.model.tokens_each(job.data.train) / devices
    each_step = costs.fixed + update_seconds(job, compiler.chip, devices)
    lost = _SLOWER_IN_SMALL_TILES * (steps * each_step + tokens * costs.per_token)
    return lost < _COMPILING_SAVED_BY_SMALL_TILES * costs.compiling


def update_seconds(job: Job, chip: Chip, sharers: int) -> float:
    """The optimiser's part of a step, if this many devices split the state."""
    traffic = _OPTIMISER_TRAFFIC.get(job.config.optimizer.name, 8)
    return traffic * total_bytes(job.model.trainable) / sharers / chip.bandwidth


def gradient_seconds(model: Model, chip: Chip, precision: str, flops: float) -> float:
    """The rest of a step, with this much arithmetic on each device."""
    arithmetic = flops / (_peak_flops(chip, precision) * _SHARE_OF_PEAK)
    return (model.layers + 1) * _SECONDS_PER_LAYER + arithmetic


def _peak_flops(chip: Chip, precision: str) -> float:
    return chip.peak_flops / (_FLOAT32_SLOWDOWN if precision == "float32" else 1)
