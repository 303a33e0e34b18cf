"""Attention, convolution, dropout and products, each computed as its platform does best."""
