"""Which edits of a user's files count as other code."""

import itertools
import sys

import pytest

from co_jax.models import MODELS
from co_jax.options.fingerprints import fingerprint
from co_jax.options.presets import METHODS
from co_jax.options.user_code import find_model

NET = '''
import dataclasses
import functools
import os
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import HELPERS as helpers

SCALE = 2.0
OPTIONS = {"shift": 0.5}
TABLE = np.arange(3)
INIT = nn.initializers.normal(0.1)
LOG = []
RATE = optax.warmup_cosine_decay_schedule(0, 1.5, 10, 100)
DROPS = optax.piecewise_constant_schedule(1, {10: 0.125})
RULE = optax.sgd(0.375)
ROWS = range(17)
BESIDE = os.path.join(os.path.dirname(__file__), "table.npy")
mean = 0.83  # a script's result, with the name of a method that the model calls


def power_of(x, k):
    return x ** (k + 19)


MAPPED = jax.vmap(functools.partial(power_of, k=21))
FAST = jax.jit(functools.partial(power_of, k=23))
SLOPE = jax.grad(power_of, argnums=0)


@dataclasses.dataclass
class Options:
    sizes: list = dataclasses.field(default_factory=lambda: [25])


class Pair(NamedTuple):
    first: int = 11


@functools.partial(jax.jit, static_argnums=1)
def squash(x, power=3):
    return x**power


@jax.custom_vjp
def through(x):
    return x


through.defvjp(lambda x: (x, None), lambda _, g: (g * 7,))


class Inner(nn.Module):
    features: int = 5

    @property
    def gain(self):
        return 1.25

    @nn.compact
    def __call__(self, x):
        return self.gain * nn.Dense(self.features, kernel_init=INIT)(x)


Remade = nn.remat(Inner)


def unused():
    return 1


class Net(nn.Module):
    """A network."""

    num_classes: int = 10
    activation: object = nn.relu
    last: object = lambda x: x + 9
    _hidden = 13

    @nn.compact
    def __call__(self, images, train):
        """Its logits."""
        from LATE import offset

        LOG.append(train)
        print(RATE, DROPS, RULE, ROWS, BESIDE, MAPPED, FAST, SLOPE, Options(), images.mean())
        x = Remade()(through(squash(images))) * SCALE + OPTIONS["shift"] + TABLE[0]
        return helpers.mix(self.activation(x)) + offset + Pair().first + self._hidden
'''
HELPERS = "def mix(x):\n    return x - 4\n\n\ndef other():\n    return 6\n"
NUMBERS = itertools.count()


@pytest.fixture
def digest_of(tmp_path):
    """Writes the files in a new folder, with one replacement, and imports them as if anew."""

    def digest(old="", new=""):
        folder = tmp_path / str(next(NUMBERS))
        folder.mkdir()
        files = {"net": NET, "HELPERS": HELPERS, "LATE": "offset = 0.75\n"}
        assert any(old in text for text in files.values())
        for name, text in files.items():
            (folder / f"{name}.py").write_text(text.replace(old, new) if old else text)
        model = find_model(f"{folder}/net.py:Net")
        try:
            before = fingerprint(model)
            sys.modules[type(model).__module__].LOG.append("as tracing would")
            assert fingerprint(model) == before
            return before
        finally:
            sys.path.remove(str(folder))
            del sys.modules["HELPERS"], sys.modules["LATE"]

    return digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* SCALE +", "* SCALE -"),
        ("SCALE = 2.0", "SCALE = 3.0"),
        ('"shift": 0.5', '"shift": 0.6'),
        ("arange(3)", "arange(4)"),
        ("normal(0.1)", "normal(0.2)"),
        ("first: int = 11", "first: int = 12"),
        ("power=3", "power=2"),
        ("x**power", "x * power"),
        ("g * 7", "g * 8"),
        ("features: int = 5", "features: int = 6"),
        ("return 1.25", "return 1.5"),
        ("nn.relu", "nn.gelu"),
        ("x + 9", "x + 8"),
        ("_hidden = 13", "_hidden = 14"),
        ("x - 4", "x - 5"),
        ("0, 1.5, 10", "0, 2.5, 10"),
        ("0.125", "0.25"),
        ("0.375", "0.625"),
        ("range(17)", "range(18)"),
        ("table.npy", "other.npy"),
        ("k + 19", "k + 20"),
        ("k=21", "k=22"),
        ("k=23", "k=24"),
        ("argnums=0", "argnums=1"),
        ("[25]", "[26]"),
        ("offset = 0.75", "offset = 0.5"),
    ],
)
def test_an_edit_that_the_model_can_reach_is_noticed(digest_of, old, new):
    assert digest_of(old, new) != digest_of()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("import functools", "# A comment.\n\n\nimport functools"),
        ("LOG.append(train)", "LOG.append(\n            train,  # why\n        )"),
        ("Its logits.", "Other words."),
        ("A network.", "Other words."),
        ("images, train):", "images: jax.Array, train: bool) -> jax.Array:"),
        ("return 1\n", "return 2\n"),
        ("return 6", "return 7"),
        ("mean = 0.83", "mean = 0.5"),
        ("\n", "\r\n"),
    ],
)
def test_moving_and_tidying_are_not(digest_of, old, new):
    assert digest_of(old, new) == digest_of()


@pytest.mark.parametrize(
    ("edit", "is_same"), [("# a comment\n{}x * 2", True), ("{}x / 2", False), ("{}x * 3", False)]
)
def test_a_file_that_is_edited_after_its_import_is_not_taken_for_what_runs(tmp_path, edit, is_same):
    start = "import flax.linen as nn\nclass Net(nn.Module):\n def __call__(self, x): return 1 + "
    (tmp_path / "a.py").write_text(f"{start}x * 2")
    running = find_model(f"{tmp_path}/a.py:Net")
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text(edit.format(start))
    assert (fingerprint(running) == fingerprint(find_model(f"{tmp_path}/b.py:Net"))) == is_same


ANNOTATED = """
import flax.linen as nn
from jax import Array

class Net(nn.Module):
    sizes: tuple[int, ...] = (3, 4)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def layer(x: Array, size: int) -> Array:
            return nn.Dense(size, name=f"{'dense'}_{size!r:>2}")(x[:, 1:])

        return [layer(x, size) for size in self.sizes][-1]
"""


def test_a_digest_is_what_a_release_saved_under_python_3_11_and_jax_0_10(tmp_path):
    (tmp_path / "annotated.py").write_text(ANNOTATED)
    assert fingerprint(find_model(f"{tmp_path}/annotated.py:Net")) == "bd5e2056a3a89451"


def test_built_in_parts_have_no_digest():
    assert {fingerprint(part) for part in [*METHODS.values(), *MODELS.values()]} == {None}


def test_code_with_no_file_is_told_apart():
    def typed(number):
        names = {"__name__": "__main__"}
        source = "import flax.linen as nn\nclass Net(nn.Module):\n def __call__(self, x): return x*"
        exec(f"{source}{number}", names)
        return fingerprint(names["Net"]())

    assert typed(1) == typed(1) != typed(2)
