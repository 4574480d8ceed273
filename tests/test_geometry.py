import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax import geometry
from co_jax.attacks import FGSM, PGD
from co_jax.errors import UserError
from co_jax.geometry.grids import classes_on_grid
from co_jax.geometry.series import Replay
from co_jax.ops.losses import loss_gradient
from co_jax.runs.replays import load_replays, save_replay
from co_jax.types import Batch, Perturbation, as_pytree
from tests.linear_models import CENTRE, linear_model, model_l

KEY = jax.random.key(0)
measure = jax.jit(geometry.measure, static_argnames="attack")
MODEL_L = linear_model([[3, 0], [4, 0]], [-3, 0])
CONSTANT = linear_model(np.zeros((2, 2)), [1, 0])


def batch_of(pixels, labels):
    images = jnp.reshape(jnp.float32(np.array(pixels)), (len(labels), 1, -1, 1))
    return Batch(images, jnp.array(labels), jnp.arange(len(labels)))


def softplus(value):
    return np.log1p(np.exp(value))


def test_every_measurement_of_a_linear_model():
    # Its score is 0.5 at the first image, and falls by 7 for each unit of FGSM's step.
    found = measure(KEY, MODEL_L, batch_of([CENTRE] * 2, [0, 0]), 0.1, FGSM)
    expected = {
        "deepfool_length": 1.02 * 0.1001,
        "deepfool_steps": 1,
        "deepfool_converged": 1,
        "gradient_length": 5 / (1 + np.exp(0.5)),
        "gradient_alignment": 1,
        "distortion": np.nan,  # no image is right at both ends
        "attack_length": 0.1 * np.sqrt(2),
        "attack_start_cosine": np.nan,  # FGSM starts at the image
        "attack_sign_cosine": 1,
        "loss_gap": softplus(0.2) - softplus(-0.5),
        "diversity": 0,
    }
    for tenths in range(11):
        expected[f"fgsm_ray_{tenths / 10}"] = float(tenths / 10 * 0.1 < 1 / 14)
        expected[f"df_inf_1_ray_{tenths / 10}"] = float(tenths / 10 * 1.02 < 1)
    assert jax.tree.map(float, found) == pytest.approx(expected, abs=1e-5, nan_ok=True)


def test_wrong_images_are_left_out_of_the_deepfool_means():
    half = measure(KEY, MODEL_L, batch_of([CENTRE] * 2, [0, 1]), 0.1, FGSM)
    assert half["deepfool_length"] == pytest.approx(0.102, abs=2e-4)
    assert half["deepfool_steps"] == 1
    none = measure(KEY, MODEL_L, batch_of([CENTRE] * 2, [1, 1]), 0.1, FGSM)
    assert np.isnan(none["deepfool_length"])


def test_zero_gradients_give_finite_measurements():
    found = measure(KEY, CONSTANT, batch_of([CENTRE] * 2, [0, 0]), 0.1, PGD())
    assert np.isfinite(list(found.values())).all()
    assert found["deepfool_converged"] == found["gradient_length"] == found["distortion"] == 0


def test_without_an_attack_its_measurements_are_absent():
    found = jax.eval_shape(lambda: measure(KEY, MODEL_L, batch_of(CENTRE, [0]), 0.1, None))
    assert "deepfool_length" in found
    assert not {"attack_length", "loss_gap", "diversity"} & set(found)


def test_a_random_attack_has_the_cosines_and_diversity_of_its_closed_form():
    def noisy_step(key, classifier, batch, epsilon):
        start = epsilon * jax.random.uniform(key, batch.images.shape, minval=-1)
        logits, gradient = loss_gradient(classifier, batch.images + start, batch.labels)
        return Perturbation(start + epsilon * jnp.sign(gradient), start, logits, gradient)

    model = linear_model(np.random.default_rng(0).normal(size=(4000, 2)) / 100, [0, 0])
    batch = batch_of(np.full((8, 4000), 0.5), [0] * 8)
    found = geometry.attack_statistics(KEY, model, batch, 0.1, noisy_step)
    # Per pixel, the start has mean square ε²/3 and the step ε².
    assert found["attack_length"] == pytest.approx(0.1 * np.sqrt(4000 * 4 / 3), rel=0.02)
    assert found["attack_start_cosine"] == pytest.approx(1 / 2, abs=0.02)
    assert found["attack_sign_cosine"] == pytest.approx(np.sqrt(3) / 2, abs=0.02)
    assert found["diversity"] == pytest.approx(1 / 4, abs=0.02)


