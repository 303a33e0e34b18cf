import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.config.schema import HardwareConfig
from jaxtrain.errors import UserError
from jaxtrain.hardware import planner
from jaxtrain.hardware.planner import Strategy


class Step:
    """A step whose memory is its state, an accumulator if it is split, and so much a row."""

    def __init__(self, state=800, per_row=100, rows=64, devices=8):
        self.state, self.per_row, self.rows, self.devices = state, per_row, rows, devices
        self.compiled = []

    def memory(self, strategy):
        state = self.state * (1.5 if strategy.microbatch_size < self.rows else 1.25)
        activations = self.per_row * strategy.microbatch_size / self.devices
        split = self.devices if strategy.sharding == "fsdp" else 1
        return int(state / split + activations / (4 if strategy.remat else 1))

    def measure(self, strategy):
        self.compiled.append(strategy)
        return self.memory(strategy)

    def plan(self, limit, has_batch_norm=False, can_remat=True, **settings):
        return planner.choose_strategy(
            HardwareConfig(**settings),
            rows=self.rows,
            data_devices=self.devices,
            limit=limit,
            measure=self.measure,
            can_remat=can_remat,
            has_batch_norm=has_batch_norm,
            state_bytes=self.state,
        )


@pytest.mark.parametrize(
    ("step", "limit", "strategy", "compilations"),
    [
        (Step(), 2000, Strategy("data", 64, False), 1),
        (Step(), 1500, Strategy("fsdp", 64, False), 2),
        (Step(state=8000), 3000, Strategy("fsdp", 64, False), 1),
        (Step(state=80), 400, Strategy("data", 16, False), 2),
        (Step(devices=1), 3000, Strategy("data", 16, False), 2),
        (Step(devices=1), 1260, Strategy("data", 2, True), 7),
    ],
)
def test_the_fastest_that_fits_in_few_compilations(step, limit, strategy, compilations):
    assert step.plan(limit) == (strategy, step.memory(strategy))
    assert len(step.compiled) <= compilations


def test_a_plan_is_found_whenever_one_exists():
    random = np.random.default_rng(0)
    for _ in range(1000):
        state, per_row, limit = (int(10 ** random.uniform(2, 5)) for _ in range(3))
        step = Step(state, per_row, int(random.integers(1, 300)), int(random.choice([1, 2, 8])))
        sizes = planner.microbatch_sizes(step.rows, step.devices)
        if min(step.memory(Strategy("fsdp", size, True)) for size in sizes) > limit:
            with pytest.raises(UserError, match="What would help"):
                step.plan(limit)
        else:
            strategy, peak = step.plan(limit)
            assert peak == step.memory(strategy) <= limit
            assert strategy.microbatch_size % step.devices == 0
            larger = [size for size in sizes if size > strategy.microbatch_size]
            assert all(step.memory(strategy._replace(microbatch_size=n)) > limit for n in larger)
        assert len(step.compiled) == len(set(step.compiled)) <= 12


@pytest.mark.parametrize(
    ("rows", "devices", "sizes"),
    [(32, 1, [32, 16, 8, 4, 2, 1]), (12, 8, [16, 8]), (3, 8, [8]), (7, 1, [7, 4, 3, 2, 1])],
)
def test_microbatches_divide_the_step_where_they_can(rows, devices, sizes):
    assert planner.microbatch_sizes(rows, devices) == sizes


def test_explicit_settings_are_honoured():
    settings = {"sharding": "fsdp", "microbatch_size": 12, "remat": True}
    assert Step().plan(10**6, **settings)[0] == Strategy("fsdp", 16, True)
    assert Step().plan(10**6, microbatch_size=1000)[0] == Strategy("data", 64, False)
    with pytest.raises(UserError, match=r"needs 1.3 kB.*has 900 B(?s:.*)hardware.sharding and"):
        Step().plan(900, sharding="data", remat=False)


def test_remat_without_blocks_is_reported(caplog):
    assert not Step().plan(10**6, can_remat=False, remat=True)[0].remat
    assert "no blocks" in caplog.text


def test_batch_norm_is_split_last_and_with_a_warning(caplog):
    assert Step(devices=1).plan(3000, has_batch_norm=True)[0] == Strategy("data", 64, True)
    assert not caplog.messages
    assert Step(devices=1).plan(2100, has_batch_norm=True)[0] == Strategy("data", 32, True)
    assert "BatchNorm will see 32 rows" in caplog.text


def test_a_state_that_cannot_fit_is_refused_without_compiling():
    step = Step(state=80_000)
    with pytest.raises(UserError, match=r"alone need 10\.0 kB"):
        step.plan(5000)
    assert not step.compiled


def test_the_compilers_refusal_becomes_a_figure_and_other_errors_pass():
    def evaluation_rows(error):
        def measure(rows):
            raise error

        return planner.choose_evaluation_rows(rows=8, data_devices=1, limit=10**9, measure=measure)

    refusal = (
        "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.00G of 15.75G hbm."
    )
    with pytest.raises(UserError, match=r"needs 21\.5 GB"):
        evaluation_rows(jax.errors.JaxRuntimeError(refusal))
    refusal = "RESOURCE_EXHAUSTED: Allocation (size=30000000000) would exceed memory (size=17)"
    with pytest.raises(UserError, match=r"needs 30(\.0)? GB"):
        evaluation_rows(jax.errors.JaxRuntimeError(refusal))
    # A GPU gives no total, and a convolution's window is not one.
    tuning = "cudnn convolution: window={size=3x3 pad=1_1x1_1} RESOURCE_EXHAUSTED: Out of memory"
    with pytest.raises(UserError, match=r"needs 2(\.0)? GB"):
        evaluation_rows(jax.errors.JaxRuntimeError(tuning))
    with pytest.raises(TypeError):
        evaluation_rows(TypeError("a bug"))


@pytest.mark.core
def test_evaluation_rows_from_real_compilations():
    def measure(rows):
        function = jax.jit(lambda x: jnp.tanh(x @ x.swapaxes(1, 2)) @ x)
        return planner.peak_bytes(function.lower(np.ones((rows, 128, 2), np.float32)).compile())

    whole = measure(16)
    assert whole > 16 * 128 * 128 * 4  # Nearly all of it is temporary.
    rows, peak = planner.choose_evaluation_rows(
        rows=16, data_devices=2, limit=whole // 3, measure=measure
    )
    assert rows == 4 and peak <= whole // 3


@pytest.mark.core
def test_donated_memory_counts_once():
    x = np.ones(1000, np.float32)
    peaks = [
        planner.peak_bytes(jax.jit(jnp.sin, donate_argnums=donated).lower(x).compile())
        for donated in ((), (0,))
    ]
    assert peaks == [8000, 4000]


def test_advice_names_only_what_is_left_to_try():
    advice = planner.out_of_memory_advice(Strategy("fsdp", 16, False))
    assert "microbatch_size: 8" in advice and "remat: true" in advice
    assert "sharding: fsdp" not in advice


def test_a_callers_refusal_is_only_for_rows_that_do_not_fit():
    def choose(measure):
        return planner.choose_evaluation_rows(
            rows=8, data_devices=1, limit=100, measure=measure, refusal="Ask for fewer beams."
        )

    def mistaken(rows):
        raise UserError("Something else.")

    assert choose(lambda rows: 50 * rows) == (2, 100)
    with pytest.raises(UserError, match="fewer beams"):
        choose(lambda rows: 101 * rows)
    with pytest.raises(UserError, match="Something else"):
        choose(mistaken)
