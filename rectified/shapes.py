"""Checking the shapes of what a user's own matcher, solver, coupling or objective returns."""

from rectified.errors import InputError


def require_shape(array: object, shape: tuple[int | None, ...], what: str) -> None:
    """Refuse anything but an array of `shape`, in which `None` stands for any size."""
    import chex  # 25 ms that most programs never need

    if not hasattr(array, "shape"):
        raise InputError(f"{what} must have shape {shape}, not be a {type(array).__name__}")
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        raise InputError(f"{what} must have shape {shape}, not {tuple(array.shape)}") from None
