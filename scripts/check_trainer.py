"""Trainer's rows in accelerator_check.py. Each function is called in a process of its own."""

import json
import math
import os
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import processes
from check_jaxtrain import Answer, use_one_gpu
from check_jobs import Job

# Nothing here uses it, and some releases of peft refuse to work beside Colab's old one.
sys.modules["torchao"] = None


def read_libraries(folder: str) -> None:
    """A first import, which may write bytecode, is no part of Trainer's start-up."""
    processes.import_all(["transformers.trainer", "peft", "torch._dynamo"])


def speed(folder: str, job: Job, platform: str, precision: str, compiled: bool) -> Answer:
    use_one_gpu()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "inductor"))
    os.environ["TRITON_CACHE_DIR"] = str(Path(folder, "triton"))
    import transformers
    from torch._dynamo.utils import counters
    from with_torch import clock, peak_bytes, unusable
    from with_trainer import collate, new_trainer

    config, stretch = job["config"] | {"output": str(Path(folder, "run"))}, job["stretch"]
    heat = {"config": config, "platform": platform, "precision": precision}
    if reason := unusable(heat):
        return reason
    tokens: list[int] = []
    moments: dict[int, float] = {}
    graphs: dict[int, int] = {}

    def counted(examples: list[dict[str, Any]]) -> dict[str, Any]:
        lengths = [len(example["input_ids"]) for example in examples]
        tokens.append(sum(lengths))
        multiple = 8 if platform == "gpu" else 1  # For the tensor cores.
        length = math.ceil(max(lengths) / multiple) * multiple
        # Without a mask, grouped heads need FlashAttention, or SDPA takes its slowest kernel.
        lacks_flash = platform == "gpu" and precision != "bfloat16"
        return collate(examples, length, config["task"] == "causal_lm", lacks_flash)

    def steady() -> tuple[float, int, int]:
        """Seconds, tokens and steps of the stretches after the first that compiled nothing."""
        ends = [step for step in moments if step % stretch == 0]
        spans = [(a, b) for a, b in pairwise(ends) if graphs[a] == graphs[b]]
        seconds = sum(moments[b] - moments[a] for a, b in spans)
        return seconds, sum(sum(tokens[a:b]) for a, b in spans), len(spans) * stretch

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if (step := state.global_step) == 1 or step % stretch == 0:
                moments[step], graphs[step] = clock(heat), counters["stats"]["unique_graphs"]
                control.should_training_stop |= steady()[0] >= job["timed_seconds"]

    settings = {
        "train_sampling_strategy": "group_by_length",
        "max_steps": config["training"]["steps"],
        "torch_compile": compiled,
    }
    parts = {"train_dataset": _examples(config), "data_collator": counted, "callbacks": [Timer()]}
    loss = new_trainer(heat, settings=settings, **parts).train().training_loss
    seconds, real, steps = steady()
    made = f", {max(graphs.values())} graphs compiled" if compiled else ""
    return {
        "passed": math.isfinite(loss),
        "detail": precision + made + ("" if math.isfinite(loss) else ", the loss is not finite"),
        "tokens_per_second": real / seconds,
        "tokens_per_step": real / steps,
        "start_up": moments[1],
        "peak_bytes": peak_bytes(heat),
        "devices": 1,
    }


def _examples(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Encoded as jaxtrain encodes them."""
    from transformers import AutoTokenizer
    from with_trainer import IGNORE

    tokenizer = AutoTokenizer.from_pretrained(config["model"]["pretrained"])
    rows = list(map(json.loads, Path(config["data"]["train"]).read_text().splitlines()))

    def ids(column: str) -> list[list[int]]:
        return tokenizer([row[column] for row in rows])["input_ids"]

    if config["task"] == "classification":
        pairs = zip(ids("text"), rows, strict=True)
        return [{"input_ids": text, "labels": row["label"]} for text, row in pairs]
    answers = [[*completion, tokenizer.eos_token_id] for completion in ids("completion")]
    return [
        {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer}
        for prompt, answer in zip(ids("prompt"), answers, strict=True)
    ]
