"""Penalties against closed forms, and their weight gradients against PyTorch's autograd."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from co_jax.attacks import FGSM, SignStep, Start
from co_jax.methods import Aaer, AdaptiveElle, Elle, GradAlign
from co_jax.methods.penalties import linearity_error, weight_at
from tests import tiny

KEY, EPSILON, BATCH = jax.random.key(3), 12 / 255, tiny.batch()
WEIGHTS = np.random.default_rng(0).normal(0, 1, (32, 3)).astype(np.float32)


def network(weights):
    return lambda images: 3 * jnp.sin(4 * images.reshape(len(images), -1) @ weights)


def value(penalty, weights=WEIGHTS, attack=FGSM, state=None):
    found = attack(KEY, network(jax.lax.stop_gradient(weights)), BATCH, EPSILON)
    logits = network(weights)(BATCH.images + found.delta)
    return penalty(KEY, state, network(weights), BATCH, found, logits, EPSILON)[0]


def uneven(*arguments):
    """Short steps uphill on eight images, and longer ones downhill, so abnormal, on four."""
    found = SignStep(Start(), project=False, clip=False)(*arguments)
    shares = np.repeat([0.01, -0.05], [8, 4]).reshape(-1, 1, 1, 1)
    return found._replace(delta=found.start + shares * (found.delta - found.start))


def triplet():
    """The draws that ELLE makes from KEY."""
    a_key, b_key, t_key = jax.random.split(KEY, 3)
    a, b = (BATCH.images + Start(clip=False)(k, BATCH.images, EPSILON) for k in (a_key, b_key))
    return np.array(a), np.array(b), np.array(jax.random.uniform(t_key, (12,)))


@pytest.mark.parametrize(
    ("radius", "expected"), [(1, 0.2), (8, 0.2), (12, 0.02 * 10**1.5), (16, 2), (51, 2)]
)
def test_weights_interpolate_between_the_published_radii_and_stop_there(radius, expected):
    assert weight_at(GradAlign().weight, radius / 255) == pytest.approx(expected, rel=1e-5)


def test_grad_align_is_zero_without_noise_and_at_most_twice_its_weight():
    assert value(GradAlign(noise=0.0)) == pytest.approx(0, abs=1e-6)
    assert 0 < value(GradAlign(weight=3.0)) <= 6


def test_grad_align_leaves_out_zero_gradients():
    penalty, gradient = jax.value_and_grad(lambda w: value(GradAlign(), w))(0 * WEIGHTS)
    assert penalty == 0
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("curvature", [0.0, 5.0])
def test_elle_residual_of_a_quadratic_loss(curvature):
    def classifier(images):
        """Its cross-entropy at label 0 is exactly `loss`."""
        loss = 1 + jnp.sum(0.01 * images + curvature / 2 * (images - 0.5) ** 2, axis=(1, 2, 3))
        return jnp.stack([jnp.zeros_like(loss), jnp.log(jnp.expm1(loss))], axis=1)

    a, b, t = triplet()
    residual = -t * (1 - t) * curvature * np.sum((a - b) ** 2, axis=(1, 2, 3)) / 2
    error = linearity_error(KEY, classifier, BATCH._replace(labels=jnp.zeros(12, int)), EPSILON)
    assert error == pytest.approx(np.mean(residual**2), rel=1e-3, abs=1e-10)


def test_adaptive_elle_follows_its_rule():
    penalty = AdaptiveElle()
    errors = [1, 1.1, 9, *np.random.default_rng(0).lognormal(1, 1, 40)]
    state, weight, jumps = penalty.init(), 0.0, 0
    for count, error in enumerate(errors):
        earlier = errors[:count]
        unusual = count >= 3 and error > np.mean(earlier) + 2 * np.std(earlier)
        weight, jumps = 4000 if unusual else 0.99 * weight, jumps + unusual
        state = penalty.record(state, jnp.float32(error), EPSILON)
        assert state.weight == pytest.approx(weight, rel=1e-4)
    assert jumps > 1
    assert value(penalty, state=penalty.init()) == 0


@pytest.mark.parametrize("change", [1.0, -1.0])
def test_aaer_is_dropped_when_all_or_none_are_abnormal(change):
    found = FGSM(KEY, network(WEIGHTS), BATCH, EPSILON)
    logits = found.logits + change * np.eye(3)[BATCH.labels]
    assert Aaer().value(KEY, None, BATCH, found, logits, EPSILON) == 0


@pytest.mark.parametrize("name", ["grad_align", "elle", "elle_a", "aaer"])
def test_value_and_weight_gradient_match_pytorch(name, torch):
    def tensor(array):
        return torch.tensor(np.array(array))

    weights, x, y = tensor(WEIGHTS).requires_grad_(), tensor(BATCH.images), tensor(BATCH.labels)

    def f(images):
        return 3 * torch.sin(4 * images.flatten(1) @ weights)

    def loss(images):
        return torch.nn.functional.cross_entropy(f(images), y.long(), reduction="none")

    def g(images):
        images = images.clone().requires_grad_()
        return torch.autograd.grad(loss(images).sum(), images, create_graph=True)[0].flatten(1)

    def grad_align():
        noise = tensor(Start(clip=False)(KEY, BATCH.images, EPSILON))
        return 2 * (1 - torch.cosine_similarity(g(x).detach(), g(x + noise)).mean())

    def elle():
        a, b, t = map(tensor, triplet())
        c = torch.lerp(a, b, t.view(-1, 1, 1, 1))
        return 2 * ((loss(c) - (1 - t) * loss(a) - t * loss(b)) ** 2).mean()

    def aaer():
        found = uneven(KEY, network(WEIGHTS), BATCH, EPSILON)
        before, after = x + tensor(found.start), x + tensor(found.delta)
        fall = (loss(before) - loss(after)).detach()
        abnormal, shift = fall > 0, ((f(after) - f(before).detach()) ** 2).sum(1)
        excess = shift[abnormal].mean() - shift[~abnormal].mean().detach()
        assert excess > 0  # or the penalty would have no gradient to compare
        return abnormal.float().mean() * (3 * fall[abnormal].mean() + 2 * excess)

    penalty, peer, state = {
        "grad_align": (GradAlign(2.0), grad_align, None),
        "elle": (Elle(2.0), elle, None),
        "elle_a": (AdaptiveElle(), elle, AdaptiveElle().init()._replace(weight=2.0)),
        "aaer": (Aaer(1.0, 3.0, 2.0), aaer, None),
    }[name]
    ours, gradient = jax.value_and_grad(lambda w: value(penalty, w, uneven, state))(WEIGHTS)
    theirs = peer()
    theirs.backward()
    assert ours == pytest.approx(theirs.item(), rel=1e-3)
    assert_allclose(gradient, weights.grad, atol=1e-3 * weights.grad.abs().max().item())
