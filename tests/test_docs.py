import re
import runpy
import shlex
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import gaussians

import rectified as rf
from rectified.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def shorten(monkeypatch, settings, name, most):
    check = settings.__post_init__

    def capped(self):
        object.__setattr__(self, name, min(getattr(self, name), most))
        check(self)

    monkeypatch.setattr(settings, "__post_init__", capped)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, rng, key, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    shorten(monkeypatch, rf.Recipe, "steps", 20)
    shorten(monkeypatch, rf.Renewal, "pairs", 256)
    a, b = (x.astype(np.float32) for x in gaussians(rng, 600))
    for name, x in {"a": a, "b": b, "x": a[:9]}.items():
        np.save(name, x)
    names = {"rf": rf, "jax": jax, "np": np, "key": key, "a": a, "b": b}
    for language, example in EXAMPLE.findall(text):
        if "import torch" in example and not find_spec("torch"):
            continue
        if language == "python":
            exec(example, names)
        for command in re.findall(r"^rectified (.*)", example, re.MULTILINE):
            assert main(shlex.split(command, comments=True)) == 0, command


def test_the_reference_is_current():
    for path, text in runpy.run_path(ROOT / "docs" / "write_reference.py")["pages"]().items():
        assert path.read_text("utf-8") == text, "run `make reference`"
