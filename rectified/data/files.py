"""Arrays in files."""

from pathlib import Path

import numpy as np

from rectified.errors import InputError


def require_npy(path: Path) -> None:
    """Refuse a format that is not supported."""
    if path.suffix.lower() != ".npy":
        raise InputError(f"{path} is not a .npy file, which is the format that rectified uses")


def read_array(path: Path) -> np.ndarray:
    """The array in a `.npy` file, memory-mapped. Pickled objects are refused."""
    require_npy(path)
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InputError(f"{path} is not a whole .npy file of numbers or text: {error}") from None


def write_array(path: Path, array: np.ndarray) -> None:
    """Write a `.npy` file, and any folders above it."""
    require_npy(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.save(file, array)
