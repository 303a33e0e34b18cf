"""JAX imports this when it finds itself on Colab."""
