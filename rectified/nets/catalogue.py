"""The built-in networks as JSON, so that a run can rebuild its own without executing anything."""

from dataclasses import asdict
from typing import Any

from rectified.nets.conditioning import LeafEncoding
from rectified.nets.mlp import MLP
from rectified.nets.potential import GradientField

NETWORKS = {"mlp": MLP, "gradient": GradientField}


def describe_network(model: Any) -> dict[str, Any] | None:
    """What `build_network` needs; `None` for a network of the user's."""
    for kind, network in NETWORKS.items():
        if type(model) is network:
            encodings = [asdict(encoding) for encoding in model.encodings]
            return {"kind": kind, "width": model.width, "depth": model.depth, "cond": encodings}
    return None


def build_network(description: dict[str, Any], shape: tuple[int, ...]) -> MLP:
    """An untrained network of the described architecture."""
    cond = [
        LeafEncoding(leaf["columns"], *(tuple(leaf[name]) for name in ("classes", "mean", "std")))
        for leaf in description["cond"]
    ]
    network = NETWORKS[description["kind"]]
    return network(shape, width=description["width"], depth=description["depth"], cond=cond)
