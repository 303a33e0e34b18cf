"""transformers' Trainer: fused AdamW, SDPA, and no saving, logging or progress bar."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from heat import STRETCHES, Heat, boundaries, speeds, start_up
from inputs import read_rows
from with_torch import clock, peak_bytes, unusable

Padding = Literal["fixed", "per batch", "sorted"]
Example = dict[str, Any]

_IGNORE = -100


class _Timer(transformers.TrainerCallback):
    def __init__(self, heat: Heat) -> None:
        self._heat, self._steps = heat, {1, *boundaries(heat)}
        self.moments: dict[int, float] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self._steps:
            self.moments[state.global_step] = clock(self._heat)


def train(heat: Heat, padding: Padding) -> dict[str, Any]:
    if reason := unusable(heat):
        return reason
    length = heat["config"]["data"]["max_length"] if padding == "fixed" else None
    if length:  # Every step then costs the same, so half as many tell as much.
        heat = heat | {"stretch": max(heat["stretch"] // 2, 1)}
    batches, timer = _batches(heat, padding), _Timer(heat)
    examples = [example for batch in batches for example in batch]
    _trainer(heat, length, train_dataset=examples, callbacks=[timer]).train()

    seconds = np.diff([timer.moments[step] for step in boundaries(heat)])
    lengths = np.array([[len(e["input_ids"]) for e in b] for b in batches[heat["warm_up"] :]])
    padded = np.maximum(lengths.max(axis=1), length or 0) * lengths.shape[1]
    work = padded.reshape(STRETCHES, -1).sum(axis=1).tolist()
    return speeds(lengths.size // STRETCHES, seconds, work) | {
        "start_up": start_up(timer.moments[1], 1, 0),
        "peak_bytes": peak_bytes(heat),
        "note": f"{1 - lengths.sum() / padded.sum():.0%} padding",
    }


def predict(heat: Heat, padding: Padding) -> dict[str, Any]:
    if reason := unusable(heat):
        return reason
    config = heat["config"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"]["pretrained"])
    trainer = _trainer(heat)

    def labels(count: int | None = None) -> np.ndarray:
        texts = [text for text, _ in read_rows(Path(config["data"]["train"]))[:count]]
        ids = tokenizer(texts, truncation=True)["input_ids"]
        order = np.argsort([len(row) * (padding == "sorted") for row in ids], kind="stable")
        logits = trainer.predict([{"input_ids": ids[row]} for row in order]).predictions
        return logits.argmax(axis=1)[np.argsort(order)]

    labels(config["training"]["batch_size"])
    moments = [clock(heat)]
    for _ in range(STRETCHES):
        rows = len(labels())
        moments.append(clock(heat))
    return speeds(rows, np.diff(moments)) | {
        "start_up": start_up(moments[0], 1, 0),
        "peak_bytes": peak_bytes(heat),
    }


def whole_command(heat: Heat) -> dict[str, Any]:
    """What a user's script does: read, tokenise, train for an epoch and save."""
    if reason := unusable(heat):
        return reason
    config = heat["config"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"]["pretrained"])
    texts, labels = zip(*read_rows(Path(config["data"]["train"])), strict=True)
    ids = tokenizer(list(texts), truncation=True, max_length=config["data"]["max_length"])
    rows = zip(ids["input_ids"], labels, strict=True)
    examples = [{"input_ids": row, "labels": int(label)} for row, label in rows]
    trainer = _trainer(heat, train_dataset=examples, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return {}


def _batches(heat: Heat, padding: Padding) -> list[list[Example]]:
    with np.load(heat["sample"]) as file:
        sample = dict(file)
    cuts = sample["offsets"][1:-1]
    texts, targets = np.split(sample["inputs"], cuts), sample["targets"]
    if heat["config"]["task"] == "causal_lm":
        targets = np.split(targets, cuts)
    warm_up, timed = np.split(sample["order"][: boundaries(heat)[-1]], [heat["warm_up"]])
    if padding == "sorted":
        by_length = sorted(timed.ravel(), key=lambda row: len(texts[row]))
        # Dealt to the stretches back and forth, so that each has short batches and long ones.
        deals = np.reshape(by_length, (-1, STRETCHES, timed.shape[1]))
        deals[1::2] = deals[1::2, ::-1].copy()
        timed = deals.swapaxes(0, 1).reshape(timed.shape)
    return [
        [{"input_ids": texts[row], "labels": targets[row]} for row in batch]
        for batch in (*warm_up, *timed)
    ]


def _collate(examples: list[Example], length: int | None, causal: bool) -> dict[str, torch.Tensor]:
    lengths = np.array([len(example["input_ids"]) for example in examples])
    real = np.arange(length or lengths.max()) < lengths[:, None]

    def padded(name: str, filler: int) -> np.ndarray:
        grid = np.full(real.shape, filler)
        grid[real] = np.concatenate([example[name] for example in examples])
        return grid

    batch = {"input_ids": padded("input_ids", 0)}
    if causal:  # No real token sees the padding after it, and SDPA is faster without a mask.
        batch["labels"] = padded("labels", _IGNORE)
    else:
        batch["attention_mask"] = real
        if "labels" in examples[0]:
            batch["labels"] = np.array([example["labels"] for example in examples])
    return {name: torch.from_numpy(array).long() for name, array in batch.items()}


def _trainer(heat: Heat, length: int | None = None, **parts: Any) -> transformers.Trainer:
    config = heat["config"]
    optimizer, batch_size = config["optimizer"], config["training"]["batch_size"]
    arguments = transformers.TrainingArguments(
        output_dir=f"{config['output']}-trainer",
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=optimizer["learning_rate"],
        lr_scheduler_type=optimizer["schedule"],
        max_grad_norm=optimizer["clip_norm"] or 0.0,
        bf16=heat["precision"] == "bfloat16",
        fp16=heat["precision"] == "float16",
        use_cpu=heat["platform"] == "cpu",
        dataloader_pin_memory=heat["platform"] == "gpu",
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    collate = partial(_collate, length=length, causal=config["task"] == "causal_lm")
    return transformers.Trainer(_model(heat), arguments, data_collator=collate, **parts)


def _model(heat: Heat) -> torch.nn.Module:
    settings = heat["config"]["model"]
    name, options = settings["pretrained"], {"attn_implementation": "sdpa"}
    if lora := settings["lora"]:
        import peft

        dtype = getattr(torch, heat["precision"])  # A frozen base needs no float32 copy.
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
        adapters = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=lora["rank"],
            lora_alpha=lora["alpha"],
            lora_dropout=lora["dropout"],
            target_modules="all-linear",
        )
        return peft.get_peft_model(base, adapters)
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(name, dtype=torch.float32, **options)
    if settings["freeze"]:
        backbone = model.base_model.requires_grad_(False).eval()
        backbone.train = lambda mode=True: backbone  # As in jaxtrain, it runs without dropout.
    return model
