"""An audio transformer like Whisper's encoder, and a classifier of whole clips."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Shaped

from jaxtrain.kernels.context import active_platform
from jaxtrain.kernels.spectrogram import HOP, log_mel
from jaxtrain.models.attention import AttentionContext
from jaxtrain.models.layers import FixedEmbedding, TransformerSpec, gelu, linear, uniform
from jaxtrain.models.parts import Dropout, Network, RowMask
from jaxtrain.models.transformer import Transformer

Waveforms = Shaped[Array, "rows samples"]
"""At 16 kHz, padded with zeros: 16-bit integers, or floats from -1 to 1."""

SAMPLES_PER_POSITION = 2 * HOP


class AudioStem(nnx.Module):
    """A log-mel spectrogram, and two convolutions that give a vector for every second frame."""

    def __init__(
        self, spec: TransformerSpec, rngs: nnx.Rngs, *, bands: int, positions: int
    ) -> None:
        def convolution(inputs: int, stride: int) -> nnx.Conv:
            return nnx.Conv(
                inputs, spec.width, (3,), stride, padding=1, kernel_init=uniform(), rngs=rngs
            )

        self.bands = bands
        self.first, self.second = convolution(bands, 1), convolution(spec.width, 2)
        self.positions = FixedEmbedding(positions, spec.width, rngs)
        self.dropout = Dropout(spec.stem_dropout, rngs)

    def __call__(self, waveforms: Waveforms) -> Float[Array, "rows length width"]:
        scale = 1 / 32768 if waveforms.dtype == jnp.int16 else 1.0
        x = log_mel(waveforms.astype(jnp.float32) * scale, self.bands)
        x = gelu(self.second(gelu(self.first(x))))
        return self.dropout(x.astype(jnp.float32) + self.positions.embedding[...])


class AudioTransformer(Transformer):
    def __call__(
        self, waveforms: Waveforms, mask: RowMask = None
    ) -> Float[Array, "rows length width"]:
        """Every position's features. The silence that pads a clip is not masked out."""
        x = self.stem(waveforms)
        rows, length = x.shape[:2]
        # A TPU's attention kernel takes only whole tiles of 128.
        extra = -length % 128 if active_platform.value == "tpu" else 0
        segments = jnp.pad(jnp.ones((rows, length), jnp.int32), [(0, 0), (0, extra)])
        context = AttentionContext(segments, positions=segments)
        return self.transform(jnp.pad(x, [(0, 0), (0, extra), (0, 0)]), context)[:, :length]


class ProjectedClassifier(nnx.Module):
    """Two linear layers, with nothing between them."""

    def __init__(self, width: int, projected: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.projector = linear(width, projected, True, rngs)
        self.classifier = linear(projected, outputs, True, rngs)

    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows outputs"]:
        return self.classifier(self.projector(x))


class AudioClassifier(Network):
    """Its head reads the mean over the positions.

    transformers takes the mean after the projector. That is linear, so the order does not matter.
    """

    def pool(self, hidden: Float[Array, "rows length width"]) -> Float[Array, "rows width"]:
        return hidden.mean(axis=1)
