"""Small recordings, made on the spot."""

import numpy as np
import soundfile


def tone(hertz=440.0, seconds=0.5, rate=16000):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def recorded(path, samples=None, rate=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone(rate=rate) if samples is None else samples, rate, **options)
    return path


def two_pitches(folder, each=6):
    """A folder per class, of clips with many lengths. Returns the files in order."""
    random, files = np.random.default_rng(0), []
    for label, hertz in (("high", 3000), ("low", 200)):
        for index in range(each):
            samples = tone(hertz * random.uniform(0.9, 1.1), random.uniform(0.5, 1))
            samples += random.normal(0, 0.01, len(samples))
            files.append(recorded(folder / label / f"{index}.wav", samples))
    return files
