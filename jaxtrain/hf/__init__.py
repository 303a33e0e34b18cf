"""Hugging Face models: hub access, the weight map, and one short file per family."""
