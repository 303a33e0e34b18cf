"""Hugging Face models: hub access, the weight map, and a class for each family."""
