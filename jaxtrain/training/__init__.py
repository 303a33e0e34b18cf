"""State, step, loop, optimiser, early stopping and plateau."""
