"""What one call of `jaxtrain.train`, or one command, asks for."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtrain.config.schema import Config


@dataclass(frozen=True)
class Request:
    config: Config
    factory: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    given: Mapping[str, object] = field(default_factory=dict)
    """Python objects that stand in for the config's splits."""
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] = ()
    restart: bool = False
    started: float = field(default_factory=time.monotonic)
    """`time_limit` counts from here."""
