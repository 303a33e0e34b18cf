"""Compiles every program of a run as release 4ea83b9 would, for a v5e-1.

whole_time.py starts this with that release on the path, so the names below are that release's.
It reads a config as JSON, and leaves `programs.json` and each program's text in a folder.
"""

import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jaxtrain.run.dry_run import target_rig
from jaxtrain.run.flops import flops_per_example
from jaxtrain.training.compiler import Compiler

from jaxtrain.config.load import load_config
from jaxtrain.hardware.targets import TARGETS, tpu_devices
from jaxtrain.tasks.chunked_loss import chunk_size


def loss_chunks(batch: dict[str, Any]) -> int:
    return -(-int((batch["weights"] > 0).sum()) // chunk_size(batch["weights"].size))


def main(config: dict[str, Any], out: Path) -> None:
    seconds: dict[Any, float] = {}
    names: dict[Any, str] = {}

    def timed(name: str, compile_it: Callable[[], Any]) -> Any:
        began = time.process_time()
        program = compile_it()
        seconds[program], names[program] = time.process_time() - began, name
        return program

    compile_program, jit = Compiler.compile, jax.jit

    def compile_timed(self: Any, function: Any, *arguments: Any, **options: Any) -> Any:
        compile_it = partial(compile_program, self, function, *arguments, **options)
        return timed(function.__name__, compile_it)

    def jit_without_running(function: Any, **options: Any) -> Any:
        if function.__name__ != "create":
            return jit(function, **options)
        return lambda: timed("initialise", lambda: jit(function, **options).lower().compile())

    with mock.patch.object(Compiler, "compile", compile_timed):
        rig = target_rig(load_config(config), TARGETS["v5e-1"], tpu_devices("v5e-1"))
        job, programs, compiler = rig.job, rig.programs, rig.machine.compiler
        weights = programs.frozen | programs.state.params | programs.state.buffers
        fresh = {path: like for path, like in weights.items() if path not in job.workload.stored}
        with mock.patch.object(jax, "jit", jit_without_running):
            job.workload.model.initialise(job.config.seed, fresh)

        calls = Counter([programs.first_state, programs.close_record, programs.is_healthy])
        chunks: dict[Any, int] = defaultdict(int)
        batches, training = rig.planner.batches, set()
        for step in range(job.calendar.total):
            passes = batches.step(step, rig.plan.microbatch_size).passes
            whole = len(passes) == 1 and not rig.planner.accumulates(rig.plan)
            used = [] if whole else [programs.begin, programs.apply]
            for batch in passes:
                program = (programs.whole if whole else programs.accumulate)(
                    compiler.as_batch(batch)
                )
                chunks[program] += loss_chunks(batch)
                used.append(program)
            calls.update(used)
            training.update(used)

        scored = rig.batches("validation", weights)
        for batch, _ in scored.scoring(scored.scoring_rows()):
            program = rig._scorer._forward.program(weights, compiler.as_batch(batch))
            calls[program] += job.config.training.epochs
            chunks[program] += job.config.training.epochs * loss_chunks(batch)

    listed = []
    for number, program in enumerate(seconds):
        (out / f"{number}.txt").write_text(program.as_text())
        listed.append(
            {
                "name": names[program],
                "compile_seconds": seconds[program],
                "calls": calls[program],
                "loss_chunks": chunks[program] / max(calls[program], 1),
                "trains": program in training,
            }
        )
    each = flops_per_example(job.workload, rig.task, batches.dataset, batches.one_row())
    needed = float(each * job.order.seen_before(job.calendar.total))
    result = {"programs": listed, "steps": job.calendar.total, "flops": needed}
    (out / "programs.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.load(sys.stdin), Path(sys.argv[1]))
