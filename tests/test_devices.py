import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from oracles import least_cost, squared_distances

import rectified as rf


def test_four_devices_agree_with_one(tmp_path):
    results = []
    for count in "14":
        script = [sys.executable, Path(__file__).with_name("on_devices.py"), tmp_path / count]
        devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": count}
        subprocess.run(script, env=os.environ | devices, check=True, timeout=600)
        results.append(np.load(tmp_path / f"{count}.npz"))
    one, four = results
    for name in ("whole", "sinkhorn"):
        np.testing.assert_array_equal(one[name], four[name])
    np.testing.assert_allclose(one["carried"], four["carried"], atol=2e-3)
    x, y = one["x"], one["y"]
    np.testing.assert_allclose(
        rf.load(tmp_path / "4").transport(x[:99]), four["carried"], atol=1e-5
    )
    paid = np.square(x - four["per_shard"])[-1024:].sum(axis=1).mean()
    np.testing.assert_allclose(paid, least_cost(squared_distances(x[-1024:], y[-1024:])), rtol=1e-4)
