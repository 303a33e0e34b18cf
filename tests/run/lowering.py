"""Lowers a run's programs for a chip with JAX alone. Nothing is compiled, so no memory is known."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
from jax.experimental.pallas.ops.tpu import splash_attention

from jaxtrain.compiler import Compiler
from jaxtrain.hardware.attention import preferred_kernel
from jaxtrain.hardware.targets import TARGETS
from jaxtrain.kernels import fused
from jaxtrain.training.dry_run import target_compiler
from jaxtrain.training.job import UserObjects, new_job
from jaxtrain.training.planner import Planner

_SIZES = ("argument_size", "output_size", "alias_size", "temp_size", "generated_code_size")
_NO_MEMORY = SimpleNamespace(**{f"{size}_in_bytes": 0 for size in (*_SIZES, "peak_memory")})
_OWNERS = {Path(fused.__file__).parents[1], Path(splash_attention.__file__).parents[1]}
_ON_THE_CHIP = {"tpu_custom_call"}


@dataclass
class Lowered:
    """In place of a lowered program, and of a compiled one."""

    real: jax.stages.Lowered
    large_products: set[tuple[str, tuple[str, ...]]]
    """The type of each operand, and the functions that ask for the product, innermost first."""

    def compiler_ir(self, dialect):
        return self.real.compiler_ir(dialect)

    @cached_property
    def text(self):
        return self.real.as_text()

    @property
    def precisions(self):
        """Of each product outside a kernel: whether an operand is float32, and if it is exact."""
        lines = re.findall(r"stablehlo\.(?:dot_general|convolution)(.*) : \((.*)\) ->", self.text)
        return {("f32" in operands, "HIGHEST" in settings) for settings, operands in lines}

    def compile(self, *options):
        return self

    def memory_analysis(self):
        return _NO_MEMORY

    @property
    def devices(self):
        return int(re.search(r"mhlo\.num_partitions = (\d+)", self.text)[1])

    @property
    def splash(self):
        return set(re.findall(r'@tpu_custom_call.*kernel_name = "splash_mha_([a-z]+)', self.text))

    @property
    def host_calls(self):
        """With any custom call that is not known to stay on the chip."""
        calls = set(re.findall(r"custom_call @([\w.]+)", self.text)) - _ON_THE_CHIP
        return calls | set(re.findall(r"stablehlo\.(send|recv|infeed|outfeed)\b", self.text))


def _large_products(jaxpr):
    """Read before lowering, in which JAX 0.7 forgets the source of all that is in a loop."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            operands = [each.aval for each in equation.invars]
            frames = equation.source_info.traceback.frames
            ours = (each for each in frames if Path(each.file_name).parent.parent in _OWNERS)
            callers = tuple(each.function_name for each in ours)
            if min(operand.size for operand in operands) >= 256:
                yield from ((operand.dtype.name, callers) for operand in operands)
        elif equation.primitive.name == "pallas_call":
            types = [each.aval.dtype.name for each in equation.invars]
            floats = [name for name in types if "float" in name]
            yield from ((name, ("Splash's query, key and value",)) for name in floats[:3])
            if "HIGHEST" in str(equation.params["jaxpr"]):
                yield "float32", ("Splash's own products",)
        else:
            for inner in jax.tree.leaves(dict(equation.params)):
                yield from _large_products(inner) if hasattr(inner, "eqns") else ()


class _ForChip(Compiler):
    def lower(self, *arguments):
        splash, lower = fused._splash, jax.stages.Traced.lower

        def for_chip(traced):
            real = lower(traced, lowering_platforms=("tpu" if self.platform == "tpu" else "cuda",))
            return Lowered(real, set(_large_products(traced.jaxpr)))

        def real_splash(*given, interpret, **named):
            return splash(*given, interpret=False, **named)

        # These go by the devices, which are CPUs, and would hide what a chip is given.
        with (
            mock.patch.object(fused, "_splash", real_splash),
            mock.patch("jaxtrain.kernels.convolution._on_cpu", lambda: False),
            mock.patch.object(jax.stages.Traced, "lower", for_chip),
        ):
            return super().lower(*arguments)


def planned_for(name, config, loss=None, **given):
    """The step and the evaluator, with the shapes, precision and kernel that this chip gets."""
    target = TARGETS[name]
    job = new_job(config, target.count, UserObjects(loss=loss, **given))
    compiler = target_compiler(job, target, jax.devices()[: target.count])
    has_splash = job.attends and target.platform == "tpu"  # cuDNN's kernel needs the GPU itself.
    kernel = preferred_kernel([target], compiler.precision) if has_splash else "xla"
    return Planner(job, _ForChip(**vars(compiler) | {"kernel": kernel})).choose()
