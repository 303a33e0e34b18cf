"""Sources, encoders, example order and packing. The outputs are NumPy arrays."""
