"""The entry point: runs a command, and turns its failure into a message and an exit status."""

import io
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from jaxtrain.cli.arguments import build_parser
from jaxtrain.errors import JaxtrainError, UserError, writing
from jaxtrain.hardware.host_memory import keep_freed_memory


def run(arguments: Sequence[str]) -> int:
    """The exit status of a command line."""
    options = build_parser().parse_args(arguments)
    try:
        from jaxtrain.cli import commands
        from jaxtrain.reporting.console import show_messages

        show_messages()
        with writing(getattr(options, "out", None) or "to the disk"):
            return getattr(commands, options.command)(options) or 0
    except (JaxtrainError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command in a process that runs only jaxtrain."""
    signal.signal(signal.SIGTERM, _exit_on_signal)
    sys.unraisablehook = _unless_a_save_failed
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Examples may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:] if arguments is None else arguments))


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Outside the training loop there is nothing to save, but a mirror may have to finish."""
    sys.exit(128 + number)


def _unless_a_save_failed(unraisable: "sys.UnraisableHookArgs") -> None:
    """After one array fails to save, TensorStore reports the rest to a closed event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
