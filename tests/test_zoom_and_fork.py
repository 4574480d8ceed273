import json
import shutil

import pytest

from co_jax.errors import UserError
from co_jax.runs.replays import load_replays
from co_jax.runs.run import Run
from co_jax.training.forks import fork_config
from co_jax.training.replay import stretch
from experiments import cli, zoom
from tests.runs import MODEL, contents, keep_only, results, trained


@pytest.fixture
def pruned(tmp_path, unbroken):
    """A copy that has kept only its last checkpoint, so that earlier epochs must be replayed."""
    run = Run.open(shutil.copytree(unbroken.path, tmp_path / "parent"), model=MODEL)
    keep_only(run, 16)
    return run


def rewrite_metrics(run, **changes):
    rows = [
        row | {k: v[index] for k, v in changes.items()} for index, row in enumerate(run.metrics())
    ]
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def replay(run, data, *flags):
    given = [f"--workdir={run.path}", f"--model={MODEL}", f"--data={data}", "--frames=2", *flags]
    assert cli.run(zoom.main, zoom.FLAGS, None, [*given, "--examples=8"]) == 0
    return load_replays(run.path)[0]


def test_the_replay_is_the_same_run_and_changes_nothing(pruned, tiny_npz, capsys):
    before = contents(pruned.path)
    found = replay(pruned, tiny_npz, "--start=1", "--end=3")
    assert found.exact and "bit for bit" in capsys.readouterr().out
    assert [row["step"] for row in found.rows] == list(range(4, 13))
    original = pruned.metrics()[2]
    assert found.rows[-1]["pgd_accuracy"] == original["pgd_accuracy"]
    losses = [row["train_loss"] for row in found.rows[-4:]]
    assert sum(losses) / 4 == pytest.approx(original["train_loss"])
    assert before.items() <= contents(pruned.path).items()


def test_a_replay_that_differs_says_so(pruned, tiny_npz, capsys):
    rewrite_metrics(pruned, weights_sha256=["other"] * 4)
    found = replay(pruned, tiny_npz, "--start=0", "--every=3")
    assert not found.exact and "NOT" in capsys.readouterr().out
    assert [row["step"] for row in found.rows] == [0, 3, 4]


def test_the_default_stretch_spans_the_collapse(pruned):
    with pytest.raises(UserError, match="no collapse"):
        stretch(pruned, None, None)
    with pytest.raises(UserError, match="from 0 to 4"):
        stretch(pruned, 4, None)
    others = dict.fromkeys(
        ["clean_accuracy", "fgsm_accuracy", "training_attack_accuracy"], (0.6,) * 4
    )
    others |= {"monitored_images": [1000] * 4, "chance": [0.1] * 4}
    others |= {"strong_attack_accuracy_error": [0.0] * 4}
    masked = {"pgd_accuracy": [0.5, 0.5, 0.4, 0], "strong_attack_accuracy": [0.5, 0, 0, 0]}
    rewrite_metrics(pruned, **masked, **others)
    assert stretch(pruned, None, None) == (1, 4)
    rewrite_metrics(pruned, pgd_accuracy=[0.5, 0, 0, 0])
    assert stretch(pruned, None, None) == (1, 3)
    rewrite_metrics(pruned, strong_attack_accuracy=[0.5, 0.25, 0.2, 0.05], **others)  # a slow one
    assert stretch(pruned, None, None) == (1, 4)


def fork(parent, path, epoch=2, **changes):
    config, parent = fork_config(f"{parent.path}:{epoch}", model=MODEL, **changes)
    return trained(path, config, parent=parent)


def test_a_fork_that_changes_nothing_is_its_parent(tmp_path, pruned, unbroken):
    for parent, epoch in ((pruned, 2), (unbroken, 3)):
        rows, parents = results(fork(parent, tmp_path / str(epoch), epoch)), results(unbroken)
        assert rows[0].pop("accuracy_at_fork") == parents[epoch - 1]["strong_attack_accuracy"]
        assert rows == parents[epoch:]


@pytest.mark.parametrize("changes", [{"method": "sora"}, {"epsilon": 0.2}, {"seed": 1}])
def test_a_fork_starts_at_its_parents_weights_and_departs(tmp_path, unbroken, changes):
    from co_jax.runs.checkpoints import digest

    run = fork(unbroken, tmp_path, epoch=3, **changes)
    assert digest(run.classifier(3).variables) == unbroken.weights_sha256_at(12)
    assert run.weights_sha256_at(16) not in (None, unbroken.weights_sha256_at(16))


@pytest.mark.parametrize(
    ("epoch", "changes", "message"),
    [(9, {}, "epochs 0 to 4"), (4, {}, "Nothing is left"), (2, {"validation": 4}, "validation")],
)
def test_impossible_forks_are_refused(tmp_path, unbroken, epoch, changes, message):
    with pytest.raises(UserError, match=message):
        fork(unbroken, tmp_path / "fork", epoch, **changes)
    assert not (tmp_path / "fork").exists()


def test_a_fork_from_epoch_0_holds_its_start_and_resumes_after_its_parent_moved(tmp_path, pruned):
    assert fork(pruned, tmp_path / "fork", epoch=0, seed=1).checkpoints.steps()[0] == 0
    moved = Run.open(pruned.path.rename(tmp_path / "moved"))
    assert fork(moved, tmp_path / "fork", epoch=0, seed=1).summary()["status"] == "finished"
