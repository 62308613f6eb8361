"""How good a flow is, on points that its training never saw."""
