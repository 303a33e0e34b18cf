"""Counts the clips on which whisper-tiny, untrained, writes what it writes in transformers.

python scripts/peers/whisper_transcripts.py data/fsdd/recordings/*_theo_0.wav
"""

import sys

import soundfile
import transformers
from scipy.signal import resample_poly

import jaxtrain

NAME = "openai/whisper-tiny"


def main(files: list[str]) -> None:
    processor = transformers.WhisperProcessor.from_pretrained(NAME)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
    clips = [resample_poly(samples, 16_000, rate) for samples, rate in map(soundfile.read, files)]
    heard = processor.feature_extractor(clips, sampling_rate=16_000, return_tensors="pt")
    for beams in (1, 4):
        tokens = model.generate(**heard, language="en", num_beams=beams, max_new_tokens=20)
        theirs = processor.batch_decode(tokens, skip_special_tokens=True)
        settings = {"data.language": "en", "generation.beams": beams}
        run = jaxtrain.load(NAME, settings=settings | {"generation.max_new_tokens": 20})
        pairs = [(a, b.strip()) for a, b in zip(run.predict(files), theirs, strict=True)]
        others = [pair for pair in pairs if pair[0] != pair[1]]
        print(f"{beams} beams: {len(files) - len(others)} of {len(files)} are the same.", *others)


if __name__ == "__main__":
    main(sys.argv[1:])
