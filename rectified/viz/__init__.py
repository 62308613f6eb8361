"""Plots, drawn from arrays."""
