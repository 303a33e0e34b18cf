"""From a config to a trained model. Start at `trainer.py`."""

from jaxtrain.versions import require_jax_and_flax

require_jax_and_flax()
