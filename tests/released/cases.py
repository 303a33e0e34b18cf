"""The runs that `record.py` saves. Each function writes made-up files, and returns a case.

A case has a `config`, and how its first command ends: at a Stop pressed at step `stop`, or finished
after `first_epochs`. `new` names unseen inputs to predict, and `prompt` a text to continue.
"""

import csv
import datetime
import json
import string
from pathlib import Path

import numpy as np

CASES = {}
WORDS = ["red", "sky", "low", "sun", "map", "tea", "fox", "oak"]
BLOCKS = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}


def case(write):
    CASES[write.__name__] = write
    return write


@case
def table(random):
    """It is stopped on a plateau, and its best step comes after that."""
    import pyarrow
    import pyarrow.parquet

    def rows(count):
        first = datetime.date(2024, 1, 1)
        for row in range(count):
            region, spend = str(random.choice(["NA", "EU", "APAC", ""])), random.normal(50, 20)
            month = first.replace(month=int(random.integers(1, 5)))
            score = (spend - 50) / 20 + (region == "NA") + month.month / 2 + random.normal(0, 0.3)
            yield {
                "id": row,
                "joined": first + datetime.timedelta(days=row),
                "month": month,
                "region": region,
                "shop": int(random.choice([7, 10, 200])),
                "spend": "NA" if row % 9 == 4 else round(spend, 2),
                "label": "gold" if score > 2.2 else "basic" if score > 1 else "NA",
            }

    write_table("train.csv", rows(80))
    write_table("test.csv", rows(12))
    new = list(rows(10))
    new[0] |= {"region": "MARS", "month": datetime.date(2030, 1, 1)}
    write_table("new.csv", new)
    typed = [row | {"spend": None} if row["spend"] == "NA" else row for row in new]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(typed), "new.parquet")
    config = {
        "seed": 3,
        "model": {"name": "mlp", "hidden": [8], "dropout": 0.2},
        "data": {"train": "train.csv", "validation": 0.25, "test": "test.csv"}
        | {"categorical": ["shop"]},
        "optimizer": {"learning_rate": 0.1, "weight_decay": 0.05},
        "training": {"epochs": 8, "batch_size": 16, "plateau": {"patience": 2}}
        | {"class_weights": "balanced", "label_smoothing": 0.1, "evaluate_every": 2},
        "logging": {"tensorboard": True},
    }
    return {"config": config, "stop": 27, "new": ["new.csv", "new.parquet"]}


@case
def mirror(random):
    """Only the mirror is kept. The targets are noise, so at the stop the best step is past, the
    rate has been lowered, and both patiences are partly spent."""

    def rows(count):
        for _ in range(count):
            size, price, rent = (f"{x:.2f}".replace(".", ",") for x in random.normal(90, 30, 3))
            town = random.choice(["Köln", "Orléans", "Málaga"])
            yield {"town": town, "größe": size, "price": price, "rent": rent}

    for name, count in (("train.csv", 40), ("new.csv", 6)):
        write_table(name, rows(count), encoding="cp1252", delimiter=";")
    config = {
        "task": "regression",
        "model": {"name": "mlp", "hidden": [8]},
        "data": {"train": "train.csv", "validation": 0.25, "target": ["price", "rent"]}
        | {"encoding": "cp1252"},
        "optimizer": {"name": "adam", "learning_rate": 0.03},
        "training": {"epochs": 30, "batch_size": 8, "monitor": "mae"}
        | {"early_stopping": {"patience": 5}, "plateau": {"patience": 2}},
        "checkpoint": {"mirror": "mirror", "every": "epoch"},
    }
    return {"config": config, "stop": 18, "new": ["new.csv"]}


@case
def cnn(random):
    for name, count in (("train.npz", 44), ("new.npz", 5)):
        labels = np.arange(count) % 3
        pixels = random.integers(0, 4, (count, 8, 8, 3)) * 40
        pixels[np.arange(count), :, :3, labels] += 120
        np.savez(name, x=pixels.astype(np.uint8), y=labels)
    config = {
        "model": {"name": "cnn", "channels": [4, 4], "hidden": [8], "batch_norm": True}
        | {"dropout": 0.1},
        "data": {"train": "train.npz", "validation": 0.2, "augment": ["flip", "crop"]},
        "optimizer": {"name": "sgd", "momentum": 0.9, "learning_rate": 0.03}
        | {"schedule": "cosine", "warmup": 2},
        "training": {"epochs": 2, "batch_size": 8, "restore_best": False},
    }
    return {"config": config, "stop": 4, "new": ["new.npz"]}


