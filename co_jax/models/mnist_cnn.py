"""The small network of the paper's MNIST experiments."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from co_jax.errors import require
from co_jax.models.layers import ActivationName, Conv, Dense, activation
from co_jax.types import Array


class MnistCNN(nn.Module):
    """Two 4×4 convolutions of stride 2, then two dense layers. Any image of 4×4 or more will do."""

    num_classes: int = 10
    dtype: DTypeLike = jnp.float32
    activation: ActivationName = "relu"

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        height, width = images.shape[1:3]
        require(
            min(height, width) >= 4,
            f"mnist_cnn needs images of 4×4 or more, not {height}×{width}. Choose another model.",
        )
        x, act = images.astype(self.dtype), activation(self.activation)
        x = act()(Conv(16, 4, 2, use_bias=True, name="conv1")(x))
        x = act()(Conv(32, 4, 2, use_bias=True, name="conv2")(x))
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)  # channels first, as PyTorch flattens
        x = act()(Dense(100, name="fc1")(x))
        return Dense(self.num_classes, name="fc2")(x)
