"""One table over every method, through the real compiled step."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from co_jax import devices
from co_jax.data import load_dataset
from co_jax.data.dataset import from_arrays
from co_jax.learner import Learner
from co_jax.options import make_config
from co_jax.options.presets import METHODS
from co_jax.runs import checkpoints
from co_jax.runs.run import Run
from co_jax.training import train
from co_jax.training.trainer import Trainer
from tests import tiny

# The most that a pixel may move, in multiples of ε, where that is not 1.
REACH = {
    "standard": 0,
    "rs_fgsm_wo_proj": 2,
    "boundary_rs_fgsm_wo_proj": 2,
    "magnified_rs_fgsm": np.sqrt(np.prod(tiny.SHAPE)),
    "n_fgsm": 3,
    "n_aaer": 3,
    "sora": 3,
    "converge_smooth": 2,
}
MAY_LEAVE_THE_RANGE = {"elle", "elle_a", "free"}
# Their adversarial images enter through the penalty.
CLEAN_DESCENTS = [METHODS[name] for name in ("nuat", "gat", "trades")]


@dataclasses.dataclass(frozen=True)
class Watched:
    """Counts a method's traces, and records the images that its descent shows the model."""

    inner: object
    traces: list = dataclasses.field(default_factory=list, hash=False)
    seen: list = dataclasses.field(default_factory=list, hash=False)

    @property
    def attack(self):
        return self.inner.attack

    def init(self, task):
        return self.inner.init(task)

    def step(self, key, learner, state, batch, epsilon):
        self.traces.append(None)
        descend = Learner.descend

        def watch(images):
            jax.debug.callback(lambda *pair: self.seen.append(pair), batch.images, images)
            return images

        def watched_descend(this, images, labels, *rest, **named):
            if self.inner in CLEAN_DESCENTS:
                rest = [lambda f, z, extra=rest[0]: extra(lambda x: f(watch(x)), z)]
            return descend(this, watch(images), labels, *rest, **named)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Learner, "descend", watched_descend)
            return self.inner.step(key, learner, state, batch, epsilon)


@pytest.mark.parametrize("name", METHODS)
def test_compiles_once_stays_finite_keeps_its_bound_and_resumes(name, tmp_path):
    method = Watched(METHODS[name])
    config = dataclasses.replace(tiny.config(name, "optimizer.learning_rate=0.01"), method=method)
    trainer = Trainer(config, tiny.dataset())
    other = Trainer(dataclasses.replace(config, seed=1, epsilon=0.01), tiny.dataset())

    store = checkpoints.Checkpoints(tmp_path)
    halfway = trainer.advance(trainer.initial_state(), 0, 6)
    store.save(6, jax.tree.map(np.array, halfway), {})
    unbroken = trainer.advance(halfway, 6, 14)
    restored = devices.replicate(checkpoints.fill(trainer.shapes, store.load(6).arrays))
    chex.assert_trees_all_equal(trainer.advance(restored, 6, 14), unbroken)
    chex.assert_tree_all_finite(unbroken)
    different = other.advance(other.initial_state(), 0, 14)
    assert checkpoints.digest(different.variables) != checkpoints.digest(unbroken.variables)
    assert len(method.traces) == 1 + 2  # to compile, and by each trainer to tell an edit

    jax.effects_barrier()
    clean, shown = np.swapaxes(np.array(method.seen), 0, 1)
    reach, bound = np.abs(shown - clean).max() / tiny.EPSILON, REACH.get(name, 1)
    assert min(bound, 2) * 0.6 <= reach <= bound + 1e-5
    assert (shown.min() < 0 or shown.max() > 1) == (name in MAY_LEAVE_THE_RANGE)


@pytest.fixture(scope="module")
def cifar10(cifar10_path):
    return load_dataset(str(cifar10_path))


@pytest.mark.long
@pytest.mark.parametrize("name", METHODS)
def test_takes_real_steps_on_the_papers_model(name, cifar10):
    settings = ["batch_size=4", "optimizer.learning_rate=0.01"]
    trainer = Trainer(make_config(name, overrides=settings, validation=4), cifar10)
    state = trainer.initial_state()
    before = jax.tree.map(np.array, state.variables)
    state = trainer.advance(state, 0, 3)
    print(name, jax.device_get(state.totals))
    chex.assert_tree_all_finite((state.variables, state.totals))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), before, state.variables)))


def one_robust_pixel(count, shift, seed):
    """After Tsipras et al. The first pixel tells the class 9 times in 10, and ε = 0.1 cannot change
    it. The other 31 lean `shift` towards the class, and at 0.05 they tell it 997 times in 1000."""
    rng, labels = np.random.default_rng(seed), np.arange(count, dtype=np.int32) % 2
    signs = 2 * labels - 1
    pixels = rng.normal(0.5 + shift * signs[:, None], 0.1, (count, 32))
    pixels[:, 0] = 0.5 + 0.4 * signs * np.where(np.arange(count) % 20 < 2, -1, 1)
    return np.rint(255 * pixels.clip(0, 1)).astype(np.uint8).reshape(-1, *tiny.SHAPE), labels


@pytest.mark.parametrize("name", METHODS)
def test_it_learns_the_robust_pixel_where_standard_training_does_not(name):
    """The attack turns the lean around, which fools any model that relies on the 31."""
    attacked, labels = one_robust_pixel(400, shift=0.05 - 0.1, seed=1)
    data = from_arrays(one_robust_pixel(1050, shift=0.05, seed=0), (attacked, labels))
    fields = {"epsilon": 0.1, "epochs": 15, "batch_size": 50, "validation": 50, "audit": False}
    fields["overrides"] = ["method.label_smoothing=0.3"] * (name == "liet")  # for two classes
    trainer = Trainer(make_config(name, "demo", model="tests.tiny:Tiny", **fields), data)
    state = trainer.advance(trainer.initial_state(), 0, 300)
    logits = trainer.program.network.classifier(state.variables)(attacked / np.float32(255))
    accuracy = np.mean(np.argmax(logits, 1) == labels)
    assert accuracy == pytest.approx(0 if name == "standard" else 0.9, abs=0.15)


@pytest.mark.long
@pytest.mark.parametrize(("name", "recipe"), [("grad_align", "demo"), ("n_fgsm", "mnist")])
def test_each_kind_of_adjustment_lets_its_method_learn(name, recipe, tmp_path, request):
    """Without it, the network gives one answer, right one time in ten. Both collapse later."""
    data = str(request.getfixturevalue("mnist_path")) if recipe == "mnist" else None
    train(make_config(name, recipe, data=data, measure=False), tmp_path)
    rows = Run.open(tmp_path).metrics()
    assert any(row["clean_accuracy"] > 0.8 and row["strong_attack_accuracy"] > 0.2 for row in rows)
