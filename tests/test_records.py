"""Nothing that was logged, and no file of the user's, is destroyed. Damage gets its true cause."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from co_jax.errors import UserError
from co_jax.runs.evaluations import load_evaluations
from co_jax.runs.run import Run
from co_jax.storage.outputs import Outputs, withdraw
from tests import tiny
from tests.commands import command
from tests.runs import MODEL, Watcher, contents, results, trained


@pytest.fixture
def run(tmp_path, unbroken):
    return Run.open(shutil.copytree(unbroken.path, tmp_path / "run"), model=MODEL)


def test_stray_files_are_no_damage(run):
    before, watcher = run.metrics(), Watcher()
    (run.path / "evaluations").mkdir()
    for folder in [path for path in run.path.rglob("*") if path.is_dir()]:
        for name in ("desktop.ini", "._a.json", "1"):
            (folder / name).touch()
    assert trained(run.path, progress=watcher).metrics() == before and not watcher.notes
    assert run.classifier("final") and load_evaluations(run.path) == []


def test_a_users_file_outlives_the_checkpoint_that_it_was_in(run):
    (run.checkpoints.folder / "16" / "notes.txt").write_text("mine")
    run.checkpoints.remove([16])
    assert 16 not in run.checkpoints.steps()
    assert [path.read_text() for path in run.path.rglob("notes.txt")] == ["mine"]


def test_a_list_of_checksums_that_was_cut_short_is_damage(run):
    listed = run.checkpoints.folder / "16" / "SHA256SUMS"
    listed.write_text("".join(listed.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(UserError, match="damaged"):
        run.classifier("final")


def damage(run, *steps):
    for step in steps:
        (run.checkpoints.folder / str(step) / "_METADATA").write_text("")


def test_rows_that_are_trained_again_are_kept_and_named(run, unbroken):
    before, watcher = (run.path / "metrics.jsonl").read_bytes(), Watcher()
    damage(run, *run.checkpoints.steps())
    assert results(trained(run.path, progress=watcher)) == results(unbroken)
    assert (run.path / "metrics.kept-1.jsonl").read_bytes() == before
    assert "up to epoch 4 are kept in metrics.kept-1.jsonl" in watcher.notes[-1]


def test_metrics_as_an_editor_saves_them_lose_no_row(run):
    file, rows = run.path / "metrics.jsonl", run.metrics()
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert run.metrics() == rows


def test_an_open_tensorboard_follows_a_resume_and_doubles_no_point(tmp_path):
    def epochs(reader):
        reader.Reload()
        return [event.step for event in reader.Tensors("clean_accuracy")]

    run = trained(tmp_path, progress=Watcher(stop_at=9))
    reader = EventAccumulator(str(tmp_path / "tensorboard"))
    assert epochs(reader) == [1, 2]
    trained(tmp_path)
    assert epochs(reader) == [1, 2, 3, 4]
    damage(run, 16)
    trained(tmp_path)
    assert epochs(reader) == epochs(EventAccumulator(str(tmp_path / "tensorboard"))) == [1, 2, 3, 4]


def test_only_what_was_written_here_is_replaced(tmp_path, capsys):
    ours, theirs = tmp_path / "a.tex", tmp_path / "figures" / "b.pdf"
    for content in (b"first", b"second"):
        Outputs().write({ours: content})
    theirs.parent.mkdir()
    theirs.write_text("mine")
    with pytest.raises(UserError, match=r"b\.pdf"):
        Outputs().write({ours: b"third", theirs: b"third"})
    assert ours.read_text() == "second"
    ours.write_text("edited")
    withdraw([ours, theirs])
    Outputs(renames=True).write({ours: b"third", theirs: b"third"})
    kept = [tmp_path / "a.kept-1.tex", tmp_path / "figures" / "b.kept-1.pdf"]
    assert [path.read_text() for path in kept] == ["edited", "mine"]
    assert capsys.readouterr().err.count("It is now") == 2


@pytest.mark.parametrize("name", ["report.html", "figures/accuracy.pdf"])
def test_a_report_refuses_to_replace_a_users_file(capsys, run, tmp_path, name):
    paper = tmp_path / "paper"
    (paper / "figures").mkdir(parents=True)
    (paper / name).write_text("mine")
    _, err = command(capsys, "report", f"--workdir={run.path}", f"--output={paper}", status=1)
    assert name in err and contents(paper) == {paper / name: b"mine"}


@pytest.mark.parametrize(
    "flags",
    [
        ["train", "--method=fgsm", "--recipe=demo", "--workdir=nowhere://bucket/run"],
        ["train", "--fork=nowhere://bucket/run:2"],
        ["sweep", "--methods=fgsm", "--recipe=demo", "--workdir=nowhere://bucket/run"],
        ["evaluate", "--workdir={run}", "--results=nowhere://bucket/run"],
        ["report", "--workdir={run}", "--output=nowhere://bucket/run"],
        ["export", "--workdir={run}", "--output=nowhere://bucket/run"],
        ["zoom", "--workdir=nowhere://bucket/run"],
        ["demo", "--workdir=nowhere://bucket/run"],
    ],
)
def test_an_unknown_address_is_not_taken_for_a_path(capsys, unbroken, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    _, err = command(capsys, *(flag.format(run=unbroken.path) for flag in flags), status=1)
    assert "Cannot use the address" in err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("config.epsilon", ..., "it lacks 'epsilon'"),
        ("config.optimizer.momentum", ..., "it lacks 'optimizer.momentum'"),
        ("config.method.attack.stride", 1, "has the unknown 'method.attack.stride'"),
        ("config.epsilon", "8/255", """'epsilon' cannot be "8/255\""""),
        ("config.epochs", 0, "epochs must be above 0"),
        ("config.optimizer", None, "'optimizer' cannot be null"),
        ("config.optimizer.type", "Adam", "'optimizer' cannot be a Adam"),
        ("config.model.type", ..., "it lacks 'model.type'"),
        ("data.num_classes", "ten", "'data.num_classes' cannot be"),
        ("environment", ..., "it lacks 'environment'"),
        ("steps_per_epoch", 0, "'steps_per_epoch' must be above 0"),
    ],
)
def test_a_damaged_configuration_gets_its_cause(run, path, value, cause):
    file = run.path / "config.json"
    node = saved = json.loads(file.read_text())
    *parents, name = path.split(".")
    for parent in parents:
        node = node[parent]
    node.pop(name) if value is ... else node.update({name: value})
    file.write_text(json.dumps(saved))
    with pytest.raises(UserError, match=f"config.json is damaged: .*{cause}"):
        Run.open(run.path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{}", "has no proper 'epoch'"),
        ("[1]", "is not a row"),
        ("{", "is not JSON"),
        ('{"epoch": 5, "step": 20, "weights_sha256": "", "pgd_accuracy": "1%"}', "has no number"),
    ],
)
def test_a_damaged_row_is_named(run, line, cause):
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write(f"{line}\n")
    with pytest.raises(UserError, match=f"Line 5 of .* {cause}"):
        run.summary()


def test_a_broken_gpu_plugin_is_reported_and_the_device_named(tmp_path, tiny_npz):
    plugin = tmp_path / "jax_plugins" / "xla_broken"
    plugin.mkdir(parents=True)
    (plugin / "__init__.py").write_text("def initialize():\n    raise OSError('no libcudnn')\n")
    flags = tiny.flags(tiny_npz, tmp_path / "run")
    process = tiny.start("-m", "experiments.train", *flags, "--epochs=1", cwd=tmp_path)
    _, err = tiny.finish(process)
    assert "no libcudnn" in err and "on 1 x cpu" in err and "Traceback" not in err


def test_every_computing_command_names_its_device(capsys, run, tiny_npz):
    flags = [f"--workdir={run.path}", f"--model={MODEL}", f"--data={tiny_npz}"]
    for name, *more in (["evaluate", "--attacks=fgsm"], ["report"], ["zoom", "--end=1"]):
        assert "on 1 x cpu" in command(capsys, name, *flags, *more)[1]
