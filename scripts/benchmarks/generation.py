"""Tokens a second on GSM8K prompts: jaxtrain against transformers' batched `generate`.

Both are greedy, in float32 on the CPU, with the same weights, prompts and limit on new tokens.
transformers gets its prompts sorted by length, and each batch size and kind of cache is a
contestant of its own. On a busy machine, --one-core compares CPU time instead of the clock.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from inputs import DECODER

PROMPTS = "gsm8k/test_chat.jsonl"
Answers = list[list[int]]


def with_jaxtrain(
    data: Path, prompts: Answers, most: int
) -> tuple[Callable[[], Answers], Callable[[], Any]]:
    """The contestant, and what compiles it."""
    from jaxtrain.compiler import Compiler
    from jaxtrain.config.load import load_config
    from jaxtrain.hardware.devices import start_backend
    from jaxtrain.inference.answerer import Answerer
    from jaxtrain.training.job import new_job

    settings = {"model": {"pretrained": DECODER}, "data": {"train": str(data), "limit": 8}}
    config = load_config(settings | {"task": "causal_lm", "output": "unused"})
    devices, job = start_backend(config.hardware), new_job(config, 1)
    compiler = Compiler.for_devices(devices, config.hardware, "float32", attends=True)
    shapes = compiler.as_state(job.model.params, fsdp=False)
    weights = job.model.load(shapes, compiler)
    generator = Answerer(job.task, job.model, shapes, compiler).generator
    return partial(generator, weights, prompts, most), partial(generator.programs, prompts, most)


def with_transformers(
    model: Any, tokenizer: Any, prompts: Answers, most: int, size: int, cache: str
) -> Callable[[], Answers]:
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))

    def generate() -> Answers:
        answers = {}
        for start in range(0, len(order), size):
            these = order[start : start + size]
            batch = tokenizer.pad({"input_ids": [prompts[i] for i in these]}, return_tensors="pt")
            options = {"do_sample": False, "cache_implementation": cache}
            output = model.generate(**batch, max_new_tokens=most, **options)
            rows = output[:, batch["input_ids"].shape[1] :].tolist()
            for index, row in zip(these, rows, strict=True):
                answers[index] = row[: [*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id)]
        return [answers[index] for index in range(len(prompts))]

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"a folder that holds {PROMPTS}")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=100)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--caches", nargs="+", default=["dynamic", "static"])
    parser.add_argument("--one-core", action="store_true")
    parser.add_argument(
        "--turns", type=int, default=2, help="for jaxtrain and the best of the rest"
    )
    options = parser.parse_args()
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    clock = time.process_time if options.one_core else time.monotonic
    if options.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokenizer = AutoTokenizer.from_pretrained(DECODER, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    lines = (options.data / PROMPTS).read_text(encoding="utf-8").splitlines()[: options.prompts]
    chats = [json.loads(line)["messages"][:-1] for line in lines]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    most = options.max_new_tokens
    ours, compile_ours = with_jaxtrain(options.data / PROMPTS, prompts, most)
    began = clock()
    compile_ours()
    compiling = clock() - began
    theirs = partial(with_transformers, model, tokenizer)
    contestants = {"jaxtrain": ours} | {
        f"transformers, {size}, {cache}": theirs(prompts, most, size, cache)
        for size in options.batch_sizes
        for cache in options.caches
    }
    theirs(prompts[:2], 2, 2, "dynamic")()  # Its weights are read on first use.

    speeds, answers, names = dict.fromkeys(contestants, 0.0), {}, list(contestants)
    for _ in range(options.turns):
        for name in names:
            began, busy = clock(), time.process_time()
            answers[name] = contestants[name]()
            seconds, busy = clock() - began, time.process_time() - busy
            tokens = sum(map(len, answers[name]))
            speeds[name] = max(speeds[name], tokens / seconds)
            print(f"{name:26} {tokens:6,} tokens {seconds:6.1f} s {busy:6.1f} CPU s", flush=True)
        names = ["jaxtrain", max(names[1:], key=speeds.get)]

    best, tokens = names[1], sum(map(len, answers["jaxtrain"]))
    same = sum(a == b for a, b in zip(answers["jaxtrain"], answers[best], strict=True))
    first_time = tokens / (tokens / speeds["jaxtrain"] + compiling)
    print(f"{same} of {len(prompts)} answers are the same. At each one's best turn:")
    print(f"jaxtrain: {speeds['jaxtrain']:.0f} tokens/s; {best}: {speeds[best]:.0f} tokens/s.")
    print(f"Ratio: {speeds['jaxtrain'] / speeds[best]:.2f}.")
    print(f"Compiling took {compiling:.1f} s more. With it, {first_time / speeds[best]:.2f}.")


if __name__ == "__main__":
    main()
