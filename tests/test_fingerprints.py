"""Which changes to a user's functions and objects a run notices, and which it lets pass."""

import importlib
import json
import os
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from ott.geometry.costs import PNormP

import rectified as rf
from rectified.identity.changes import first_difference
from rectified.identity.descriptions import describe
from rectified.nets.foreign import as_module

A, B = np.random.default_rng(0).normal(size=(2, 120, 2))
TINY = {"steps": 10, "rounds": 0, "batch_size": 16, "block_size": 32}

IMPORTS = """
import argparse, dataclasses, enum, functools, logging, operator, pathlib, threading, typing
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, optax, pandas as pd
from flax import linen, nnx
from ott.geometry import costs
import rectified as rf
"""
# Each makes a `setting`, which computes something else when $ is 1 and when it is 2.
PROGRAMS = {
    "attribute": "setting = costs.PNormP($.5)",
    "default": "def setting(x, p=$): return x ** p",
    "keyword default": "def setting(x, *, p=$): return x ** p",
    "constant": "setting = lambda x: x ** $",
    "operator": "setting = eval('lambda x: x ' + '+-'[$ - 1] + ' x')",
    "inner function": "def setting(x): return [v ** $ for v in x]",
    "closure": "setting = (lambda p: lambda x: x ** p)($)",
    "global": "P = $\ndef setting(x): return x ** P",
    "global array": "W = np.ones(($, 2 // $))\ndef setting(x): return x * W",
    "global key": "K = jax.random.key($)\ndef setting(x): return jax.random.normal(K)",
    "global generator": "G = np.random.default_rng($)\ndef setting(x): return G.random()",
    "global frame": "D = pd.DataFrame({'a': [$, 3]})\ndef setting(x): return D.a.sum()",
    "global path": "HERE = pathlib.Path(__file__).resolve().parent\nDATA = HERE / '$.npy'\n"
    "def setting(x): return HERE, DATA",
    "long list": "L = [0] * 99 + [$]\ndef setting(x): return sum(L)",
    "set": "S = {'a', 'b', 'c$'}\ndef setting(x): return x in S and x in {'d', 'e', 'f'}",
    "helper": "def power(x): return x ** $ + setting(x)\ndef setting(x): return power(x)",
    "arguments": "args = argparse.Namespace(p=$)\ndef setting(x): return x ** args.p",
    "partial": "setting = functools.partial(jnp.linalg.norm, ord=$)",
    "jax partial": "setting = jax.tree_util.Partial(lambda p, x: x ** p, $)",
    "itemgetter": "setting = operator.itemgetter($)",
    "ufunc": "setting = [np.sin, np.cos][$ - 1]",
    "activation": "setting = [nnx.silu, nnx.tanh][$ - 1]",
    "jit": "setting = jax.jit(lambda x: x ** $)",
    "nnx.jit": "setting = nnx.jit(lambda x: x ** $)",
    "vmap": "setting = jax.vmap(jnp.sum, in_axes=$)",
    "cache": "setting = functools.cache(lambda x: x ** $)",
    "custom_jvp": "setting = jax.custom_jvp(lambda x: x)\nsetting.defjvp(lambda x, v: (x, $ * v))",
    "schedule": "setting = optax.adam(optax.cosine_decay_schedule(0.1, $))",
    "enum": "setting = enum.Enum('Mode', 'a b')($)",
    "private": "class C:\n def __init__(s): s._p, s.log, s.lock = $, logging.getLogger(), "
    "threading.Lock()\nsetting = C()",
    "slots": "class C:\n __slots__ = ('p',)\nsetting = C()\nsetting.p = $",
    "bound method": "class C:\n def f(s, x): return x ** s.p\nc = C()\nc.p = $\nsetting = c.f",
    "class constant": "class C: p = $\nsetting = C()",
    "property": "class C:\n @property\n def p(s): return $\nsetting = C()",
    "base class": "class B:\n def f(s): return $\nclass C(B):\n def f(s): return super().f()\n"
    "setting = C()",
    "uncompared field": "class C: p: int = dataclasses.field(compare=False)\n"
    "setting = dataclasses.dataclass(C)($)",
    "named tuple": "class C(typing.NamedTuple):\n p: int\n def f(s): return $\nsetting = C(0)",
    "nnx code": "class N(nnx.Module):\n def __call__(s, t, x): return $ * x\nsetting = N()",
    "nnx layer": "setting = nnx.Sequential(nnx.LayerNorm(2, epsilon=$, rngs=nnx.Rngs(0)))",
    "nnx variable": "setting = nnx.List([nnx.Variable(jnp.array($))])",
    "linen code": "class N(linen.Module):\n @linen.compact\n def __call__(s, t, x): "
    "return $ * linen.Dense(2)(x)\nsetting = as_module(N(), np.ones((1, 2)))",
    "linen field": "class N(linen.Module):\n p: int\n @linen.compact\n def __call__(s, t, x): "
    "return s.p * linen.Dense(2)(x)\nsetting = as_module(N($), np.ones((1, 2)))",
    "equinox code": "class N(eqx.Module):\n w: jax.Array\n def __call__(s, t, x): return $ * x\n"
    "setting = as_module(N(jnp.ones(2)))",
    "equinox static": "class N(eqx.Module):\n w: jax.Array\n p: int = eqx.field(static=True)\n"
    " def __call__(s, t, x): return s.p * x\nsetting = as_module(N(jnp.ones(2), $))",
    "own coupling's cost": "setting = rf.Minibatch(None, np.eye(2), cost=costs.PNormP($.5))",
}


