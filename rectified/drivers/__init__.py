"""Whole methods, such as reflow, and their presets."""
