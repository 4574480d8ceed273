"""Linear classifiers, whose distances to the boundary are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np

# Model L gives this image class 0. The boundary is 1/14 away in L∞ and 0.1 away in L2.
CENTRE = np.full((1, 1, 2, 1), 0.5, np.float32)


def linear(weights, bias, images):
    return images.reshape(len(images), -1) @ weights + bias


def linear_model(weights, bias):
    """A pytree, so that models of one shape share their compiled code."""
    return jax.tree_util.Partial(linear, np.float32(weights), np.float32(bias))


def model_l(images, scale=1.0):
    """Two pixels, and the logits (3 x₁ + 4 x₂ - 3, 0) times `scale`."""
    first, second = images.reshape(len(images), 2).T
    score = 3 * first + 4 * second - 3
    return scale * jnp.stack([score, jnp.zeros_like(score)], axis=1)


def worst_l2_margins(weights, bias, images, labels, epsilon):
    """As `worst_margins`, in L2. The best step is the slope, scaled and clipped to the range."""
    pixels = np.float64(images).reshape(len(images), -1, 1)
    slopes = weights.T[labels][:, :, None] - weights
    low, high = np.zeros_like(slopes[:, :1]), np.full_like(slopes[:, :1], 1e4)
    for _ in range(60):
        scale = (low + high) / 2
        points = np.clip(pixels - scale * slopes, 0, 1)
        is_inside = np.linalg.norm(points - pixels, axis=1, keepdims=True) <= epsilon
        low, high = np.where(is_inside, scale, low), np.where(is_inside, high, scale)
    leads = (slopes * points).sum(axis=1) + bias[labels][:, None] - bias
    leads[np.arange(len(labels)), labels] = np.inf
    return leads.min(axis=1)


def worst_margins(weights, bias, images, labels, epsilon):
    """Each image's least lead over any rival, within the L∞ ball and [0, 1]."""
    pixels = np.float64(images).reshape(len(images), -1, 1)
    slopes = weights.T[labels][:, :, None] - weights
    corners = np.clip(pixels - epsilon * np.sign(slopes), 0, 1)
    leads = (slopes * corners).sum(axis=1) + bias[labels][:, None] - bias
    leads[np.arange(len(labels)), labels] = np.inf
    return leads.min(axis=1)
