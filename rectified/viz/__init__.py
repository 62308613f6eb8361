"""Plots. Each draws on `ax`, or on a new figure, and returns the axes."""

from rectified.viz.curves import plot_rounds, plot_solver_errors
from rectified.viz.images import plot_images
from rectified.viz.points import (
    animate,
    plot_coupling,
    plot_field,
    plot_interpolation,
    plot_trajectories,
)
from rectified.viz.projection import plane_of

__all__ = [
    "animate",
    "plane_of",
    "plot_coupling",
    "plot_field",
    "plot_images",
    "plot_interpolation",
    "plot_rounds",
    "plot_solver_errors",
    "plot_trajectories",
]
