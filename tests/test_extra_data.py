"""Generated images in each batch, and CutMix."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import co_jax
from co_jax import settings
from co_jax.attacks import FGSM
from co_jax.data.augmentation import cut_mix
from co_jax.data.batches import hold_out
from co_jax.data.extra import find_extra_data, open_extra_images
from co_jax.errors import UserError
from co_jax.methods import Adversarial
from co_jax.ops import losses
from co_jax.options.presets import METHODS
from co_jax.studies.plan import identity
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.runs import MODEL, keep_only, trained
from tests.test_devices import assert_close, in_two_processes

DATA = tiny.dataset()
PER_IMAGE = {"fgsm_mep", "fgsm_pco", "atas"}


def batches(config, steps):
    trainer = Trainer(config, DATA)
    gather = jax.jit(lambda step, *given: trainer.program.batch(step, *given))
    return [jax.device_get(trainer._call(gather, step, step)) for step in steps]


def test_a_share_of_each_batch_comes_from_all_parts_with_its_labels(tmp_path):
    tiny.extra_file(tmp_path / "part1.npz", 7)
    tiny.extra_file(tmp_path / "part2.npz", 5, seed=2, save=np.savez_compressed)
    parts = [np.load(tmp_path / f"part{number}.npz") for number in (1, 2)]
    images = np.concatenate([DATA.train_images, *(part["image"] for part in parts)])
    labels = np.concatenate([DATA.train_labels, *(part["label"] for part in parts)])
    config = tiny.config("fgsm", "augmentation.padding=0", "augmentation.flip=false")
    config = dataclasses.replace(config, extra_data=find_extra_data(tmp_path / "part*.npz"))
    found = batches(config, [*range(16), 3])
    for batch in found:
        assert (batch.indices >= 50).sum() == int(0.7 * 12)
        assert (np.rint(batch.images * 255) == images[batch.indices]).all()
        assert (batch.labels == labels[batch.indices]).all()
    indices = np.stack([batch.indices for batch in found])
    assert {*indices[indices >= 50]} == {*range(50, 62)}
    assert not {*indices.flat} & {*hold_out(DATA, 8)[1].positions}
    assert (indices[16] == indices[3]).all() and (indices[7] != indices[3]).any()
    (other_seed,) = batches(dataclasses.replace(config, seed=1), [3])
    assert (other_seed.indices != indices[3])[indices[3] >= 50].any()


def test_copies_of_validation_images_are_never_drawn_and_all_others_evenly(tmp_path):
    file = tiny.extra_file(tmp_path / "all.npz", image=DATA.train_images, label=DATA.train_labels)
    for _ in range(2):  # the second time, from the record of the first
        drawn = open_extra_images(find_extra_data(file), tiny.dataset(), 8).draw(0, 0, 42_000)
        positions, counts = np.unique(drawn, return_counts=True)
        assert (positions == hold_out(DATA, 8)[0].positions).all()
        assert abs(counts - 1000).max() < 5 * 1000**0.5


NOISE = np.random.default_rng(3).integers(0, 256, (40, *tiny.SHAPE), np.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": NOISE[:, :3]}, r"must be uint8 of shape \(40, 4, 4, 2\)"),
        ({"image": NOISE / 255}, "are float64"),
        ({"image": np.asfortranarray(NOISE)}, "Fortran.*ascontiguousarray"),
        ({"image": (NOISE / 255).astype(np.uint8)}, "are black.*multiply by 255"),
        ({"class_names": "a"}, "class_names are not the data's"),
        ({"label": np.arange(39) % 3}, r"must be uint8 of shape \(39,"),
        ({"label": np.arange(40) % 4}, "label 3, and the data's classes are 0 to 2"),
        ({"label": np.zeros(40)}, "only 1 of the data's 3 classes"),
        ({"label": np.array([{}] * 40)}, "pickled"),
        ({"class_names": ["b", "a", "c"]}, "class_names are not the data's"),
        ({"image": np.concatenate([NOISE[1:], DATA.test_images[5:6]])}, "test images.*number 39"),
    ],
)
def test_images_that_do_not_suit_the_data_are_refused(changes, message, tmp_path):
    extra = find_extra_data(tiny.extra_file(tmp_path / "extra.npz", **changes))
    with pytest.raises(UserError, match=message):
        open_extra_images(extra, DATA, 8)


def test_bad_files_and_shares_are_refused(tmp_path, tiny_npz):
    file = tiny.extra_file(tmp_path / "extra.npz", image=NOISE)
    flipped = bytearray(file.read_bytes())
    flipped[flipped.index(NOISE[20].tobytes())] ^= 1
    (tmp_path / "flipped.npz").write_bytes(flipped)
    (tmp_path / "short.npz").write_bytes(flipped[:500])
    for given, message in [
        ({"extra_data": tmp_path / "no*.npz"}, "There is no file"),
        ({"extra_data": tmp_path}, "is a folder"),
        ({"extra_data": tiny_npz}, "needs image and label"),
        ({"extra_data": (NOISE, np.zeros(40))}, "as files"),
        ({"extra_data": tmp_path / "short.npz"}, "damaged"),
        ({"extra_data": tmp_path / "flipped.npz"}, "damaged"),
        ({"extra_data": file, "extra_share": 1.5}, "from 0 to 1"),
        ({"extra_data": file, "extra_share": 0.05}, "less than one image"),
        ({"extra_share": 0.5}, "Name their files"),
    ]:
        with pytest.raises(UserError, match=message):
            Trainer(tiny.config(**given), DATA)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_takes_cutmix_and_extra_data_unless_it_is_per_image(name, tmp_path):
    mixed = tiny.config(name, "augmentation.cutmix=1")
    extra = dataclasses.replace(
        mixed, extra_data=find_extra_data(tiny.extra_file(tmp_path / "x.npz"))
    )
    if name in PER_IMAGE:
        with pytest.raises(UserError, match="state for each training image"):
            Trainer(extra, DATA)
    shapes = Trainer(mixed if name in PER_IMAGE else extra, DATA).shapes
    assert shapes.totals["train_loss"].shape == ()


@dataclasses.dataclass(frozen=True)
class WithTable(Adversarial):
    table: np.ndarray | None = None


def test_a_table_needs_rows_for_the_extra_images_too(tmp_path):
    extra = tiny.extra_file(tmp_path / "extra.npz")
    real, whole = (WithTable(FGSM, table=np.ones((rows, 3))) for rows in (50, 50 + 40))
    with pytest.raises(UserError, match="none for the extra images"):
        Trainer(tiny.config(real, extra_data=extra), DATA)
    assert Trainer(tiny.config(whole, extra_data=extra), DATA).extra


def test_a_guarded_run_resumes_and_zooms_exactly_wherever_its_files_move(tmp_path):
    def config(file):
        return tiny.config("fgsm", "augmentation.cutmix=0.5", epochs=2, guard=True, extra_data=file)

    first = tiny.extra_file(tmp_path / "extra.npz")
    run, begun = trained(tmp_path / "run", config(first)), config(first)
    weights = run.summary()["weights_sha256"]
    moved = shutil.move(first, tmp_path / "moved.npz")
    with pytest.raises(UserError, match="no longer in"):
        Trainer(run.config(), DATA)
    with pytest.raises(UserError, match=r"extra_data\.digest"):
        trained(run.path, config(tiny.extra_file(first, seed=5)))
    assert identity(settings.to_plain(begun)) == identity(settings.to_plain(config(moved)))
    keep_only(run, 4)
    assert trained(run.path, config(moved)).summary()["weights_sha256"] == weights
    small = {"examples": 4, "frames": 2, "every": 4, "progress": False}
    assert co_jax.zoom(run.path, 1, 2, data=DATA, model=MODEL, **small).exact


def test_cutmix_gives_each_class_its_share_of_the_pixels():
    labels = jnp.arange(2000) % 5
    images = jnp.broadcast_to(labels[:, None, None, None] / 4, (2000, 16, 12, 1))
    mixed = cut_mix(jax.random.key(0), tiny.Batch(images, labels, labels), 5, 0.5)
    shown = np.rint(np.asarray(mixed.images[..., 0]) * 4)
    shares = np.stack([(shown == each).mean(axis=(1, 2)) for each in range(5)], axis=1)
    np.testing.assert_allclose(mixed.labels, shares, atol=1e-6)
    boxes = shown != np.asarray(labels)[:, None, None]
    assert (boxes == boxes.any(axis=1, keepdims=True) & boxes.any(axis=2, keepdims=True)).all()
    assert boxes.any(axis=(1, 2)).mean() == pytest.approx(0.5, abs=0.05)


def test_the_attack_and_the_descent_use_the_same_mixed_loss():
    learner, batch = tiny.learner(label_smoothing=0.0), tiny.batch()
    mixed = cut_mix(jax.random.key(0), batch, 3, 1.0)

    def loss(params, images):
        variables = learner.variables | {"params": params}
        logits, _ = tiny.Tiny().apply(variables, images, True, mutable="batch_stats")
        return optax.softmax_cross_entropy(logits, mixed.labels).mean()

    params = learner.variables["params"]
    gradients, input_gradient = jax.jit(jax.grad(loss, (0, 1)))(params, mixed.images)
    found = jax.jit(lambda: FGSM(learner.key, learner.classifier, mixed, tiny.EPSILON))()
    np.testing.assert_allclose(found.gradient, 12 * input_gradient, atol=1e-5)
    after, _ = jax.jit(lambda: learner.descend(mixed.images, mixed.labels))()
    for old, new, gradient in zip(
        *map(jax.tree.leaves, (params, after.variables["params"], gradients)), strict=True
    ):
        np.testing.assert_allclose(old - new, gradient, atol=1e-6)


def test_the_audits_measure_stays_the_inverse_softplus_of_the_loss():
    logits = jnp.array([[2.0, 0.0, -1.0], [60.0, 0.0, 0.0]])
    labels = jnp.array([[0.25, 0.75, 0.0], [1.0, 0.0, 0.0]])
    mixed, saturated = losses.log_odds(logits, labels)
    assert jax.nn.softplus(mixed) == pytest.approx(optax.softmax_cross_entropy(logits, labels)[0])
    assert saturated == pytest.approx(np.log(2) - 60)
    assert losses.is_correct(logits, labels).tolist() == [False, True]


@pytest.mark.long
def test_two_hosts_train_on_the_batches_of_one(tmp_path, tiny_npz):
    file, more = tiny.extra_file(tmp_path / "x.npz"), ["batch_size=11", "augmentation.cutmix=0.5"]
    flags = [*tiny.flags(tiny_npz, tmp_path / "two"), *(f"--set={each}" for each in more)]
    in_two_processes([*flags, "--epochs=1", f"--extra_data={file}"])
    alone = trained(tmp_path / "one", tiny.config("rs_fgsm", *more, epochs=1, extra_data=file))
    assert_close(co_jax.Run.open(tmp_path / "two", model=MODEL), alone)
