"""That whole jobs do the same work on both sides and are counted right. None judges a time."""

import dataclasses
import json
import os
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import co_jax
from co_jax import norms
from co_jax.data.batches import hold_out
from co_jax.errors import UserError
from co_jax.interop.exporting import state_dict
from experiments import cli, train
from experiments.benchmark import __main__ as benchmark
from experiments.benchmark import commands, ours, text, trainings
from experiments.benchmark.commands import Command, CommandError, Finished
from experiments.benchmark.jobs import PgdJob, Rival
from experiments.benchmark.plan import Request
from experiments.benchmark.whole_jobs import Setting, WholeJobs
from tests import tiny

EAGER = Rival("rival")
NARROW = ("model.width=2",)


@pytest.fixture
def scripts(torch):
    from experiments.benchmark import rival_scripts

    return rival_scripts


def small_jobs(folder, on_cpu=True, **choices):
    choices = {"works": ["tools", "evaluate"], "epochs": 2, "batch_size": 16} | choices
    return WholeJobs(Request(**choices), tiny.dataset(), folder, Setting(on_cpu, False, {}), print)


def test_the_rival_makes_the_mnist_recipes_updates(scripts, torch, tmp_path, monkeypatch):
    """Adam, its schedule and the unclipped start. An epoch is one batch, so order cannot count."""
    noise = np.random.default_rng(0).uniform(-1, 1, tiny.SHAPE).astype(np.float32)
    fixed = SimpleNamespace(uniform=lambda _, shape, *rest: jnp.broadcast_to(noise, shape))
    monkeypatch.setattr(norms, "jax", SimpleNamespace(random=fixed))
    training = small_jobs(tmp_path, epochs=4, batch_size=48).mnist
    mine = ours.Steps(training.config, training.dataset)
    mine.brief_rivals(tmp_path)
    network = mine.trainer.program.network
    before = state_dict(network, mine.state.variables, 2)
    mine.run(4)
    after = state_dict(network, mine.state.variables, 2)
    job = trainings.rival_job(training, Path(), Path())
    kept, held = scripts.hold_out(50, job.validation)
    pixels, labels = training.dataset.train_images, training.dataset.train_labels
    np.testing.assert_array_equal(pixels[held], hold_out(training.dataset, 2)[1].pictures)

    def error(step):
        twin = scripts.rivals.Steps(EAGER, tmp_path, step, pixels[kept], labels[kept])
        twin.noise = lambda images: step.epsilon * torch.tensor(noise).permute(2, 0, 1)
        for rates in scripts.learning_rates(job, 1):
            scripts.train_epoch(twin, rates)
        name = "conv1.weight"
        gap = twin.model.state_dict()[name].numpy() - after[name]
        return np.linalg.norm(gap) / np.linalg.norm(after[name] - before[name])

    assert error(job.step) < 5e-3 < error(dataclasses.replace(job.step, clip_start=True))


def test_the_cyclic_rate_rises_and_falls(scripts, tmp_path):
    job = trainings.rival_job(small_jobs(tmp_path).cifar, Path(), Path())
    np.testing.assert_allclose(scripts.learning_rates(job, 2), [[0.1, 0.2], [0.1, 0.0]])


