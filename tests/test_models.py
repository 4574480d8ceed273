import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from co_jax.errors import UserError
from co_jax.learner import Learner
from co_jax.models import MODELS, MnistCNN, PreActResNet18, ResNet18, WideResNet
from co_jax.models.layers import BatchNorm, Conv, ReLU, max_pool
from co_jax.network import Network
from co_jax.ops.losses import loss_gradient
from co_jax.optimizers import Clock, Optimizer

SMALL = {
    "preact_resnet18": PreActResNet18(width=2),
    "resnet18": ResNet18(width=2),
    "wide_resnet": WideResNet(depth=10, width=1),
    "mnist_cnn": MnistCNN(),
}


@pytest.fixture
def reference(torch):
    from tests import torch_reference

    return torch_reference


def shapes_of(module, image_shape):
    return jax.eval_shape(lambda: Network(module).init(jax.random.key(0), image_shape))


def random_variables(module, image_shape):
    """No scale is 1 and no bias or mean is 0, so that a layer that ignored one would show."""
    random = np.random.default_rng(0)

    def draw(path, leaf):
        values = random.uniform(-1, 1, leaf.shape).astype(np.float32)
        if path[-1] == "kernel":
            return values * float(np.prod(leaf.shape[:-1]) / 3) ** -0.5
        return values / 4 + (path[-1] in ("scale", "var"))

    return traverse_util.path_aware_map(draw, shapes_of(module, image_shape))


def random_batch(count, image_shape):
    random = np.random.default_rng(1)
    return random.random((count, *image_shape), np.float32), random.integers(10, size=count)


def twin_of(variables, model, reference):
    counters = {key: value for key, value in model.state_dict().items() if "num_batches" in key}
    model.load_state_dict(reference.state_dict(variables) | counters)
    return model


def relative_error(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "image_shape", "count"),
    [
        ("preact_resnet18", (32, 32, 3), 11_172_170),
        ("resnet18", (32, 32, 3), 11_173_962),
        ("wide_resnet", (32, 32, 3), 36_479_194),
        ("small_resnet", (32, 32, 3), 1_228_170),
        ("mnist_cnn", (28, 28, 1), 17 * 16 + 257 * 32 + 1569 * 100 + 101 * 10),
    ],
)
def test_parameter_counts(name, image_shape, count):
    params = shapes_of(MODELS[name], image_shape)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


# In float32 a few of the millions of ReLU inputs round to opposite sides of zero in the two
# libraries, which moves gradients far more than logits. Float64 shows that nothing else differs.
@pytest.mark.parametrize(
    ("width", "dtype", "logit_error", "gradient_error"),
    [(64, np.float32, 1e-4, 2e-2), (8, np.float64, 1e-6, 1e-5)],
)
def test_one_sgd_step_agrees_with_pytorch(
    width, dtype, logit_error, gradient_error, torch, reference
):
    network = Network(PreActResNet18(width=width, dtype=dtype))
    variables = random_variables(PreActResNet18(width=width), (32, 32, 3))
    images, labels = random_batch(32, (32, 32, 3))  # enough for Winograd's form in the last stage
    variables, images = jax.tree.map(lambda x: x.astype(dtype), (variables, images))
    optimizer = Optimizer(learning_rate=0.1, momentum=0.9, weight_decay=5e-4)

    @jax.jit
    def step(variables, images):
        count = jnp.array(0)
        state = optimizer.transformation(Clock(count, 1)).init(variables["params"])
        key = jax.random.key(0)
        learner = Learner(variables, state, None, count, key, 1.0, network, optimizer, 1, 1)
        after, descent = learner.descend(images, labels)
        return learner.classifier(images), descent.input_gradient, after.variables

    with jax.enable_x64(dtype == np.float64):
        logits, gradient, after = jax.device_get(step(variables, images))

    inputs = torch.tensor(images, requires_grad=True)
    model = twin_of(variables, reference.preact_resnet18(width).to(inputs.dtype), reference)
    outputs = model(inputs.permute(0, 3, 1, 2))
    torch.nn.functional.cross_entropy(outputs, torch.tensor(labels)).backward()
    torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4).step()

    np.testing.assert_allclose(logits, outputs.detach(), rtol=0, atol=logit_error)
    assert relative_error(gradient, len(images) * inputs.grad) < gradient_error
    before, expected = reference.state_dict(variables), model.state_dict()
    for key, value in reference.state_dict(after).items():
        error = relative_error(value - before[key], expected[key] - before[key])
        assert error < (logit_error if "running" in key else gradient_error), key


