"""Guarded runs, and the audits of unguarded ones."""

import dataclasses
import json
import re
import shutil

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import co_jax
from co_jax.errors import UserError
from co_jax.guard import audit
from co_jax.guard.passes import method_passes
from co_jax.guard.rule import Action, Guard
from co_jax.options import make_config
from co_jax.options.presets import METHODS
from co_jax.plots.report import write_report
from co_jax.runs.replays import load_replays, save_replay
from co_jax.runs.run import Run
from co_jax.studies.catalogue import GUARD, LEADERBOARD
from co_jax.studies.plan import make_plan
from co_jax.training import loop, train
from co_jax.training.console import TrainingConsole
from co_jax.training.forks import fork_config
from co_jax.training.replay import zoom
from co_jax.training.trainer import Trainer
from tests import guarded, tiny
from tests.commands import command
from tests.runs import MODEL, Watcher, keep_only, results, script_pgd, trained
from tests.test_running_ahead import PASSES, counted

METHOD = "tests.guarded:METHOD"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = trained(tmp_path_factory.mktemp("guarded") / "run", guarded.config()).path
    return Run.open(path, METHOD, MODEL)


def batch_by_batch(config):
    """Each batch's action, and the state after it."""
    trainer = Trainer(config, tiny.dataset())
    state = trainer.initial_state()
    for step in range(trainer.program.total_steps):
        state = trainer.advance(state, step, step + 1)
        yield Action(state.guard.journal.actions[step % 4]), jax.tree.map(np.array, state)


@pytest.fixture(scope="module")
def story():
    return list(batch_by_batch(guarded.config()))


def test_going_back_restores_a_sound_state_and_the_count_goes_on(story, whole):
    (event,) = (each for each in whole.summary()["guard"]["events"] if "why" in each)
    action, after = story[event["step"] - 1]
    assert (action, event["why"], after.step) == (Action.WENT_BACK, "one_answer", event["step"])
    sound, wrecked = story[event["to_step"] - 1][1], story[event["step"] - 2][1]
    assert not any(leaf.any() for leaf in jax.tree.leaves(wrecked.variables))
    for part in ("variables", "optimizer", "method"):
        chex.assert_trees_all_equal(getattr(after, part), getattr(sound, part))
    assert whole.metrics()[-1]["clean_accuracy"] > 0.7


def test_the_method_sits_out_the_strong_steps_and_its_means_are_of_its_own(story, whole):
    actions = [action for action, _ in story]
    counts = np.diff([0, *(state.method for _, state in story)])
    assert all(n == (a == Action.OWN) for a, n in zip(actions, counts) if a != Action.WENT_BACK)  # noqa: B905
    own = [step for step in range(4) if actions[step] == Action.OWN]
    ramp = [0.1 * (step + 1) / (0.2 * 32) for step in own]
    assert whole.metrics()[0]["radius"] == pytest.approx(np.mean(ramp))
    idle = [row for row in whole.metrics() if row["guard_strong_batches"] == 4]
    assert idle and all(row["train_loss"] is None for row in idle)


def test_the_summary_counts_interventions_and_passes(story, whole):
    actions = [action for action, _ in story]
    price = {Action.OWN: 4, Action.STRONG: 12}  # and an audit has FGSM and two forward passes more
    saved = json.loads((whole.path / "summary.json").read_text())["guard"]
    assert saved["cost"] == pytest.approx(np.mean([price.get(each, 16) for each in actions]) / 4)
    assert saved["interventions"] == actions.count(Action.STEPPED_IN) > 0
    assert f"went back once, at {saved['cost']:.2f} times" in whole.summary()["verdict"]


@pytest.mark.parametrize("during", [Action.STEPPED_IN, Action.STRONG, Action.WENT_BACK])
def test_a_run_stopped_during_an_intervention_resumes_bit_for_bit(
    tmp_path, monkeypatch, story, whole, during
):
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e-9)
    step = [action for action, _ in story].index(during) + (during != Action.WENT_BACK)
    stopped = trained(tmp_path, guarded.config(), Watcher(stop_at=step))
    assert stopped.checkpoints.steps()[-1] == step
    assert results(trained(tmp_path, guarded.config())) == results(whole)


