import platform
import resource
from contextlib import suppress

import jax
import jax.numpy as jnp
import psutil
import pytest

from jaxtrain.cli.main import main, run
from tests.hardware.children import results, start


def faults_after_starting(owns_process):
    """Page faults in 40 calls that each need 80 MB."""
    with suppress(SystemExit):
        (main if owns_process else run)(["devices"])
    step = jax.jit(lambda x: jnp.outer(x, x)[::-1] @ x)
    x = step(jnp.ones(4500)).block_until_ready()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(40):
        step(x).block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.slow
@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or psutil.cpu_count() > 8, reason="unused here"
)
def test_steps_reuse_their_memory_only_in_the_commands_own_process():
    plain, reusing = results(*(start(faults_after_starting, owns) for owns in (False, True)))
    assert reusing < plain / 2
