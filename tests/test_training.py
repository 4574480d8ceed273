"""The loop and its run folder: resuming, keeping, refusing."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from co_jax.data.dataset import as_dataset
from co_jax.errors import UserError
from co_jax.options.presets import METHODS
from co_jax.options.resolve import restore_config, restore_part
from co_jax.runs import history
from co_jax.runs.checkpoints import digest
from co_jax.runs.run import Run
from co_jax.settings import to_plain
from co_jax.training import loop, train
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.folders import coloured
from tests.runs import MODEL, Watcher, contents, keep_only, monitored, results, script_pgd, trained
from tests.test_running_ahead import Counted


def test_the_run_folder_holds_what_it_promises(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows, summary = unbroken.metrics(), json.loads((unbroken.path / "summary.json").read_text())
    assert [(row["epoch"], row["step"]) for row in rows] == [(1, 4), (2, 8), (3, 12), (4, 16)]
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    assert summary["weights_sha256"] == digest(unbroken.classifier("final").variables)
    scores = [row["strong_attack_accuracy"] for row in rows]
    assert scores[summary["best_epoch"] - 1] == max(scores)
    events = EventAccumulator(str(unbroken.path / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in events] == pytest.approx([row["train_loss"] for row in rows])


def test_the_monitor_masks_its_last_batch():
    from co_jax.training.trainer import Trainer

    data = tiny.dataset(test=103)
    trainer = Trainer(tiny.config("standard", validation=0), data)
    state = trainer.initial_state()
    logits = trainer.program.network.classifier(state.variables)(data.test_images / np.float32(255))
    row = monitored(trainer, state)
    assert row["clean_accuracy"] == np.mean(logits.argmax(1) == data.test_labels)
    assert row["training_attack_accuracy"] is None


# Before the first drop of the rate: in the middle of an epoch, and at its end but unmeasured.
@pytest.mark.parametrize("stop_at", [6, 8])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, unbroken, monkeypatch, stop_at):
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e-9)
    run = trained(tmp_path, progress=Watcher(stop_at))
    assert (run.checkpoints.steps()[-1], run.summary()["epoch"]) == (stop_at, 1)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 2, "st')
    assert results(trained(tmp_path)) == results(unbroken)


@pytest.mark.optimised
def test_measuring_and_averaging_leave_the_weights_alone(tmp_path, unbroken):
    run = trained(tmp_path, tiny.config("rs_fgsm", "measure=true", "average_decay=0.5"))
    last = run.metrics()[-1]
    assert last["weights_sha256"] == unbroken.summary()["weights_sha256"]
    assert last["gradient_length"] > 0 and 0 <= last["averaged_pgd_accuracy"] <= 1
    assert digest(run.classifier("averaged").variables) != last["weights_sha256"]


@pytest.mark.parametrize("name", ["a [1] *?", "ü %20#$x'\"", "back\\slash", "-dash:colon"])
def test_odd_relative_folders_work_and_move(tmp_path, unbroken, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    trained(f"{name}/run", progress=Watcher(1))
    (tmp_path / name / "run").rename(tmp_path / name / name)
    assert results(trained(f"{name}/{name}")) == results(unbroken)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_finished_run_is_not_trained_again(tmp_path, unbroken):
    shutil.copytree(unbroken.path, tmp_path / "run")
    before = contents(tmp_path / "run" / "checkpoints")
    assert trained(tmp_path / "run").metrics() == unbroken.metrics()
    assert contents(tmp_path / "run" / "checkpoints") == before


def test_a_changed_configuration_is_refused_with_the_differences(unbroken):
    before = contents(unbroken.path)
    with pytest.raises(UserError, match=r"method.attack.step: 1.0 -> 1.25; seed: 0 -> 3"):
        trained(unbroken.path, tiny.config("rs_fgsm", "method.attack.step=1.25", seed=3))
    assert contents(unbroken.path) == before


def test_other_data_under_the_same_name_is_refused(unbroken):
    other = dataclasses.replace(tiny.dataset(), train_labels=tiny.dataset().train_labels[::-1])
    with pytest.raises(UserError, match="data in cifar10 is not what"):
        loop.train(tiny.config(), unbroken.path, dataset=other)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "mine", "other things"),
        ("config.json", '{"hidden_size": 4}', "not a co_jax run"),
        ("config.json", '{"format_version": 99}', "format version 99"),
    ],
)
def test_a_folder_of_other_things_is_left_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        trained(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


def truncate(data):
    return data[: len(data) // 2]


def flip_a_bit(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@pytest.mark.parametrize("damage", [truncate, flip_a_bit])
def test_a_damaged_checkpoint_is_named_and_set_aside(tmp_path, unbroken, damage):
    path = shutil.copytree(unbroken.path, tmp_path / "run")
    file, data = max(contents(path / "checkpoints" / "16").items(), key=lambda item: len(item[1]))
    file.write_bytes(damage(data))
    with pytest.raises(UserError, match="16 is damaged"):
        Run.open(path, model=MODEL).classifier("final")
    watcher = Watcher()
    assert results(trained(path, progress=watcher)) == results(unbroken)
    assert "16 is damaged" in watcher.notes[0]
    assert (path / "checkpoints" / "16.damaged-1").is_dir()


def test_a_loss_that_is_not_finite_stops_the_run_and_replaces_nothing(tmp_path):
    schedule = ("optimizer.schedule.at=0,0.5", "optimizer.schedule.factors=1,1e38")
    with pytest.raises(UserError, match="finite"):
        trained(tmp_path, tiny.config("rs_fgsm", *schedule))
    run = Run.open(tmp_path, model=MODEL)
    assert (run.checkpoints.steps()[-1], run.summary()["epoch"]) == (8, 2)
    assert np.isfinite(run.classifier("final")(tiny.batch().images)).all()


def test_the_best_and_the_latest_epochs_are_kept_despite_nan():
    scores = [0.2, 0.5, 0.1, 0.3, 0.3, float("nan"), float("nan")]
    rows = [{"epoch": epoch, "pgd_accuracy": score} for epoch, score in enumerate(scores, 1)]
    assert history.History(rows).epochs_to_keep() == {2, 7}
    rows.append({"epoch": 8, "averaged_pgd_accuracy": 0.6})
    assert history.History(rows).best == (8, "averaged")


def test_a_lasting_collapse_stops_the_run_with_both_sides_kept(tmp_path, monkeypatch, either_path):
    script_pgd(monkeypatch, [0.4, 0.5, 0.45, 0.45, 0.44, 0.02, 0.01, 0.0, 0.0, 0.0])
    run = trained(tmp_path, tiny.config("fgsm", epochs=20, stop_on_collapse=True))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["collapse_epoch"]) == ("stopped_on_collapse", 6)
    assert {2, 5, 6, 9} <= set(run.kept_epochs()) and run.checkpoints.steps()[-1] == 9 * 4


@pytest.mark.parametrize("name", METHODS)
def test_a_configuration_survives_json(name):
    config = tiny.config(name, "optimizer.lowest_momentum=0.8", recipe="mnist")
    saved = json.loads(json.dumps(to_plain(config)))
    parts = restore_part(saved, "method", None), restore_part(saved, "model", MODEL)
    assert restore_config(saved, *parts) == config


def test_opening_a_run_never_imports_what_it_names(tmp_path, unbroken, monkeypatch):
    path = shutil.copytree(unbroken.path, tmp_path / "run")
    (tmp_path / "planted.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    text = (path / "config.json").read_text()
    (path / "config.json").write_text(text.replace(MODEL, "planted:model"))
    with pytest.raises(UserError, match="`model=module:attribute`"):
        Run.open(path).classifier()
    (path / "config.json").write_text(text.replace('"SignStep"', '"planted.Step"'))
    with pytest.raises(UserError, match="never loads code"):
        Run.open(path).attack()


@pytest.mark.parametrize(
    ("lost", "message"), [("checkpoints", "no checkpoints"), ("metrics.jsonl", "ends at epoch 0")]
)
def test_a_run_that_lost_half_of_its_record_keeps_the_other(tmp_path, lost, message):
    trained(tmp_path / "whole", progress=Watcher(stop_at=9))
    whole = trained(tmp_path / "whole")
    path = shutil.copytree(whole.path, tmp_path / "run", ignore=shutil.ignore_patterns(lost))
    before = contents(path)
    with pytest.raises(UserError, match=message):
        trained(path)
    assert contents(path) == before


def test_a_resume_cannot_drop_the_checkpoints_that_were_kept_for_good(unbroken):
    with pytest.raises(UserError, match="checkpoint_every: 10 -> 3"):
        trained(unbroken.path, tiny.config("rs_fgsm", "checkpoint_every=3"))


def test_a_run_that_learns_only_its_own_attack_is_stopped(tmp_path, monkeypatch):
    script_pgd(monkeypatch, [0.1, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0])
    summary = trained(tmp_path, tiny.config("fgsm", epochs=20, stop_on_collapse=True)).summary()
    assert [summary[key] for key in ("status", "outcome", "epoch")] == [
        "stopped_on_collapse",
        "never_robust",
        5,
    ]


def test_the_best_epoch_is_not_one_that_only_pgd_10_flatters():
    rows = [
        {"epoch": 1, "pgd_accuracy": 0.5, "strong_attack_accuracy": 0.45},
        {"epoch": 2, "pgd_accuracy": 0.6, "strong_attack_accuracy": 0.01},
    ]
    assert history.History(rows).best == (1, "raw")
    del rows[0]["strong_attack_accuracy"]  # as in a run of format 1 that was resumed
    assert history.History(rows).best == (2, "raw")


def test_a_run_of_format_1_that_was_stopped_stays_so(tmp_path):
    path = shutil.copytree(tiny.ROOT / "tests" / "format_1", tmp_path / "run")
    saved, summary = (json.loads((path / f"{n}.json").read_text()) for n in ("config", "summary"))
    saved["config"] |= {"epochs": 9, "stop_on_collapse": True}
    (path / "config.json").write_text(json.dumps(saved))
    assert Run.open(path).summary()["status"] == "unfinished"
    (path / "summary.json").write_text(json.dumps(summary | {"status": "stopped_on_collapse"}))
    after = trained(path, Run.open(path, model=MODEL).config()).summary()
    assert (after["status"], after["epoch"]) == ("stopped_on_collapse", 2)


def test_a_run_from_before_a_recipes_adjustment_is_told_how_to_resume(tmp_path):
    def config(*more):
        return tiny.config("grad_align", *more, recipe="demo", epochs=1)

    trained(tmp_path, config("method.penalty.weight=0.2,2"))
    with pytest.raises(UserError, match=r"overrides=..method\.penalty\.weight=0\.2,2\.0"):
        trained(tmp_path, config())


def test_the_radius_warms_up_in_a_straight_line(tmp_path):
    """FGSM without clipping moves each of 32 pixels by the radius, unless its gradient is zero."""
    config = tiny.config("fgsm", "method.attack.clip=false", "epsilon_warmup=0.5")
    config = dataclasses.replace(config, model=Counted())
    lengths = [row["perturbation_length"] for row in trained(tmp_path, config).metrics()]
    shares = np.array([2.5 / 8, 6.5 / 8, 1, 1])
    assert lengths == pytest.approx(shares * tiny.EPSILON * 32**0.5, rel=1e-5)


def test_a_fine_tuned_folder_of_format_4_opens_whole(tmp_path):
    path = shutil.copytree(tiny.ROOT / "tests" / "format_4", tmp_path / "run")
    run = Run.open(path)
    config, before = run.config(), run.metrics()
    assert (config.method_name, config.model.depth, config.awp) == ("fgsm_cuap", 1, 0.01)
    saved = json.loads((path / "summary.json").read_text())
    assert run.summary() == saved | {"training_flops": None}  # its release did not count them
    keep_only(run, 0, 4)
    train(config, path, dataset=as_dataset(tuple(coloured().values())))
    assert run.metrics()[0] == before[0] and run.metrics()[1]["step"] == 8


def test_a_folder_of_format_5_opens_whole(tmp_path):
    path = shutil.copytree(tiny.ROOT / "tests" / "format_5", tmp_path / "run")
    run = Run.open(path, model=MODEL)
    assert run.config() == tiny.config("fgsm_mep", epochs=2) and "model" in run.traces
    before, saved = run.metrics(), run.checkpoints.load(4)
    restored = Trainer(run.config(), tiny.dataset()).restore(saved)
    assert (restored.method.start == saved.arrays["method"]["start"]).all()
    keep_only(run, 4)
    after = trained(path, run.config()).metrics()
    assert after[0] == before[0] and after[1]["step"] == 8


def test_a_folder_of_format_1_opens_whole(tmp_path):
    path = shutil.copytree(tiny.ROOT / "tests" / "format_1", tmp_path / "run")
    run = Run.open(path, model=MODEL)
    assert run.config() == tiny.config("elle_a", "average_decay=0.5", "audit=true", epochs=2)
    assert digest(run.classifier("final").variables) == run.metrics()[-1]["weights_sha256"]
    before = run.metrics()
    keep_only(run, 4)
    after = trained(path, run.config()).metrics()
    assert after[0] == before[0] and after[1]["step"] == 8


def test_on_epoch_gets_each_row_once_whatever_is_resumed(tmp_path):
    seen = []

    def log(row):
        seen.append(dict(row))
        row.clear()

    def failing(row):
        if row["epoch"] == 3:
            raise ConnectionError
        log(row)

    config = tiny.config("rs_fgsm", "checkpoint_every=1")
    with pytest.raises(ConnectionError):
        trained(tmp_path, config, on_epoch=failing)
    keep_only(Run.open(tmp_path), 8)  # so the third epoch is trained again
    rows = trained(tmp_path, config, on_epoch=log).metrics()
    keep_only(Run.open(tmp_path), 12)
    trained(tmp_path, config, on_epoch=log)
    assert [row["epoch"] for row in seen] == [1, 2, 3, 4]
    assert [seen[0], seen[1], seen[3]] == [rows[0], rows[1], rows[3]]
    assert seen[2]["weights_sha256"] == rows[2]["weights_sha256"]
