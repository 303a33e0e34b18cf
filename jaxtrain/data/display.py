"""Examples formatted for display."""

import base64
import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.data.augment import image_streams
from jaxtrain.data.dataset import AUDIO, IGNORE, Dataset, Ragged
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.encoders.text import WrittenTarget
from jaxtrain.data.predictions import names_files
from jaxtrain.data.sources.base import Source
from jaxtrain.data.splits import Subset, read
from jaxtrain.data.streams import Batch

_LONGEST_TEXT = 600


def first_examples(train: Dataset, encoder: Encoder) -> tuple[list[dict[str, Any]], str]:
    """What the model gets, read back from the encoded data: three texts as data, and one line."""
    first, show = train.select(np.arange(min(3, len(train)))), encoder.inputs.show
    if encoder.written:
        return _written_examples(first, encoder.written, show)
    columns = first.take(np.arange(len(first)))
    inputs, target = columns[first.streams[-1]], ""
    if (targets := columns.get("targets")) is not None and encoder.target is not None:
        encoded = targets.row(0) if isinstance(targets, Ragged) else targets[0]
        target = f" -> {_target(encoded, encoder)}"
    if not isinstance(inputs, Ragged):
        return [], f"First example: {_printable(show(inputs[0]))}{target}"
    if first.streams[-1] == AUDIO:
        return [], f"First example: {show(inputs.row(0))}{target}"
    examples: list[dict[str, Any]] = [{} for _ in range(len(first))]
    lines: list[str] = []
    for name, ids, scored in encoder.inputs.scored_tokens(columns):
        parts = [_parts(ids.row(row), scored.row(row), show) for row in range(len(first))]
        for row, example in enumerate(examples):
            own = {"text": show(ids.row(row)), "scored": parts[row][1::2]}
            example |= {name: own} if lines else own
        if encoder.labels:  # Tags are scored at each word, which needs no marks.
            lines.append(f"First example: {_printable(show(ids.row(0)))}{target}")
            continue
        marked = (("⟦{}⟧" if n % 2 else "{}").format(_printable(p)) for n, p in enumerate(parts[0]))
        title = "First example, with ⟦what is scored⟧" if parts[0][1:] else "First example"
        title = f"Its {name} side" if lines else title
        lines.append(f"{title}: {_shortened(''.join(marked), 1500)}{target}")
    return examples, "\n".join(lines)


def first_place(train: Dataset) -> str:
    """Where the first example is, since an image's or a clip's figures do not identify it."""
    assert train.source is not None
    return f"It is {_printable(train.source.locate(int(train.source_rows()[0])))}"


def _written_examples(
    first: Dataset, target: WrittenTarget, show: Callable[[np.ndarray], str]
) -> tuple[list[dict[str, Any]], str]:
    """The encoder's input, and then the decoder's tokens."""
    inputs, targets = first.ragged(first.streams[0]), first.ragged("targets")
    sides = [(show(inputs.row(row)), *target.shown(targets.row(row))) for row in range(len(first))]
    line = "First example, with ⟦what is scored⟧: {} -> {}⟦{}⟧".format(*map(_printable, sides[0]))
    return [{"text": "".join(parts), "scored": [parts[-1]]} for parts in sides], line


def _parts(ids: np.ndarray, scored: np.ndarray, show: Callable[[np.ndarray], str]) -> list[str]:
    """A text in stretches, of which every second one is scored."""
    edges = np.flatnonzero(np.diff(scored != 0, prepend=False, append=False))
    return [show(part) if len(part) else "" for part in np.split(ids, edges)]


def _target(encoded: Any, encoder: Encoder) -> str:
    """One example's, as its labels or in its own units."""
    if encoded is None or encoder.target is None:
        return ""
    target, values = encoder.target, np.ravel(encoded)
    if labels := encoder.labels:
        ids = np.flatnonzero(values) if encoder.multi_label else values[values != IGNORE]
        return _printable(", ".join(str(labels[index]) for index in ids) or "no label")
    in_units = target.as_written(values[None])[0] if isinstance(target, ScaledTarget) else values
    shown = ", ".join(f"{value:.6g}" for value in in_units[:8])
    return f"{shown}, ..." if len(in_units) > 8 else shown


