"""The later baselines and the recipe's parts: reductions, and each update against its formula."""

from dataclasses import dataclass, replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import jensenshannon
from scipy.special import rel_entr, softmax

from co_jax.attacks import FGSM, NO_NOISE, RS_FGSM, RS_FGSM_WO_PROJ, UNIFORM, SignStep
from co_jax.data.augmentation import Augmentation
from co_jax.errors import UserError
from co_jax.methods import Adversarial, FusedPrior
from co_jax.methods.layerwise import kernel_places
from co_jax.methods.smoothing import LossHistory
from co_jax.methods.universal import jensen_shannon, randomly_smoothed
from co_jax.models import PreActResNet18
from co_jax.ops.keys import derive
from co_jax.ops.losses import divergence
from co_jax.optimizers import Clock, Optimizer
from co_jax.options.presets import METHODS, WONG_RS_FGSM
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.test_methods import KEY, assert_same_update, step

EPS = tiny.EPSILON
X, Y, _ = BATCH = tiny.batch()
PARAMS = tiny.learner().variables["params"]
ATTACK_KEY = derive(KEY, "attack")


def changed(name, **fields):
    return replace(METHODS[name], **fields)


def logits(images, params=PARAMS, train=True):
    variables = tiny.learner().variables | {"params": params}
    return tiny.Tiny().apply(variables, images, train, mutable="batch_stats")[0]


def entropy(z, target=1.0):
    """With `target` on the true class, and the rest shared."""
    truth = np.eye(3)[Y]
    return optax.softmax_cross_entropy(z, target * truth + (1 - target) / 2 * (1 - truth)).mean()


def sign_step(start, objective, size=1.0, project=True):
    delta = start + size * EPS * jnp.sign(jax.grad(lambda d: objective(X + d))(start))
    return jnp.clip(X + (jnp.clip(delta, -EPS, EPS) if project else delta), 0, 1) - X


def assert_descends(result, loss, start=PARAMS):
    """At rate 1, an update is minus the gradient."""
    expected = jax.tree.map(jnp.subtract, start, jax.grad(loss)(start))
    chex.assert_trees_all_close(result[0].variables["params"], expected, atol=2e-5, rtol=1e-4)


@dataclass(frozen=True)
class OnRunningStatistics:
    attack: object

    def init(self, task):
        return None

    def step(self, key, learner, state, batch, epsilon):
        found = self.attack(derive(key, "attack"), learner.as_evaluated, batch, epsilon)
        return learner.descend(batch.images + found.delta, batch.labels)[0], None, {}


@dataclass(frozen=True)
class Unfused(FusedPrior):
    def priors_share(self, at_prior, labels):
        return jnp.zeros(len(labels))


@pytest.mark.parametrize(
    ("reduced", "base"),
    [
        (changed("trades", weight=0.0), "standard"),
        (changed("gat", weight=0.0), "standard"),
        (changed("atas", limits=(1.0, 1.0), unit=None), OnRunningStatistics(RS_FGSM)),
        (Unfused(stretch=1.0), "fgsm_mep"),
        (changed("fgsm_uap", attack=SignStep(NO_NOISE), weight=0.0), "fgsm"),
        (changed("fgsm_cuap", attack=SignStep(NO_NOISE), weight=0.0), "fgsm"),
        (changed("converge_smooth", weight=0.0, true_class_target=1.0), "rs_fgsm_wo_proj"),
        (changed("liet", replaced=(1.0, 1.0), weight=0.0, label_smoothing=0.0), "rs_fgsm"),
        (changed("lap", strength=0.0), Adversarial(WONG_RS_FGSM)),
    ],
)
def test_reductions(reduced, base):
    assert_same_update(step(reduced, step=jnp.int32(31)), step(base, step=jnp.int32(31)))


def test_the_divergences_are_scipys():
    a, b = np.random.default_rng(0).normal(0, 3, (2, 5, 4))
    p, q = softmax(a, axis=1), softmax(b, axis=1)
    assert_allclose(divergence(a, b), rel_entr(p, q).sum(1), 1e-4)
    assert_allclose(jensen_shannon(a, b), jensenshannon(p, q, axis=1) ** 2, 1e-4)
    chex.assert_tree_all_finite(jax.grad(lambda z: jensen_shannon(z, -z).sum())(1e3 * a))


