"""Which edits of a user's files count as other code."""

import itertools
import sys

import pytest

from co_jax.fingerprints import fingerprint
from co_jax.models import MODELS
from co_jax.parts import find_model
from co_jax.presets import METHODS

NET = '''
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

import HELPERS as helpers

SCALE = 2.0
OPTIONS = {"shift": 0.5}
TABLE = np.arange(3)
INIT = nn.initializers.normal(0.1)
LOG = []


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
        ("\n", "\r\n"),
    ],
)
def test_moving_and_tidying_are_not(digest_of, old, new):
    assert digest_of(old, new) == digest_of()


def test_built_in_parts_have_no_digest():
    assert {fingerprint(part) for part in [*METHODS.values(), *MODELS.values()]} == {None}


def test_code_with_no_file_is_told_apart():
    def typed(number):
        names = {"__name__": "__main__"}
        source = "import flax.linen as nn\nclass Net(nn.Module):\n def __call__(self, x): return x*"
        exec(f"{source}{number}", names)
        return fingerprint(names["Net"]())

    assert typed(1) == typed(1) != typed(2)
