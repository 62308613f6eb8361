"""The optimiser's step, and the loop around it."""
