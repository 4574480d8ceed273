"""Defaults against the publications, and schedules against PyTorch's."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from co_jax import settings
from co_jax.data import load_dataset
from co_jax.data.batches import channel_statistics, default_validation
from co_jax.optimizers import Clock
from co_jax.options import make_config
from co_jax.options.presets import RECIPES

CIFAR = {"data": "cifar10", "epsilon": 8 / 255, "optimizer.weight_decay": 5e-4}
CIFAR |= {"augmentation.padding": 4, "augmentation.flip": True, "optimizer.kind": "sgd"}
PAPER = CIFAR | {"model": "PreActResNet18", "standardize": True, "optimizer.momentum": 0.9}
PUBLISHED_RECIPES = {
    "piecewise": PAPER | {"epochs": 200, "batch_size": 256, "evaluation_step": 0.25},
    "cyclic": PAPER | {"epochs": 30, "batch_size": 128, "optimizer.lowest_momentum": None},
    "averaged": CIFAR
    | {"model": "ResNet18", "epochs": 100, "batch_size": 128, "standardize": False}
    | {"label_smoothing": 0.4, "average_decay": 0.9995},
    "mnist": {"model": "MnistCNN", "epochs": 10, "batch_size": 100, "epsilon": 0.3}
    | {"optimizer.kind": "adam", "optimizer.weight_decay": 0, "method.attack.start.clip": False}
    | {"standardize": False, "augmentation.padding": 0, "augmentation.flip": False},
}
WONG = {"attack.step": 1.25, "attack.start.radius": 1, "attack.project": True}
N_FGSM = {"attack.step": 1, "attack.start.radius": 2, "attack.project": False}
PLAIN = {"attack.step": 1, "attack.start.radius": 0}
# The paper's own twelve are held to their formulas in test_attacks.py.
PUBLISHED_METHODS = {
    "grad_align": PLAIN | {"penalty.weight": [0.2, 2], "penalty.noise": 1},
    "dropout_schedule": PLAIN | {"rate": 0.5, "until": 0.5},
    "switch_to_pgd": WONG | {"every": 20, "drop": 0.1, "pgd.steps": 10},
    "step_size_search": {"attack.checks": 3, "attack.inner.step": 10 / 8},
    "free": PLAIN | {"repeats": 8},
    "n_fgsm": N_FGSM,
    "zero_grad": {"attack.step": 2, "attack.quantile": 0.35},
    "multi_grad": {"attack.step": 2, "attack.samples": 3},
    "elle": PLAIN | {"attack.clip": False, "penalty.weight": [1000, 5000]},
    "elle_a": PLAIN | {"penalty.weight": 4000, "penalty.decay": 0.99, "penalty.deviations": 2},
    "rs_aaer": WONG | {"penalty.loss_weight": [2.5, 7], "penalty.logit_weight": [1.5, 3.25]},
    "n_aaer": N_FGSM | {"penalty.loss_weight": [1.5, 8.5], "penalty.logit_weight": [0.15, 1.5]},
    "fgsm_mep": {"attack.step": 1, "momentum": 0.3, "weight": 10, "true_class_target": 0.6},
    "nuat": {"attack.start.shape": "corner", "attack.start.radius": 4 / 8, "weight": 4.5},
    "sora": {"attack.step": 2, "tolerance": 0.02, "decay": 0.95, "first_ratio": 0.99},
}


def values(tree, names):
    flat = settings.flatten(settings.to_plain(tree))
    return {name: flat[name] for name in names}


@pytest.mark.parametrize(("name", "published"), PUBLISHED_RECIPES.items())
def test_recipe_has_the_published_values(name, published):
    assert values(make_config("rs_fgsm", name), published) == published


@pytest.mark.parametrize(("name", "published"), PUBLISHED_METHODS.items())
def test_method_has_the_published_values(name, published):
    assert values(make_config(name).method, published) == published


@pytest.mark.parametrize(
    ("name", "epochs", "peak", "rate", "padding"),
    [
        ("svhn", 15, 0.4, 0.05, 4),
        ("tiny_imagenet", 30, 0.5, 0.2, 8),
        ("imagenet100", 30, 0.5, 0.2, 0),
    ],
)
def test_aaers_recipes_cycle_the_rate_and_the_momentum(name, epochs, peak, rate, padding):
    config, done = make_config("fgsm", name, model="resnet18"), np.arange(1, 101) / 100
    assert (config.epochs, config.batch_size, config.augmentation.padding) == (epochs, 128, padding)
    assert config.model.stem == ("pooled" if name == "imagenet100" else "small")
    height = np.interp(done, [0, peak, 1], [0, 1, 0])
    assert_allclose(curves(name, 100), [rate * height, 0.9 - 0.1 * height], atol=1e-6)


def curves(recipe, steps):
    optimizer = RECIPES[recipe].config.optimizer
    read = jax.vmap(
        lambda step: (optimizer.rate_at(c := Clock(step, steps)), optimizer.momentum_at(c))
    )
    return read(np.arange(steps))


@pytest.mark.parametrize("epochs", [200, 8])
def test_piecewise_drops_at_half_and_three_quarters(epochs):
    expected = np.repeat([0.1, 0.1, 0.01, 0.001], epochs * 196 // 4)
    assert_allclose(curves("piecewise", epochs * 196)[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "at", "rates"),
    [("mnist", [0, 4, 10], [0, 0.005, 0]), ("cyclic", [0, 5, 10], [0, 0.2, 0])],
)
def test_linear_rates_are_read_at_the_end_of_each_batch(recipe, at, rates):
    expected = np.interp(np.arange(1, 6001) / 600, at, rates)
    assert_allclose(curves(recipe, 6000)[0], expected, atol=1e-7)


def test_averaged_recipe_is_pytorchs_one_cycle_stepped_each_epoch(torch):
    sgd = torch.optim.SGD([torch.zeros(1)], momentum=0.9)
    scheduler, expected = torch.optim.lr_scheduler.OneCycleLR(sgd, 0.1, total_steps=100), []
    for _ in range(100):
        expected += [(sgd.param_groups[0]["lr"], sgd.param_groups[0]["momentum"])] * 383
        sgd.step()
        scheduler.step()
    assert_allclose(np.transpose(curves("averaged", 38300)), expected, rtol=1e-4, atol=1e-7)


def test_cifar10_gives_the_papers_normalisation_and_batch_counts(cifar10_path):
    images = load_dataset(str(cifar10_path)).train_images
    assert channel_statistics(images) == ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
    assert default_validation(len(images)) == 1000


def test_a_recipes_adjustments_yield_to_the_user_and_leave_a_fork_its_schedule():
    assert make_config("pgd", "mnist").epsilon_warmup == 0.2
    assert make_config("pgd", "mnist", epsilon_warmup=0).epsilon_warmup == 0
    assert make_config("pgd", make_config("fgsm", "mnist")).epsilon_warmup == 0
    assert make_config("grad_align", make_config("fgsm", "demo")).method.penalty.weight == 0.2
    other = make_config("grad_align", "demo", overrides=["method.penalty=elle"])
    assert other.method.penalty.weight == (1000, 5000)
