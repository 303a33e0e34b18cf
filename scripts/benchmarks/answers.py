"""A trained question-answering model's scores, and its spans beside those of transformers' logits.

    python scripts/benchmarks/answers.py xquad.en.json

The run that holds the model takes one step, at a rate too low to change a float32 weight.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import jaxtrain

MODEL, LENGTH, OVERLAP, LONGEST = "distilbert/distilbert-base-cased-distilled-squad", 384, 128, 30


def their_answer(model: Any, tokenizer: Any, question: str, context: str) -> str:
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    windows = tokenizer(
        question.strip(), context, truncation="only_second", max_length=LENGTH, stride=OVERLAP,
        **options,
    )  # fmt: skip
    best = []
    for index, ids in enumerate(windows["input_ids"]):
        with torch.inference_mode():
            logits = model(torch.tensor([ids]))
        sums = (logits.start_logits[0, :, None] + logits.end_logits[0]).numpy()
        inside = np.array(windows.sequence_ids(index)) == 1
        first, last = np.indices(sums.shape)
        allowed = inside[first] & inside[last] & (first <= last) & (last - first < LONGEST)
        start, end = np.unravel_index(np.where(allowed, sums, -np.inf).argmax(), sums.shape)
        offsets = windows["offset_mapping"][index]
        best.append((sums[start, end], context[offsets[start][0] : offsets[end][1]]))
    return max(best)[1]


def main(file: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = {
            "task": "question_answering",
            "output": scratch,
            "model": {"pretrained": MODEL},
            "data": {"train": str(file), "limit": 1, "max_length": LENGTH},
            "optimizer": {"name": "sgd", "learning_rate": 1e-30},
            "training": {"steps": 1, "batch_size": 1},
        }
        run = jaxtrain.train(config)
        print(json.dumps(run.evaluate(file)), flush=True)
        ours = run.predict(file)
    model = AutoModelForQuestionAnswering.from_pretrained(MODEL).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    theirs = [
        their_answer(model, tokenizer, asked["question"], paragraph["context"])
        for article in json.loads(file.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
    ]
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"{same:,} of {len(theirs):,} answers are those of transformers' logits.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="questions in SQuAD's form")
    main(parser.parse_args().file)
