"""The models and tables that the benchmarks read."""

import csv
import gzip
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

ENCODER = "distilbert/distilbert-base-uncased"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMDB, SST2, SST2_DEV = "imdb/train.csv.gz", "sst2/train.tsv", "sst2/dev.tsv"
GSM8K = "gsm8k/train_chat.jsonl"
DIALOGSUM, FSDD, STSB = "dialogsum/dialogsum.dev.jsonl", "fsdd/train.csv", "stsb/train.csv"
DATA_HELP = "the folder of data sets that docs/accuracy.md describes"


def read_rows(path: Path) -> list[list[str]]:
    """The (text, label) rows of a table with a header."""
    opener = gzip.open if path.suffix == ".gz" else open
    dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with opener(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **dialect))[1:]


def read_chats(path: Path) -> list[list[dict[str, str]]]:
    return [json.loads(line)["messages"] for line in path.read_text("utf-8").splitlines()]


def write_rows(
    path: Path, rows: Iterable[list[str]], header: Sequence[str] = ("text", "label")
) -> str:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)
    return str(path)


def fetch(model: str) -> int:
    """Downloads a model and reads it once, so that no clock runs meanwhile. Returns its bytes."""
    from jaxtrain.hf.pretrained import Pretrained
    from jaxtrain.hf.saving import fetch_base

    base = Pretrained.open(model)
    fetch_base(base)
    paths = base.files.weight_files()
    for path in paths:
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    return sum(path.stat().st_size for path in paths)
