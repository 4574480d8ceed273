"""Frozen layers and rates by layer, against loops written by hand."""

import jax
import numpy as np
import optax
import pytest

from co_jax import costs
from co_jax.errors import UserError
from co_jax.models import SmallResNet
from co_jax.network import Network
from co_jax.optimizers import Clock, Optimizer
from co_jax.options import make_config
from co_jax.runs.run import Run
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.commands import command
from tests.runs import MODEL
from tests.test_flax_loops import IMAGES, KEY, STEPS, assert_close, loss_of
from tests.test_method_authors import NNX, Linen, by_hand, ends, nested, stepped


@pytest.mark.parametrize("model", [Linen(), NNX()], ids=["linen", "nnx"])
def test_frozen_layers_and_rates_keep_the_recipes_schedule(model):
    """The reference gives the frozen body and batch norm no optimiser, and never trains them."""
    overrides = ["optimizer.frozen=*,!head", "optimizer.rates=head:3,*/bias:1/2"]
    overrides += ["optimizer.kind=adamw", "optimizer.weight_decay=2", "average_decay=0.7"]
    _, first, last = ends("fgsm", model, *overrides, optimizer=None)
    first, average, last = map(nested, (first.variables, last.average, last.variables))

    def adamw(factor):
        steps, rates = np.array([0, 0.4, 1]) * STEPS, np.array([0, factor * 0.008, 0])
        return optax.adamw(lambda n: jax.numpy.interp(n + 1, steps, rates), weight_decay=2.0)

    def loss(head):
        variables = first | {"params": first["params"] | {"head": head["params"]}}
        attacked = stepped(lambda x: loss_of(Linen().apply(variables, x, False)))
        return loss_of(Linen().apply(variables, attacked, False)), {}

    rule = optax.partition(
        {"kernel": adamw(3), "bias": adamw(0.5)}, {n: n for n in ("kernel", "bias")}
    )
    head = by_hand({"params": first["params"]["head"]}, loss, rule)["params"]
    assert_close(last["params"].pop("head"), head)
    del first["params"]["head"], average["params"]["head"]
    np.testing.assert_equal(jax.device_get(last), first)
    np.testing.assert_equal(jax.device_get(average["params"]), first["params"])


def test_no_gradient_is_computed_for_what_is_frozen():
    def flops(*frozen):
        learner = tiny.learner(Linen(), optimizer=Optimizer(frozen=frozen))
        step = jax.make_jaxpr(lambda given: given.descend(IMAGES, np.zeros(24, int)))(learner)
        return costs.flops(step).least

    assert flops() - flops("body") == 2 * 24 * 32 * 8


def test_only_the_frozen_of_our_batch_norms_stay_still_and_muon_takes_rates():
    network, images = Network(SmallResNet(3, 8)), np.linspace(0, 1, 512).reshape(4, 8, 8, 2)
    shapes = jax.eval_shape(lambda: network.init(KEY, (8, 8, 2)))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda x: rng.uniform(0.1, 0.2, x.shape).astype(x.dtype), shapes)
    learner = tiny.learner(optimizer=Optimizer(frozen=("layer[12]*",)))
    classifier = learner.replace(network=network, variables=variables).classifier
    after = jax.jit(lambda f: f._through(network.apply, images)[1])(classifier)["batch_stats"]
    moved = {
        n for n in after if optax.tree.norm(optax.tree.sub(after[n], variables["batch_stats"][n]))
    }
    assert moved == {"layer3_0", "bn"}

    def update(**fields):
        rule = Optimizer("muon", **fields).transformation(Clock(0, 1))
        params = {name: variables["params"]["layer1_0"][name] for name in ("conv1", "bn1")}
        return jax.jit(rule.update)(params, rule.init(params), params)[0]

    assert_close(update(rates=("*:3",)), update(learning_rate=0.3, adam_rate=0.03))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("frozen=Dense_0,stem[12]", r"'stem\[12\]' matches no parameter.*Dense_0, Dense_1"),
        ("frozen=*", "freezes everything"),
        ("frozen=!Dense_0", "freezes nothing"),
        ("rates=Dense:2", "'Dense' matches no parameter"),
        ("rates=Dense_0", "PATTERN:FACTOR"),
        ("rates=Dense_0:0", "above 0"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        Trainer(tiny.config("fgsm", f"optimizer.{setting}"), tiny.dataset())


def test_a_command_takes_an_optimiser_and_a_fork_thaws(capsys, tmp_path, tiny_npz):
    (tmp_path / "mine.py").write_text("import optax\nrule = optax.adam(0.01)\n")
    own, frozen = f"--optimizer={tmp_path}/mine.py:rule", "--set=optimizer.frozen=Dense_0"
    command(capsys, "train", *tiny.flags(tiny_npz, tmp_path / "run"), "--epochs=2", own, frozen)
    fork = [f"--fork={tmp_path}/run:1", f"--model={MODEL}", f"--workdir={tmp_path}/fork"]
    command(capsys, "train", *fork, own, "--set=optimizer.frozen=none")
    first, last, thawed = (
        Run.open(tmp_path / name, model=MODEL).classifier(epoch).variables["params"]["Dense_0"]
        for name, epoch in [("run", 1), ("run", 2), ("fork", 2)]
    )
    assert (first["kernel"] == last["kernel"]).all() and (thawed["kernel"] != last["kernel"]).all()
    with pytest.raises(UserError, match="not an optimiser"):
        make_config("fgsm", optimizer=f"{tmp_path}/mine.py:optax")
