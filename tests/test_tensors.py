import subprocess
import sys

import numpy as np
import pytest
from oracles import best_permutation, least_cost, squared_distances

import rectified as rf

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "uint8", "int64"])
def test_tensors_in_tensors_out(rng, dtype):
    x, y = rng.integers(128, size=(2, 40, 3, 4))
    a, b = (torch.tensor(points).to(getattr(torch, dtype)) for points in (x, y))
    pairs, info = rf.pair(0, a, b)
    assert torch.equal(pairs.x0, a)
    assert torch.equal(pairs.x1, b[best_permutation(x, y)])
    assert pairs.x1.dtype == b.dtype
    assert info.ok
    optimum = least_cost(squared_distances(x, y))
    assert rf.assign(a, b).cost == pytest.approx(optimum)
    assert rf.wasserstein(a, b) ** 2 == pytest.approx(optimum)


def test_gradients_flow_through_the_pairs(rng):
    x, y = rng.normal(size=(2, 50, 2))
    a, b = (torch.tensor(points, requires_grad=True) for points in (x, y))
    pairs, _ = rf.pair(0, a, b)
    ((pairs.x0 - pairs.x1) ** 2).sum().backward()
    best = best_permutation(x, y)
    np.testing.assert_allclose(a.grad, 2 * (x - y[best]))
    np.testing.assert_allclose(b.grad[best], 2 * (y[best] - x))


@pytest.mark.parametrize("matcher", [rf.Exact(), rf.Sinkhorn(), rf.Independent()])
def test_conditions_stay_tensors_and_follow_their_points(rng, matcher):
    a, b = torch.tensor(rng.normal(size=(2, 48, 2)), requires_grad=True)
    labels = torch.arange(48) % 3
    cond = {"label": labels, "copy": 2 * b, "name": labels.numpy().astype(str)}
    pairs, _ = rf.pair(7, a, b, cond=cond, matcher=matcher)
    assert torch.equal(pairs.cond["label"], labels)
    assert torch.equal(pairs.cond["copy"], 2 * pairs.x1)
    assert pairs.cond["copy"].requires_grad


def test_costs_weights_and_features_may_be_torchs(rng):
    x, y = rng.normal(size=(2, 30, 3))
    a, b = (torch.tensor(points, requires_grad=True) for points in (x, y))
    best = best_permutation(np.tanh(x), np.tanh(y))
    for cost in (rf.Cost(features=torch.nn.Tanh()), torch.cdist(a.tanh(), b.tanh()) ** 2):
        assert torch.equal(rf.pair(0, a, b, cost=cost)[0].x1, b[best])
    weights = torch.ones(30, requires_grad=True)
    assert rf.wasserstein(a, a + 2, x_weights=weights) == pytest.approx(12**0.5)
    assert rf.frechet_distance(a, a + 2) == pytest.approx(12**0.5)
    assert rf.sliced_wasserstein(0, a, a) == 0


def test_pytorch_is_not_imported():
    code = "import sys, rectified as rf; rf.wasserstein([0], [1, 2]); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"torch", "ot"} & {*modules.stdout.split()}
