"""A new norm gets nothing of another's unawares."""

import numpy as np
import pytest

import co_jax
from co_jax.errors import UserError
from co_jax.norms import NORMS, Euclidean


class Third(Euclidean):
    title = "L3"


def evaluate(epsilon, attacks):
    def classifier(images):
        return images.mean(axis=(1, 2, 3))[:, None] * np.array([0, 1]) + np.array([0.5, 0])

    # The boundary is 0.2 and 0.8 away.
    images = np.ones((2, 2, 2, 1)) * np.array([0.6, 0.9])[:, None, None, None]
    return co_jax.evaluate(classifier, images, [1, 1], epsilon, norm="l3", attacks=attacks)


@pytest.fixture(autouse=True)
def third_norm(monkeypatch):
    monkeypatch.setitem(NORMS, "l3", Third())


def test_results_are_in_its_geometry_and_bear_its_name():
    curve = evaluate([0.15, 0.25], "fgsm")
    assert curve.worst_case == [1, 0.5]
    assert "by radius in L3" in str(curve) and "ε = 0.25 in L3" in str(curve.evaluations[1])


@pytest.mark.parametrize("attacks", [None, "square", "fab_t", "autoattack"])
def test_an_attack_with_no_form_in_it_is_refused(attacks):
    with pytest.raises(UserError, match="has no L3 form"):
        evaluate(0.25, attacks)
