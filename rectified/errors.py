"""Failures that the user can mend. The command line prints them as one line."""


class RectifiedError(Exception):
    """Base of every error that this library raises on purpose."""


class InputError(RectifiedError, ValueError):
    """The data or the settings cannot be used as given."""


class SolverError(RectifiedError, RuntimeError):
    """A solver or the optimiser failed to produce a usable result."""


class RunError(RectifiedError, RuntimeError):
    """A run directory cannot be read, written or resumed."""
