"""Distributions, built-in and from files."""
