"""The shape of a classifier around its inputs, as pure functions of any classifier."""

from co_jax.geometry.measurements import (
    attack_statistics,
    deepfool_statistics,
    distortion,
    local_gradients,
    ray_accuracy,
)
from co_jax.geometry.sections import (
    CrossSection,
    Window,
    choose_image,
    choose_window,
    cross_section,
    section_series,
)
from co_jax.geometry.suite import RAY_FRACTIONS, measure, ray_name, sample_size
from co_jax.geometry.surfaces import loss_surface

__all__ = [
    "RAY_FRACTIONS",
    "CrossSection",
    "Window",
    "attack_statistics",
    "choose_image",
    "choose_window",
    "cross_section",
    "deepfool_statistics",
    "distortion",
    "local_gradients",
    "loss_surface",
    "measure",
    "ray_accuracy",
    "ray_name",
    "sample_size",
    "section_series",
]