def _printable(text: str) -> str:
    """On one line, and with no terminal control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in _shortened(text, 400))


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most * 2 // 3]} [...] {text[-most // 3 :]}"


def displayed(examples: Dataset, encoder: Encoder) -> list[dict[str, str]]:
    """For each example, its `place` in the source, and any `text`, or `image` as PNG in base64.

    Nothing, if the source has changed since they were encoded.
    """
    source = examples.source
    assert source is not None

    def read_them() -> list[dict[str, str]]:
        places = source.places(examples.source_rows().tolist())
        contents = _contents(examples, source, encoder)
        return [{"place": place, **shown} for place, shown in zip(places, contents, strict=True)]

    return source.unless_changed(read_them, "the report shows no examples of mistakes") or []


def _contents(examples: Dataset, source: Source, encoder: Encoder) -> list[dict[str, str]]:
    origins = examples.source_rows()
    shape = encoder.input_shape
    if len(shape) == 3 and shape[2] in (1, 3):
        images = np.asarray(examples.column(examples.streams[0]))
        return [{"image": _pngs(pixels)[0]} for pixels in images]
    columns = [
        c
        for c in encoder.inputs.find_columns(source)
        if source.columns[c] in ("text", "number") or names_files(source, c)
    ]
    if not columns:
        return [{} for _ in origins]
    texts = []
    for rows in read(Subset(source, origins), columns):
        for cells in zip(*(rows.texts(column) for column in columns), strict=True):
            named = " · ".join(map("{}: {}".format, columns, cells))
            texts.append({"text": (cells[0] if len(cells) == 1 else named)[:_LONGEST_TEXT]})
    return texts


def augmented(
    row: Batch, streams: Mapping[str, Any], target: Any, encoder: Encoder
) -> dict[str, Any]:
    """A row's `images`, each `before` and `after` as PNG in base64, and a `caption`.

    `streams` are the changed ones, and so is `target` if it has moved.
    """
    pairs: list[Any] = [
        (encoder.inputs.part(name).columns[0], np.asarray(row.streams[name]), streams[name])
        for name in image_streams(encoder.inputs, streams)
    ]
    if target is not None:
        stored = np.asarray(row.targets)
        both = np.stack([stored.ravel(), target.ravel()]) * encoder.target_std + encoder.target_mean
        pairs.append(("target", *both.reshape(2, *stored.shape)))
    pngs = [(name, *_pngs(before, after)) for name, before, after in pairs]
    images = [{"name": name, "before": before, "after": after} for name, before, after in pngs]
    caption = _target(row.targets, encoder) if target is None else ""
    if row.changes and row.changes.partner and row.changes.share is not None:
        other = _target(row.changes.partner.targets, encoder) if target is None else ""
        mix = f"{float(row.changes.share):.0%} of {other or 'another example'}"
        caption = f"{caption}, with {mix}" if caption else f"With {mix}"
    return {"images": images, "caption": caption}


def _pngs(*images: np.ndarray) -> list[str]:
    """In base64, on one scale: the first's if it is of uint8, else from their least to their most.

    Of channels that are not colours, the first is shown.
    """
    stack = np.stack(images).reshape(len(images), *images[0].shape[:2], -1).astype(np.float64)
    stack = stack[..., :3] if stack.shape[3] in (3, 4) else stack[..., 0]
    if images[0].dtype != np.uint8:
        stack = 255 * (stack - stack.min()) / (np.ptp(stack) or 1)
    pngs = []
    for pixels in stack.round().astype(np.uint8):
        picture, file = Image.fromarray(pixels), io.BytesIO()
        picture.thumbnail((128, 128))
        picture.save(file, "PNG")
        pngs.append(base64.b64encode(file.getvalue()).decode())
    return pngs
