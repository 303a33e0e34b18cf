"""configs/sst2_modernbert.yaml with transformers' Trainer. It prints the accuracy on dev.

python scripts/peers/sst2_modernbert.py FOLDER    # GLUE's SST-2: train.tsv and dev.tsv
"""

import csv
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import transformers

MODEL, ROWS = "answerdotai/ModernBERT-base", 4000


class ShortPaddingTrainer(transformers.Trainer):
    """The same batches and loss, in parts of like length: most of a batch would be padding."""

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        if return_outputs:
            return super().compute_loss(model, inputs, return_outputs)
        lengths, total = inputs["attention_mask"].sum(dim=1), 0
        for rows in lengths.argsort().chunk(4):
            part = {k: inputs[k][rows, : lengths[rows].max()] for k in inputs.keys() - {"labels"}}
            total += model(**part, labels=inputs["labels"][rows]).loss * len(rows)
        return total / len(lengths)


def main(folder: Path) -> None:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def examples(name: str) -> list[dict[str, Any]]:
        with (folder / name).open(encoding="utf-8") as file:
            rows = islice(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE), ROWS)
            return [{**tokenizer(row["sentence"]), "label": int(row["label"])} for row in rows]

    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            learning_rate=5e-5,
            warmup_steps=12,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            logging_steps=25,
            save_strategy="no",
            report_to="none",
        )
        trainer = ShortPaddingTrainer(
            transformers.AutoModelForSequenceClassification.from_pretrained(MODEL),
            arguments,
            train_dataset=examples("train.tsv"),
            processing_class=tokenizer,
        )
        trainer.train()
        scored = trainer.predict(examples("dev.tsv"))
    print(f"accuracy {(scored.predictions.argmax(axis=-1) == scored.label_ids).mean():.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