def described(name, value, above="", file="script.py"):
    text = PROGRAMS[name].replace("$", str(value))
    scope = {"__name__": "__main__", "__file__": file, "as_module": as_module}
    exec(compile(above + IMPORTS + text, file, "exec"), scope)
    return json.loads(json.dumps(describe(scope["setting"])))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_changed_value_is_noticed_and_a_moved_program_is_not(name):
    assert first_difference(described(name, 1), described(name, 2))
    assert described(name, 1) == described(name, 1, "# a comment\n\nx = 1\n", "other/moved.py")


def test_descriptions_are_the_same_in_a_process_with_another_hash_seed():
    code = "from test_fingerprints import *; print(json.dumps([described(n, 1) for n in PROGRAMS]))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(Path(__file__).parent)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert json.loads(printed) == [described(name, 1) for name in PROGRAMS]


def test_no_library_code_folder_or_secret_is_stored(monkeypatch, tmp_path):
    monkeypatch.setitem(globals(), "TOKEN", "hunter2")
    data = tmp_path / "weights.npy"

    def loss(a, b):
        """Docstrings do not count."""
        return optax.huber_loss(a, b), str(data), TOKEN, __file__  # noqa: F821

    def twin(a, b):
        return optax.huber_loss(a, b), str(data), TOKEN, __file__  # noqa: F821

    assert describe(loss)["__code__"] == describe(twin)["__code__"]
    assert not re.search(f"hunter2|{tmp_path.name}", json.dumps(describe(loss)))
    assert "__code__" not in json.dumps(describe([optax.adam(0.1), nnx.gelu, rf.FlowMatching()]))


def test_a_module_of_the_users_counts_by_what_is_taken_from_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def both(text):
        (tmp_path / "my_helpers.py").write_text(text)
        importlib.invalidate_caches()
        late = describe(imports_late)
        module = importlib.import_module("my_helpers")
        del sys.modules["my_helpers"]
        return late, describe(lambda x: module.power(x))

    def imports_late():
        from my_helpers import power

        return power

    first = both("def power(x): return x ** 2")
    assert both("# squares\ndef power(x): return x ** 2") == first
    assert both("def power(x): return x ** 2\nunused = 1")[1] == first[1]
    assert all(map(first_difference, both("def power(x): return x ** 3"), first))


class Net(nnx.Module):
    def __init__(self, activation, seed=0):
        self.layer, self.activation = nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), activation
        self.seed = seed

    def __call__(self, t, x, cond=None):
        return self.activation(self.layer(x))


