"""Muon against its formula, on singular values in float64."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from co_jax.errors import UserError
from co_jax.optimizers import Clock, Optimizer, Schedule
from co_jax.training.trainer import Trainer
from tests import tiny

SHAPES = {"wide": (3, 3, 5, 7), "tall": (1, 1, 5, 9), "stem": (4, 4, 3, 5), "head": (9, 3)}
HALVED = Schedule((0.0,), (0.5,))


def drawn(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def orthogonalised(kernel):
    left, values, right = np.linalg.svd(np.float64(kernel).reshape(-1, kernel.shape[-1]), False)
    values /= np.linalg.norm(values)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).reshape(kernel.shape)


def test_hidden_kernels_follow_muon_and_the_rest_adam():
    optimizer = Optimizer("muon", 0.2, HALVED, momentum=0.8, weight_decay=0.1, adam_rate=0.02)
    rule, params = optimizer.transformation(Clock(0, 3)), drawn(0)
    state, update = rule.init(params), jax.jit(rule.update)
    expected, first, second = dict(params), dict.fromkeys(SHAPES, 0), dict.fromkeys(SHAPES, 0)
    for step in (1, 2, 3):
        updates, state = update(drawn(step), state, params)
        params = optax.apply_updates(params, updates)
        for name, gradient in drawn(step).items():
            weight, beta = expected[name], 0.8 if name in ("wide", "tall") else 0.9
            first[name] = beta * first[name] + (1 - beta) * gradient
            second[name] = 0.95 * second[name] + 0.05 * gradient**2
            if name in ("wide", "tall"):
                ahead = beta * first[name] / (1 - beta ** (step + 1))
                ahead += (1 - beta) * gradient / (1 - beta**step)
                rescaled = weight * np.sqrt(weight.shape[-1]) / np.linalg.norm(weight)
                expected[name] = rescaled - 0.1 * orthogonalised(ahead)
            else:
                adam = first[name] / (1 - beta**step) / np.sqrt(second[name] / (1 - 0.95**step))
                expected[name] = weight - 0.01 * (adam + 0.1 * weight)
            assert_allclose(params[name], expected[name], atol=2e-5, err_msg=name)


def test_a_kernel_that_starts_at_zero_stays_finite():
    rule = Optimizer("muon").transformation(Clock(0, 1))
    zeros = jax.tree.map(np.zeros_like, drawn(0))
    updates, _ = jax.jit(rule.update)(zeros, rule.init(zeros), zeros)
    assert not any(np.any(each) for each in updates.values())


def test_a_model_with_nothing_for_muon_is_refused():
    with pytest.raises(UserError, match="hidden convolutions, and this model has none"):
        Trainer(tiny.config("fgsm", "optimizer.kind=muon"), tiny.dataset())
