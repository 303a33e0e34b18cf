"""A few pictures of noise, and a short run on them."""

import numpy as np
from PIL import Image

from tests.run.runs import train

SIZES = [(37, 61), (50, 23), (33, 40), (31, 31), (29, 58), (64, 41)]


def pictures():
    random = np.random.RandomState(0)  # Its numbers are the same in every release of NumPy.
    return [Image.fromarray(random.randint(0, 256, (*size, 3), np.uint8)) for size in SIZES]


def trained(folder, model, shape):
    """A run of two large steps, and its probabilities for `pictures()`."""
    for index, picture in enumerate(pictures()):
        (place := folder / "photos" / "abc"[index // 2]).mkdir(parents=True, exist_ok=True)
        picture.save(place / f"{index}.png")
    sections = {
        "model": model,
        "data": {"train": str(folder / "photos"), "shape": shape},
        "training": {"steps": 2, "batch_size": 6},
        "optimizer": {"learning_rate": 0.02, "warmup": 0},
    }
    run = train(folder / "run", sections=sections)
    return run, run.predict(str(folder / "photos"), probabilities=True)
