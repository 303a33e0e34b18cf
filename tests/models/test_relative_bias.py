import numpy as np
import pytest
from flax import nnx

from jaxtrain.models.positions import RelativeBias


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (8, 20), (64, 256)])
def test_each_distance_takes_the_bucket_that_transformers_gives(causal, buckets, max_distance):
    torch = pytest.importorskip("torch")
    from transformers.models.t5.modeling_t5 import T5Attention

    bias, keys = RelativeBias(2, buckets, max_distance, causal, nnx.Rngs(0)), np.arange(700)
    wanted = T5Attention._relative_position_bucket(
        torch.tensor(keys - 350), not causal, buckets, max_distance
    )
    got = bias(np.array([350]), keys)[:, 0].T
    np.testing.assert_array_equal(got, np.asarray(bias.embedding[...])[wanted.numpy()])
