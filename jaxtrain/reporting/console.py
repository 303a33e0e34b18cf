"""What a run prints: its messages, and the model's table."""

import logging
import math
import re
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tqdm import TqdmWarning, tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OURS = logging.Filter("jaxtrain")


class _Console(logging.Handler):
    """Looks up its stream at each write, because notebooks and tests replace it."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[tuple[int, str]] = set()

    def emit(self, record: logging.LogRecord) -> None:
        _keep_root_from_repeating()
        try:
            if record.levelno == logging.WARNING and in_kernel():
                # A cell that suggests, trains and predicts reads the same file each time.
                said = sys.modules["IPython"].get_ipython().execution_count, record.getMessage()
                if said in self._warned:
                    return
                self._warned.add(said)
            mark = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
            # A label or file name could otherwise hold a command for the terminal.
            text = _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], self.format(record))
            # A notebook paints stderr red, and a command keeps stdout for its results.
            stream = sys.stdout if in_kernel() and not mark else sys.stderr
            tqdm.write(f"{mark}{text}\n", file=stream, end="")  # Above any progress bar.
            stream.flush()
        except Exception:
            self.handleError(record)


_CONSOLE = _Console()


def show_messages() -> None:
    """Prints the `jaxtrain` logger. Calling it again changes nothing."""
    logger = logging.getLogger("jaxtrain")
    logger.addHandler(_CONSOLE)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if in_kernel():  # huggingface_hub's bars are widgets there, and without ipywidgets are off.
        warnings.filterwarnings("ignore", "IProgress not found", TqdmWarning)


def in_kernel() -> bool:
    """Whether this is a notebook's process."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _keep_root_from_repeating() -> None:
    # Libraries give the root logger a console at any time. Its files should still get our lines.
    for handler in logging.root.handlers:
        if getattr(handler, "stream", False) in (sys.stderr, sys.stdout, sys.__stderr__):
            handler.addFilter(_is_not_ours)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not _OURS.filter(record)


class _Parameter(NamedTuple):
    shape: tuple[int, ...]
    trainable: bool


def parameter_table(shapes: Mapping[str, tuple[int, ...]], trainable: Collection[str]) -> str:
    """A row per layer, with its shapes and parameter count. Identical blocks share their rows."""
    from flax.traverse_util import unflatten_dict  # It imports JAX.

    trainable = set(trainable)
    parameters = {path: _Parameter(tuple(s), path in trainable) for path, s in shapes.items()}
    rows = [
        ("Layer", "Shapes", "Parameters", "Trainable"),
        *_layer_rows(unflatten_dict(parameters, sep="/"), "", 1),
        ("Total", "", *_counts(parameters, 1)),
    ]
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    header, *body, footer = (f"{w:<{a}}  {x:<{b}}  {y:>{c}}  {z:>{d}}" for w, x, y, z in rows)
    rule = "-" * len(header)
    return "\n".join([header, rule, *body, rule, footer])


def _counts(parameters: dict, copies: int) -> tuple[str, str]:
    """All the parameters, and the trainable ones."""
    from clu.parameter_overview import count_parameters  # It imports JAX.

    trainable = {name: parameter for name, parameter in parameters.items() if parameter.trainable}
    total, learned = (copies * int(count_parameters(part)) for part in (parameters, trainable))
    return f"{total:,}", f"{learned:,}"


def _layer_rows(node: dict, path: str, copies: int) -> list[tuple[str, str, str, str]]:
    rows = []
    arrays = {name: child for name, child in node.items() if isinstance(child, _Parameter)}
    if arrays:
        # The largest first, so that a kernel comes before its bias.
        ordered = sorted(arrays.items(), key=lambda item: -math.prod(item[1].shape))
        text = ", ".join(f"{name} {'x'.join(map(str, s)) or 'scalar'}" for name, (s, _) in ordered)
        rows.append((path.rstrip("/") or "(model)", text, *_counts(arrays, copies)))
    for names in _identical_runs({n: child for n, child in node.items() if n not in arrays}):
        name = names[0] if len(names) == 1 else f"{names[0]}-{names[-1]}"
        rows += _layer_rows(node[names[0]], f"{path}{name}/", copies * len(names))
    return rows


def _identical_runs(children: dict) -> list[list[str]]:
    """Groups consecutively numbered children that have the same contents."""
    numbered = sorted((name for name in children if name.isdecimal()), key=int)
    runs: list[list[str]] = []
    for name in numbered:
        if runs and int(name) == int(runs[-1][-1]) + 1 and children[name] == children[runs[-1][0]]:
            runs[-1].append(name)
        else:
            runs.append([name])
    return runs + [[name] for name in children if not name.isdecimal()]