def test_trades():
    def kl(clean, z):
        return (jax.nn.softmax(clean) * (jax.nn.log_softmax(clean) - jax.nn.log_softmax(z))).sum(1)

    delta = 0.001 * jax.random.normal(derive(KEY, "noise"), X.shape)
    for _ in range(2):
        far = lambda x: kl(logits(X, train=False), logits(x, train=False)).sum()  # noqa: E731
        delta = sign_step(delta, far, 7 / 31)
    method = changed("trades", attack=replace(METHODS["trades"].attack, steps=2))
    assert_descends(
        step(method),
        lambda p: entropy(logits(X, p)) + 6 * kl(logits(X, p), logits(X + delta, p)).mean(),
    )


@pytest.mark.parametrize(("at", "weight"), [(0, 10), (1, 10), (84, 10), (85, 40)])
def test_gat(at, weight):
    def gap(a, b):
        return weight * ((jax.nn.softmax(a) - jax.nn.softmax(b)) ** 2).sum(1).mean()

    start = METHODS["gat"].attack.start(ATTACK_KEY, X, EPS)
    assert np.isclose(np.abs(start).max(), EPS / 2)
    delta = sign_step(start, lambda x: entropy(logits(x)) + at % 2 * gap(logits(X), logits(x)))
    assert_descends(
        step("gat", step=jnp.int32(at)),
        lambda p: entropy(logits(X, p)) + gap(logits(X, p), logits(X + delta, p)),
    )


def test_atas_steps_less_far_where_the_gradient_is_long():
    _, first, warm = step("atas", step=jnp.int32(16))
    assert warm["attack_step"] == 1 and not first.squared_gradient.any()
    first = first._replace(squared_gradient=jnp.linspace(0, 60, 20))
    _, second, statistics = step("atas", first, step=jnp.int32(17))
    prior = first.prior[:12]
    # The authors' gradient is of the mean over 128 images.
    h = jax.grad(lambda x: entropy(logits(x, train=False)))(X + prior) * 12 / 128
    v = (first.squared_gradient[:12] / 128**2 + (h**2).sum((1, 2, 3))) / 2
    alpha = np.clip(16 / (1 + np.sqrt(v) / 0.01), 4, 14) / 255 / EPS
    assert alpha.min() < alpha.max() and np.isclose(statistics["attack_step"], alpha.mean())
    moved = np.clip(prior + alpha[:, None, None, None] * EPS * np.sign(h), -EPS, EPS)
    assert_allclose(second.prior[:12], np.clip(X + moved, 0, 1) - X, atol=1e-6)
    reset = step("atas", second, step=jnp.int32(40))[1]
    assert_array_equal(
        reset.prior,
        step("atas", second._replace(prior=0 * second.prior), step=jnp.int32(40))[1].prior,
    )


@pytest.mark.parametrize("radius", [8, 16, 64])
def test_atas_steps_from_4_to_14_levels_at_any_radius(radius):
    method, learner = METHODS["atas"], tiny.learner(step=jnp.int32(17))
    for scale, levels in ((1e-9, 4), (1e9, 14)):  # as with a long gradient, and a short one
        atas, state = replace(method, scale=scale), method.init(tiny.task())
        step_size = atas.step(KEY, learner, state, BATCH, radius / 255)[2]["attack_step"]
        assert np.isclose(step_size * radius, levels)


def test_atas_keeps_a_prior_in_its_images_own_frame():
    """A pixel at 0 can only rise and one at 255 only fall, wherever the crop and flip put it."""
    data = tiny.dataset()
    trainer = Trainer(tiny.config("atas", "augmentation.flip=true", validation=0), data)
    state = trainer.advance(trainer.initial_state(), 0, 4).method
    seen = np.asarray(state.period) == 0
    padded = np.pad(data.train_images, [(0, 0), (1, 1), (1, 1), (0, 0)])[seen, 2:4, 2:4]
    always_shown = np.asarray(state.prior)[seen, 2:4, 2:4]
    assert seen.sum() == 48 and (padded == 0).sum() > 20 and (padded == 255).sum() > 20
    assert (always_shown[padded == 0] >= 0).all() and (always_shown[padded == 255] <= 0).all()


def test_pco():
    prior = jnp.asarray(np.random.default_rng(0).uniform(-EPS, EPS, (20, *tiny.SHAPE)), "float32")
    state = METHODS["fgsm_pco"].init(tiny.task())._replace(delta=prior, is_set=jnp.ones(20, bool))
    delta = sign_step(prior[:12], lambda x: entropy(logits(x), 0.6))

    def loss(p):
        z0, z1 = logits(X + prior[:12], p), logits(X + delta, p)
        c = (1 - jax.nn.softmax(z0)[np.arange(12), Y])[:, None, None, None]
        z2 = logits(X + c * prior[:12] + 1.5 * (1 - c) * delta, p)
        return entropy(z2, 0.6) + 10 * jnp.abs(((z1 - z0) ** 2).mean() - ((z1 - z2) ** 2).mean())

    result = step("fgsm_pco", state)
    assert_descends(result, loss)
    assert_allclose(result[1].delta, jnp.concatenate([delta, prior[12:]]), atol=1e-6)


