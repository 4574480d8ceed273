"""What can go wrong with a user's own method."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax.errors import UserError
from co_jax.options.user_code import import_attribute, is_same_part
from co_jax.settings import from_plain, to_plain
from co_jax.training.trainer import Trainer
from tests import tiny


def test_files_of_one_name_stay_apart(tmp_path):
    for value in (1, 2):
        file = tmp_path / str(value) / "random.py"
        file.parent.mkdir()
        file.write_text(f"value = {value}")
        assert import_attribute(f"{file}:value") == value


def test_a_part_is_the_same_however_its_file_is_reached():
    assert all(is_same_part("idea:m", name) for name in ("./idea.py:m", "/a/idea.py:m", "a.idea:m"))
    assert not any(is_same_part("idea:m", name) for name in ("idea:n", "other:m", "m"))


@dataclasses.dataclass(frozen=True)
class Returns:
    state: object = None
    statistics: object = dict
    attack = None

    def init(self, task):
        return self.state and self.state()

    def step(self, key, learner, state, batch, epsilon):
        return learner, state, self.statistics()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Returns(statistics=lambda: {"step": 0.5}), "'step'"),
        (Returns(statistics=lambda: {"losses": jnp.ones(2)}), "scalar"),
        (Returns(state=lambda: jax.random.key(0)), "random keys"),
        (Returns(state=lambda: jnp.zeros(0)), "empty"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_training(method, message):
    with pytest.raises(UserError, match=message):
        Trainer(dataclasses.replace(tiny.config(), method=method), tiny.dataset())


def test_changes_in_unusual_fields_are_noticed():
    values = [np.float32(1), np.float32(2), *(functools.partial(max, n) for n in (1, 2))]
    assert len({str(to_plain(Returns(value))) for value in values}) == 4
    with pytest.raises(UserError, match="used max where your code now has min"):
        from_plain(to_plain(Returns(max)), Returns(min), {})
