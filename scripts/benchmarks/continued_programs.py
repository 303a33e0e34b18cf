"""What a run on a v5e-1 has to compile when it is continued at twice its length.

A program compiled for an absent TPU cannot be read back from the cache. So this lowers the programs
of both commands, counts those that are new, and times the lowering, which is all that a program in
the cache costs. whole_time.py gives it a config and the first command's plan, as JSON.
"""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any

from jaxtrain.compiler import Compiler
from jaxtrain.config.load import load_config
from jaxtrain.hardware.targets import TARGETS, tpu_devices
from jaxtrain.run_dir.formats import Plan
from jaxtrain.training.job import new_job
from jaxtrain.training.planner import Planner


def lowered(settings: dict[str, Any], plan: dict[str, Any], growth: int) -> tuple[set[str], float]:
    programs = []

    class Lowerer(Compiler):
        def lower(self, *arguments: Any) -> tuple[Any, set[str]]:
            programs.append(super().lower(*arguments)[0])
            return SimpleNamespace(compile=lambda *_: None), set()

    config = load_config(settings, {"training.epochs": growth * settings["training"]["epochs"]})
    target, job = TARGETS["v5e-1"], new_job(config, 1)
    compiler = Lowerer.for_target(
        target, tpu_devices(target), config.hardware, plan["precision"], plan["attention"]
    )
    began = time.process_time()
    step, _ = Planner(job, compiler, Plan(**plan)).likeliest()
    step.programs(range(plan["sized_for"] * (growth > 1), job.calendar.total))
    seconds = time.process_time() - began
    return {program.as_text() for program in programs}, seconds


if __name__ == "__main__":
    given = json.load(sys.stdin)
    # The continued command goes first, so that it finds nothing traced already.
    (later, seconds), (first, _) = (lowered(*given, growth) for growth in (2, 1))
    print(json.dumps([len(later - first), seconds]))
