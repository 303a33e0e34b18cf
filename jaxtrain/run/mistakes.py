"""A classifier's most confident mistakes, with their text or picture, for the report."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.data.dataset import Dataset
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.source import Source
from jaxtrain.data.splits import Subset, read
from jaxtrain.tasks.classification import Classification

_SHOWN = 12
_LONGEST_TEXT = 600


def worst_mistakes(
    task: Classification, logits: np.ndarray, dataset: Dataset, source: Source, encoder: Encoder
) -> list[dict[str, Any]]:
    truth, guesses = np.asarray(dataset.column("targets")), logits.argmax(axis=-1)
    confidence = np.nan_to_num(task.probabilities(logits).max(axis=-1))
    wrong = np.flatnonzero(truth != guesses)
    worst = np.sort(wrong[np.argsort(-confidence[wrong], kind="stable")[:_SHOWN]])
    if not len(worst):
        return []
    mistakes = [
        {
            "label": task.labels[truth[i]],
            "prediction": task.labels[guesses[i]],
            "confidence": float(confidence[i]),
        }
        | view
        for i, view in zip(worst, _views(dataset.select(worst), source, encoder), strict=True)
    ]
    return sorted(mistakes, key=lambda mistake: -mistake["confidence"])


def _views(examples: Dataset, source: Source, encoder: Encoder) -> list[dict[str, str]]:
    shape = encoder.input_shape
    if len(shape) == 3 and shape[2] in (1, 3):
        return [{"image": _png(pixels)} for pixels in np.asarray(examples.column("inputs"))]
    columns = [
        c for c in encoder.inputs.find_columns(source) if source.columns[c] in ("text", "number")
    ]
    if not columns:
        return [{"text": source.locate(int(row))} for row in examples.rows]
    texts = []
    for rows in read(Subset(source, examples.rows), columns):
        for cells in zip(*(rows.texts(column) for column in columns), strict=True):
            named = " · ".join(
                f"{column}: {cell}" for column, cell in zip(columns, cells, strict=True)
            )
            texts.append({"text": (cells[0] if len(cells) == 1 else named)[:_LONGEST_TEXT]})
    return texts


def _png(pixels: np.ndarray) -> str:
    if pixels.dtype != np.uint8:
        pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.thumbnail((128, 128))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
