"""The vision transformer, with timm's names and its way of starting."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from co_jax.errors import require, require_positive
from co_jax.models.layers import ActivationName, activation
from co_jax.types import Array

HEAD_WIDTH = 64
START = nn.initializers.normal(0.02)


def _dense(features: int, name: str, x: Array) -> Array:
    return nn.Dense(features, kernel_init=START, dtype=x.dtype, name=name)(x)


def _norm(epsilon: float, name: str, x: Array) -> Array:
    return nn.LayerNorm(epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(x)


class Patches(nn.Module):
    """A convolution whose stride is its size, as the matrix product that it is."""

    features: int
    size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        count, height, width, channels = x.shape
        kernel = self.param("kernel", START, (self.size, self.size, channels, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x = x.reshape(count, height // self.size, self.size, width // self.size, -1).swapaxes(2, 3)
        flat = jax.lax.collapse(kernel, 0, 3).astype(x.dtype)
        return x.reshape(count, -1, len(flat)) @ flat + bias.astype(x.dtype)


class EncoderBlock(nn.Module):
    heads: int
    hidden: int
    activation: ActivationName
    norm_epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        count, tokens, width = x.shape
        joint = _dense(3 * width, "attn_qkv", _norm(self.norm_epsilon, "norm1", x))
        query, key, value = joint.reshape(count, tokens, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = (query * query.shape[-1] ** -0.5) @ key.swapaxes(2, 3)
        shares = jax.nn.softmax(scores.astype(jnp.promote_types(x.dtype, jnp.float32)))
        x += _dense(
            width, "attn_proj", (shares.astype(x.dtype) @ value).swapaxes(1, 2).reshape(x.shape)
        )
        y = _dense(self.hidden, "mlp_fc1", _norm(self.norm_epsilon, "norm2", x))
        return x + _dense(width, "mlp_fc2", activation(self.activation)()(y))


class ViT(nn.Module):
    """Dosovitskiy et al., arXiv 2010.11929. The defaults are ViT-Small's."""

    num_classes: int = 10
    width: int = 384
    depth: int = 12
    heads: int | None = None  # None: one for every 64 of the width
    patch_size: int | None = None  # None: as suits the images
    mlp_ratio: float = 4.0
    activation: ActivationName = "gelu"
    norm_epsilon: float = 1e-6
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        require_positive(self, "width", "depth", "heads", "patch_size", "mlp_ratio", "norm_epsilon")
        activation(self.activation)
        require(
            self.width % self.head_count == 0,
            f"{self.head_count} heads do not divide a width of {self.width}. Set model.heads.",
        )
        super().__post_init__()

    @property
    def head_count(self) -> int:
        return self.heads or max(self.width // HEAD_WIDTH, 1)

    def patch_size_for(self, image_shape: Sequence[int]) -> int:
        """The largest that tiles the image, up to 16, with at least 7 patches to a side."""
        height, width = image_shape[:2]
        sizes = range(max(min(height // 7, width // 7, 16), 1), 0, -1)
        size = self.patch_size or next(n for n in sizes if height % n == width % n == 0)
        require(
            height % size == width % size == 0 and (self.patch_size or size > 1 or height < 28),
            f"Patches of {self.patch_size or 'a useful number of'} pixels do not tile images of "
            f"{height}×{width}. Set `image_size`, or model.patch_size.",
        )
        return size

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        patches = Patches(
            self.width, self.patch_size_for(images.shape[1:]), name="patch_embed_proj"
        )
        x = patches(images.astype(self.dtype))
        token = self.param("cls_token", nn.initializers.normal(1e-6), (1, 1, self.width))
        places = self.param("pos_embed", START, (1, 1 + x.shape[1], self.width))
        x = jnp.concatenate([jnp.repeat(token, len(x), axis=0), x], axis=1) + places
        x, sizes = x.astype(self.dtype), (self.head_count, round(self.mlp_ratio * self.width))
        for index in range(self.depth):
            x = EncoderBlock(*sizes, self.activation, self.norm_epsilon, name=f"blocks_{index}")(x)
        return _dense(self.num_classes, "head", _norm(self.norm_epsilon, "norm", x[:, 0]))
