"""Several hosts: joining them, and making them agree.

Hosts talk through the coordinator's key-value store and not through device collectives, which
would have to be ordered against those of a checkpoint being saved in the background. Every host
must make the same calls in the same order, from one thread.
"""

import itertools
import json
import math
import os
import re
import signal
import threading
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax

from jaxtrain.config.schema import DistributedConfig
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware.jax_internals import backends_are_initialized, key_value_store

T = TypeVar("T")

# Long enough for one host to prepare data alone. A dead host is found sooner, by its heartbeat.
_TIMEOUT_MS = 6 * 3600 * 1000
_rounds = itertools.count()


def detect_cluster(environment: Mapping[str, str]) -> str | None:
    """`slurm`, `ompi` or `tpu` if these variables describe a job of several processes."""

    def count(name: str) -> int:
        return math.prod(int(number) for number in re.findall(r"\d+", environment.get(name, "")))

    # A batch script has SLURM_NTASKS too, but only what srun starts has a step.
    if count("SLURM_NTASKS") > 1 and count("SLURM_STEP_NUM_TASKS") > 1:
        return "slurm"
    if count("OMPI_COMM_WORLD_SIZE") > 1:
        return "ompi"
    # On one host, this variable may hold a warning from libtpu in place of a name.
    if re.fullmatch(r"[\w.:-]+(,[\w.:-]+)+", environment.get("TPU_WORKER_HOSTNAMES", "")):
        return "tpu"
    return "tpu" if count("TPU_HOST_BOUNDS") > 1 or count("MEGASCALE_NUM_SLICES") > 1 else None


def join_hosts(settings: DistributedConfig | None) -> None:
    """Joins the other processes, if there are any and that has not been done."""
    if jax.distributed.is_initialized():
        return
    if settings:
        arguments = _explicit_arguments(settings)
        if settings.processes == 1:
            return
    elif cluster := detect_cluster(os.environ):
        # Left to search, JAX may ask the cloud's metadata server. Only a TPU pod needs that.
        arguments = {"cluster_detection_method": None if cluster == "tpu" else cluster}
    else:
        return
    if backends_are_initialized():
        raise UserError(
            "Several hosts must join before JAX is used, and it already has been. Call "
            "jax.distributed.initialize() first, or start with `jaxtrain train`."
        )
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(**arguments)
    except (RuntimeError, ValueError) as error:
        raise JaxtrainError(
            f"Could not join the other hosts: {error}\nCheck hardware.distributed on each."
        ) from error
    # Joining installs a handler that swallows SIGTERM, which has to stop and save the run.
    if on_terminate is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)


def _explicit_arguments(settings: DistributedConfig) -> dict[str, Any]:
    host, _, port = settings.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise UserError(
            f"hardware.distributed.coordinator is {settings.coordinator!r}. "
            "Write it as host:port, such as trainer-0:8476."
        )
    if settings.process_id >= settings.processes:
        raise UserError(
            f"hardware.distributed.process_id is {settings.process_id}, but with "
            f"{settings.processes} processes it runs from 0 to {settings.processes - 1}."
        )
    is_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    return {
        "coordinator_address": settings.coordinator,
        "num_processes": settings.processes,
        "process_id": settings.process_id,
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, even for a job that stays on this machine.
        "coordinator_bind_address": settings.coordinator if is_loopback else None,
    }


def host_count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_main() -> bool:
    """Whether this is the host that logs and writes. On one host, this starts no back end."""
    return host_count() == 1 or jax.process_index() == 0


def barrier(name: str) -> None:
    """Waits until every host is here."""
    _exchange(f"barrier {name}", None)


def agree(flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether any host has set it."""
    everyone = _exchange("agree", [bool(flag) for flag in flags])
    return [any(votes) for votes in zip(*everyone, strict=True)]


def from_main(value: T) -> T:
    """The main host's `value`, which travels as JSON."""
    return _exchange("from_main", value if is_main() else None)[0]


def _exchange(purpose: str, value: Any) -> list[Any]:
    """Every host's value, in the order of the hosts."""
    if host_count() == 1:
        return [value]
    store = key_value_store()
    turn, me = next(_rounds), jax.process_index()
    try:
        store.key_value_set(f"jaxtrain/{turn}/{me}", json.dumps([purpose, value]))
        replies = [
            json.loads(store.blocking_key_value_get(f"jaxtrain/{turn}/{host}", _TIMEOUT_MS))
            for host in range(host_count())
        ]
        if turn:  # Every host has written this turn, so all have read the last.
            store.key_value_delete(f"jaxtrain/{turn - 1}/{me}")
    except RuntimeError as error:
        raise JaxtrainError(f"Lost touch with another host at {purpose!r}: {error}") from error
    purposes = [theirs for theirs, _ in replies]
    if set(purposes) != {purpose}:
        raise JaxtrainError(f"The hosts are out of step, at {purposes}. Give all the same config.")
    return [theirs for _, theirs in replies]
