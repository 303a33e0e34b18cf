"""Lowers a run's programs for a TPU with JAX alone. Nothing is compiled, so no memory is known."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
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


class Lowered(NamedTuple):
    """In place of a lowered program, and of a compiled one."""

    text: str
    large_products: set[tuple[str, str]]
    """The type of each operand, and the file that asks for the product."""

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
    """Read before lowering, in which JAX 0.7 forgets the file of all that is in a loop."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            operands = [each.aval for each in equation.invars]
            files = (Path(frame.file_name) for frame in equation.source_info.traceback.frames)
            file = next((f.name for f in files if f.parent.parent in _OWNERS), "")
            if min(operand.size for operand in operands) >= 256:
                yield from ((operand.dtype.name, file) for operand in operands)
        elif equation.primitive.name == "pallas_call":
            types = [each.aval.dtype.name for each in equation.invars]
            floats = [name for name in types if "float" in name]
            yield from ((name, "Splash's query, key and value") for name in floats[:3])
        else:
            for inner in jax.tree.leaves(dict(equation.params)):
                yield from _large_products(inner) if hasattr(inner, "eqns") else ()


class _ForTpu(Compiler):
    def lower(self, *arguments):
        splash, lower = fused._splash, jax.stages.Traced.lower

        def for_tpu(traced):
            text = lower(traced, lowering_platforms=("tpu",)).as_text()
            return Lowered(text, set(_large_products(traced.jaxpr)))

        def real_splash(*given, interpret, **named):
            return splash(*given, interpret=False, **named)

        # These go by the devices, which are CPUs, and would hide what a TPU is given.
        with (
            mock.patch.object(fused, "_splash", real_splash),
            mock.patch("jaxtrain.kernels.convolution._on_cpu", lambda: False),
            mock.patch.object(jax.stages.Traced, "lower", for_tpu),
        ):
            return super().lower(*arguments)


def planned_for(name, config, loss=None):
    """The step and the evaluator, with the shapes, precision and kernel that this TPU gets."""
    target = TARGETS[name]
    job = new_job(config, target.count, UserObjects(loss=loss))
    compiler = target_compiler(job, target, jax.devices()[: target.count])
    kernel = preferred_kernel([target], compiler.precision) if job.attends else "xla"
    return Planner(job, _ForTpu(**vars(compiler) | {"kernel": kernel})).choose()
