import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax.data.augmentation import Augmentation
from co_jax.data.batches import epoch_order, hold_out
from co_jax.ops.images import to_unit_range
from co_jax.training.trainer import Trainer
from tests import tiny


@pytest.mark.parametrize(("examples", "batches"), [(49000, 192), (50000, 196), (512, 2)])
def test_an_epoch_shows_every_image_and_wraps_round(examples, batches):
    order = np.asarray(epoch_order(0, 0, examples, 256))
    assert order.shape == (batches, 256)
    assert sorted(order.flat[:examples]) == list(range(examples))
    assert list(order.flat[examples:]) == list(order.flat[: order.size - examples])


def test_the_order_depends_on_the_seed_and_the_epoch():
    orders = {epoch_order(seed, epoch, 50, 10).tobytes() for seed in (0, 1) for epoch in (0, 1)}
    assert len(orders) == 4


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else():
    image = np.arange(1, 25, dtype=np.uint8).reshape(3, 4, 2)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    expected = {each.tobytes() for crop in crops for each in (crop, crop[:, ::-1])}
    augmented = Augmentation(1, True)(jax.random.key(0), np.stack([image] * 400))
    assert {each.tobytes() for each in np.asarray(augmented)} == expected


def test_pixels_span_exactly_zero_to_one():
    values = np.asarray(jax.jit(to_unit_range)(np.arange(256, dtype=np.uint8)))
    assert (values[0], values[-1]) == (0, 1)
    np.testing.assert_allclose(values, np.arange(256) / 255, atol=1e-7)


def rows(images):
    return {image.tobytes() for image in np.asarray(images)}


def test_the_hold_out_splits_the_training_images():
    kept, held = (each.examples() for each in hold_out(tiny.dataset(), 8))
    assert (len(kept.labels), len(held.labels)) == (42, 8)
    assert rows(kept.pixels) | rows(held.pixels) == rows(tiny.dataset().train_images)


def test_by_default_the_monitor_sees_neither_test_nor_trained_images_whatever_the_seed():
    data = tiny.dataset()
    first, second = (Trainer(tiny.config(validation=None, seed=seed), data) for seed in (0, 1))
    assert len(first.monitored.labels) == 10
    assert rows(first.monitored.pixels) == rows(second.monitored.pixels)
    assert not rows(first.monitored.pixels) & (
        rows(data.test_images) | rows(first.data.images.pixels)
    )
    assert first.data.images.pixels.dtype == np.uint8


@dataclasses.dataclass(frozen=True)
class LooksUp:
    """Counts each image's visits, and the pixels that differ from those at its index."""

    attack = None

    def init(self, task):
        return jnp.zeros(task.train_examples), astray(task.held_out)

    def step(self, key, learner, state, batch, epsilon):
        return learner, (state[0].at[batch.indices].add(1), state[1] + astray(batch)), {}


def astray(batch, images="train_images"):
    return jnp.sum(
        jnp.round(255 * batch.images) != jnp.asarray(tiny.arrays()[images])[batch.indices]
    )


@pytest.mark.parametrize("stream", [False, True])
def test_indices_are_positions_in_the_whole_data_set(stream):
    data = tiny.dataset()
    trainer = Trainer(
        tiny.config(LooksUp(), "augmentation.padding=0", "augmentation.flip=false", stream=stream),
        data,
    )
    visits, wrong = trainer.advance(trainer.initial_state(), 0, 4).method
    assert wrong == 0 and visits.shape == (50,)
    assert rows(data.train_images[visits == 0]) == rows(trainer.monitored.pixels)


@pytest.mark.parametrize(("validation", "images"), [(8, "train_images"), (0, "test_images")])
def test_so_are_those_that_a_measurement_gets(validation, images):
    monitored = Trainer(tiny.config(validation=validation), tiny.dataset()).monitored
    assert astray(monitored.batch(jnp.arange(8)), images) == 0
