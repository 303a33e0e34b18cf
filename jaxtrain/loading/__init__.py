"""From the `model` section of a config to a module and its weights."""
