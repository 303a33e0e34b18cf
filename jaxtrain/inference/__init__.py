"""Scoring, predicting, generating and exporting."""

from jaxtrain.versions import require_jax_and_flax

require_jax_and_flax()
