"""The built-in data set: the 1,797 handwritten digits of scikit-learn's `load_digits`.

They are the test set of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository, 1998). A copy lies beside this file, since importing scikit-learn
takes longer than training on them.
"""

from pathlib import Path

import numpy as np

from jaxtrain.data.sources.arrays import ArraySource


def digits() -> ArraySource:
    """The pictures as `[8, 8, 1]` in 0..1, and their labels."""
    with np.load(Path(__file__).with_suffix(".npz")) as stored:
        x, y = (stored["x"] / 16).astype(np.float32), stored["y"].astype(np.int64)
    return ArraySource("sklearn:digits", x, y)
