"""The real train steps compile for TPUs and GPUs, with no accelerator here."""

import json
import math
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax import export

from jaxtrain.cli.main import run
from jaxtrain.compiler import Compiler
from jaxtrain.hardware import targets
from jaxtrain.run_dir.formats import Plan
from jaxtrain.training.dry_run import plan_for, target_compiler
from jaxtrain.training.forecast import forecast
from jaxtrain.training.job import new_job
from jaxtrain.training.planner import Planner
from tests.hardware.children import results, start
from tests.hf.tiny import configured
from tests.run.narrow import HEADS_OF_64, config_of
from tests.run.runs import ROOT

pytestmark = pytest.mark.slow

needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs the tpu-plan extra")
needs_cuda = pytest.mark.skipif(not targets.has_gpu_compiler(), reason="needs the gpu-plan extra")

PLAN_DIGITS = ["plan", "--config", str(ROOT / "configs" / "digits.yaml"), "--for"]
MODELS = ["mlp", "vgg16", "lstm", "distilbert", "vit", "llama"]
TRANSFORMERS = MODELS[3:]
# Every kind of shipped config, in groups that one child process compiles well within its time.
SHIPPED = {
    "built-in": ["mlp", "cnn", "vgg16", "lstm"],
    "encoders": ["distilbert", "pairs", "tags"],
    "others": ["gpt2", "llama", "frozen vit"],
    "quantised": ["dpo in int4"],
}
QUICK = {"optimizer.name": "sgd"}  # Adam adds kernels to compile, and no product.


def planned(config, name):
    target = targets.TARGETS[name]
    devices = targets.tpu_devices if target.platform == "tpu" else targets.gpu_devices
    job = new_job(config, target.count)
    return job, *Planner(job, target_compiler(job, target, devices(target))).choose()


def compiled_texts(config, name):
    """The train step for a target, after the first pass's program if there is one."""
    job, step, evaluator = planned(config, name)
    programs = [step.largest()[0]]
    if job.first_pass:
        _, backbone, batches = evaluator.passes()[0]
        programs.insert(0, backbone.program(batches, 16))
    return [program.compiled.as_text() for program in programs]


def communicates(text):
    return "all-reduce" in text or "reduce-scatter" in text


def compile_for_tpus(folder):
    found = {}
    for target, names in (("v5e-1", MODELS), ("v5e-8", TRANSFORMERS)):
        for name in names:
            # Splash has no dropout, so with dropout DistilBERT takes the XLA path.
            changes = {"model.dropout": 0.0} if name in TRANSFORMERS else {}
            changes |= {"hardware.sharding": "fsdp"} if name == "llama" else QUICK
            [text] = compiled_texts(config_of(name, folder, changes), target)
            found[f"{name} on {target}"] = {
                "splash": "splash_mha" in text,
                "bfloat16": "bf16[" in text,
                "communicates": communicates(text),
            }
    return found


@pytest.mark.tpu_compiler
@needs_libtpu
def test_train_steps_compile_for_v5e(tmp_path):
    [found] = results(start(compile_for_tpus, str(tmp_path), **targets.tpu_environment()))
    assert found == {
        f"{name} on {target}": {
            "splash": name in ("distilbert", "llama"),
            "bfloat16": True,
            "communicates": target == "v5e-8",
        }
        for target, names in (("v5e-1", MODELS), ("v5e-8", TRANSFORMERS))
        for name in names
    }


def splash_calls(folder):
    def calls(setting):
        changes = QUICK | {"model.dropout": 0.0, "hardware.attention": setting}
        [text] = compiled_texts(config_of("distilbert", folder, changes), "v5e-1")
        return sorted(set(re.findall("splash_mha_(fwd|dkv)", text)))

    with mock.patch("jaxtrain.kernels.fused._splash", side_effect=ValueError("too old")):
        broken = calls("auto")
    return {"broken": broken, "auto": calls("auto"), "xla": calls("xla")}


@pytest.mark.tpu_compiler
@needs_libtpu
def test_splash_is_in_the_step_unless_turned_off_or_broken(tmp_path):
    child = start(splash_calls, str(tmp_path), **targets.tpu_environment())
    out, err = child.communicate(timeout=900)
    assert child.returncode == 0, err
    assert json.loads(out) == {"auto": ["dkv", "fwd"], "xla": [], "broken": []}
    assert err.count("Attention uses XLA") == 1
    assert "the splash kernel did not compile (ValueError: too old)" in err


