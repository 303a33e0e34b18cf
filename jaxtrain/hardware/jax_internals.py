"""Everything that depends on a private name of JAX.

Each name is looked up when it is needed, so a missing one disables only its own feature.
A function is replaced only in a known version of JAX, as its arguments may change under one name.
"""

import copy
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import cache, partial
from importlib import import_module
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxtrain.errors import JaxtrainError

FIRST_UNKNOWN_VERSION = (0, 13)
"""Raise this once the `core` tests pass with it."""

TUNING = "xla_gpu_per_fusion_autotune_cache_dir"
"""Where, under its cache folder, JAX has XLA keep a file for each result of autotuning."""

# The newest Mosaic IR that a libtpu built before each day can read: Kaggle's, then Colab's.
_MOSAIC_VERSIONS = {date(2025, 8, 1): 4, date(2025, 9, 1): 7}
# JAX 0.7.2 refuses every Pallas kernel on a libtpu built before this day.
_OLDEST_FOR_PALLAS = (2025, 8, 1)


def _find(module: str, name: str) -> Any:
    try:
        return getattr(import_module(f"jax._src.{module}"), name, None)
    except ImportError:
        return None


def _replaceable(module: str, name: str) -> Any:
    return _find(module, name) if jax.__version_info__ < FIRST_UNKNOWN_VERSION else None


def _wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `wrapper` gets each call, with the original function as its first argument."""
    if original := _replaceable(module, name):
        setattr(import_module(f"jax._src.{module}"), name, partial(wrapper, original))


def backends_are_initialized() -> bool:
    """Whether JAX has opened its devices. False if unknown, so early settings are still tried."""
    ask = _find("xla_bridge", "backends_are_initialized")
    return bool(ask and ask())


def is_tracer(value: Any) -> bool:
    """False if unknown."""
    return isinstance(value, _find("core", "Tracer") or ())


def leave_narrow_products_at_default(lowered: Any) -> None:
    """Takes `highest` off each product that has no float32 operand, in a lowered program.

    JAX's setting cannot depend on the type. Such a product is as exact without it, and with it
    a compiler may pass over its fastest kernels.
    """
    ir = _find("lib.mlir", "ir")

    def visit(operation: Any) -> Any:
        if operation.name in ("stablehlo.dot_general", "stablehlo.convolution"):
            types = (str(operand.type.element_type) for operand in operation.operands)
            if not any("f32" in each or "f64" in each for each in types):
                operation.attributes["precision_config"] = default
        return ir.WalkResult.ADVANCE

    with suppress(AttributeError):
        module = lowered.compiler_ir("stablehlo")
        one = "#stablehlo<precision DEFAULT>"
        default = ir.Attribute.parse(f"[{one}, {one}]", module.context)
        module.operation.walk(visit)


def hush_idle_cuda_plugin() -> None:
    """A CPU runtime has the GPU's packages too, and JAX logs a traceback when they find no card."""
    logging.getLogger("jax._src.xla_bridge").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    if not record.exc_info or "jax_plugins.xla_cuda" not in record.getMessage():
        return True
    has_gpu = _find("hardware_utils", "has_visible_nvidia_gpu")
    return not has_gpu or has_gpu()


def key_value_store() -> Any:
    """The coordinator's store, once the hosts have joined."""
    store = getattr(_find("distributed", "global_state"), "client", None)
    if store is None:
        raise JaxtrainError(
            f"jaxtrain cannot reach the other hosts through JAX {jax.__version__}. "
            "Upgrade jaxtrain, or install an older JAX."
        )
    return store


def old_mosaic_version(device: jax.Device) -> int | None:
    """The newest Mosaic IR that the device's libtpu reads, or None unless that libtpu is old."""
    build = device.client.platform_version if device.platform == "tpu" else ""
    stamp = re.search(r"Built on .*\((\d+)\)", build)
    if stamp is None:
        return None
    built = datetime.fromtimestamp(int(stamp[1]), UTC).date()
    if built.year < 2020:  # A build from source has no true date.
        return None
    return next((version for day, version in _MOSAIC_VERSIONS.items() if built < day), None)


def fit_pallas_to_libtpu(device: jax.Device) -> None:
    """Has Pallas write kernels that an old libtpu can read. The device may be real or abstract."""
    if version := old_mosaic_version(device):
        _cap_mosaic_version(version)


@cache
def _cap_mosaic_version(version: int) -> None:
    def capped(original: Callable[..., int | None], *arguments: Any) -> int:
        return min(original(*arguments) or version, version)

    # Pallas keeps its other fallbacks for old builds. A run compares the kernel with XLA anyway.
    def is_older(original: Callable[..., bool], *arguments: Any) -> bool:
        return arguments[:3] != _OLDEST_FOR_PALLAS and original(*arguments)

    import_module("jax.experimental.pallas")  # Its private modules import only in this order.
    _wrap("tpu_custom_call", "get_ir_version", capped)
    _wrap("pallas.mosaic.lowering", "is_cloud_tpu_older_than", is_older)


@cache
def assume_default_layouts() -> None:
    """An old libtpu crashes when asked for an absent device's layout. Only for planning."""
    _wrap("interpreters.pxla", "is_default_layout", lambda *_: True)


def replace_jax_cache(build: Callable[[str, Callable[[], Any]], Any]) -> bool:
    """Has JAX use `build(folder, open_jaxs_own)` as its cache. Returns whether it could."""
    names = "get_file_cache", "get_cache_key"
    if not all(_replaceable("compilation_cache", name) for name in names):
        return False

    def without_tuning_folder(argument: Any) -> Any:
        # JAX 0.7 and 0.10 hash this path, which differs from one machine to the next.
        if hasattr(argument, "executable_build_options"):
            argument = copy.deepcopy(argument)
            with suppress(AttributeError):
                setattr(argument.executable_build_options.debug_options, TUNING, "")
        return argument

    def portable_key(original: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
        return original(*map(without_tuning_folder, arguments), **keywords)

    def our_cache(original: Callable[[str], Any], path: str) -> Any:
        return build(path, lambda: original(path)[0]), path

    _wrap("compilation_cache", "get_file_cache", our_cache)
    _wrap("compilation_cache", "get_cache_key", portable_key)
    compilation_cache.reset_cache()
    return True