@pytest.mark.parametrize(
    ("module", "builder", "settings", "image_shape"),
    [
        (PreActResNet18(width=4), "preact_resnet18", (4,), (32, 32, 3)),
        (PreActResNet18(width=4, final_norm=False), "preact_resnet18", (4, False), (15, 17, 3)),
        (PreActResNet18(width=4, shortcut="raw"), "preact_resnet18", (4, True, "raw"), (16, 16, 3)),
        (WideResNet(depth=10, width=2, shortcut="raw"), "wide_resnet", (10, 2, "raw"), (8, 8, 3)),
        (ResNet18(width=4), "resnet18", (4,), (32, 32, 3)),
        (WideResNet(depth=16, width=2), "wide_resnet", (16, 2), (16, 16, 3)),
        (MnistCNN(), "mnist_cnn", (1, 28), (28, 28, 1)),
        (MnistCNN(), "mnist_cnn", (3, 11), (11, 11, 3)),
    ],
)
def test_evaluation_agrees_with_pytorch(module, builder, settings, image_shape, torch, reference):
    variables = random_variables(module, image_shape)
    images, labels = random_batch(2, image_shape)
    classifier = Network(module).classifier(variables)
    logits, gradient = jax.jit(loss_gradient)(classifier, images, labels)

    model = twin_of(variables, getattr(reference, builder)(*settings), reference).eval()
    inputs = torch.tensor(images, requires_grad=True)
    # Contiguous, as PyTorch's channels-last gradients crash on narrow layers on some CPUs.
    outputs = model(inputs.permute(0, 3, 1, 2).contiguous())
    torch.nn.functional.cross_entropy(outputs, torch.tensor(labels), reduction="sum").backward()
    np.testing.assert_allclose(logits, outputs.detach(), rtol=0, atol=1e-4)
    assert relative_error(gradient, inputs.grad) < 1e-3


def test_initial_weights_are_spread_as_pytorchs(torch, reference):
    from scipy.stats import ks_2samp

    torch.manual_seed(0)
    expected = reference.mnist_cnn().state_dict()
    variables = jax.jit(lambda key: Network(MnistCNN()).init(key, (28, 28, 1)))(jax.random.key(0))
    for key, value in reference.state_dict(variables).items():
        assert ks_2samp(value.flatten(), expected[key].flatten()).pvalue > 1e-4, key


