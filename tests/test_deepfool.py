import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax.attacks.deepfool import DeepFool
from co_jax.errors import UserError
from tests.linear_models import CENTRE, linear_model, model_l


def curved(images):
    """Class 0 inside a rounded square, which takes several steps to enter from afar."""
    outside = jnp.sum((images.reshape(len(images), -1) - 0.5) ** 4, axis=1) - 1e-4
    return jnp.stack([jnp.zeros_like(outside), outside], axis=1)


def test_the_overshoot_is_applied_once():
    crossing = DeepFool()(model_l, CENTRE, np.array([0]))
    np.testing.assert_allclose((CENTRE + crossing.delta).ravel(), [0.4388, 0.4184], atol=2e-4)
    assert np.linalg.norm(crossing.delta) == pytest.approx(0.102, abs=2e-4)
    assert (crossing.steps[0], crossing.converged[0], crossing.already_wrong[0]) == (1, True, False)


def test_an_image_that_is_already_wrong_is_flagged_and_left_alone():
    crossing = DeepFool()(model_l, CENTRE, np.array([1]))
    assert not crossing.delta.any()
    assert (crossing.steps[0], crossing.converged[0], crossing.already_wrong[0]) == (0, False, True)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_logits_does_not_matter(scale):
    crossing = DeepFool()(lambda images: model_l(images, scale), CENTRE)
    assert np.linalg.norm(crossing.delta) == pytest.approx(0.102, abs=2e-4)


@pytest.mark.parametrize(("norm", "rivals"), [("l2", 1), ("l2", 99), ("linf", 1), ("linf", 4)])
def test_one_step_reaches_the_nearest_rival_of_a_linear_model(norm, rivals):
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(12, 5)) * [1, 1, 2, 3, 4], random.normal(size=5)
    images = random.random((40, 2, 2, 3), np.float32)
    crossing = DeepFool(norm, rivals)(linear_model(weights, bias), images)

    order, dual, nudge = (2, 2, 1e-4) if norm == "l2" else (np.inf, 1, 0)
    for image, delta in zip(images, np.asarray(crossing.delta), strict=True):
        logits = image.ravel() @ weights + bias
        top, *others = np.argsort(-logits)[: rivals + 1]
        distance = min(
            (logits[top] - logits[other]) / np.linalg.norm(weights.T[top] - weights.T[other], dual)
            for other in others
        )
        expected = 1.02 * (distance + nudge)
        assert np.linalg.norm(delta.ravel(), order) == pytest.approx(expected, abs=1e-5)
    assert (crossing.steps == 1).all() and crossing.converged.all()


@pytest.mark.parametrize("chunk_size", [2, 32])
def test_each_image_stops_on_its_own(chunk_size):
    images = np.float32([[0.601, 0.5], [1, 0.9], [0.62, 0.55], [0, 0.3], [0.7, 0.5]])
    together = DeepFool(chunk_size=chunk_size)(curved, images)
    search = jax.jit(lambda image: DeepFool()(curved, image[None]))
    alone = jax.tree.map(lambda *x: np.concatenate(x), *map(search, images))
    assert together.steps[0] == 1 and together.steps[1] > 3
    np.testing.assert_array_equal(together.steps, alone.steps)
    np.testing.assert_allclose(together.delta, alone.delta, atol=1e-6)


def test_finished_images_give_up_their_place():
    passes = []

    def counted(images):
        jax.debug.callback(lambda: passes.append(len(images)))
        return curved(images)

    images = np.float32([[1, 0.9]] + [[0.601, 0.5]] * 63)
    slowest = int(DeepFool(chunk_size=4)(counted, images).steps.max())
    jax.effects_barrier()
    assert slowest > 3
    assert 2 * 64 <= sum(passes) <= 2 * 64 + 4 * slowest


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("logits", [[1.0, 0.0], [0.0, 0.0], [np.nan, 0.0]])
def test_constant_logits_give_no_step_and_no_convergence(norm, logits):
    crossing = DeepFool(norm)(lambda images: jnp.array([logits] * len(images)), CENTRE)
    assert not crossing.delta.any() and not crossing.converged.any()


@pytest.mark.parametrize("settings", [{"norm": "l1"}, {"rivals": 0}, {"chunk_size": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        DeepFool(**settings)


@pytest.mark.parametrize(("norm", "rivals"), [("l2", 1), ("l2", 9), ("linf", 1)])
def test_agrees_with_foolbox_on_a_trained_network(
    norm, rivals, torch, mnist_path, mnist_weights_path, monkeypatch
):
    foolbox = pytest.importorskip("foolbox", reason="needs Foolbox: pip install foolbox")
    from safetensors.torch import load_file

    from co_jax.attacks import deepfool
    from co_jax.data import load_dataset
    from co_jax.interop import load_weights
    from co_jax.models import MODELS
    from co_jax.network import Network

    data = load_dataset(str(mnist_path))
    images, labels = np.float32(data.test_images[:64] / 255), data.test_labels[:64]
    network = Network(MODELS["mnist_cnn"])
    classifier = load_weights(mnist_weights_path, network, images.shape[1:])
    monkeypatch.setattr(deepfool.NORMS["linf"], "deepfool_nudge", 1e-4)  # as Foolbox has it
    ours = np.reshape(DeepFool(norm, rivals)(classifier, images, labels).delta, (64, -1))

    nn = torch.nn
    module = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    module.load_state_dict(load_file(mnist_weights_path))
    peer = {"l2": foolbox.attacks.L2DeepFoolAttack, "linf": foolbox.attacks.LinfDeepFoolAttack}
    inputs = torch.tensor(images).permute(0, 3, 1, 2)
    unclipped = foolbox.PyTorchModel(module.eval(), bounds=(-1e3, 1e3), device="cpu")
    found = peer[norm](candidates=rivals + 1).run(unclipped, inputs, torch.tensor(labels).long())
    theirs = (found - inputs).reshape(64, -1).numpy()

    # Rounding may put a point on the other side of a ReLU's kink, and the paths then part.
    errors = np.linalg.norm(ours - theirs, axis=1)
    lengths = np.linalg.norm(theirs, axis=1)
    assert np.mean(errors <= 1e-3 * lengths) >= 0.95
    assert np.linalg.norm(ours, axis=1).mean() == pytest.approx(lengths.mean(), rel=1e-3)
