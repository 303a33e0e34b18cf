import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.models.parts import quick_to_trace


@pytest.mark.core
def test_a_quick_stream_draws_flaxs_keys_and_asks_no_tracer_for_its_sharding(monkeypatch):
    def keys(seed, change):
        stream = change(nnx.Rngs(seed).default)
        return [jax.random.key_data(stream()) for _ in range(3)]

    draw, seed, asked = jax.jit(keys, static_argnums=1), jax.random.key(7), []
    plain = draw(seed, lambda stream: stream)

    def refuse(tracer):
        asked.append(tracer)
        raise AttributeError

    monkeypatch.setattr(jax.core.Tracer, "sharding", property(refuse))
    np.testing.assert_array_equal(draw(seed, quick_to_trace), plain)
    assert not [tracer for tracer in asked if tracer.dtype == np.uint32]
