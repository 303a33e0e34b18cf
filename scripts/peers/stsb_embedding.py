"""The recipe of configs/stsb_embedding.yaml, with sentence-transformers.

python scripts/peers/stsb_embedding.py FOLDER   # it holds train.csv, dev.csv and test.csv
"""

import sys
import tempfile
from pathlib import Path

from datasets import Dataset
from scipy.stats import spearmanr
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss


def main(folder: Path) -> None:
    splits = {n: Dataset.from_csv(str(folder / f"{n}.csv")) for n in ("train", "dev", "test")}
    model = SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", config_kwargs={"attention_probs_dropout_prob": 0}
    )

    def spearman(split: str) -> float:
        first, second = (model.encode(list(splits[split][f"sentence{n}"])) for n in (1, 2))
        cosines = model.similarity_pairwise(first, second)
        return spearmanr(list(splits[split]["score"]), cosines).statistic

    print(f"Untrained: test {spearman('test'):.4f}")
    with tempfile.TemporaryDirectory() as output:
        arguments = SentenceTransformerTrainingArguments(
            output,
            learning_rate=5e-5,
            warmup_steps=0.1,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            save_strategy="no",
            report_to="none",
        )
        train = splits["train"].map(lambda row: {"score": row["score"] / 5})
        loss = CosineSimilarityLoss(model)
        SentenceTransformerTrainer(model, arguments, train_dataset=train, loss=loss).train()
    print(f"Trained: dev {spearman('dev'):.4f}, test {spearman('test'):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
