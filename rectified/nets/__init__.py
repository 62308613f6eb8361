"""Velocity fields, as Flax NNX modules."""
