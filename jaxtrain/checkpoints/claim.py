"""Keeps a mirror to one command at a time.

A mirror has no locks, and cannot tell whether a command is still alive. So the latest command to
write its name there has it, and each looks for its own name before it changes any file.
"""

import secrets

from jaxtrain.checkpoints.ownership import CLAIM
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.errors import JaxtrainError


class TakenError(JaxtrainError):
    def __init__(self) -> None:
        super().__init__("another command has taken it over")


class Claim:
    def __init__(self, remote: RemoteFolder) -> None:
        self._remote, self._name = remote, secrets.token_hex(16).encode()
        self._predecessor: bytes | None = None
        self._is_taken = False
        remote.before_change = self._before_change

    def look(self) -> None:
        """The command that has the mirror when it is first seen is the one to take over from."""
        if self._predecessor is None:
            self._predecessor = self._holder()

    def check(self) -> bool:
        """Whether this command has the mirror. Raises if another has come since `look`."""
        holder = self._holder()
        # Our own write may have been cut short, or lost with a mount that dropped.
        if holder != self._predecessor and not self._name.startswith(holder):
            raise TakenError
        return holder == self._name

    def take(self) -> None:
        if not self.check():
            self._remote.write_bytes(CLAIM, self._name)
        self._is_taken = True

    def confirm(self) -> None:
        """After writing, since another command may have come during the last file."""
        if self._is_taken:
            self.check()

    def _before_change(self, name: str) -> None:
        if name != CLAIM:
            self.take()

    def _holder(self) -> bytes:
        try:
            return self._remote.read_afresh(CLAIM)
        except FileNotFoundError:
            return b""
