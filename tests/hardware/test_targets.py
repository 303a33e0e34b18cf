import importlib.util
import re

import jax
import jax.numpy as jnp
import pytest

from jaxtrain.errors import UserError
from jaxtrain.hardware import planner, sharding, targets
from jaxtrain.hardware.attention import attention, using_kernel
from jaxtrain.hardware.chips import CHIPS
from jaxtrain.hardware.estimate import seconds_by_operation
from tests.hardware import children


def test_an_unknown_target_is_named_with_its_nearest_match():
    assert targets.find_target("T4").precision == "float16"
    with pytest.raises(UserError, match="v5e-8"):
        targets.find_target("v5e8")


def test_the_estimate_counts_work_inside_a_switch():
    branches = [lambda x: jnp.sin(x) @ x, lambda x: jnp.cos(x) @ x]
    switch = jax.jit(lambda index, x: jax.lax.switch(index, branches, x))
    text = switch.lower(0, jnp.ones((8, 8))).compile().as_text()
    # A TPU's text has these figures. Here each branch's last operation gets one.
    names = re.search(r"branch_computations=\{%(\S+), %(\S+)\}", text).groups()
    for name, cycles in zip(names, (100, 300), strict=True):
        root = rf"(?s)(\n%{re.escape(name)} .*?ROOT [^\n]*)"
        text = re.sub(root, rf'\1 "estimated_cycles":"{cycles}"', text, count=1)
    chip = CHIPS["TPU v5 lite"]
    seconds = sum(seconds_by_operation(text, chip, lambda loop: 1).values())
    assert seconds * chip.clock == pytest.approx(200)


def compile_attention(name, kernel, rows, length, tensor_parallel=1, window=None):
    target = targets.find_target(name)
    mesh = sharding.make_mesh(targets.tpu_devices(target), tensor_parallel)

    def array(*shape, dtype=jnp.bfloat16):
        where = sharding.batch_sharding(mesh)
        return jax.ShapeDtypeStruct((rows, length, *shape), dtype, sharding=where)

    def loss(query, key, value, ids):
        mask = {"causal": True, "window": window}
        output = attention(query, key, value, query_segments=ids, key_segments=ids, **mask)
        return (output.astype(jnp.float32) ** 2).sum()

    with using_kernel(kernel, mesh):
        inputs = array(8, 64), array(2, 64), array(2, 64), array(dtype=jnp.int32)
        compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*inputs).compile()
    chip = CHIPS[target.kind]
    seconds = seconds_by_operation(compiled.as_text(), chip, lambda loop: 1)
    in_kernel = sum(taken for name, taken in seconds.items() if name.endswith("pallas_call"))
    return {
        "kind": mesh.devices.flat[0].device_kind == target.kind and mesh.size == target.count,
        "kernel_flops": in_kernel * chip.peak_flops / 2,  # Heads of 64 fill half the matrix unit.
        "flops": compiled.cost_analysis()["flops"],
        "peak": planner.peak_bytes(compiled),
        "seconds": sum(seconds.values()),
    }


def rows_that_fit_v5e():
    target = targets.find_target("v5e-1")
    where = sharding.replicated(sharding.make_mesh(targets.tpu_devices(target)))
    tried = []

    def measure(rows):
        tried.append(rows)
        x = jax.ShapeDtypeStruct((rows, 2**14, 2**14), jnp.float32, sharding=where)  # 1 GiB a row
        return planner.peak_bytes(jax.jit(jnp.sin).lower(x).compile())

    planner.choose_evaluation_rows(rows=32, data_devices=1, limit=target.memory, measure=measure)
    return tried


def compile_all():
    return {
        "v5e-1": compile_attention("v5e-1", "splash", 1, 1024),
        "v5e-8": compile_attention("v5e-8", "splash", 4, 512, tensor_parallel=2),
        "v6e-1": compile_attention("v6e-1", "splash", 1, 1408),
        "window": compile_attention("v5e-1", "splash", 1, 2048, window=512),
        "xla": compile_attention("v5e-1", "xla", 2, 2048),
        "tried": rows_that_fit_v5e(),
    }


@pytest.fixture(scope="module")
def compiled():
    if importlib.util.find_spec("libtpu") is None:
        pytest.skip("needs libtpu")
    return children.results(children.start(compile_all, **targets.tpu_environment()))[0]


def product(heads, blocks, block):
    """One matrix product over the blocks on and under the diagonal."""
    return 2 * heads * (blocks * (blocks + 1) // 2) * block**2 * 64


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("v5e-1", 7 * product(8, 2, 512)),
        ("v5e-8", 7 * product(4, 1, 512)),
        ("v6e-1", 9 * product(8, 11, 128)),
    ],
)
def test_splash_compiles_and_its_arithmetic_is_counted(compiled, name, flops):
    assert compiled[name]["kind"]
    assert compiled[name]["kernel_flops"] == pytest.approx(flops)
    assert compiled[name]["flops"] < flops / 20  # Or the two would count it twice.
    assert compiled[name]["seconds"] > flops / CHIPS[targets.find_target(name).kind].peak_flops


@pytest.mark.tpu_compiler
def test_splash_compiles_a_window_and_counts_only_the_blocks_in_it(compiled):
    blocks = 4 + 3  # The diagonal, and those next to it.
    assert compiled["window"]["kernel_flops"] == pytest.approx(7 * blocks * product(8, 1, 512))


@pytest.mark.tpu_compiler
def test_the_xla_path_never_holds_all_scores_on_a_tpu(compiled):
    assert compiled["xla"]["kernel_flops"] == 0
    assert compiled["xla"]["peak"] < 2 * 8 * 2048**2 * 4 / 2
    assert 1 <= compiled["xla"]["flops"] / (7 * product(2 * 8, 4, 512)) < 1.1


@pytest.mark.tpu_compiler
def test_the_compilers_refusal_guides_the_search(compiled):
    assert compiled["tried"][0] == 32 and compiled["tried"][-1] == 4
    assert len(compiled["tried"]) <= 3
