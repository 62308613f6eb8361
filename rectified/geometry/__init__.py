"""Measures of how straight and how optimal a flow is."""
