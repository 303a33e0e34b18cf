"""What a run prints: its messages, one live status line beneath them, and the model's table."""

import logging
import math
import re
import sys
import threading
from collections.abc import Collection, Mapping

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OURS = logging.Filter("jaxtrain")


class _Console(logging.Handler):
    """Looks up `sys.stderr` at each write, because notebooks and tests replace it."""

    def __init__(self) -> None:
        super().__init__()
        self._status = ""
        self._writing = threading.RLock()

    def emit(self, record: logging.LogRecord) -> None:
        _keep_root_from_repeating()
        try:
            mark = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
            # A label or file name could otherwise hold a command for the terminal.
            text = _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], self.format(record))
            with self._writing:
                self.write(f"{mark}{text}\n", self._status)
        except Exception:
            self.handleError(record)

    def write(self, lines: str, status: str) -> None:
        with self._writing:
            # Spaces erase the line in a Colab cell too, where escape codes may not.
            erase = f"\r{' ' * len(self._status)}\r" if self._status else ""
            self._status = status
            sys.stderr.write(erase + lines + status)
            sys.stderr.flush()


_CONSOLE = _Console()


def show_messages() -> None:
    """Prints the `jaxtrain` logger to stderr. Calling it again changes nothing."""
    logger = logging.getLogger("jaxtrain")
    logger.addHandler(_CONSOLE)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def show_status(line: str) -> None:
    """Replaces the live line that stays beneath the messages. An empty one removes it."""
    _CONSOLE.write("", line)


def _keep_root_from_repeating() -> None:
    # Libraries give the root logger a console at any time. Its files should still get our lines.
    for handler in logging.root.handlers:
        if getattr(handler, "stream", False) in (sys.stderr, sys.stdout, sys.__stderr__):
            handler.addFilter(_is_not_ours)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not _OURS.filter(record)


def parameter_table(shapes: Mapping[str, tuple[int, ...]], trainable: Collection[str]) -> str:
    """A row per layer, with its shapes and parameter count. Identical blocks share their rows."""
    trainable = set(trainable)
    tree: dict = {}
    for path, shape in shapes.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = (tuple(shape), path in trainable)

    rows = [("Layer", "Shapes", "Parameters", "Trainable"), *_layer_rows(tree, "", 1)]
    total = sum(math.prod(shape) for shape in shapes.values())
    learned = sum(math.prod(shape) for path, shape in shapes.items() if path in trainable)
    rows.append(("Total", "", f"{total:,}", f"{learned:,}"))

    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    header, *body, footer = (f"{w:<{a}}  {x:<{b}}  {y:>{c}}  {z:>{d}}" for w, x, y, z in rows)
    rule = "-" * len(header)
    return "\n".join([header, rule, *body, rule, footer])


def _layer_rows(node: dict, path: str, copies: int) -> list[tuple[str, str, str, str]]:
    rows = []
    arrays = {name: child for name, child in node.items() if isinstance(child, tuple)}
    if arrays:
        # The largest first, so that a kernel comes before its bias.
        ordered = sorted(arrays.items(), key=lambda item: -math.prod(item[1][0]))
        text = ", ".join(f"{name} {'x'.join(map(str, s)) or 'scalar'}" for name, (s, _) in ordered)
        total = copies * sum(math.prod(shape) for shape, _ in arrays.values())
        learned = copies * sum(math.prod(shape) for shape, learns in arrays.values() if learns)
        rows.append((path.rstrip("/") or "(model)", text, f"{total:,}", f"{learned:,}"))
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