@case
def lstm(random):
    def rows(count):
        for row in range(count):
            label = ("bad", "good")[row % 2]
            yield {"text": f"{sentence(random, 9).title()},<br />{label}!", "label": label}

    write_table("train.csv", rows(30))
    write_table("new.csv", rows(5))
    config = {
        "model": {"name": "lstm", "vocabulary": 10, "embedding": 6, "hidden": [4], "dropout": 0.2},
        "data": {"train": "train.csv", "limit": 25, "validation": 0.2, "max_length": 8},
        "optimizer": {"learning_rate": 0.01, "schedule": "linear", "warmup": 0.3},
        "training": {"epochs": 4, "batch_size": 8, "restore_best": False},
    }
    return {"config": config, "first_epochs": 2, "new": ["new.csv"]}


@case
def bert(random):
    """The checkpoint's head is kept, and with it an order of labels that is not the sorted one."""
    labels = ["entails", "neutral", "contradicts"]

    def rows(count):
        for row in range(count):
            label = labels[row % 3]
            yield {"premise": sentence(random), "hypothesis": sentence(random), "label": label}

    write_encoder("BertForSequenceClassification", **BLOCKS, id2label=dict(enumerate(labels)))
    write_table("train.csv", rows(24))
    write_table("validation.csv", rows(6))
    config = {
        "model": {"pretrained": "pretrained"},
        "data": {"train": "train.csv", "validation": "validation.csv", "max_length": 16},
        "optimizer": {"learning_rate": 0.003, "weight_decay": 0.1, "warmup": 2},
        "training": {"epochs": 3, "batch_size": 8, "restore_best": False},
    }
    return {"config": config, "stop": 4, "new": ["validation.csv"]}


@case
def llama_lora(random):
    def chats(count):
        for row in range(count):
            roles = ["user", "assistant"] * (1 + row % 2)
            yield {"messages": [{"role": role, "content": sentence(random, 2)} for role in roles]}

    write_llama()
    write_lines("train.jsonl", chats(20))
    config = {
        "task": "causal_lm",
        "model": {"pretrained": "pretrained", "lora": {"rank": 2, "dropout": 0.1}},
        "data": {"train": "train.jsonl", "validation": 0.2},
        "optimizer": {"learning_rate": 0.003},
        "training": {"epochs": 2, "batch_size": 4},
    }
    return {"config": config, "stop": 3, "prompt": "red sky"}


@case
def completions(random):
    """The release joined the two without the template."""
    write_llama()
    pairs = (
        {"prompt": f"{sentence(random, 2)}: ", "completion": sentence(random, 2)} for _ in range(16)
    )
    write_lines("train.jsonl", pairs)
    config = {
        "task": "causal_lm",
        "model": {"pretrained": "pretrained"},
        "data": {"train": "train.jsonl", "validation": 0.25},
        "training": {"epochs": 2, "batch_size": 4},
    }
    return {"config": config, "stop": 3, "prompt": "red: "}


@case
def listed_labels(random):
    """The release took each spelled list for a class, and numbers with units for categories."""
    sets = ["['a']", "['b']", "['a', 'b']"]
    rows = [{"mass": f"{random.integers(5)}kg", "label": sets[row % 3]} for row in range(30)]
    write_table("train.csv", rows)
    config = {
        "model": {"name": "mlp", "hidden": [4]},
        "data": {"train": "train.csv", "validation": 0.2},
        "training": {"epochs": 3, "batch_size": 8},
    }
    return {"config": config, "stop": 4, "new": ["train.csv"]}


@case
def custom(random):
    """The arrays are given in Python, with `own.py`."""
    labels = np.arange(36) % 3
    np.savez("arrays.npz", x=random.normal(labels[:, None], 1, (36, 5)).astype("f4"), y=labels)
    config = {
        "task": "custom",
        "data": {"validation": 0.25},
        "optimizer": {"learning_rate": 0.02},
        "training": {"epochs": 4, "batch_size": 8, "monitor": "doubt_error"},
    }
    return {"config": config, "stop": 6}