@pytest.mark.parametrize("name", ["fgsm_uap", "fgsm_cuap"])
def test_uap(name):
    rng = np.random.default_rng(0)
    groups = np.asarray(Y) * (name == "fgsm_cuap")
    shape = (groups.max() + 2, *tiny.SHAPE) if name == "fgsm_cuap" else (1, *tiny.SHAPE)
    u, v = rng.choice([-1.25, 0, 1.25], shape), rng.normal(0, 1e-3, shape)
    state = METHODS[name].init(tiny.task())._replace(start=u, momentum=v, is_set=True)
    start = jnp.clip(X + np.clip(EPS * u[groups], -EPS, EPS), 0, 1) - X
    fit = lambda z: entropy(z, 0.6 + 0.4 / 3)  # noqa: E731
    delta = sign_step(start, lambda x: fit(logits(x)))
    result = step(name, state)
    gap = lambda p: ((logits(X + delta, p) - logits(X + start, p)) ** 2).mean()  # noqa: E731
    assert_descends(result, lambda p: fit(logits(X + delta, p)) + 10 * gap(p))
    h = np.asarray(jax.grad(lambda x: fit(logits(x)))(X + start))
    for group in set(groups):  # the class-wise form's last row is of no class, and stays
        v[group] = 0.3 * v[group] + (h / np.abs(h).sum())[groups == group].mean(0)
        u[group] = np.clip(u[group] + 1.25 * np.sign(v[group]), -1.25, 1.25)
    assert_allclose(result[1].momentum, v, atol=1e-7)
    assert_array_equal(result[1].start, u)


@pytest.mark.parametrize(
    ("epoch", "lead", "pull"), [(2, 0.1, 1), (2, -0.1, -1), (2, 0.02, 0), (1, 0.1, 0), (9, 0.1, 0)]
)
def test_converge_smooth(epoch, lead, pull):
    found = RS_FGSM_WO_PROJ(ATTACK_KEY, logits, BATCH, EPS)
    now = entropy(found.logits, 0.6)
    state = LossHistory(*jnp.array([9.0, 3 * (now - lead), 3]), jnp.int32(epoch - 1))
    result = step("converge_smooth", state, step=jnp.int32(10 * epoch))
    assert_descends(
        result,
        lambda p: (
            entropy(logits(X + found.delta, p), 0.6)
            + pull * entropy(logits(X + found.start, p), 0.6)
        ),
    )
    assert_allclose(result[1], [now - lead, now, 1, epoch], 1e-5)


def test_liet():
    method = changed("liet", replaced=(0.0, 0.0), label_smoothing=0.0)
    result = step(method, step=jnp.int32(25))
    at_grey = lambda x: -jnp.trace(jax.nn.log_softmax(logits(x, train=False)))  # noqa: E731
    signs = jnp.sign(jax.grad(at_grey)(jnp.full((3, *tiny.SHAPE), 0.5)))
    assert_array_equal(result[1].signs, signs)
    start = jnp.clip(X + jax.random.rademacher(derive(KEY, "sign"), ()) * EPS * signs[Y], 0, 1) - X
    delta = sign_step(start, lambda x: entropy(logits(x)))
    far = lambda p: jensen_shannon(logits(X + delta, p), logits(X + start, p)).mean()  # noqa: E731
    assert_descends(result, lambda p: entropy(logits(X + delta, p)) + 30 * far(p))
    kept = result[1]._replace(signs=-signs)
    assert_array_equal(step(method, kept, step=jnp.int32(44))[1].signs, -signs)
    assert_array_equal(step(method, kept, step=jnp.int32(45))[1].signs, signs)


def test_liets_targets_give_the_true_class_its_share_and_split_the_rest_at_random():
    z = jnp.zeros((12, 3))
    targets = jax.nn.softmax(z) - jax.grad(lambda z: randomly_smoothed(KEY, Y, 0.6)(z).sum())(z)
    assert_allclose(targets[np.arange(12), Y], 0.4, 1e-5)
    assert_allclose(targets.sum(1), 1, 1e-5)
    assert targets.min() > 0 and len(np.unique(np.round(targets, 4))) > 20