def test_the_rival_logs_and_saves_without_jax(scripts, torch, tmp_path):
    jobs = small_jobs(tmp_path, overrides=NARROW)
    command = jobs.rival_training(EAGER, jobs.cifar)
    _, imports = tiny.finish(tiny.start("-X", "importtime", *command.arguments))
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "torch" in imported and "jax" not in imported
    rows = (command.output / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == [3, 6]
    assert len(command.read("")) == 5
    saved = torch.load(command.output / "latest.pt")
    assert saved["model"]["bn.num_batches_tracked"] == 6  # attacks leave the statistics alone
    assert saved["optimizer"]["state"][0]["momentum_buffer"].any()
    pixels = hold_out(jobs.cifar.dataset, 2)[0].pictures[:].reshape(-1, 2) / 255
    np.testing.assert_allclose(saved["model"]["mean"].ravel(), pixels.mean(0), rtol=1e-5)
    np.testing.assert_allclose(saved["model"]["std"].ravel(), pixels.std(0), rtol=1e-5)

    model = scripts.rivals.import_models(scripts.MODELS_SOURCE).PreActResNet18(tiny.SHAPE, 3, 2)
    model.load_state_dict(saved["model"])
    images, folded = torch.rand(5, 2, 4, 4), scripts.with_batch_norm_folded(model.eval())
    assert len(folded.state_dict()) < len(model.state_dict())
    torch.testing.assert_close(folded(images), model(images))


@pytest.mark.parametrize("keeps_shapes", [False, True], ids=["cpu", "gpu_shapes"])
def test_the_rivals_attacks_meet_a_linear_models_closed_form(keeps_shapes, scripts, torch):
    """An image survives if its margin passes ε times the L1 norm of the weights' difference."""
    torch.manual_seed(0)
    images, labels = 0.25 + torch.rand(37, 2, 3, 3) / 2, torch.zeros(37, dtype=torch.long)
    weights, epsilon = torch.randn(18), 0.03
    margins = (images.flatten(1) - 0.5) @ weights
    sizes = []

    def model(points):
        sizes.append(len(points))
        margin = (points.flatten(1) - 0.5) @ weights
        return torch.stack([margin, torch.zeros_like(margin)], dim=1)

    judge = scripts.Judge(EAGER, model, epsilon, [16, 4], mixed=False)
    judge.keeps_shapes = keeps_shapes
    robust = margins > epsilon * weights.abs().sum()
    clean, fgsm = judge.in_batches(judge.clean_and_fgsm, images, labels).unbind(1)
    assert torch.equal(clean, margins > 0) and torch.equal(fgsm, robust)
    assert 0 < robust.sum() < clean.sum() < 37
    assert judge.pgd_survivors(images, labels, clean, 10, 2, 0.25) == robust.sum()
    assert (set(sizes) <= {4, 16}) == keeps_shapes
    assert keeps_shapes or sizes[-1] == robust.sum()
    assert judge.pgd_survivors(images, labels, clean & ~robust, 10, 2, 0.25) == 0


def test_the_rival_keeps_tf32(scripts, torch, monkeypatch):
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    scripts.rivals.configure(EAGER)
    assert torch.backends.cudnn.allow_tf32


def test_our_flags_give_the_run_that_the_rival_is_told_of(tmp_path):
    training = small_jobs(tmp_path, overrides=NARROW).cifar
    cli.parse(train.FLAGS, training.flags(Path("cifar10"), tmp_path))
    assert co_jax.train(**train.arguments(train.FLAGS) | {"dry_run": True}) == training.config


def test_sizes_follow_the_device_and_the_flags():
    data = tiny.dataset(train=50_000)

    def size(on_cpu, **choices):
        about = trainings.cifar_training(Request(["train_cifar"], **choices), data, on_cpu).about()
        return about["model"], *about["size"].values()

    assert size(False) == ("preact_resnet18", 15, 128, 49_000, 1_000)
    assert size(True) == ("preact_resnet18 model.width=16", 15, 128, 1_529, 31)
    chosen = size(True, overrides=NARROW, train_examples=500, epochs=3)
    assert chosen == ("preact_resnet18 model.width=2", 3, 128, 490, 10)


@pytest.mark.parametrize(
    ("choice", "words"), [({"batch_size": 49}, "the 48 images"), ({"examples": 13}, "12 test")]
)
def test_sizes_that_cannot_run_are_refused_first(choice, words, tmp_path):
    with pytest.raises(UserError, match=words):
        small_jobs(tmp_path, **choice)


def test_a_gpu_has_an_eager_rival_and_a_compiled_one(tmp_path):
    rivals = small_jobs(tmp_path, on_cpu=False).rivals()
    assert [(each.device, each.compiled) for each in rivals] == [("cuda", False), ("cuda", True)]


def test_a_warm_run_has_the_cold_ones_caches_and_none_of_its_output(tmp_path):
    program = """
import os, sys
os.mkdir(sys.argv[1])
for name in ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
    print(len(os.listdir(os.environ[name])), end="")
    open(os.environ[name] + "/program", "w").close()
held = b"x" * 2**26
"""
    command = Command("ours", ["-c", program, str(tmp_path / "out")], tmp_path / "out", {})
    runs = [*commands.cold_and_warm(command, tmp_path), *commands.cold_and_warm(command, tmp_path)]
    assert [run.stdout for run in runs] == ["00", "11", "00", "11"]
    assert 2**26 < runs[0].peak_bytes < 2**27  # its own, and not this process's
    failing = dataclasses.replace(command, arguments=["-c", "exit('error: no disk')"])
    with pytest.raises(CommandError, match=r"^ours ended with status 1\. no disk$"):
        commands.race([failing], 1, tmp_path, print)


def test_a_killed_benchmark_takes_its_command_with_it(tmp_path):
    """The command holds a pipe open, so reading it ends only when the command does."""
    os.mkfifo(pipe := tmp_path / "pipe")
    job = f"import time; f = open({str(pipe)!r}, 'w'); time.sleep(60); print('on', file=f)"
    program = f"""
from pathlib import Path
from experiments.benchmark.commands import Command, run
folder = Path({str(tmp_path)!r})
run(Command("job", ["-c", {job!r}], folder / "out", {{}}), folder)
"""
    with tiny.start("-c", program) as process, pipe.open() as held:
        process.kill()
        assert held.read() == ""


def test_sides_alternate_and_a_failed_rival_keeps_its_line(tmp_path, monkeypatch):
    times = {"ours": [10, 2, 12, 4, 20, 3], "rival": [6, 6, 6, 9, 6, 6], "broken": []}
    order = []

    def scripted(command, caches):
        order.append(command.name[0])
        if not times[command.name]:
            raise CommandError("no compiler")
        return Finished(0, times[command.name].pop(0), 2**20, "", "")

    monkeypatch.setattr(commands, "run", scripted)
    sides = [Command(name, [], tmp_path, {}, lambda _: {"pgd_accuracy": 0.5}) for name in times]
    mine, rival, _ = figures = commands.race(sides, 3, tmp_path, print)
    assert "".join(order) == "oorrb" + "rroo" + "oorr"
    assert (mine["cold"]["median_seconds"], mine["warm"]["spread"]) == (12, pytest.approx(2 / 3))
    assert (rival["cold"]["ratio"], rival["warm"]["ratio"]) == (0.5, 2)
    about = small_jobs(tmp_path).mnist.about() | {"work": "train_mnist", "title": "", "rounds": 3}
    lines = text.describe(about | {"sides": figures, "notes": []}).splitlines()
    assert " ".join(lines[3].split()) == "rival 6.00 s ± 0% 0.50 6.00 s ± 50% 2.00 1 / 1 MiB 50.0%"
    assert lines[4].strip() == "broken could not run: no compiler"


@pytest.mark.long
def test_the_compiled_rival_trains_and_attacks_as_the_eager_one(scripts, torch, tmp_path):
    jobs = small_jobs(tmp_path, model="mnist_cnn")
    training, data = jobs.cifar, jobs.data_file(jobs.cifar)
    ours.Steps(training.config, training.dataset).brief_rivals(tmp_path / "exported")
    found = []
    for rival in (EAGER, Rival("compiled", compiled=True)):
        torch.manual_seed(0)
        scripts.train(rival, trainings.rival_job(training, data, tmp_path / rival.name))
        weights = torch.load(tmp_path / rival.name / "latest.pt")["model"]
        job = PgdJob(str(data), str(tmp_path / "exported"), 12, 0.01, 0.25)
        found.append((weights["fc2.weight"], scripts.evaluate(rival, job)))
    torch.testing.assert_close(*found, atol=0.01, rtol=0)


@pytest.mark.long
def test_the_command_times_every_whole_job(torch, tiny_npz, capsys):
    small = "--model=mnist_cnn", "--batch_size=16", "--epochs=3", "--rounds=1", f"--data={tiny_npz}"
    arguments = ["--work=train_mnist,train_cifar,evaluate,tools", "--json", *small]
    assert cli.run(benchmark.main, benchmark.FLAGS, None, arguments) == 0
    *raced, tools = map(json.loads, capsys.readouterr().out.splitlines())
    for result in raced:
        mine, rival = result["sides"]
        assert set(mine["result"]) == set(rival["result"])
        assert "PyTorch" in text.describe(result)
    assert rival["result"] == pytest.approx(mine["result"], abs=0.1)
    names = [[each["name"] for each in run["commands"]] for run in tools["runs"]]
    assert names == 2 * [["zoom", "report", "export"]]
    assert text.describe(tools).count("export") == 3
