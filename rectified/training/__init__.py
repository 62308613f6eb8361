"""Fitting, reflow and run directories."""
