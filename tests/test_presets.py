import subprocess
import sys
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from oracles import gaussians, uvp

import rectified as rf
from rectified.cli.main import main
from rectified.options import FLAGS

A, B = gaussians(np.random.default_rng(0), 8000)
X = A[:2000]


@pytest.mark.parametrize("name", ["demo", "plane", "monge"])
def test_a_preset_for_tables_reaches_the_monge_map(name):
    flow = rf.reflow(A, B, **rf.preset(name, steps=400, width=32, pairs=8192))
    assert uvp(X, flow.transport(X)) < 0.5


def test_the_original_algorithm_stops_where_theory_says():
    flow = rf.reflow(A, B, **rf.preset("original", steps=2000, width=32, pairs=8192, rounds=1))
    assert uvp(X, flow.transport(X)) == pytest.approx(23.529, abs=2.5)
    assert flow.metrics[1]["straightness"] < 0.02 * flow.metrics[0]["straightness"]


@pytest.mark.parametrize(
    ("name", "smaller"),
    [
        ("fashion-mnist", {"patch": 4, "steps": 200, "width": 32}),
        ("cifar10", {"multipliers": (1,), "learning_rate": 1e-2}),
    ],
)
def test_a_preset_for_images_learns_their_classes(key, rng, name, smaller):
    labels = np.arange(200) % 2
    images = (rng.integers(50, size=(200, 4, 4)) + 200 * labels[:, None, None]).astype(np.uint8)
    changes = {"steps": 60, "width": 8, "depth": 1, "batch_size": 32, "pairs": 256} | smaller
    flow = rf.reflow(None, images, cond=labels, **rf.preset(name, solver_steps=2, **changes))
    assert flow.sample(key, 64, cond=0).mean() < 90 < 160 < flow.sample(key, 64, cond=1).mean()


def test_guided_reflow_has_the_guidance_built_in(key, rng):
    """The teacher moves class c by c and no class by 0, so a scale of 3 moves it by 3 c."""

    class Shift(nnx.Module):
        def __call__(self, t, x, cond=None):
            return jnp.zeros_like(x) + (0 if cond is None else cond[:, None])

    labels = rng.choice([-1, 1], 5000)
    renewal, model = rf.Renewal(4096, guidance=3, backward=0), partial(rf.MLP, width=32)
    settings = {"teacher": Shift(), "renewal": renewal, "model": model, "max_steps": 400}
    flow = rf.reflow(None, labels + rng.normal(size=5000), cond=labels, **settings)
    for label in (-1, 1):  # the second round does not guide again
        y = flow.sample(key, 4000, cond=label)
        assert (y.mean(), y.std()) == pytest.approx((3 * label, 1), abs=0.1)


def test_a_preset_keeps_changes_and_refuses_unknown_ones(tmp_path):
    assert rf.preset("plane", seed=3)["seed"] == 3
    with pytest.raises(rf.InputError, match="did you mean 'rounds'"):
        rf.preset("plane", round=3)
    (tmp_path / "run.toml").write_text(
        "repair-block-size = 64\nrenew_all = true\nstandardize = true"
    )
    expected = {"standardize": True, "renewal": rf.Renewal(block_size=64, renew_all=True)}
    assert rf.preset(str(tmp_path / "run.toml")) == expected


def test_help_has_every_flag_by_topic_and_needs_no_jax():
    code = "import sys, atexit; atexit.register(lambda: print('jax' in sys.modules))\n"
    command = [sys.executable, "-c", code + "import rectified.__main__", "train", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"--{flag.replace('_', '-')}" in text for flag in FLAGS)
    assert text.index("pairing options") < text.index("--epsilon") < text.index("network options")
    assert text.endswith("False\n")


def test_standardize_and_validation_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, x in {"a": A, "b": B[:7000], "held": B[7000:]}.items():
        pd.DataFrame(x * [1000, 1], columns=["u", "v"]).to_csv(f"{name}.csv", index=False)
    line = "train --source a.csv --target b.csv --validation held.csv --max-steps 100 --out run"
    assert main([*line.split(), "--standardize"]) == 0
    flow = rf.load("run")
    monge = rf.gaussian_monge_map(rf.Gaussian(0, [1, 1]), rf.Gaussian(0, [[1, 0.8], [0.8, 1]]))
    assert (
        np.square(flow.transport(X * [1000, 1]) / [1000, 1] - monge(X / [3, 1]) * 5**0.5).mean()
        < 0.02
    )
    assert flow.metrics[-1]["held_out"] == 800  # a tenth of the source is the fewer
    assert main(line.split()) == 1


def test_a_teachers_frame_overrules_a_preset_and_refuses_a_typed_flag(tmp_path, capsys):
    teacher = str(Path(__file__).parent / "stored" / "format-2")  # which is standardised
    assert "standardize" not in rf.preset("plane", teacher=teacher)
    assert rf.preset("plane", teacher=teacher, standardize=False)["standardize"] is False
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(50, *rf.load(teacher).shape)))
    files = ["--target", str(tmp_path / "x.npy"), "--out", str(tmp_path / "run")]
    assert main(["train", *files, "--teacher", teacher, "--no-standardize"]) == 1
    assert "standardize has no effect" in capsys.readouterr().err
