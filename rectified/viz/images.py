"""Samples as a grid of pictures."""

import math

import numpy as np
from matplotlib.axes import Axes

from rectified.data.images import is_image
from rectified.devices import Array
from rectified.errors import InputError
from rectified.viz.style import axes_or_new


def plot_images(
    images: Array,
    *,
    columns: int | None = None,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Pictures of shape `(n, height, width)` or `(n, height, width, 3)`, row by row.

    `limits` are the values shown as black and white; by default, the pictures' own range.
    """
    images = np.asarray(images, float)
    if not is_image(images.shape[1:]):
        raise InputError(f"shape {images.shape} is not that of pictures: reshape them first")
    low, high = limits or (images.min(), images.max())
    n, height, width = images.shape[:3]
    columns = columns or math.ceil(n**0.5)
    rows = math.ceil(n / columns)
    tiles = np.ones((rows * columns, height + 1, width + 1, 3))
    tiles[:n, :-1, :-1] = (images.reshape(n, height, width, -1) - low) / (high - low or 1)
    strips = tiles.reshape(rows, columns, height + 1, -1).swapaxes(1, 2)
    sheet = strips.reshape(rows * (height + 1), -1, 3)
    ax = axes_or_new(ax, (6, 6 * rows / columns))
    ax.imshow(sheet[:-1, :-1].clip(0, 1), interpolation="nearest")
    ax.set_axis_off()
    return ax
