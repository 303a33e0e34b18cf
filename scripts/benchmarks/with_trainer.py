"""transformers' Trainer: fused AdamW, SDPA, texts sorted by length, and no checkpoints or logs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from heat import STRETCHES, Heat, boundaries, speeds
from inputs import read_chats, read_rows
from with_torch import clock, peak_bytes, unusable

Example = dict[str, Any]

IGNORE = -100
_ENCODER_DECODERS = {
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "speech_recognition": transformers.AutoModelForSpeechSeq2Seq,
}


class _Timer(transformers.TrainerCallback):
    def __init__(self, heat: Heat) -> None:
        self._heat, self._steps = heat, {1, *boundaries(heat)}
        self.moments: dict[int, float] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self._steps:
            self.moments[state.global_step] = clock(self._heat)


def train(heat: Heat) -> dict[str, Any]:
    if reason := unusable(heat):
        return reason
    batches, timer = _batches(heat), _Timer(heat)
    examples = [example for batch in batches for example in batch]
    new_trainer(heat, train_dataset=examples, callbacks=[timer]).train()

    seconds = np.diff([timer.moments[step] for step in boundaries(heat)])
    timed, result = batches[heat["warm_up"] :], {"peak_bytes": peak_bytes(heat)}
    if not heat["tokens_per_example"]:
        return result | speeds(heat["stretch"] * len(timed[0]), seconds)
    sides = ["input_ids", "labels"] if heat["config"]["task"] == "seq2seq" else ["input_ids"]
    lengths = np.array([[[len(e[side]) for e in batch] for side in sides] for batch in timed])
    examples = lengths.reshape(STRETCHES, -1).sum(axis=1) / heat["tokens_per_example"]
    padding = 1 - lengths.mean() / lengths.max(axis=2).mean()
    return result | speeds(examples, seconds) | {"note": f"{padding:.0%} padding"}


def predict(heat: Heat) -> dict[str, Any]:
    if reason := unusable(heat):
        return reason
    config = heat["config"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"]["pretrained"])
    trainer = new_trainer(heat)

    def labels(texts: list[str]) -> np.ndarray:
        ids = tokenizer(texts, truncation=True)["input_ids"]
        order = np.argsort([len(row) for row in ids], kind="stable")
        logits = trainer.predict([{"input_ids": ids[row]} for row in order]).predictions
        return logits.argmax(axis=1)[np.argsort(order)]

    return _over_a_file(heat, labels)


def embed(heat: Heat, batch_size: int) -> dict[str, Any]:
    """sentence-transformers, which sorts by length itself."""
    from sentence_transformers import SentenceTransformer

    if reason := unusable(heat):
        return reason
    model = SentenceTransformer(heat["config"]["model"]["pretrained"])
    return _over_a_file(heat, partial(model.encode, batch_size=batch_size))


def fetch_embedder(name: str) -> None:
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(name)


def _over_a_file(heat: Heat, function: Callable[[list[str]], np.ndarray]) -> dict[str, Any]:
    moments = []
    for _ in range(1 + STRETCHES):
        rows = len(function([row[0] for row in read_rows(Path(heat["config"]["data"]["train"]))]))
        moments.append(clock(heat))
    return speeds(rows, np.diff(moments)) | {"peak_bytes": peak_bytes(heat)}


def command(heat: Heat) -> dict[str, Any]:
    """What a user's script does: read, tokenise, train and save."""
    if reason := unusable(heat):
        return reason
    config, timer = heat["config"], _Timer(heat)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"]["pretrained"])
    file, limit = Path(config["data"]["train"]), {"max_length": config["data"]["max_length"]}
    if config["task"] == "causal_lm":
        examples, render = [], partial(tokenizer.apply_chat_template, return_dict=False)
        for chat in read_chats(file):
            ids = render(chat, truncation=True, **limit)
            asked = len(render(chat[:-1], add_generation_prompt=True))
            examples.append({"input_ids": ids, "labels": [IGNORE] * asked + ids[asked:]})
    else:
        texts, labels = zip(*read_rows(file), strict=True)
        rows = zip(tokenizer(list(texts), truncation=True, **limit).input_ids, labels, strict=True)
        examples = [{"input_ids": ids, "labels": int(label)} for ids, label in rows]
    # Its own `group_by_length` sorts only a quarter of a small file at a time.
    examples.sort(key=lambda example: len(example["input_ids"]))
    size = config["training"]["batch_size"]
    whole, middle = len(examples) // size * size, len(examples) // size // 2 * size
    examples[:whole] = examples[middle:whole] + examples[:middle]  # The first step is a usual one.
    settings = {"num_train_epochs": config["training"]["epochs"]}
    parts = {"train_dataset": examples, "processing_class": tokenizer, "callbacks": [timer]}
    trainer = new_trainer(heat, settings, **parts)
    trainer.train()
    trainer.save_model()
    return {"start_up": timer.moments[1]}


