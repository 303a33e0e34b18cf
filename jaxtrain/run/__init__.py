"""Assembles a run from a config; loads, evaluates and predicts."""
