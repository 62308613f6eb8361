"""PyTorch's tensors, which are taken without PyTorch being imported or installed."""

import sys
from typing import Any


def is_tensor(x: Any) -> bool:
    """Whoever holds a tensor has imported PyTorch."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def untensored(x: Any) -> Any:
    """A tensor's values as a NumPy array, whatever its device; anything else as it is."""
    if not is_tensor(x):
        return x
    is_narrow = x.is_floating_point() and x.element_size() < 4  # NumPy lacks most of those
    return (x.detach().float() if is_narrow else x).numpy(force=True)
