"""PyTorch's and TensorFlow's values as NumPy's. Neither library is imported to tell them."""

from typing import Any

import numpy as np


def comes_from(value: Any, library: str, name: str = "") -> bool:
    """Whether its class, or one that it inherits from, is the library's, and has that name."""
    return any(
        kind.__module__.partition(".")[0] == library and name in ("", kind.__name__)
        for kind in type(value).__mro__
    )


def untensored(value: Any) -> Any:
    """A tensor as an array, wherever it is held. Anything else is left as it is."""
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        value = value.detach().cpu()
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if hasattr(value, "numpy") and comes_from(value, "tensorflow"):
        return value.numpy()
    return value


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)