class Counting:
    """A loss that keeps tallies."""

    def __init__(self, power):
        self.power, self.calls, self.shapes = power, 0, []

    def __call__(self, a, b):
        self.calls += 1
        self.shapes.append(a.shape)
        return jnp.abs(a - b) ** self.power


def train(out, **changes):
    usual = {"model": Net(nnx.silu), "cost": PNormP(1.1), "loss": Counting(2)}
    return rf.reflow(A, B, out=out, **TINY | usual | changes)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, loss = tmp_path_factory.mktemp("run"), Counting(2)
    return folder, loss, train(folder, loss=loss).transport(A)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cost": PNormP(3.0)}, r"cost\.p was 1\.1 and is now 3\.0"),
        ({"model": Net(nnx.tanh)}, r"model\.activation.* was silu and is now tanh"),
        ({"loss": Counting(1)}, r"first\.loss\.power was 2 and is now 1"),
        ({"hooks": [lambda state, record: record["step"] > 5]}, "hooks was"),
    ],
)
def test_a_run_is_not_passed_off_as_another(run, changes, message):
    with pytest.raises(rf.RunError, match=message):
        train(run[0], **changes)


def test_tallies_and_hooks_that_only_look_on_do_not_stop_a_run_from_resuming(run):
    folder, used, expected = run

    def look(state, record):
        pytest.fail("nothing is left to train")

    assert used.calls > 0
    for loss in (used, Counting(2)):
        np.testing.assert_array_equal(train(folder, loss=loss, hooks=[look]).transport(A), expected)


def test_loading_checks_the_module(run):
    with pytest.raises(rf.RunError, match=r"another model: activation.* was silu and is now tanh"):
        rf.load(run[0], model=Net(nnx.tanh))
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = rf.load(run[0], model=Net(nnx.silu, seed=1))
    np.testing.assert_array_equal(loaded.transport(A), run[2])

    class Edited(Net):
        def __call__(self, t, x, cond=None):
            return self.layer(x)

    with pytest.warns(UserWarning, match="not quite the one"):
        rf.load(run[0], model=Edited(nnx.silu))


def test_loading_checks_what_a_network_knows_of_its_conditions(tmp_path):
    class Mine(rf.MLP):
        pass

    for kind in (rf.MLP, Mine):
        run, build = tmp_path / kind.__name__, partial(kind, 2, width=4, depth=1)
        rf.save(rf.Flow(build(cond=A[:, 0]), rf.Normal(2), (2,), conditions=A[:, 0]), run)
        with warnings.catch_warnings(action="error", category=UserWarning):
            rf.load(run, model=build(cond=A[:, 0], seed=1))
        with pytest.raises(rf.RunError, match=r"another model: .*mean"):
            rf.load(run, model=build(cond=10 + A[:, 0]))


def test_a_teacher_is_known_by_its_weights_and_code(tmp_path):
    def teach(teacher):
        settings = {"steps": 5, "rounds": 1, "renewal": rf.Renewal(64, solver_steps=1)}
        return rf.reflow(A, B, teacher=teacher, model=Net(nnx.silu), out=tmp_path, **settings)

    def teacher(**options):
        return rf.Flow(Net(**options), rf.Normal(2), (2,))

    first = teach(teacher(activation=nnx.silu)).transport(A)
    np.testing.assert_array_equal(teach(teacher(activation=nnx.silu)).transport(A), first)
    for other in ({"activation": nnx.tanh}, {"activation": nnx.silu, "seed": 1}):
        with pytest.raises(rf.RunError, match=r"teacher\.model"):
            teach(teacher(**other))


def test_a_function_whose_closure_changed_is_compiled_again():
    """`jit` would go on with the value that it first saw. The loss is a constant here."""
    settings, losses = {"level": 1.0}, []

    def loss(a, b):
        return 0 * a + settings["level"]

    for settings["level"] in (1.0, 3.0):
        rf.fit(Net(nnx.silu), rf.Pairs(A, B), steps=2, loss=loss, callback=losses.append)
    assert [record["loss"] for record in losses] == [1, 3]
