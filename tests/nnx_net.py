"""The model of the run in format_4_per_image, which knows it by its source and first weights."""

from flax import nnx


class Small(nnx.Module):
    def __init__(self):
        layer = nnx.Linear(32, 3, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        self.layers = nnx.List([layer])

    def __call__(self, images):
        return self.layers[0](images.reshape(len(images), -1))
