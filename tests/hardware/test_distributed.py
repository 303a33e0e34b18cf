import os
import signal
import socket
import time

import jax
import numpy as np
import pytest

from jaxtrain.config.schema import DistributedConfig, HardwareConfig
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hardware import distributed, sharding
from jaxtrain.hardware.devices import describe, memory_limit, start_backend
from tests.hardware import children

pytestmark = pytest.mark.slow

BATCH = np.arange(64, dtype=np.float32).reshape(8, 8)


def one_of_two_hosts(port, me):
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append("SIGTERM"))
    settings = DistributedConfig(coordinator=f"127.0.0.1:{port}", processes=2, process_id=me)
    start_backend(HardwareConfig(distributed=settings))
    devices = start_backend(HardwareConfig(distributed=settings))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.05)

    seen = {"line": describe(devices), "main": distributed.is_main(), "signals": signals}
    for tensor_parallel in (1, 2, 4):
        mesh = sharding.make_mesh(devices, tensor_parallel)
        rows = sharding.local_rows(mesh, 8)
        weights = {"up/kernel": BATCH}
        with jax.transfer_guard("disallow"):
            rules = sharding.state_shardings(weights, mesh, fsdp=True)
            kernel = sharding.to_device(BATCH, rules["up/kernel"])
            scale = sharding.to_device(np.float32(2), sharding.replicated(mesh))
            batch = sharding.shard_rows(BATCH[rows], mesh)
            stack = sharding.shard_rows({"x": BATCH[:3, rows], "y": None}, mesh, axis=1)
        np.testing.assert_array_equal(sharding.to_host(stack)["x"], BATCH[:3])
        product = jax.jit(lambda x, w, s: x @ w * s)(batch, kernel, scale)
        np.testing.assert_array_equal(sharding.to_host(product), BATCH @ BATCH * 2)
        seen[f"rows {tensor_parallel}"] = [rows.start, rows.stop]

    distributed.barrier("placed")
    seen["votes"] = [distributed.agree([me == turn, False]) for turn in range(3)]
    seen["value"] = distributed.from_main({"from": me})
    seen["limit"] = memory_limit(devices, f"{me + 1}GB")
    with pytest.raises(JaxtrainError, match="out of step"):
        distributed.barrier(f"place {me}")
    return seen


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.core
def test_two_processes_share_a_mesh_and_agree():
    port = free_port()
    hosts = [children.start(one_of_two_hosts, port, me, JAX_NUM_CPU_DEVICES="2") for me in (0, 1)]
    for me, seen in enumerate(children.results(*hosts)):
        assert seen == {
            "line": "Using 4 CPU devices on 2 hosts.",
            "main": me == 0,
            "signals": ["SIGTERM"],
            "rows 1": [4 * me, 4 * me + 4],
            "rows 2": [4 * me, 4 * me + 4],
            "rows 4": [0, 8],
            "votes": [[True, False], [True, False], [False, False]],
            "value": {"from": 0},
            "limit": 10**9,
        }


def one_of_two_hosts_with_three_devices(port, me):
    settings = DistributedConfig(coordinator=f"127.0.0.1:{port}", processes=2, process_id=me)
    mesh = sharding.make_mesh(start_backend(HardwareConfig(distributed=settings)), 2)
    rows = sharding.local_rows(mesh, 6)
    batch = sharding.shard_rows(BATCH[rows], mesh)
    seen = [shard.data.tolist() for shard in batch.addressable_shards]
    distributed.barrier("placed")
    return [rows.start, rows.stop], batch.shape, seen


@pytest.mark.core
def test_a_tensor_parallel_group_may_span_two_hosts():
    port, host = free_port(), one_of_two_hosts_with_three_devices
    hosts = [children.start(host, port, me, JAX_NUM_CPU_DEVICES="3") for me in (0, 1)]
    top, middle, bottom = BATCH[:6].reshape(3, 2, 8).tolist()
    assert children.results(*hosts) == [
        [[0, 4], [6, 8], [top, top, middle]],
        [[2, 6], [6, 8], [middle, bottom, bottom]],
    ]


def test_one_host_needs_nobody():
    distributed.join_hosts(DistributedConfig(coordinator="localhost:1", processes=1, process_id=0))
    distributed.barrier("alone")
    assert not jax.distributed.is_initialized()
    assert distributed.is_main()
    assert distributed.agree([True, False]) == [True, False]
    assert distributed.from_main((1, 2)) == (1, 2)


@pytest.mark.parametrize(
    ("environment", "cluster"),
    [
        ({}, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_HOST_BOUNDS": "1,1,1"}, None),
        ({"TPU_WORKER_HOSTNAMES": "WARNING: could not determine hosts, set them"}, None),
        ({"TPU_WORKER_HOSTNAMES": "w-0,w-1"}, "tpu"),
        ({"TPU_HOST_BOUNDS": "1,2,1"}, "tpu"),
        ({"SLURM_NTASKS": "4"}, None),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}, "slurm"),
        ({"OMPI_COMM_WORLD_SIZE": "1"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "ompi"),
        ({"KUBERNETES_SERVICE_HOST": "kubernetes"}, None),
    ],
)
def test_only_a_job_of_several_processes_is_a_cluster(environment, cluster):
    assert distributed.detect_cluster(environment) == cluster


@pytest.mark.parametrize(
    ("coordinator", "process_id", "message"),
    [("localhost", 0, "host:port"), ("localhost:1", 2, "0 to 1"), ("localhost:1", 0, "before JAX")],
)
def test_settings_that_cannot_work_are_refused(coordinator, process_id, message):
    jax.devices()
    settings = DistributedConfig(coordinator=coordinator, processes=2, process_id=process_id)
    with pytest.raises(UserError, match=message):
        distributed.join_hosts(settings)
