"""Optimal transport between point clouds, with no network involved."""