@case
def text_regression(random):
    """Saved from eight devices, with part of the model frozen."""

    def rows(count):
        for _ in range(count):
            text = sentence(random, 6)
            yield {"text": text, "stars": 100 + 3 * len(text) + round(random.normal(), 2)}

    write_encoder("DistilBertForMaskedLM", dim=8, n_layers=1, n_heads=2, hidden_dim=16)
    write_lines("train.jsonl", rows(40))
    write_lines("new.jsonl", rows(5))
    config = {
        "task": "regression",
        "model": {"pretrained": "pretrained", "freeze": ["stem"], "dropout": 0.0},
        "data": {"train": "train.jsonl", "validation": 0.2, "target": "stars"},
        "optimizer": {"learning_rate": 0.05},
        "training": {"epochs": 3, "batch_size": 16, "restore_best": False},
        "hardware": {"sharding": "fsdp"},
    }
    return {"config": config, "stop": 3, "devices": 8, "new": ["new.jsonl"]}


@case
def tags(random):
    def rows(count):
        for _ in range(count):
            words = [*sentence(random).split(), "in", "ely"]
            kinds = ["B-ANIMAL" if word == "fox" else "O" for word in words[:-2]]
            yield {"tokens": words, "ner_tags": [*kinds, "B-PLACE", "I-PLACE"]}

    write_encoder("BertForMaskedLM", **BLOCKS | {"num_hidden_layers": 1})
    write_lines("train.jsonl", rows(20))
    write_lines("new.jsonl", rows(3))
    config = {
        "task": "token_classification",
        "model": {"pretrained": "pretrained"},
        "data": {"train": "train.jsonl", "validation": 0.2},
        "optimizer": {"learning_rate": 0.02},
        "training": {"epochs": 3, "batch_size": 8, "monitor": "f1", "restore_best": False},
    }
    return {"config": config, "stop": 3, "new": ["new.jsonl"]}


@case
def masked_lm(random):
    write_encoder("BertForMaskedLM", **BLOCKS | {"num_hidden_layers": 1})
    Path("train.txt").write_text("\n".join(sentence(random, 8) for _ in range(60)))
    config = {
        "task": "masked_lm",
        "model": {"pretrained": "pretrained"},
        "data": {"train": "train.txt", "validation": 0.2, "max_length": 16},
        "optimizer": {"learning_rate": 0.003},
        "training": {"steps": 6, "batch_size": 8, "restore_best": False},
    }
    return {"config": config, "stop": 3}


def write_case(name):
    """Writes a case's files into the working folder."""
    found = CASES[name](np.random.default_rng(0))
    config = found["config"]
    config["output"] = "run"
    config["logging"] = {"every": 1, "tensorboard": False} | config.get("logging", {})
    Path("case.json").write_text(json.dumps({"devices": 1} | found, indent=2))


def sentence(random, longest=4):
    return " ".join(random.choice(WORDS, random.integers(1, longest + 1)))


def write_table(name, rows, encoding="utf-8", delimiter=","):
    rows = list(rows)
    with Path(name).open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_encoder(architecture, **settings):
    import transformers

    letters = string.ascii_lowercase
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *WORDS, *letters, *(f"##{letter}" for letter in letters)]
    kind = getattr(transformers, architecture.partition("For")[0] + "Tokenizer")
    tokenizer = kind(vocab={token: i for i, token in enumerate(tokens)}, model_max_length=32)
    write_pretrained(architecture, tokenizer, **settings)


def write_llama():
    import transformers

    # A small alphabet keeps whatever a random model generates readable. Ġ is a space.
    tokens = ["<|endoftext|>", *string.ascii_lowercase, ":", "Ġ"]
    template = (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}a: {% endif %}"
    )
    tokenizer = transformers.GPT2Tokenizer(
        {token: i for i, token in enumerate(tokens)},
        [],
        model_max_length=48,
        chat_template=template,
    )
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    write_pretrained("LlamaForCausalLM", tokenizer, **BLOCKS, **ends, num_key_value_heads=1)


def write_pretrained(architecture, tokenizer, **settings):
    """Every tensor is random, so that a swapped bias or a skipped norm changes the outputs."""
    import torch
    import transformers

    kind = getattr(transformers, architecture)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
    model = kind(kind.config_class(**sizes, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        is_scale = tensor.ndim == 1 and name.endswith("weight")
        tensor.copy_(1 + 0.1 * noise if is_scale else 0.3 * noise)
    model.save_pretrained("pretrained")
    tokenizer.save_pretrained("pretrained")
