"""t5-small on DialogSum with transformers' Seq2SeqTrainer, by the recipe in docs/seq2seq.md.

python scripts/peers/dialogsum_t5.py TRAIN.jsonl TEST.jsonl
"""

import sys
import tempfile
from statistics import fmean
from typing import Any

import numpy as np
import transformers
from datasets import Dataset
from rouge_score.rouge_scorer import RougeScorer

NAME = "google-t5/t5-small"


def main(train: str, test: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)

    def encode(row: dict[str, str]) -> dict[str, Any]:
        inputs = tokenizer("summarize: " + row["dialogue"], truncation=True, max_length=512)
        labels = tokenizer(row["summary"], truncation=True, max_length=96).input_ids
        return {**inputs, "labels": labels}

    splits = [Dataset.from_json(file).map(encode) for file in (train, test)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            learning_rate=5e-4,
            num_train_epochs=1,
            per_device_train_batch_size=8,
            predict_with_generate=True,
            save_strategy="no",
            seed=0,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        trainer = transformers.Seq2SeqTrainer(model, arguments, collator, splits[0])
        trainer.train()
        written = trainer.predict(splits[1], max_new_tokens=96, num_beams=1)
    answers = tokenizer.batch_decode(np.maximum(written.predictions, 0), skip_special_tokens=True)
    scores = map(RougeScorer(["rougeL"]).score, splits[1]["summary"], answers)
    print(f"rouge_l {fmean(score['rougeL'].fmeasure for score in scores):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
