"""That whole jobs do the same work on both sides and are counted right. None judges a time."""

import dataclasses
import itertools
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
from co_jax.options import make_config
from experiments import cli, train
from experiments.benchmark import __main__ as benchmark
from experiments.benchmark import commands, ours, text, trainings
from experiments.benchmark.commands import Command, CommandError, Finished
from experiments.benchmark.jobs import Pace, PgdJob, Rival
from experiments.benchmark.plan import Request
from experiments.benchmark.whole_jobs import Setting, WholeJobs, logged_pace
from tests import tiny

EAGER = Rival("rival")
NARROW = ("model.width=5",)  # Muon leaves kernels of up to 4 inputs to Adam
SHAPE = (8, 8, 2)  # the least that `small_resnet` can halve three times
DATA = dataclasses.replace(
    tiny.dataset(),
    **{
        name: np.tile(images, (1, 2, 2, 1))
        for name, images in tiny.arrays().items()
        if name.endswith("images")
    },
)


@pytest.fixture
def scripts(torch):
    from experiments.benchmark import rival_scripts

    return rival_scripts


def small_jobs(folder, on_cpu=True, **choices):
    choices = {"works": ["tools", "evaluate", "sprint"], "epochs": 2, "batch_size": 16} | choices
    return WholeJobs(Request(**choices), DATA, folder, Setting(on_cpu, False, {}), print)


def job_of(training, folder=Path()):
    return trainings.rival_job(
        training.config, training.dataset, folder / "data.npz", folder / "run"
    )


@pytest.mark.parametrize(
    ("recipe", "name", "other_work"),
    [
        ("mnist", "conv1.weight", {"clip_start": True}),
        ("sprint", "layer2.0.conv1.weight", {"newton_schulz_steps": 3}),
    ],
    ids=["mnist", "sprint"],
)
def test_the_rival_makes_the_recipes_updates(
    recipe, name, other_work, scripts, torch, tmp_path, monkeypatch
):
    """The optimiser, both schedules and the start. An epoch is one batch, so order cannot count."""
    noise = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
    fixed = SimpleNamespace(uniform=lambda _, shape, *rest: jnp.broadcast_to(noise, shape))
    monkeypatch.setattr(norms, "jax", SimpleNamespace(random=fixed))
    training = small_jobs(tmp_path, epochs=4, batch_size=48, overrides=NARROW).trainings[recipe]
    plain = [*training.overrides, "augmentation.padding=0", "augmentation.flip=false"]
    training = dataclasses.replace(training, overrides=plain)
    mine = ours.Steps(training.config, training.dataset)
    mine.brief_rivals(tmp_path)
    network = mine.trainer.program.network
    before = state_dict(network, mine.state.variables, 2)
    mine.run(4)
    after = state_dict(network, mine.state.variables, 2)
    job = job_of(training)
    kept, held = scripts.hold_out(50, job.validation)
    pixels, labels = training.dataset.train_images, training.dataset.train_labels
    np.testing.assert_array_equal(pixels[held], hold_out(training.dataset, 2)[1].pictures)

    def error(step):
        twin = scripts.rivals.Steps(EAGER, tmp_path, step, pixels[kept], labels[kept])
        twin.noise = lambda images: twin.epsilon * torch.tensor(noise).permute(2, 0, 1)
        for (scale,) in scripts.schedule(job, 1).tolist():
            twin.scale(*scale)
            twin.advance()
        gap = twin.model.state_dict()[name].numpy() - after[name]
        return np.linalg.norm(gap) / np.linalg.norm(after[name] - before[name])

    assert error(job.step) < 5e-3 < error(dataclasses.replace(job.step, **other_work))


def test_wongs_recipe_is_the_published_one(scripts):
    job = trainings.rival_job(trainings.WONG, DATA, Path(), Path())
    step = job.step
    assert (job.model, job.epochs, step.batch_size, job.monitored) == (
        "preact_resnet18",
        15,
        128,
        0,
    )
    assert (step.step, step.project, step.learning_rate, step.optimizer) == (1.25, True, 0.2, "sgd")
    scales = scripts.schedule(dataclasses.replace(job, epochs=2, epsilon_warmup=0.5), 2)
    np.testing.assert_allclose(scales, [[[0.5, 0.5], [1, 1]], [[0.5, 1], [0, 1]]])