def _batches(heat: Heat) -> list[list[Example]]:
    with np.load(heat["sample"]) as file:
        sample = dict(file)
    inputs, targets = (
        np.split(sample[name], sample[cuts][1:-1]) if cuts in sample else sample[name]
        for name, cuts in [("inputs", "inputs_offsets"), ("targets", "targets_offsets")]
    )
    task, order, count = heat["config"]["task"], sample["order"], STRETCHES * heat["stretch"]
    if task in _ENCODER_DECODERS:  # The model puts the decoder's first token back.
        targets = [target[1:] for target in targets]
    if task == "speech_recognition":
        name = heat["config"]["model"]["pretrained"]
        hear = partial(transformers.AutoFeatureExtractor.from_pretrained(name), sampling_rate=16000)
        return [
            [
                {"input_features": hear(inputs[r] / 32768).input_features[0], "labels": targets[r]}
                for r in batch
            ]
            for batch in order[: boundaries(heat)[-1]]
        ]
    # Trainer sorts 50 batches at a time, and the sample has at least as many. Some of each length
    # are dealt to the stretches, back and forth.
    by_length = np.reshape(sorted(order.ravel(), key=lambda row: len(inputs[row])), order.shape)
    chosen = by_length[((np.arange(count) + 0.5) * len(order) / count).astype(int)]
    deals = chosen.reshape(-1, STRETCHES, order.shape[1])
    deals[1::2] = deals[1::2, ::-1].copy()
    timed = deals.swapaxes(0, 1).reshape(chosen.shape)
    return [
        [{"input_ids": inputs[row], "labels": targets[row]} for row in batch]
        for batch in (*chosen[::-1][: heat["warm_up"]], *timed)
    ]


def collate(
    examples: list[Example], length: int | None, causal: bool, always_mask: bool = False
) -> dict[str, torch.Tensor]:
    def padded(name: str, filler: int) -> torch.Tensor:
        rows = [torch.as_tensor(example[name]).long() for example in examples]
        grid = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)
        return torch.nn.functional.pad(
            grid, (0, length - grid.shape[1] if length else 0), value=filler
        )

    if "input_features" in examples[0]:
        features = np.stack([example["input_features"] for example in examples])
        batch = {"input_features": torch.from_numpy(features)}
    else:
        ids = padded("input_ids", -1)
        batch = {"input_ids": ids.clamp(min=0)}
        # If causal, no real token sees the padding after it, and SDPA is faster without a mask.
        if always_mask or not causal:
            batch["attention_mask"] = (ids >= 0).long()
    if np.ndim(examples[0].get("labels")):
        batch["labels"] = padded("labels", IGNORE)
    elif "labels" in examples[0]:
        batch["labels"] = torch.tensor([int(example["labels"]) for example in examples])
    return batch


def new_trainer(
    heat: Heat, settings: dict[str, Any] | None = None, **parts: Any
) -> transformers.Trainer:
    """`settings` are more of its `TrainingArguments`, and `parts` go to Trainer itself."""
    config = heat["config"]
    optimizer, batch_size = config["optimizer"], config["training"]["batch_size"]
    arguments = transformers.TrainingArguments(
        output_dir=f"{config['output']}-trainer",
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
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
        **{"num_train_epochs": 1, "train_sampling_strategy": "sequential"} | (settings or {}),
    )
    pad = partial(collate, length=None, causal=config["task"] == "causal_lm")
    return transformers.Trainer(_model(heat), arguments, **{"data_collator": pad} | parts)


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
    kind = _ENCODER_DECODERS.get(heat["config"]["task"], classifier)
    model = kind.from_pretrained(name, dtype=torch.float32, **options)
    if settings["freeze"]:
        backbone = model.base_model.requires_grad_(False).eval()
        backbone.train = lambda mode=True: backbone  # As in jaxtrain, it runs without dropout.
    return model