def test_alignment_of_a_bowl_is_the_cosine_between_positions():
    def bowl(images):
        height = jnp.sum((images - 0.5) ** 2, axis=(1, 2, 3)) / 100
        return jnp.stack([height, -height], axis=1)

    batch = batch_of(np.full((8, 4000), 0.6), [0] * 8)
    alignment = geometry.local_gradients(KEY, bowl, batch, 0.3).alignment
    assert alignment == pytest.approx(0.1 / np.sqrt(0.1**2 + 0.3**2 / 3), abs=0.02)


def test_distortion_counts_only_images_that_are_right_at_both_ends():
    def pocket(images):
        """Wrong for a pixel between 0.4 and 0.45."""
        depth = 0.025 - jnp.abs(images.ravel() - 0.425)
        return jnp.stack([-depth, depth], axis=1)

    batch = batch_of([0.3, 0.5, 0.6, 0.22, 0.41], [0] * 5)
    delta = jnp.full_like(batch.images, 0.2)
    assert geometry.distortion(pocket, batch, delta) == pytest.approx(1 / 3)
    accuracy = geometry.ray_accuracy(pocket, batch, delta, [0, 0.3, 0.6, 1])
    np.testing.assert_allclose(accuracy, [0.8, 1, 0.8, 0.8])


@pytest.mark.parametrize("monitor_examples", [100, 1000])
def test_at_worst_the_measurements_cost_no_more_than_the_monitor(monitor_examples):
    passes = []

    def count(images):
        jax.debug.callback(lambda: passes.append(len(images)))

    @jax.custom_vjp
    def counted(images):
        count(images)
        return images

    counted.defvjp(lambda x: (counted(x), None), lambda _, g: (count(g) or g,))
    size = geometry.sample_size(monitor_examples)
    stuck = as_pytree(lambda images: CONSTANT(counted(images)))
    found = measure(KEY, stuck, batch_of([CENTRE] * size, [0] * size), 0.1, PGD(steps=10))
    assert found["deepfool_steps"] == 50
    jax.effects_barrier()
    monitor = monitor_examples * (11 + 10)
    assert 0.8 * monitor < sum(passes) <= monitor


def test_the_cross_section_of_a_linear_model():
    section = geometry.cross_section(KEY, model_l, CENTRE[0], 0, 0.1, FGSM)
    # The axes are -(3, 4)/5 and (-4, 3)/5, and FGSM's step is -(0.1, 0.1).
    np.testing.assert_allclose(section.deepfool, [0.1021, 0], atol=1e-4)
    np.testing.assert_allclose(section.attack, [0.14, 0.02], atol=1e-5)
    np.testing.assert_array_equal(section.classes, np.tile(section.coordinates > 0.1, (128, 1)))
    assert section.window.low < 0 and section.window.high > 0.14
    assert section.spanned and section.prediction == section.label == 0


def test_rows_of_a_cross_section_follow_the_attack():
    def upward(key, classifier, batch, epsilon):
        return FGSM(key, classifier, batch, epsilon)._replace(delta=batch_of([0, 0.3], [0]).images)

    model = linear_model([[0, 1, 0], [0, 0, 1]], [0, -0.6, -0.7])
    window = geometry.Window(-0.03, 0.27)
    section = geometry.cross_section(KEY, model, CENTRE[0], 0, 0.1, upward, window, resolution=2)
    np.testing.assert_array_equal(section.classes, [[0, 1], [2, 1]])


@pytest.mark.parametrize("seed", range(5))
def test_a_refined_grid_is_the_full_one_for_a_fraction_of_the_passes(seed):
    rng, asked = np.random.default_rng(seed), []
    first, bias, second = (rng.normal(size=shape) for shape in [(2, 64), 64, (64, 5)])
    second -= second.mean(axis=0)

    def logits_at(rows, columns):
        asked.extend(zip(rows, columns, strict=True))
        return np.maximum((np.stack([rows, columns], 1) / 25 - 2.5) @ first + bias, 0) @ second

    wanted = np.zeros((126, 126), bool)
    wanted[61, 63] = True
    found = classes_on_grid(logits_at, wanted, stride=8)
    assert (61, 63) in asked and len(asked) == len(set(asked)) < wanted.size / 3
    full = logits_at(*np.indices(wanted.shape).reshape(2, -1)).argmax(axis=1)
    assert len(set(full)) > 1
    np.testing.assert_array_equal(found.ravel(), full)


