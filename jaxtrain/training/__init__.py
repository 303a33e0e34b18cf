"""From a config to a trained model. Start at `trainer.py`."""
