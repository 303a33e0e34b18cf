"""NNX modules. They know no family names, hub or files."""
