"""Whisper's log-mel spectrogram, by matrix products. A TPU is far quicker at those than at FFTs."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

WINDOW, HOP = 400, 160
"""In samples, at 16 kHz."""
_TOP_FREQUENCY = 8000

# The bands span eight orders of magnitude, which products of 16-bit numbers cannot hold.
_product = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def log_mel(
    waveforms: Float[Array, "rows samples"], bands: int
) -> Float[Array, "rows frames bands"]:
    rows, frames, spanned = waveforms.shape[0], waveforms.shape[1] // HOP, -(-WINDOW // HOP)
    centred = jnp.pad(waveforms, [(0, 0), (WINDOW // 2, WINDOW // 2)], mode="reflect")
    # A window is some hops side by side, so overlapping windows need no gather.
    hops = centred[:, : (frames + spanned - 1) * HOP].reshape(rows, frames + spanned - 1, HOP)
    windows = jnp.concatenate([hops[:, i : i + frames] for i in range(spanned)], axis=-1)
    real, imaginary = (_product(windows[..., :WINDOW], waves) for waves in _fourier_basis())
    power = _product(jnp.square(real) + jnp.square(imaginary), _mel_filters(bands))
    logs = jnp.log10(jnp.maximum(power, 1e-10))
    return (jnp.maximum(logs, logs.max(axis=(1, 2), keepdims=True) - 8) + 4) / 4


@cache
def _fourier_basis() -> Float[np.ndarray, "2 window frequencies"]:
    """Cosines and sines, under a Hann window."""
    turns = 2 * np.pi * np.arange(WINDOW)[:, None] / WINDOW
    angles, hann = turns * np.arange(WINDOW // 2 + 1), (1 - np.cos(turns)) / 2
    return (np.stack([np.cos(angles), np.sin(angles)]) * hann).astype(np.float32)


@cache
def _mel_filters(bands: int) -> Float[np.ndarray, "frequencies bands"]:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_TOP_FREQUENCY / 1000) / step, bands + 2)
    edges = np.where(mels < 15, 1000 * mels / 15, 1000 * np.exp(step * (mels - 15)))
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, _TOP_FREQUENCY, WINDOW // 2 + 1)[:, None]
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return (triangles.clip(0) * 2 / (high - low)).astype(np.float32)