@pytest.mark.tpu_compiler
@needs_libtpu
@pytest.mark.parametrize(("target", "kind"), [("v5e-1", "TPU v5 lite"), ("v6e-1", "TPU v6 lite")])
def test_plan_for_a_tpu_adds_the_compilers_time(capsys, target, kind):
    assert run([*PLAN_DIGITS, target, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["estimated"], plan["devices"]["kind"]) == (False, kind)
    assert plan["estimated_seconds"] > plan["steps"] * plan["estimated_seconds_per_step"] > 0
    assert 0 < plan["estimated_utilisation"] < 1
    kinds = [program["name"].partition(",")[0] for program in plan["programs"]]
    assert (kinds.count("train many steps"), kinds.count("score")) == (1, 1)


def estimates(folder):
    def of(layers):
        changes = QUICK | {"hardware.remat": True, "model.lora": {"targets": ["value"]}}
        config = config_of("llama", folder, changes)
        configured(
            Path(folder, "llama"), "llama", **HEADS_OF_64["llama"] | {"num_hidden_layers": layers}
        )
        job, step, evaluator = planned(config, "v5e-1")
        return forecast(job, step, evaluator, step.compiler.chip)["estimated_seconds_per_step"]

    return of(20), of(40)


@pytest.mark.tpu_compiler
@needs_libtpu
def test_a_language_models_estimate_counts_each_turn_of_its_loops(tmp_path):
    [(shallow, deep)] = results(start(estimates, str(tmp_path), **targets.tpu_environment()))
    assert 1.8 < deep / shallow <= 2


def test_plan_for_a_tpu_without_its_compiler_is_an_estimate_with_no_time(capsys, monkeypatch):
    monkeypatch.setattr("jaxtrain.training.dry_run.has_tpu_compiler", lambda: False)
    assert run([*PLAN_DIGITS, "v5e-8"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("An estimate")
    assert "8 ways" in out and "train many steps" in out
    assert not re.search(r"\d m?s\b", out)
    assert "gives no time" in err and "pip install libtpu" in err
    assert run([*PLAN_DIGITS, "v5e-1", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert {key: value for key, value in plan.items() if "estimated" in key} == {"estimated": True}


def products_in(text):
    """Each product and convolution in a GPU program: its operation, and its operands' shapes."""
    operation = r"(?: (dot|convolution)| custom-call)\((.*?)\)"
    shapes, found = {}, []
    for name, definition in re.findall(r"^ +(?:ROOT )?(%\S+) =(.*)", text, re.MULTILINE):
        shapes[name] = re.search(r"\w+\[[\d,]*\]|$", definition)[0]
        call = re.search(operation, definition)
        library = re.search(r'custom_call_target="__(cublas|cudnn)', definition)
        if call and (call[1] or library):
            operands = re.findall(r"%[\w.-]+", call[2])[:2]  # A third is a bias.
            found.append([call[1] or library[1], *(shapes[operand] for operand in operands)])
    return found


def sizes(product):
    return [math.prod(json.loads(shape[shape.index("[") :])) for shape in product[1:]]


def is_large(product):
    return min(sizes(product)) >= 256


def compile_for_gpu(folder, target, kinds, changes=None):
    return {
        kind: [
            {"products": products_in(text), "communicates": communicates(text)}
            for text in compiled_texts(config_of(kind, folder, changes), target)
        ]
        for kind in kinds
    }


def gpu_programs(folder, *arguments):
    variables = targets.gpu_environment()
    variables["XLA_FLAGS"] += " --xla_gpu_disable_gpuasm_optimizations=true"  # Nothing is run.
    return results(start(compile_for_gpu, str(folder), *arguments, **variables))[0]


def input_types(products):
    return {shape.partition("[")[0] for product in products for shape in product[1:]}


@pytest.mark.gpu_compiler
@needs_cuda
@pytest.mark.parametrize(
    ("target", "kinds", "changes"),
    [
        pytest.param(target, kinds, QUICK, id=f"{target}-{group}")
        for target in ("t4", "a100")
        for group, kinds in SHIPPED.items()
    ]
    + [pytest.param("t4x2", ["distilbert"], {}, id="t4x2")],
)
def test_large_products_on_a_gpu_have_16_bit_inputs(tmp_path, target, kinds, changes):
    narrow = "bf16" if target == "a100" else "f16"
    found = gpu_programs(tmp_path, target, kinds, changes)
    assert list(found) == kinds
    for kind, programs in found.items():
        assert len(programs) == (2 if kind in ("frozen vit", "dpo in int4") else 1)
        for program in programs:
            products = program["products"]
            large = list(filter(is_large, products))
            wide = [product for product in large if input_types([product]) != {narrow}]
            # A regression head is float32: its dense layer, and that layer's two gradients.
            assert len(large) > len(wide) == (3 if kind == "pairs" else 0), (kind, wide)
            # It has a vector for each of 52 texts, and none for each token.
            assert {size for each in wide for size in sizes(each)} <= {52 * 128, 128 * 128}
            assert input_types(products) <= {narrow, "f32"}, kind  # A T4 has no bfloat16.
            assert program["communicates"] == (target == "t4x2")
        if kind in ("cnn", "vgg16"):  # And not the products of patches that a CPU gets.
            assert "cudnn" in {product[0] for product in programs[0]["products"]}


@pytest.mark.gpu_compiler
@needs_cuda
def test_an_embedding_step_in_passes_compiles_for_a_t4(tmp_path):
    """Only its pooling and its loss multiply in float32."""
    [program] = gpu_programs(tmp_path, "t4", ["embedding"], QUICK)["embedding"]
    weights = [p for p in program["products"] if any(s.endswith("[128,128]") for s in p[1:])]
    assert input_types(weights) == {"f16"}
    assert input_types(program["products"]) == {"f16", "f32"}


@pytest.mark.gpu_compiler
@needs_cuda
def test_float32_products_on_a_gpu_would_be_seen(tmp_path):
    [program] = gpu_programs(tmp_path, "l4", ["mlp"], {"hardware.precision": "float32"})["mlp"]
    assert input_types(filter(is_large, program["products"])) == {"f32"}


@pytest.mark.gpu_compiler
@needs_cuda
def test_plan_for_a_gpu_is_compiled_and_names_its_attention(tmp_path, capsys):
    plan = plan_for(config_of("frozen vit", tmp_path), "h100")
    assert plan["lines"][0].startswith("Compiled by the GPU compiler, for h100")
    assert (plan["estimated"], plan["plan"]["attention"]) == (False, "xla")
    assert plan["plan"]["peak_bytes"] > 2 * plan["parameters"]["total"]
    assert "compiles XLA attention" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("installed", "warning"),
    [(False, 'pip install "jax[cuda12-local]=='), (True, "The GPU compiler failed")],
)
def test_plan_for_a_gpu_without_a_working_compiler_estimates(
    capsys, monkeypatch, installed, warning
):
    monkeypatch.setattr("jaxtrain.training.dry_run.has_gpu_compiler", lambda: installed)
    monkeypatch.setattr(
        "jaxtrain.training.dry_run.gpu_environment", lambda: {"XLA_FLAGS": "--no_such"}
    )
    assert run([*PLAN_DIGITS, "t4x2"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("An estimate from the CPU compiler, for t4x2 (2 x T4)")
    assert warning in err


@pytest.mark.parametrize("name", MODELS)
def test_train_steps_lower_for_cuda_in_float16(tmp_path, name):
    job = new_job(config_of(name, tmp_path), 1)
    compiler = Compiler.for_devices(jax.devices()[:1], job.config.hardware, "float16", False)
    plan = Plan(precision="float16", sharding="data", microbatch_size=16, remat=False)
    step = Planner(job, compiler, plan).choose().step
    arguments = step.state, step.frozen, step.batches.one_row()
    with replace(compiler, platform="gpu").tracing():
        lowered = export.export(jax.jit(step.pure.whole), platforms=["cuda"])(*arguments)
    products = [
        line
        for line in lowered.mlir_module().splitlines()
        if re.search(r"stablehlo\.(dot_general|convolution)", line)
    ]
    narrow = [line for line in products if "xf16>" in line]
    assert narrow
    assert narrow == products
