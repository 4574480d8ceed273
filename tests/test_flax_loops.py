"""A user's model and optimiser train as they do in a loop written by hand from Flax's guides.

Each batch is the whole training set, which shuffling does not change.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import co_jax
from co_jax.errors import UserError
from co_jax.network import Network
from co_jax.options import make_config
from co_jax.options.user_code import find_model
from co_jax.runs import checkpoints
from co_jax.training.trainer import Trainer
from tests import tiny

STEPS, DATA = 4, tiny.dataset(train=24)
IMAGES, LABELS = DATA.train_images / np.float32(255), DATA.train_labels
PLAIN = {"epochs": STEPS, "batch_size": 24, "validation": 0, "measure": False, "audit": False}
KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow")


def flat(images):
    return images.reshape(len(images), -1)


def loss_of(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def trainer_of(model, rule, **more):
    return Trainer(
        make_config("standard", "demo", model=model, optimizer=rule, **PLAIN | more), DATA
    )


def trained(trainer, folder=None):
    """With a folder, it is saved and restored half way."""
    state = trainer.advance(trainer.initial_state(), 0, STEPS // 2)
    if folder:
        saved = checkpoints.Checkpoints(folder)
        saved.save(1, jax.device_get(state), {})
        state = jax.device_put(checkpoints.fill(trainer.shapes, saved.load(1).arrays))
    state = trainer.advance(state, STEPS // 2, STEPS)
    return trainer.program.network.classifier(state.variables)


def assert_close(ours, theirs):
    for first, second in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(first, second, atol=2e-5)


class Count(nnx.Variable):
    pass


class Body(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List(
            [nnx.Linear(32, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)]
        )
        self.calls = Count(jnp.array(0))

    def __call__(self, x):
        self.calls[...] += 1
        return nnx.tanh(self.layers[1](self.layers[0](x)))


class NNXNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body, self.head = Body(rngs), nnx.LoRALinear(8, 3, lora_rank=2, rngs=rngs)

    def __call__(self, images):
        features = self.body(flat(images))
        self.sow(nnx.Intermediate, "features", features)
        return self.head(features)


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        start = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        x = nn.Dense(8, False, kernel_init=start, name="body")(flat(images))
        x = nn.tanh(nn.BatchNorm(not train)(x))
        self.sow("losses", "size", jnp.abs(x).mean())
        x = self.perturb("features", x)
        return nn.SpectralNorm(nn.Dense(3, name="head"))(x, update_stats=train)


def by_path(function):
    return lambda params: jax.tree.map_with_path(lambda path, _: function(path), params)


def freezing(labels):
    return optax.partition({True: optax.set_to_zero(), False: optax.adam(0.05)}, labels)


def decaying(mask):
    return optax.adamw(0.05, weight_decay=2.0, mask=mask)


is_body = by_path(lambda path: path[0].key == "body")
RULES = {
    "labels by path": lambda _: freezing(is_body),
    "a tree of labels": lambda params: freezing(is_body(params)),
    "freeze": lambda params: optax.selective_transform(
        optax.adam(0.05), freeze_mask=is_body(params)
    ),
    "decay by name": lambda _: decaying(by_path(lambda p: "kernel" in jax.tree_util.keystr(p))),
    "noise": lambda _: optax.noisy_sgd(0.1, key=0),
    "accumulation": lambda _: optax.MultiSteps(optax.sgd(0.1, 0.9), 3),
    "decay by rank": lambda _: decaying(lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "injected": lambda _: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 4)),
    "finite": lambda _: optax.apply_if_finite(optax.adam(0.05, mu_dtype=jnp.bfloat16), 2),
    "plateau": lambda _: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
    "adafactor": lambda _: optax.adafactor(0.05, min_dim_size_to_factor=4),
    "lamb": lambda _: optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(0.05)),
    "ema": lambda _: optax.chain(optax.sgd(0.1), optax.ema(0.5)),
    "muon": lambda _: optax.contrib.muon(0.05),
    "prodigy": lambda _: optax.contrib.prodigy(estim_lr0=0.01),
    "polyak": lambda _: optax.polyak_sgd(),
}
QUICK = [*RULES][:6]
CASES = [pytest.param(name, marks=[pytest.mark.long] * (name not in QUICK)) for name in RULES]


def by_hand(rule, params, others, loss):
    rule = rule.gradient_transformation() if isinstance(rule, optax.MultiSteps) else rule
    rule = optax.with_extra_args_support(rule)

    @jax.jit
    def step(params, others, state):
        (value, others), gradients = jax.value_and_grad(loss, has_aux=True)(params, others)
        updates, state = rule.update(gradients, state, params, value=value)
        return optax.apply_updates(params, updates), others, state

    state = rule.init(params)
    for _ in range(STEPS):
        params, others, state = step(params, others, state)
    return params, others


def check_nnx(make_rule, folder=None, view=lambda params: params):
    model = NNXNet()
    graph, params, others = nnx.split(model, nnx.Param, ...)
    rule = make_rule(view(params))

    def loss(params, others):
        module = nnx.merge(graph, params, others, copy=True)
        return loss_of(module(IMAGES)), nnx.state(module, (nnx.BatchStat, Count))

    wanted = by_hand(rule, view(params), others, loss)
    ours = trained(trainer_of(model, rule), folder).as_nnx().layers[-1]
    assert_close(nnx.state(ours, nnx.Param, ...), wanted)
    assert ours.body.calls[...] == STEPS and model.body.calls[...] == 0
    return ours, model


@pytest.mark.parametrize("name", CASES)
def test_an_nnx_module(name, tmp_path):
    ours, first = check_nnx(RULES[name], tmp_path)
    is_still = (ours.body.layers[0].kernel[...] == first.body.layers[0].kernel[...]).all()
    assert is_still == (name in QUICK[:3])


def test_labels_by_the_kind_of_variable():
    def is_frozen(params):
        return nnx.map_state(lambda _, variable: not isinstance(variable, nnx.LoRAParam), params)

    ours, first = check_nnx(lambda _: freezing(is_frozen))
    assert (ours.head.kernel[...] == first.head.kernel[...]).all() and ours.head.lora.lora_b[
        ...
    ].any()


def without_boxes(params):
    return jax.tree.map(lambda p: p[...], params, is_leaf=lambda p: isinstance(p, nnx.Variable))


def test_a_mask_that_reads_the_end_of_a_path_gets_the_form_that_it_was_written_for():
    check_nnx(lambda _: decaying(by_path(lambda path: path[-2].key == "kernel")))
    ends = by_path(lambda path: jax.tree_util.keystr(path).endswith("['kernel']"))
    check_nnx(lambda _: decaying(ends), view=without_boxes)


@pytest.mark.parametrize("name", CASES)
def test_a_linen_module(name, tmp_path):
    model = LinenNet()
    rule = RULES[name](model.init(KEY, IMAGES, False)["params"])
    trainer = trainer_of(model, rule)
    first = trainer.initial_state().variables

    def loss(params, others):
        logits, others = model.apply({"params": params, **others}, IMAGES, True, mutable=[*others])
        return loss_of(logits), others

    wanted = by_hand(rule, first["params"], {"batch_stats": first["batch_stats"]}, loss)
    ours = trained(trainer, tmp_path).variables
    assert_close((ours["params"], ours["batch_stats"]), wanted)


def test_flaxs_own_way_to_label_parameters():
    def labels(params):
        return traverse_util.path_aware_map(lambda path, _: "body" in path, params)

    trainer = trainer_of(LinenNet(), freezing(labels))
    first, last = trainer.initial_state().variables["params"], trained(trainer).variables["params"]
    assert (first["body"]["kernel"].value == last["body"]["kernel"].value).all()
    assert (first["head"]["kernel"] != last["head"]["kernel"]).all()


def test_a_run_gives_back_linens_boxes_and_an_average_keeps_counts():
    settings = PLAIN | {"data": DATA, "progress": False, "epochs": 1, "average_decay": 0.5}
    classifier = co_jax.train("standard", "demo", model=LinenNet(), **settings).classifier("final")
    assert classifier.variables["params"]["body"]["kernel"].names == (None, "model")
    assert_close(classifier(IMAGES), LinenNet().apply(classifier.variables, IMAGES, False))
    trainer = trainer_of(NNXNet(), None, average_decay=0.5)
    calls = trainer.advance(trainer.initial_state(), 0, 2).average["batch_stats"]["body.calls"]
    assert (calls, calls.dtype) == (2, np.int32)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (optax.contrib.schedule_free_adamw(0.1), "Schedule-free"),
        (optax.chain(optax.clip(1.0), optax.contrib.schedule_free_sgd(0.1)), "Schedule-free"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), "SAM"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "DP-SGD"),
        (optax.lbfgs(), "line searches"),
        (optax.contrib.sophia(0.1), "Sophia"),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "Lookahead"),
        (freezing({"another": True}), "masks must have"),
    ],
)
def test_what_cannot_work_is_refused_by_name(rule, name):
    with pytest.raises(UserError, match=name):
        trainer_of(NNXNet() if name == "Schedule-free" else tiny.Tiny(), rule)


def noisy(x, train, key):
    return flat(x)[:, :3] + (jax.random.normal(key, (len(x), 3)) if train else 0)


class ModeAsField(nn.Module):
    deterministic: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=self.deterministic)(flat(x)[:, :3])


class ModeAsBoth(nn.Module):
    deterministic: bool | None = False

    @nn.compact
    def __call__(self, x, deterministic=None):
        return ModeAsField(nn.merge_param("deterministic", self.deterministic, deterministic))(x)


class KeyAsArgument(nn.Module):
    def __call__(self, x, rng, *, eval):
        return noisy(x, not eval, rng)


class SecondHead(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        gain = self.param("gain", nn.initializers.ones, ()) if train else 1
        return gain * noisy(x, train, train and self.make_rng("noise"))


class RngsAsArgument(nnx.Module):
    def __init__(self):
        self.drop = nnx.Dropout(0.5)

    def __call__(self, x, *, rngs, decode, mask=None):
        assert decode is False and mask is None
        return self.drop(flat(x)[:, :3], rngs=rngs)


class ModeAsAttribute(nnx.Module):
    def __init__(self):
        self.training, self.rngs = False, nnx.Rngs(0)

    def __call__(self, x):
        return noisy(x, self.training, self.rngs.noise())


@pytest.mark.parametrize(
    "model",
    [
        ModeAsField(),
        ModeAsBoth(),
        KeyAsArgument(),
        SecondHead(),
        nn.remat(SecondHead, static_argnums=2)(),
        RngsAsArgument(),
        ModeAsAttribute(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_each_usual_way_to_be_called_is_random_in_training_alone(model):
    network = Network(find_model(model))
    variables = network.init(KEY, tiny.SHAPE)
    np.testing.assert_array_equal(network.classifier(variables)(IMAGES), flat(IMAGES)[:, :3])
    first, again, other = (
        network.apply(variables, IMAGES, train=True, key=jax.random.key(seed))[0]
        for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()


class NeedsMore(nn.Module):
    def __call__(self, x, context):
        return x


class HidesItsMode(nn.Module):
    @nn.compact
    def __call__(self, x, **options):
        return nn.Dropout(0.5)(nn.Dense(3)(flat(x)), not options.get("train"))


class KeepsAKey(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.variable("constants", "key", lambda: KEY)
        return nn.Dense(3)(flat(x))


class RemembersItsBatch(nnx.Module):
    def __init__(self):
        self.head, self.last = nnx.Linear(32, 3, rngs=nnx.Rngs(0)), Count(jnp.zeros(()))

    def __call__(self, x):
        self.last = Count(x)
        return self.head(flat(x))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (NeedsMore(), "`context` needs a default"),
        (RemembersItsBatch(), "shape of .*last"),
        (HidesItsMode(), "Dropout_0 would never enter"),
        (nn.Sequential([HidesItsMode()]), "would never enter"),
        (KeepsAKey(), "keeps a random key"),
    ],
)
def test_a_model_that_cannot_train_is_refused_by_name(model, cause):
    with pytest.raises(UserError, match=cause):
        trainer_of(model, None)
