"""Sources, encoders, example order and packing. NumPy comes out."""