def test_a_speck_on_the_attacks_way_is_drawn_though_no_logit_hints_at_it(either_path):
    def speck(images):
        is_inside = jnp.abs(images.reshape(-1, 2) - 0.47).max(axis=1) < 0.002
        return model_l(images).at[:, 1].add(5.0 * is_inside)

    section = geometry.cross_section(KEY, speck, CENTRE[0], 0, 0.1, FGSM)
    assert section.classes[:, section.coordinates < 0.09].any()


def test_the_chosen_image_is_one_that_shows_the_change():
    def dented(images):
        """Also wrong in a band that the last image's ray crosses."""
        is_inside = jnp.abs(images.mean((1, 2, 3)) - 200 / 255 + 0.05) < 0.01
        return model_l(images) + 100 * is_inside[:, None] * jnp.array([0, 1])

    pixels = np.uint8([[0, 0], [0, 0], [255, 255], [200, 200]]).reshape(4, 1, 2, 1)
    subject = pixels, np.array([1, 0, 0, 0]), 0.1, FGSM
    assert geometry.choose_image([model_l, CONSTANT], *subject)[0] == 2
    image, choice = geometry.choose_image([model_l, dented], *subject)
    assert image == 3 and "1 of the first 4" in choice and "wrong in between" in choice


def test_one_window_holds_the_vectors_of_every_model():
    far = linear_model([[3, 0], [4, 0]], [1.5, 0])  # its boundary is 1 away
    window = geometry.choose_window(KEY, [MODEL_L, far], CENTRE[0], 0, 0.1, FGSM)
    assert window.low < 0 and 1.02 < window.high < 2
    assert geometry.cross_section(KEY, MODEL_L, CENTRE[0], 0, 0.1, FGSM, window).window == window


@pytest.mark.parametrize(
    ("model", "label", "epsilon", "spanned", "distance"),
    [
        (MODEL_L, 1, 0.1, True, 0.1021),
        (MODEL_L, 0, 0.0, False, 0.1021),
        (linear_model([[1, 0], [1, 0]], [-0.9, 0]), 0, 0.1, False, 0.0722),
        (CONSTANT, 0, 0.1, False, 0),
    ],
    ids=["already wrong", "zero attack", "parallel", "both zero"],
)
def test_degenerate_cross_sections(model, label, epsilon, spanned, distance):
    section = geometry.cross_section(KEY, model, CENTRE[0], label, epsilon, FGSM)
    assert (section.spanned, section.prediction) == (spanned, 0)
    assert section.window.low < 0 < section.window.high
    np.testing.assert_allclose(section.deepfool, [distance, 0], atol=1e-4)
    assert np.hypot(*section.attack) == pytest.approx(epsilon * np.sqrt(2) * (distance > 0))
    beyond = (section.coordinates > distance / 1.02 - 1e-4) & (distance > 0)
    np.testing.assert_array_equal(section.classes, np.tile(beyond, (128, 1)))


def test_replays_survive_the_disk(tmp_path):
    section = geometry.cross_section(KEY, MODEL_L, CENTRE[0], 0, 0.1, FGSM)
    rows = [{"step": 5, "epoch": 2.5, "loss_gap": jnp.float32(0.5), "distortion": np.nan}]
    replay = Replay(2, 10, 1, False, 7, rows, {5: section, 9: section})
    run = tmp_path / "run [1]"
    assert load_replays(run) == []
    save_replay(run, dataclasses.replace(replay, every=3))
    folder = save_replay(run, replay)
    save_replay(run, dataclasses.replace(replay, end_epoch=3, frames={}))

    short, loaded, sparse = load_replays(run)
    assert sparse.every == 3
    assert (short.end_epoch, short.frames) == (3, {})
    assert (loaded.every, loaded.exact, loaded.image, list(loaded.frames)) == (1, False, 7, [5, 9])
    assert loaded.rows == [{"step": 5, "epoch": 2.5, "loss_gap": 0.5, "distortion": None}]
    np.testing.assert_equal(vars(loaded.frames[9]), vars(section))
    json.loads((folder / "replay.json").read_text(), parse_constant=pytest.fail)

    (folder / "frames.npz").write_bytes((folder / "frames.npz").read_bytes()[:200])
    with pytest.raises(UserError, match="damaged"):
        load_replays(run)
