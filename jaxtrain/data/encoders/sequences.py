"""Rows of numbers over time, for a recurrent model that otherwise reads words."""

import logging
import math

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.arrays import ArrayInput, are_ids
from jaxtrain.data.encoders.base import cells
from jaxtrain.data.encoders.columns import of_kind
from jaxtrain.data.encoders.profile import is_id_name
from jaxtrain.data.source import Source
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

logger = logging.getLogger(__name__)


def fit_sequences(
    config: Config, train: Source, named: list[str], candidates: list[str]
) -> ArrayInput | None:
    """As `[time, features]`. None if the inputs are texts or word ids."""
    wanted, columns = tuple(config.data.shape or ()), named or candidates
    if arrays := of_kind(train, columns, "array"):
        if len(named) > 1:
            raise UserError("data.inputs: an lstm reads one column of sequences. Name it alone.")
        columns = arrays[:1]
    elif wanted and not of_kind(train, columns, "text", "list"):
        columns = named or [c for c in of_kind(train, columns, "number") if not is_id_name(c)]
    else:
        return None
    stored = cells(next(read(train, columns, at_once=1)), columns).shape[1:] if columns else (0,)
    if len(stored) == 1 and not wanted and _holds_ids(train, columns[0]):
        return None
    shape = wanted or stored
    if len(shape) > 2 or math.prod(shape) != math.prod(stored):
        asked = f", and data.shape is {list(wanted)}" if wanted else ""
        raise UserError(
            f"An lstm reads rows of [time] or [time, features], but each row of {train.name} has "
            f"the shape {list(stored)}{asked}. Reshape them; for images, set model.name: cnn."
        )
    return ArrayInput(columns=columns, shape=(*shape, 1)[:2]).measured_on(train)


def _holds_ids(train: Source, column: str) -> bool:
    are_floats = False
    for rows in read(train, [column], at_once=1024):
        if not are_ids(values := rows.arrays(column)):
            return False
        are_floats = values.dtype.kind == "f"
    if are_floats:  # Ids are often padded into an array of float zeros.
        logger.warning(
            "%s holds only whole numbers, which are read as word ids. If they are quantities, "
            "give them as [rows, time, 1].",
            train.name,
        )
    return True
