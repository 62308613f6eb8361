import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracles import least_cost, squared_distances

import rectified as rf
from rectified.couplings import renewal

SCRIPT = Path(__file__).with_name("on_devices.py")


def job(out, devices, processes=1):
    """What each process found."""
    commands = [[sys.executable, SCRIPT, out]]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        launch = [sys.executable, "-m", "rectified", "launch", "--coordinator", address]
        launch += ["--processes", str(processes), "--process-id"]
        commands = [[*launch, str(k), SCRIPT, out] for k in range(processes)]
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment = direct | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    running = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(600) for process in running] == [0] * processes
    finally:
        for process in running:
            process.kill()
    return [np.load(f"{out}-{k}.npz") for k in range(processes)]


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return job(tmp_path_factory.mktemp("devices") / "run", 1)[0]


def assert_agree(one, many, run):
    np.testing.assert_array_equal(one["sinkhorn"], many["sinkhorn"])
    for name in ("weights False", "weights True"):
        np.testing.assert_allclose(many[name], one["weights False"], atol=1e-5)
    np.testing.assert_allclose(many["carried"], one["carried"], atol=5e-3)
    np.testing.assert_allclose(rf.load(run).transport(one["x"][:99]), many["carried"], atol=1e-5)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert [record.get("step") for record in lines] == [100, 150, None] * 3


def test_four_devices_agree_with_one(one, tmp_path, monkeypatch):
    (four,) = job(tmp_path / "run", 4)
    assert_agree(one, four, tmp_path / "run")
    np.testing.assert_array_equal(one["whole"], four["whole"])
    x, y = one["x"], one["y"]
    paid = np.square(x - four["per_shard"])[-1024:].sum(axis=1).mean()
    np.testing.assert_allclose(paid, least_cost(squared_distances(x[-1024:], y[-1024:])), rtol=1e-4)

    monkeypatch.setattr(renewal, "SHARD_ELEMENTS", 1024)
    settings = {"model": rf.MLP(2, width=8, depth=1), "renewal": rf.Renewal(1001, block_size=128)}
    steps, stopped = [], tmp_path / "run-stopped"
    flow = rf.reflow(x, y**2, steps=150, out=stopped, callback=steps.append, **settings)
    assert (steps[0]["round"], steps[0]["step"]) == (1, 150)  # one device goes on from four
    np.testing.assert_allclose(flow.transport(x[:99]), four["carried"], atol=5e-3)


def test_two_processes_share_the_work_and_agree_with_one(one, tmp_path):
    for process in job(tmp_path / "run", 2, processes=2):
        assert_agree(one, process, tmp_path / "run")
        assert process["solved"] == one["solved"] / 2
