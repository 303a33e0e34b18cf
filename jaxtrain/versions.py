"""The versions that jaxtrain works with: of a run's files, and of JAX and Flax."""

import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from importlib import import_module, metadata

from jaxtrain.errors import JaxtrainError, UserError, first_line

FORMAT_VERSION = 1
"""Of a run folder."""
TESTED = {"0.7.2": "0.11.2", "0.10.2": "0.12.8", "0.12.1": "0.12.12"}
"""Flax's version for each of JAX's, oldest first. CI runs every pair."""

_NEWEST = "0.12.1" if sys.version_info >= (3, 12) else "0.10.2"
_EXTRAS = {"libtpu": "tpu", "jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13"}


def check_version(version: int, file: object, newest: int = FORMAT_VERSION) -> None:
    """Refuses any of a run's files that a newer jaxtrain wrote."""
    if version > newest:
        raise UserError(
            f"{file} has format version {version}, and this jaxtrain reads up to {newest}. "
            "Upgrade jaxtrain."
        )


@cache
def require_jax_and_flax() -> None:
    """Imports both. Every way in to either calls this first, most in a package's `__init__`."""
    try:
        import_module("jax")
        import_module("flax.nnx")
    except Exception as error:  # A private name that has changed can raise nearly anything.
        reason = first_line(error)
        raise _mismatch(f"do not import together ({reason})", _others_in(error)) from error
    # Only a notebook's set-up cell, which keeps the runtime's own, gets past the lower bounds.
    for name, oldest in zip(("jax", "flax"), next(iter(TESTED.items())), strict=True):
        if _numbers(import_module(name).__version__) < _numbers(oldest):
            raise _mismatch(f"are too old: jaxtrain needs {name} {oldest} or later")


@cache
def tracing_libraries() -> str:
    """The versions that decide how a user's code is traced."""
    return ", ".join(f"{name} {_version(name)}" for name in ("jaxtrain", "jax", "flax", "optax"))


def _mismatch(problem: str, suspects: Sequence[str] = ()) -> JaxtrainError:
    jax, flax = _version("jax"), _version("flax")
    if jax in TESTED:  # It stays, since an accelerator's libraries match it.
        wanted = [f"jax=={jax}", f"flax=={TESTED[jax]}"]
        if flax == TESTED[jax]:
            wanted += [f"{name}!={_version(name)}" for name in suspects]
    else:
        extras = ",".join(extra for package, extra in _EXTRAS.items() if _version(package))
        wanted = [f"jax{f'[{extras}]' if extras else ''}=={_NEWEST}", f"flax=={TESTED[_NEWEST]}"]
    return JaxtrainError(
        f"jax {jax or '(missing)'} and flax {flax or '(missing)'} {problem}. Run:\n"
        f"  {shlex.join([sys.executable, '-m', 'pip', 'install', *wanted])}\n"
        "In a notebook, restart the session after that."
    )


def _others_in(error: Exception) -> list[str]:
    """The package that raised it, if that is one that JAX or Flax imports."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    is_ours = module in ("jax", "jaxlib", "flax")
    return [] if is_ours else metadata.packages_distributions().get(module, [])[:1]


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