def test_a_stopped_rival_is_scaled_by_its_warm_batches(scripts, tmp_path, monkeypatch):
    """On a clock by which a batch takes 1 s, but 10 s while it warms up, and a monitor 100 s."""
    now, monitor, advance = [0.0], scripts.monitor, scripts.rivals.Steps.advance

    def taking(seconds, function):
        def timed(*arguments):
            now[0] += next(seconds)
            return function(*arguments)

        return timed

    monkeypatch.setattr(scripts, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(scripts, "monitor", taking(itertools.repeat(100), monitor))
    training = small_jobs(tmp_path, epochs=3, overrides=NARROW).trainings["sprint"]
    training.write_data(tmp_path / "data.npz")

    def pace(name, **bounds):
        seconds = itertools.chain([10, 10], itertools.repeat(1))
        monkeypatch.setattr(scripts.rivals.Steps, "advance", taking(seconds, advance))
        changes = {"workdir": str(tmp_path / name), "average_decay": None} | bounds
        return scripts.train(EAGER, dataclasses.replace(job_of(training, tmp_path), **changes))

    assert pace("counted", most_batches=2) == Pace(4, 1, 1, 100)
    assert pace("late", most_seconds=1) == Pace(3, 1, 1, 100)
    assert Pace(4, 1, 1, 100).seconds_until(epochs=3, batches_per_epoch=3) == 5 + 200


def test_the_rival_logs_and_saves_without_jax(scripts, torch, tmp_path):
    jobs = small_jobs(tmp_path, overrides=NARROW)
    training = jobs.trainings["sprint"]
    averaged = dataclasses.replace(training, overrides=[*NARROW, "average_decay=0.5"])
    command = jobs.rival_training("float32", averaged)
    printed, imports = tiny.finish(tiny.start("-X", "importtime", *command.arguments))
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "torch" in imported and "jax" not in imported
    rows = (command.output / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == [3, 6]
    assert len(command.read("")) == 1 + 2 * 5 and command.rest(printed) > 0
    saved = torch.load(command.output / "latest.pt")
    assert saved["model"]["bn.num_batches_tracked"] == 6  # attacks leave the statistics alone
    assert saved["optimizers"][0]["state"][0]["momentum_buffer"].any()
    assert not torch.equal(*(saved[each]["bn.running_mean"] for each in ("model", "average")))
    pixels = hold_out(DATA, 2)[0].pictures[:].reshape(-1, 2) / 255
    np.testing.assert_allclose(saved["model"]["mean"].ravel(), pixels.mean(0), rtol=1e-5)
    np.testing.assert_allclose(saved["model"]["std"].ravel(), pixels.std(0), rtol=1e-5)

    model = scripts.rivals.import_models(scripts.MODELS_SOURCE).SmallResNet(SHAPE, 3, 5)
    model.load_state_dict(saved["model"])
    images, folded = torch.rand(5, 2, 8, 8), scripts.with_batch_norm_folded(model.eval())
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
    assert torch.equal(judge.pgd_survivors(images, labels, clean, 10, 2, 0.25), robust)
    assert (set(sizes) <= {4, 16}) == keeps_shapes
    assert keeps_shapes or sizes[-1] == robust.sum()
    assert not judge.pgd_survivors(images, labels, clean & ~robust, 10, 2, 0.25).any()


def test_the_rival_keeps_tf32(scripts, torch, monkeypatch):
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    scripts.rivals.configure(EAGER)
    assert torch.backends.cudnn.allow_tf32


def test_our_flags_give_the_run_that_the_rival_is_told_of(tmp_path):
    training = small_jobs(tmp_path, overrides=NARROW).trainings["sprint_small"]
    cli.parse(train.FLAGS, training.flags(Path("cifar10"), tmp_path))
    assert co_jax.train(**train.arguments(train.FLAGS) | {"dry_run": True}) == training.config


@pytest.mark.parametrize("recipe", ["sprint", "sprint_small"])
def test_a_recipe_is_timed_as_it_is_unless_flags_shorten_it(recipe):
    data, usual = (
        tiny.dataset(train=50_000),
        make_config("rs_fgsm_wo_proj", recipe, validation=1000),
    )
    assert trainings.cifar_training(recipe, Request([recipe]), data).config == usual
    short = trainings.cifar_training(recipe, Request([recipe], train_examples=5000, epochs=1), data)
    assert [*short.about()["size"].values()] == [1, usual.batch_size, 4900, 100]
    assert trainings.whole_epochs(short.config) == usual.epochs


def test_our_pace_leaves_the_first_epoch_out(tmp_path):
    rows = [
        {"step": 10 * epoch, "training_seconds": t, "monitor_seconds": t, "measurement_seconds": 1}
        for epoch, t in enumerate([50, 4, 6], start=1)
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert logged_pace(tmp_path) == Pace(30, 0.5, 3, 6)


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
        untimed = 1 if command.name == "ours" else 0
        return Finished(0, times[command.name].pop(0) - untimed, 2**20, "", "", untimed)

    monkeypatch.setattr(commands, "run", scripted)
    sides = [Command(name, [], tmp_path, {}, lambda _: {"pgd_accuracy": 0.5}) for name in times]
    mine, rival, _ = figures = commands.race(sides, 3, tmp_path, print)
    assert "".join(order) == "oorrb" + "rroo" + "oorr"
    assert (mine["cold"]["median_seconds"], mine["warm"]["spread"]) == (12, pytest.approx(2 / 3))
    assert (rival["cold"]["ratio"], rival["warm"]["ratio"]) == (0.5, 2)
    about = small_jobs(tmp_path).trainings["mnist"].about() | {"whole_epochs": 10}
    about |= {"work": "train_mnist", "title": "", "rounds": 3}
    lines = text.describe(about | {"sides": figures, "notes": []}).splitlines()
    assert " ".join(lines[3].split()) == "rival 6.00 s ± 0% 0.50 6.00 s ± 50% 2.00 1 / 1 MiB 50.0%"
    assert lines[4].strip() == "broken could not run: no compiler"
    assert "SCALED from 11.00 s" in lines[2] and "estimates for 10 epochs" in lines[5]


@pytest.mark.long
def test_the_compiled_rival_trains_and_attacks_as_the_eager_one(scripts, torch, tmp_path):
    training, data = small_jobs(tmp_path).trainings["mnist"], tmp_path / "data.npz"
    training.write_data(data)
    ours.Steps(training.config, training.dataset).brief_rivals(tmp_path / "exported")
    found = []
    for rival in (EAGER, Rival("compiled", compiled=True)):
        torch.manual_seed(0)
        scripts.train(
            rival, trainings.rival_job(training.config, DATA, data, tmp_path / rival.name)
        )
        weights = torch.load(tmp_path / rival.name / "latest.pt")["model"]
        job = PgdJob(str(data), str(tmp_path / "exported"), 12, 0.01, 0.25)
        found.append((weights["fc2.weight"], scripts.evaluate(rival, job)))
    torch.testing.assert_close(*found, atol=0.01, rtol=0)


@pytest.mark.long
def test_the_command_times_every_whole_job(torch, tmp_path, capsys):
    small_jobs(tmp_path).trainings["mnist"].write_data(data := tmp_path / "data.npz")
    arguments = ["--work=sprint,train_mnist,evaluate,tools", "--json", f"--data={data}"]
    arguments += ["--batch_size=16", "--epochs=3", "--rounds=1", "--batches=1", "--nowarm"]
    arguments += ["--set=model.width=5", "--sides=co_jax,float32,bfloat16,wong_float32"]
    assert cli.run(benchmark.main, benchmark.FLAGS, None, arguments) == 0
    *raced, tools = map(json.loads, capsys.readouterr().out.splitlines())
    assert [len(result["sides"]) for result in raced] == [4, 3, 2]
    assert all("scaled_from_seconds" in side["cold"] for side in raced[0]["sides"])
    for result in raced:
        mine, rival, *_ = result["sides"]
        assert set(mine["result"]) == set(rival["result"])
        assert "PyTorch" in text.describe(result)
    assert rival["result"] == pytest.approx(mine["result"], abs=0.1)
    names = [[each["name"] for each in run["commands"]] for run in tools["runs"]]
    assert names == 2 * [["zoom", "report", "export"]]
    assert text.describe(tools).count("export") == 3
