"""Calls functions in a child process, where a library's crash or hang ends only that call.

The child sees no accelerator, and dies with its parent. Arguments and results travel as JSON.
"""

import codecs
import fcntl
import importlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from jaxtrain.errors import JaxtrainError, quoted

IMPORT_SECONDS = 180.0
"""From the cold disk of a new runtime, a large library can take a minute."""
MOST_CHARACTERS = 400

_POLL_SECONDS = 0.2
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "PYTHONFAULTHANDLER": "",  # Its dump would hide a library's own error message.
}


class HelperError(JaxtrainError):
    """Why a call failed, in one line."""

    def __init__(self, reason: str, raised: tuple[str, ...] = ()) -> None:
        self.reason = " ".join(reason.split()).rstrip(".")
        """Whole, unlike the message, so that a secret in it can be found and hidden."""
        super().__init__(self.reason[:MOST_CHARACTERS])
        self.raised = raised
        """The names of the exception's class and its bases. Empty if the child is gone."""
        self.is_lasting = not raised or "ImportError" in raised
        """Whether every later call would fail too."""


class Helper:
    """One child, which the first call starts. It keeps its modules' state between calls."""

    def __init__(self, **variables: str) -> None:
        self._variables = _ENVIRONMENT | variables
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        self.is_closed = False

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        seconds: float,
        echo: TextIO | None = None,
    ) -> Any:
        """Calls a module's function. What it prints is copied to `echo`, or else dropped."""
        request = json.dumps([function.__module__, function.__name__, arguments]) + "\n"
        with self._lock:
            if self.is_closed:
                raise HelperError("its process has ended")
            try:
                reply = json.loads(self._exchange(request.encode(), seconds, echo))
            except BaseException as error:  # A late reply would be taken for the next call's.
                self.close()
                if isinstance(error, OSError):
                    raise HelperError(f"its process could not run: {error}") from error
                raise
        if "raised" in reply:
            raise HelperError(reply["reason"], tuple(reply["raised"]))
        return reply["result"]

    def close(self) -> None:
        """Ends the child. Another thread's call then fails."""
        self.is_closed = True
        with self._lock:
            if process := self._process:
                self._lifeline.close()
                process.kill()
                with suppress(subprocess.TimeoutExpired):  # A hung driver can defer even that.
                    process.wait(2)
                self._channel.close()
                self._output.close()

    def _start(self) -> subprocess.Popen[bytes]:
        # A notebook may have added folders to the path, or have left the one that holds jaxtrain.
        path = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[1])])
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_POLL_SECONDS)
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        with theirs, os.fdopen(watched, "rb"):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno(), watched],
                env=os.environ | self._variables | {"PYTHONPATH": path},
                start_new_session=True,  # Ctrl-C is for the trainer, which then ends this in order.
            )
            # When this process's end closes, Linux ends the child's group with SIGIO, even while
            # it hangs in native code. PR_SET_PDEATHSIG would follow this thread, not this process.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        return self._process

    def _exchange(self, request: bytes, seconds: float, echo: TextIO | None) -> bytes:
        process = self._process or self._start()
        deadline, reply = time.monotonic() + seconds, b""
        start = shown = os.fstat(self._output.fileno()).st_size
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while not reply.endswith(b"\n"):
            is_quiet = True
            with suppress(TimeoutError, ConnectionError):
                if request:
                    request, is_quiet = request[self._channel.send(request) :], False
                elif received := self._channel.recv(1 << 16):
                    reply, is_quiet = reply + received, False
                else:
                    time.sleep(0.01)  # The child is exiting.
            if echo and (printed := self._printed(shown)):
                shown += len(printed)
                print(decoder.decode(printed), end="", file=echo, flush=True)
            if is_quiet and self.is_closed:
                raise HelperError("its process has ended")
            if is_quiet and process.poll() is not None:
                raise HelperError(_cause_of_death(process.returncode, self._printed(start)))
            if is_quiet and time.monotonic() > deadline:
                raise HelperError(f"it gave no answer within {seconds:g} s")
        return reply

    def _printed(self, start: int) -> bytes:
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), size - start, start)


def _cause_of_death(status: int, printed: bytes) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    cause = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited ({status})"
    last_words = printed.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"it {cause}", *last_words])


def import_after_trial(name: str) -> ModuleType:
    """Imports a module that a child has just imported safely. Raises `HelperError`."""
    if sys.modules.get(name) is None:
        with closing(Helper()) as helper:
            helper.call(load, name, seconds=IMPORT_SECONDS)
    try:
        return importlib.import_module(name)
    except Exception as error:  # This process may hold an older version of what the module needs.
        raise HelperError(**_failure(error)) from error


def load(name: str) -> None:
    importlib.import_module(name)


def _failure(error: BaseException) -> dict[str, Any]:
    # Not `first_line`: a failed import often gives its cause on a later line.
    return {"reason": quoted(error), "raised": tuple(kind.__name__ for kind in type(error).__mro__)}


def _serve(channel: socket.socket) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash must not fill the user's folder.
    for line in channel.makefile("rb"):
        module, name, arguments = json.loads(line)
        try:
            result = getattr(importlib.import_module(module), name)(*arguments)
            reply = json.dumps({"result": result})
        except (Exception, SystemExit) as error:
            reply = json.dumps(_failure(error))
        sys.stdout.flush()
        channel.sendall(f"{reply}\n".encode())


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