@pytest.mark.parametrize("sides", [(8, 8), (7, 6), (1, 2)])
def test_max_pooling_breaks_ties_as_pytorch_does(sides, torch):
    random = np.random.default_rng(0)
    x = random.integers(-2, 1, (3, *sides, 2)).astype(np.float32)  # nearly every window has a tie
    x[0, 0, 0, 0] = np.nan
    ours, pull_back = jax.vjp(max_pool, x)
    cotangent = random.integers(1, 9, ours.shape).astype(np.float32)
    leaf = torch.tensor(x, requires_grad=True)
    theirs = torch.nn.functional.max_pool2d(leaf.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
    theirs.backward(torch.tensor(cotangent))
    np.testing.assert_array_equal(ours, theirs.detach())
    np.testing.assert_array_equal(pull_back(cotangent)[0], leaf.grad)


def test_padding_is_equal_on_all_sides():
    image = jnp.arange(1.0, 17).reshape(1, 4, 4, 1)
    variables = {"params": {"kernel": jnp.ones((3, 3, 1, 1))}}
    output = jax.jit(Conv(1, stride=2).apply)(variables, image)
    np.testing.assert_array_equal(output[0, ..., 0], [[14, 30], [57, 99]])


def test_batch_norm_normalises_by_the_biased_variance_and_keeps_the_unbiased():
    x = jnp.array([1.0, 5.0]).reshape(2, 1, 1, 1)
    variables = BatchNorm().init(jax.random.key(0), x, train=True)
    y, updated = BatchNorm().apply(variables, x, train=True, mutable=["batch_stats"])
    np.testing.assert_allclose(y.ravel(), [-1, 1], atol=1e-5)
    np.testing.assert_allclose(updated["batch_stats"]["mean"], 0.1 * 3, rtol=1e-6)
    np.testing.assert_allclose(updated["batch_stats"]["var"], 0.9 + 0.1 * 8, rtol=1e-6)


def test_batch_norm_has_the_second_derivatives_of_linens():
    x = np.random.default_rng(0).normal(1, 2, (3, 2, 2, 2)).astype(np.float32)
    variables = random_variables(BatchNorm(), x.shape[1:])

    def hessian(module, flag):
        def total(x):
            return jnp.sum(jnp.sin(module.apply(variables, x, flag, mutable=True)[0]))

        return jax.jit(jax.jacrev(jax.grad(total)))(x)

    expected = hessian(nn.BatchNorm(), False)
    np.testing.assert_allclose(hessian(BatchNorm(), True), expected, atol=1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_evaluation_ignores_the_batch_and_changes_no_state(name):
    variables = random_variables(SMALL[name], (8, 8, 3))
    images, _ = random_batch(4, (8, 8, 3))
    apply = jax.jit(lambda v, x: Network(SMALL[name]).apply(v, x, train=False))
    logits, collections = apply(variables, images)
    images[1:] = 0
    np.testing.assert_allclose(apply(variables, images)[0][0], logits[0], atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, {**variables, **collections}, variables)


@pytest.mark.parametrize("name", SMALL)
def test_bfloat16_compute_keeps_float32_variables_and_gradients(name):
    network = Network(dataclasses.replace(SMALL[name], dtype=jnp.bfloat16))
    variables = shapes_of(network.module, (8, 8, 3))
    seen = []

    def watch(call, args, kwargs, context):
        output = call(*args, **kwargs)
        if isinstance(context.module, Conv | ReLU):
            seen.append(output.dtype)
        return output

    def total(variables, images):
        logits, collections = network.apply(variables, images, train=True)
        return logits.sum(), collections

    with nn.intercept_methods(watch):
        gradient_of = jax.grad(total, (0, 1), has_aux=True)
        results = jax.eval_shape(gradient_of, variables, jnp.zeros((2, 8, 8, 3)))
    assert {dtype.name for dtype in seen} == {"bfloat16"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves((variables, results))} == {"float32"}


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: PreActResNet18(width=0), "width"),
        (lambda: ResNet18(width=-1), "width"),
        (lambda: PreActResNet18(shortcut="Raw"), "activated, raw"),
        (lambda: WideResNet(shortcut=True), "activated, raw"),
        (lambda: WideResNet(width=0), "width"),
        (lambda: WideResNet(depth=30), "depth"),
        (lambda: WideResNet(depth=4), "depth"),
        (lambda: shapes_of(MnistCNN(), (3, 8, 1)), "4×4"),
    ],
)
def test_impossible_models_are_refused(build, cause):
    with pytest.raises(UserError, match=cause):
        build()


@pytest.mark.parametrize("mean", [0.0, 200.0, 30_000.0])
def test_batch_norm_in_one_pass_keeps_its_digits_under_a_large_mean(mean):
    spread = max(mean / 200, 1)  # about the finest that bfloat16 can tell apart there
    x = jnp.bfloat16(np.random.default_rng(0).normal(mean, spread, (64, 16, 16, 3)))
    norm = BatchNorm(momentum=1.0)
    apply = jax.jit(
        lambda x: norm.apply(norm.init(jax.random.key(0), x, False), x, True, mutable=True)
    )
    statistics = apply(x)[1]["batch_stats"]
    exact = np.float64(x).reshape(-1, 3)
    np.testing.assert_allclose(statistics["mean"], exact.mean(0), rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(statistics["var"], exact.var(0, ddof=1), rtol=1e-4)


def test_batch_norm_in_half_precision_has_the_gradients_of_linens():
    random = np.random.default_rng(0)
    x, weights = jnp.bfloat16(random.normal(1, 2, (2, 4, 3, 3, 2)))
    variables = random_variables(BatchNorm(), x.shape[1:])

    def gradients(module, flag, x):
        def total(variables, x):
            return jnp.sum(jnp.float32(weights) * module.apply(variables, x, flag, mutable=True)[0])

        of_variables, of_x = jax.jit(jax.grad(total, (0, 1)))(variables, x)
        return [*of_variables["params"].values(), np.float32(of_x)]

    expected = gradients(nn.BatchNorm(), False, jnp.float32(x))
    for ours, theirs in zip(gradients(BatchNorm(), True, x), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2**-8, atol=1e-5)
