"""The 1,797 handwritten digits that ship with scikit-learn: real images with no download."""

import numpy as np

from co_jax.data.dataset import Dataset, from_arrays


def load_digits() -> Dataset:
    """Resized from 8×8 to MNIST's 28×28. Every fifth image is a test image."""
    from sklearn import datasets

    digits = datasets.load_digits()
    # Bilinear weights. Rounding them to 14ths is exact, and keeps the arithmetic in integers, so
    # the pixels and their digest are the same on every machine.
    centres = np.clip((np.arange(28) + 0.5) * 8 / 28 - 0.5, 0, 7)
    weights = np.rint(14 * np.maximum(1 - np.abs(centres[:, None] - np.arange(8)), 0)).astype(int)
    white = 16 * 14 * 14
    images = (weights @ digits.images.astype(int) @ weights.T * 255 + white // 2) // white
    is_test = np.arange(len(images)) % 5 == 0
    return from_arrays(
        (images[~is_test], digits.target[~is_test]), (images[is_test], digits.target[is_test])
    )
