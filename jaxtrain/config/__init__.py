"""The config's schema and loading. Imports no JAX, so mistakes are found at once."""
