"""A model of your own: a perceptron with one hidden layer.

python -m experiments.train --recipe=demo --method=fgsm --model=examples/my_net.py:model
"""

import flax.linen as nn
import jax


class Perceptron(nn.Module):
    hidden: int = 256  # --set=model.hidden=64 changes it
    num_classes: int = 10  # set from the data

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.Dense(self.hidden)(images.reshape(len(images), -1))
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.Dropout(0.1, deterministic=not train)(x)
        return nn.Dense(self.num_classes)(x)


model = Perceptron()
