"""A network and a data set small enough to compile and train in a second."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from co_jax.data import Dataset
from co_jax.learner import Learner
from co_jax.models.layers import ReLU
from co_jax.network import Network
from co_jax.optimizers import Clock, Optimizer
from co_jax.options import make_config
from co_jax.types import Batch, Task

ROOT = Path(__file__).parents[1]
SHAPE = (4, 4, 2)
EPSILON = 0.05


class Tiny(nn.Module):
    num_classes: int = 3

    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4, False)(images))
        return nn.Dense(self.num_classes)(ReLU()(x).reshape(len(x), -1))


def arrays(train=50, test=12):
    """Three classes, each a pattern under noise, with many pixels at 0 and 255."""
    rng = np.random.default_rng(0)
    labels = np.arange(train + test, dtype=np.int32) % 3
    noisy = rng.uniform(0, 255, (3, *SHAPE))[labels] + rng.normal(0, 90, (train + test, *SHAPE))
    images = noisy.clip(0, 255).astype(np.uint8)
    return {
        "train_images": images[:train],
        "train_labels": labels[:train],
        "test_images": images[train:],
        "test_labels": labels[train:],
    }


def dataset(**sizes):
    return Dataset(**arrays(**sizes), num_classes=3, class_names=("a", "b", "c"))


def extra_file(path, count=40, seed=1, save=np.savez, **changes):
    """Noise, in the layout of the field's generated data."""
    images = np.random.default_rng(seed).integers(0, 256, (count, *SHAPE), np.uint8)
    save(path, **{"image": images, "label": np.arange(count) % 3} | changes)
    return path


SETTINGS = ("batch_size=12", "measure=false", "audit=false", "augmentation.padding=1")


def config(method="rs_fgsm", *overrides, **fields):
    """Four batches an epoch, the last wrapped; the rate drops after epochs 2 and 3."""
    fields = {"epochs": 4, "epsilon": EPSILON, "validation": 8} | fields
    return make_config(method, model="tests.tiny:Tiny", overrides=SETTINGS + overrides, **fields)


def flags(data, workdir, method="rs_fgsm"):
    """The command line that gives `config`."""
    given = {"method": method, "model": "tests.tiny:Tiny", "data": data, "workdir": workdir}
    given |= {"epochs": 4, "epsilon": EPSILON, "validation": 8}
    return [f"--{k}={v}" for k, v in given.items()] + [f"--set={each}" for each in SETTINGS]


def batch(size=12):
    data = arrays()
    images = jnp.asarray(data["train_images"][:size] / 255, jnp.float32)
    return Batch(images, jnp.asarray(data["train_labels"][:size]), jnp.arange(size))


def learner(module=None, **changes):
    """Plain gradient descent at rate 1, so that an update is minus the gradient."""
    network, key = Network(module or Tiny()), jax.random.key(0)
    optimizer = Optimizer(learning_rate=1.0, momentum=0.0, weight_decay=0.0)
    variables = network.init(key, SHAPE)
    state = optimizer.transformation(Clock(0, 1)).init(variables["params"])
    made = Learner(
        variables, state, None, jnp.int32(0), key, jnp.float32(1), network, optimizer, 100, 10
    )
    return dataclasses.replace(made, **changes)


def task():
    return Task(batch().images.shape, 20, batch(8), num_classes=3)


def start(*arguments, env=None, **options):
    """Python in a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **options)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err