def test_a_zoom_and_a_fork_repeat_it(tmp_path, whole):
    parent = Run.open(shutil.copytree(whole.path, tmp_path / "parent"), METHOD, MODEL)
    keep_only(parent, 32)
    replay = zoom(parent, tiny.dataset(), 4, 5, examples=8, frames=2)
    save_replay(parent.path, replay)
    (replay,) = load_replays(parent.path)
    assert replay.exact
    events = [event for row in replay.rows[1:] for event in row["guard_events"]]
    assert events == whole.metrics()[4]["guard_events"] != []
    config, parent = fork_config(f"{parent.path}:3", METHOD, model=MODEL)
    fork = trained(tmp_path / "fork", config, parent=parent)
    assert fork.summary()["weights_sha256"] == whole.summary()["weights_sha256"]


def test_out_of_tries_it_stops_with_sound_weights_and_says_why(tmp_path, capsys):
    config = guarded.config("guard.tries=0", "guard.threshold=none", "guard.every=2")
    console = TrainingConsole()
    assert train(config, tmp_path, console, dataset=tiny.dataset()) == "stopped_by_guard"
    run = Run.open(tmp_path, model=MODEL)
    summary, last = run.summary(), run.summary()["guard"]["events"][-1]
    assert (summary["status"], summary["epoch"], last["step"]) == ("stopped_by_guard", 5, 19)
    assert "ran out of tries" in capsys.readouterr().err and "gave one answer" in summary["verdict"]
    sound = list(batch_by_batch(config))[last["to_step"] - 1][1]
    chex.assert_trees_all_equal(run.classifier("final").variables, sound.variables)
    assert train(config, tmp_path, dataset=tiny.dataset()) == "stopped_by_guard"
    assert len(run.metrics()) == 5


def test_the_host_waits_only_at_audits(monkeypatch):
    trainer = Trainer(guarded.config("guard.every=10", "guard.threshold=none"), tiny.dataset())
    state, waits, device_get = trainer.initial_state(), [], jax.device_get

    def noted(tree):
        waits.extend(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)[:1])
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", noted)
    trainer.advance(state, 0, 15)
    assert sum(waits) == 2


def test_test_images_never_steer_it(tmp_path, whole):
    data = tiny.dataset()
    other = dataclasses.replace(data, test_images=255 - data.test_images)
    train(guarded.config(), tmp_path, dataset=other)
    assert results(Run.open(tmp_path)) == results(whole)


def test_the_report_lists_what_it_did(tmp_path, whole):
    copy = Run.open(shutil.copytree(whole.path, tmp_path / "run"))  # without its model: curves only
    page = write_report([copy]).read_text()
    assert "went back to the weights of step" in page and "the attack&#39;s grip had fallen" in page
    assert "guard_cost" in (copy.path / "figures" / "grip.csv").read_text()


def test_the_verdicts_command_forks_a_collapsed_run_from_its_onset(
    tmp_path, tiny_npz, capsys, monkeypatch
):
    path = tmp_path / "my run"
    with monkeypatch.context() as patch:
        script_pgd(patch, [0.5, 0.55, 0.0, 0.0])
        out = command(capsys, "train", *tiny.flags(tiny_npz, path))[0]
    assert f"--model={MODEL} '--fork={path}:onset' --guard\n" in out
    assert Run.open(path).summary()["verdict"].endswith("--fork=RUN:onset --guard")
    flags = [f"--model={MODEL}", f"--fork={path}:onset", "--guard", f"--workdir={tmp_path / 'b'}"]
    assert "The guard" in command(capsys, "train", *flags)[0]
    assert [row["epoch"] for row in Run.open(tmp_path / "b").metrics()] == [3, 4]
    assert Run.open(tmp_path / "b").settings["guard"]["ramp"] == 0  # it has met the radius already
    with pytest.raises(UserError, match="no lasting collapse"):
        fork_config(f"{tmp_path / 'b'}:onset", model=MODEL)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"method": "standard", "guard": True}, "no attack to guard"),
        ({"method": "fgsm", "guard": "yes"}, "True, False or"),
        ({"method": "fgsm", "overrides": ["guard.every=5"]}, "Pass `guard=True`"),
        ({"method": "fgsm", "guard": True, "overrides": ["guard.every=0"]}, "every"),
        ({"method": "fgsm", "guard": True, "overrides": ["guard.threshold=60"]}, "threshold"),
    ],
)
def test_bad_settings_are_refused(arguments, cause):
    with pytest.raises(UserError, match=cause):
        co_jax.train(recipe="demo", **arguments)