def test_liet_refuses_targets_that_favour_the_wrong_class():
    with pytest.raises(UserError, match="favour a wrong one"):
        METHODS["liet"].init(tiny.task()._replace(num_classes=2))


def relative(params, heading, sizes):
    """The tiny network's two kernels, each moved by a share of its length."""
    moved = jax.tree.map(lambda x: x, params)
    for name, size in zip(("Dense_0", "Dense_1"), sizes, strict=True):
        w, h = params[name]["kernel"], heading[name]["kernel"]
        moved[name]["kernel"] = w + size * np.linalg.norm(w) * h / np.linalg.norm(h)
    return moved


@pytest.mark.parametrize("ascends", [False, True])
def test_lap_shifts_the_first_layer_for_good(ascends):
    start = UNIFORM(ATTACK_KEY, X, EPS)
    delta = sign_step(start, lambda x: entropy(logits(x)), 1.25)
    uphill = jax.grad(lambda p: entropy(logits(X + start, p)))(PARAMS)
    moved = relative(PARAMS, uphill, [0.1 if ascends else -0.1, 0])
    result = step(changed("lap", strength=0.1, ascends=ascends))
    assert_descends(result, lambda p: entropy(logits(X + delta, p)), moved)


def test_lap_numbers_the_papers_21_kernels_in_running_order():
    places = kernel_places(tiny.learner(PreActResNet18(width=1)), X)
    assert sorted(filter(None, jax.tree.leaves(places))) == list(range(1, 22))
    kernels = [places["conv1"], places["layer1_0"]["conv2"], places["linear"]]
    assert [each["kernel"] for each in kernels] == [1, 3, 21]


def test_awp_updates_at_worse_weights_and_comes_back():
    shown = X + FGSM(KEY, logits, BATCH, EPS).delta
    gradient = jax.grad(lambda p: entropy(logits(shown, p)))
    worse = relative(PARAMS, gradient(PARAMS), [0.05, 0.05])
    decaying = Optimizer(learning_rate=1.0, momentum=0.0, weight_decay=0.1)
    result = step("fgsm", awp=0.05, optimizer=decaying)[0].variables["params"]
    expected = jax.tree.map(lambda w, g, v: w - g - 0.1 * v, PARAMS, gradient(worse), worse)
    chex.assert_trees_all_close(result, expected, atol=1e-5)
    assert_same_update(step("fgsm", awp=0.05, awp_start=0.1, step=jnp.int32(9)), step("fgsm"))


@pytest.mark.parametrize("name", METHODS)
def test_every_method_takes_every_part_of_a_recipe(name):
    parts = ["awp=0.01", "optimizer.kind=adamw", "optimizer.clip_norm=1", "augmentation.cutout=2"]
    trainer = Trainer(tiny.config(name, *parts, "epsilon_warmup=0.5"), tiny.dataset())
    assert "train_loss" in trainer.shapes.totals


@pytest.mark.parametrize("kind", ["sgd", "adam", "adamw"])
def test_the_optimisers_clip_and_decay_as_pytorchs(torch, kind):
    rng = np.random.default_rng(0)
    ours = [rng.normal(size=shape).astype("float32") for shape in ((3, 2), (2,))]
    theirs = [torch.tensor(each, requires_grad=True) for each in ours]
    peer = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[kind]
    peer = peer(theirs, 0.1, weight_decay=0.2, **({"momentum": 0.9} if kind == "sgd" else {}))
    rule = Optimizer(kind, 0.1, weight_decay=0.2, clip_norm=1.0).transformation(Clock(0, 1))
    state = rule.init(ours)
    for scale in (5, 0.1, 2):
        gradients = [scale * rng.normal(size=each.shape).astype("float32") for each in ours]
        updates, state = rule.update(gradients, state, ours)
        ours = optax.apply_updates(ours, updates)
        for each, gradient in zip(theirs, gradients, strict=True):
            each.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        peer.step()
    chex.assert_trees_all_close(ours, [each.detach().numpy() for each in theirs], atol=1e-5)


def test_cutout_blacks_out_one_square_around_any_pixel():
    holes = np.asarray(Augmentation(cutout=4)(KEY, jnp.ones((3000, 8, 6, 3), "uint8"))) == 0
    rows, columns = holes.any((2, 3)), holes.any((1, 3))
    assert_array_equal(
        holes, np.broadcast_to((rows[:, :, None] & columns[:, None])[..., None], holes.shape)
    )
    for covered, size in ((rows, 8), (columns, 6)):
        stretches = {tuple(np.flatnonzero(each)) for each in covered}
        assert stretches == {tuple(range(max(c - 2, 0), min(c + 2, size))) for c in range(size)}
