import platform
import resource

import jax
import jax.numpy as jnp
import psutil
import pytest

from jaxtrain.hardware import host_memory
from tests.hardware.children import results, start


def faults_and_memory():
    """Page faults in 40 calls that each need 80 MB, with and without reuse; and what is left."""
    host_memory.share_one_heap()
    step = jax.jit(lambda x: jnp.outer(x, x)[::-1] @ x)
    x = jnp.ones(4500)

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(40):
            step(x).block_until_ready()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    plain, memory = faults(), psutil.Process().memory_info().rss
    with host_memory.reusing_memory():
        reusing = faults()
    return plain, reusing, psutil.Process().memory_info().rss - memory


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or psutil.cpu_count() > 8, reason="unused here"
)
def test_steps_reuse_their_memory_and_it_is_given_back():
    [(plain, reusing, left)] = results(start(faults_and_memory))
    assert reusing < plain / 2
    assert left < 40e6
