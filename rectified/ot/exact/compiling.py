"""How the solver's loops are compiled.

numba keys a function's cache on its own file alone. After editing what it calls in another file,
touch its file too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """A function that runs without the interpreter's lock, and is cached on disk if it can be."""
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return njit(function, cache=True, **options)
    except RuntimeError:  # neither the install nor the home can be written to
        return njit(function, **options)


summing = partial(compiled, fastmath={"reassoc", "contract"})  # its sums may be vectorised

# For loops that allocate nothing: counting references would cost more than a bid does.
kernel = partial(compiled, _nrt=False)
inlined = partial(
    njit,
    forceinline=True,
    error_model="numpy",
    _nrt=False,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)
