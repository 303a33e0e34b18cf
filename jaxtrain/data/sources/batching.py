"""Tells batches from single examples, where a data set does not say which it yields."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.data.sources.spool import Spool, is_pixels


def could_be_batches(columns: Sequence[Spool]) -> bool:
    """Whether the parts of each item have one length."""
    first, *others = (column.lengths() for column in columns)
    return bool(first.min() >= 0) and all(np.array_equal(first, other) for other in others)


def are_batches(columns: Sequence[Spool]) -> bool | None:
    """None if both readings make sense."""
    if not could_be_batches(columns):
        return False
    if any(form.sort == "list" for column in columns for form in column.forms):
        return True  # One example is never a list of pictures, or of arrays.
    forms, lengths = [column.forms[0] for column in columns], columns[0].lengths()
    is_flat = all(len(form.shape) == 1 for form in forms)
    is_even = len(set(lengths[:-1].tolist())) <= 1
    is_last_short = is_even and lengths[-1] < lengths[0]
    if len(columns) > 1 and is_last_short and (len(lengths) > 2 or not is_flat):
        return True
    if forms[0].sort == "json":  # Texts; or else one sentence's words, or one chat's turns.
        cells = (cell for column in columns for cell in column[:1][0])
        return any(isinstance(c, list) or (isinstance(c, str) and " " in c.strip()) for c in cells)
    if len(columns) == 1:
        if len({form.shape for form in columns[0].forms}) == 1:
            return None
        # Examples of several sizes are word ids or pictures.
        return not is_flat and not all(map(is_pixels, columns[0].forms))
    # Parts that share a second axis too may be a picture and its mask, or aligned sequences.
    if lengths.max() == 1 or len({form.shape[1:2] for form in forms}) > 1:
        return True
    return False if is_flat and not is_even else None