def test_a_guard_checks_its_fields():
    for fields in ({"attack": METHODS["fgsm"].attack}, {"every": None}, {"tries": -1}):
        with pytest.raises(UserError, match="must be"):
            Guard(**fields)


def test_it_is_off_unless_asked_for_and_a_fork_may_drop_it():
    assert make_config("fgsm").guard is None
    tuned = make_config("fgsm", guard=Guard(every=5))
    assert make_config(None, tuned, guard=True).guard == Guard(every=5)
    assert make_config(None, tuned, guard=False).guard is None


def test_a_sweep_sets_the_guard_in_the_rows_that_can_have_one():
    def guards(study, *overrides):
        plan = make_plan(study, overrides=overrides, seeds=[0], epsilons=[8 / 255])
        return [getattr(task.config.guard, "every", None) for (task,) in plan.tasks]

    assert guards(GUARD, "guard.every=7") == [None, 7, None, 7, None, 7, *[None] * 4]
    assert guards(LEADERBOARD, "guard=true") == [None, *[25] * (len(METHODS) - 1)]


def documented_passes():
    rows = re.findall(
        r"^\| `(\w+)` .*\| (\d*)F \+ (\d*)B", (tiny.ROOT / "docs/methods.md").read_text(), re.M
    )
    return {name: int(forward or 1) + int(backward or 1) for name, forward, backward in rows}


QUICK = ("rs_fgsm", "pgd", "free", "elle", "nuat", "switch_to_pgd", "grad_align")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n not in QUICK)) for n in METHODS]
)
def test_the_passes_counted_are_those_in_the_manual(name):
    trainer = Trainer(tiny.config(name), tiny.dataset())
    through_a_gradient = 2 * (name == "grad_align")
    assert (
        method_passes(trainer.program, trainer.shapes)
        == documented_passes()[name] + through_a_gradient
    )


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in METHODS if name != "standard"])
def test_every_method_can_be_guarded(name):
    config = tiny.config(name, "optimizer.learning_rate=0.01", "guard.every=3", guard=True)
    actions, states = zip(*batch_by_batch(config), strict=True)
    assert {Action.OWN, Action.AUDITED} <= set(actions)
    chex.assert_tree_all_finite(states[-1].bare())


def test_unguarded_audits_change_nothing_and_survive_a_stop(tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e-9)
    monkeypatch.setattr(audit, "TRAINED_PER_WATCHED", 2)
    config = tiny.config("rs_fgsm", "audit=true")
    rows = results(trained(tmp_path / "a", config))
    assert [{k: v for k, v in row.items() if "grip" not in k} for row in rows] == results(unbroken)
    assert all(0.8 < row["lowest_grip"] < row["grip"] < 1.2 for row in rows)
    trained(tmp_path / "b", config, Watcher(stop_at=6))
    assert results(trained(tmp_path / "b", config)) == rows
    trained(tmp_path / "c", tiny.config(), Watcher(stop_at=4))  # a checkpoint with no audits
    assert results(trained(tmp_path / "c", config))[1:] == rows[1:]


class CountedInTraining(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(3)(counted(images.reshape(len(images), -1)))


def test_unguarded_audits_are_under_2_percent_of_the_passes():
    config = dataclasses.replace(make_config("fgsm", batch_size=128), model=CountedInTraining())
    trainer = Trainer(config, tiny.dataset(train=14_000))
    state = trainer.initial_state()
    jax.effects_barrier()
    PASSES.clear()
    grips = trainer.advance(state, 0, 100).grips
    jax.effects_barrier()
    training = 100 * 128 * 4
    assert np.isfinite(grips).sum() == 2 and training < PASSES.total() < 1.02 * training


def test_the_console_warns_when_the_grip_slips(capsys):
    console = TrainingConsole()
    console.steps_per_epoch = 100
    console.audited({50: 0.8, 100: 0.7})
    assert capsys.readouterr().err == ""
    console.audited({150: 0.3, 200: 0.2})
    assert capsys.readouterr().err.startswith("At step 150, in epoch 2, the training attack is los")
