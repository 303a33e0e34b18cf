"""whisper-tiny on the spoken digits with Seq2SeqTrainer, as in configs/fsdd_whisper.yaml.

python scripts/peers/fsdd_whisper.py data/fsdd
"""

import csv
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import soundfile
import transformers
from scipy.signal import resample_poly

NAME = "openai/whisper-tiny"


def main(folder: Path) -> None:
    processor = transformers.WhisperProcessor.from_pretrained(
        NAME, language="en", task="transcribe"
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
    train, test = (
        list(csv.DictReader((folder / name).read_text().splitlines()))
        for name in ("train.csv", "test.csv")
    )

    def collate(rows: list[dict[str, str]]) -> dict[str, Any]:
        sounds = (soundfile.read(folder / row["path"]) for row in rows)
        clips = [resample_poly(samples, 16_000, rate) for samples, rate in sounds]
        heard = processor.feature_extractor(clips, sampling_rate=16_000, return_tensors="pt")
        texts = [" " + row["transcript"] for row in rows]
        written = processor.tokenizer(texts, padding=True, return_tensors="pt")
        labels = written.input_ids.masked_fill(written.attention_mask == 0, -100)
        return {**heard, "labels": labels[:, 1:]}

    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.Seq2SeqTrainingArguments(
            output,
            learning_rate=5e-5,
            num_train_epochs=1,
            per_device_train_batch_size=8,
            predict_with_generate=True,
            remove_unused_columns=False,
            save_strategy="no",
            seed=0,
        )
        trainer = transformers.Seq2SeqTrainer(model, arguments, collate, train)
        trainer.train()
        written = trainer.predict(test, language="en", task="transcribe")
    tokens = np.where(written.predictions < 0, model.config.pad_token_id, written.predictions)
    answers = processor.batch_decode(tokens, skip_special_tokens=True)
    spoken = [re.sub(r"\W+", " ", answer.lower()).strip() for answer in answers]
    print(f"wer {jiwer.wer([row['transcript'] for row in test], spoken):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
