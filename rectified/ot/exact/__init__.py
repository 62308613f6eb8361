"""The exact solver. `transport.py` tells how its parts work together."""
