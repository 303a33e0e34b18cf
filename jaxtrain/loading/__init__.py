"""From the `model` section of a config to a module and its weights."""

from jaxtrain.versions import require_jax_and_flax

require_jax_and_flax()
