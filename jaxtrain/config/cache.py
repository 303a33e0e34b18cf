"""Where jaxtrain keeps what it can make again: encoded data and compiled programs."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """`$JAXTRAIN_CACHE/kind`, or `~/.cache/jaxtrain/kind`. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxtrain"
    return Path(os.environ.get("JAXTRAIN_CACHE") or default).absolute() / kind
