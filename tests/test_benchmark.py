"""That both sides do the same work and that the figures add up. Nothing here judges a time."""

import dataclasses
import importlib.util
import json
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax import norms
from co_jax.data.dataset import from_arrays
from co_jax.errors import UserError
from co_jax.interop.exporting import state_dict
from co_jax.models import MODELS
from co_jax.network import Network
from co_jax.options import make_config
from experiments import cli
from experiments.accelerator_check.workers import Reply, Worker, WorkerError
from experiments.benchmark import __main__ as benchmark
from experiments.benchmark import extra_data, loops, ours, plan, rounds, streaming, text
from experiments.benchmark.jobs import Rival
from tests import tiny


def command(*arguments):
    return cli.run(benchmark.main, benchmark.FLAGS, None, arguments)


@pytest.mark.parametrize(
    ("method", "other_work"),
    [
        ("rs_fgsm_wo_proj", {"project": True}),
        ("pgd", {"attack_steps": 9}),
        ("grad_align", {"alignment_weight": 0.0}),
    ],
)
def test_the_twin_makes_our_updates(method, other_work, torch, tmp_path, monkeypatch):
    """Two steps, so that momentum counts. Every image gets the same fixed noise on both sides."""
    from experiments.benchmark import rivals

    rng = np.random.default_rng(0)
    data = rng.uniform(-60, 315, (6, 4, 4, 3)).clip(0, 255).astype(np.uint8), np.arange(6) % 3
    noise = rng.uniform(-1, 1, (4, 4, 3)).astype(np.float32)
    small = ("model.depth=10", "model.width=1", "augmentation.padding=0", "augmentation.flip=false")
    config = make_config(method, model="wide_resnet", overrides=small, batch_size=6, validation=0)
    fixed = SimpleNamespace(uniform=lambda _, shape, *rest: jnp.broadcast_to(noise, shape))
    monkeypatch.setattr(norms, "jax", SimpleNamespace(random=fixed))
    mine = ours.Steps(config, from_arrays(data, data))
    job = mine.brief_rivals(tmp_path)
    before = state_dict(mine.trainer.program.network, mine.state.variables, 3)
    mine.run(2)
    after = state_dict(mine.trainer.program.network, mine.state.variables, 3)

    def largest_error(job):
        twin = rivals.Steps(Rival("twin"), tmp_path, job, *data)
        twin.noise = lambda images: job.epsilon * torch.tensor(noise).permute(2, 0, 1)
        twin.run(2)
        theirs = twin.model.state_dict()
        return max(
            np.linalg.norm(theirs[name].numpy() - value)
            / (np.linalg.norm(value - before[name]) + 1e-4)
            for name, value in after.items()
        )

    assert largest_error(job) < 5e-3 < largest_error(dataclasses.replace(job, **other_work))


def test_the_twin_crops_and_flips(torch):
    from experiments.benchmark.rivals import crop_and_flip

    pixels = np.random.default_rng(0).integers(1, 256, (2, 4, 5, 3), np.uint8)
    corners, mirrored = torch.tensor([[[0], [3]], [[4], [1]]]), torch.tensor([[False], [True]])
    images = crop_and_flip(torch.tensor(pixels), corners, mirrored, 2)
    padded = np.pad(pixels, [(0, 0), (2, 2), (2, 2), (0, 0)]) / 255
    expected = [padded[0, :4, 4:], padded[1, 3:7, 1:6][:, ::-1]]
    np.testing.assert_allclose(images.permute(0, 2, 3, 1), expected, rtol=1e-6)
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_flops_are_those_of_direct_convolutions():
    network, shape = Network(MODELS["mnist_cnn"]), (28, 28, 1)
    variables = jax.eval_shape(lambda: network.init(jax.random.key(0), shape))
    products = 14 * 14 * 16 * 16 + 7 * 7 * 16 * 16 * 32 + 1568 * 100 + 100 * 10
    assert ours.forward_flops(network, variables, shape) == 2 * products


class Scripted:
    """A worker whose turns take the given times."""

    def __init__(self, *times):
        self.times = list(times)

    def send(self, name, repeats):
        self.repeats = repeats

    def receive(self):
        if not self.times:
            raise WorkerError("no kernel")
        return Reply({}, self.repeats * self.times.pop(0))

    def call(self, name):
        return 1


def test_rounds_leave_out_the_warm_up_and_keep_a_failed_rival(monkeypatch):
    monkeypatch.setattr(rounds, "REST_SECONDS", 0)
    entries = [
        rounds.Entry("co_jax", False, Scripted(10.2, 0.25, 0.1, 0.2, 0.6)),
        rounds.Entry("broken", False, Scripted(1, 1, 1)),
        rounds.Entry("co_jax", True, Scripted(9, 9, 2, 2, 2)),
        rounds.Entry("rival", True, Scripted(9, 9, 3, 3, 3)),
    ]
    mine, _, _, rival = sides = rounds.race(entries, warm_ups=1, rounds=3)
    figures = mine["median_seconds"], mine["spread"], mine["compile_seconds"], rival["ratio"]
    assert figures == pytest.approx((0.2, 2.5, 10, 1.5))
    about = {"work": "pgd", "batch_size": 8} | dict.fromkeys(
        ("title", "model", "data", "precision")
    )
    assert "broken could not run: no kernel" in text.describe(about | {"sides": sides})
    with pytest.raises(WorkerError):
        rounds.race([rounds.Entry("co_jax", None, Scripted(1))], 1, 1)


def test_a_worker_reports_errors_and_its_own_death():
    with Worker("os", {"ASKED": "yes"}) as worker:
        with pytest.raises(WorkerError, match="TypeError"):
            worker.call("getenv")
        assert worker.call("getenv", "ASKED") == "yes"
        with pytest.raises(WorkerError, match="status 3"):
            worker.call("_exit", 3)


def test_a_missing_peer_names_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", {"torch": True}.get)
    assert plan.require_peers(["pgd", "scaling"]) == plan.require_peers(["evaluate"]) == ["torch"]
    assert plan.require_peers(["tools"]) == []
    with pytest.raises(UserError, match=r"`pip install --no-deps torchattacks`, or pass --alone"):
        plan.require_peers(["pgd_50_10"])


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--work=fgsm", "Unknown work 'fgsm'"),
        ("--set=optimizer.kind=adam", "would not reach PyTorch"),
        ("--set=model.width=0", "width"),
        ("--data=nowhere", "No data set"),
        ("--rounds=0", "rounds"),
        ("--epochs=2", "--epochs goes with"),
        ("--sides=float32", "--sides goes with"),
        ("--batches=5", "go with --work=sprint"),
        ("--mnist_data=digits", "--mnist_data goes with"),
    ],
)
def test_bad_input_gets_one_line(argument, words, capsys):
    assert command(argument) == 1
    out, err = capsys.readouterr()
    assert not out and words in err and err.count("\n") == 1


@pytest.mark.long
def test_the_command_prints_json(torch, tiny_npz, capsys):
    small = "--model=mnist_cnn", "--batch_size=8", "--rounds=1", f"--data={tiny_npz}"
    assert command("--work=rs_fgsm_wo_proj", "--json", *small) == 0
    result = json.loads(capsys.readouterr().out)
    mine, *others = result["sides"]
    assert [side["name"] for side in others] == ["PyTorch", "PyTorch, tuned malloc"]
    for side in others:
        assert side["ratio"] == pytest.approx(side["seconds"][0] / mine["seconds"][0])
        assert side["peak_bytes"] > 2**20
    assert mine["flops"] == 5 * 8 * 2 * (4 * 32 * 16 + 256 * 32 + 32 * 100 + 100 * 3)
    assert "mnist_cnn" in text.describe(result)


@pytest.mark.long
def test_both_sides_evaluate_a_half_robust_model_alike(torch, capsys):
    pytest.importorskip("torchattacks", reason="needs: pip install --no-deps torchattacks")
    pytest.importorskip("foolbox", reason="needs Foolbox: pip install foolbox")
    assert command("--work=pgd_50_10,deepfool", "--examples=16", "--rounds=1", "--json") == 0
    pgd, deepfool = (json.loads(line)["sides"] for line in capsys.readouterr().out.splitlines())
    counts = [side["result"]["robust"] for side in pgd]
    assert 5 <= min(counts) <= max(counts) <= min(counts) + 1 <= 11
    mine, *others = (side["result"]["mean_length"] for side in deepfool)
    assert others == pytest.approx([mine, mine], rel=0.01)


def test_the_loop_is_timed_without_its_first_epochs(tmp_path):
    found = loops.overheads(tiny.config(), tiny.dataset(), tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    monitor = np.mean([row["monitor_seconds"] for row in rows[2:]])
    assert found["shares"]["monitor"] == pytest.approx(monitor / found["epoch_seconds"])
    assert min(found["seconds"].values()) > 0
    point = loops.scaling_point(tiny.config(), tiny.dataset(), tmp_path / "point")
    assert (point["epochs"], point["images"]) == (4, 42)


@pytest.mark.long
def test_a_resumed_run_and_a_sweeps_next_compile_nothing(tiny_npz, tmp_path):
    cache = tmp_path / "cache"

    def compiled_after(workdir, *changes):
        flags = *tiny.flags(tiny_npz, tmp_path / workdir), "--set=measure=true", *changes
        environment = {"JAX_COMPILATION_CACHE_DIR": str(cache)}
        tiny.finish(tiny.start("-m", "experiments.train", *flags, env=environment))
        return {path.name for path in cache.iterdir()}

    first = compiled_after("first", "--set=checkpoint_every=1")
    assert any("step" in name for name in first)
    last = tmp_path / "first/checkpoints/16"
    shutil.rmtree(last)
    assert compiled_after("first", "--set=checkpoint_every=1") == first
    assert last.is_dir()  # so the last epoch was trained again
    assert compiled_after("next", "--epsilon=0.1", "--seed=5") == first


def test_the_benchmarks_extra_images_are_a_file_that_numpy_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(extra_data, "PIECE", 4)
    size = extra_data.write_noise(file := tmp_path / "extra.npz", 9, tiny.dataset())
    with np.load(file) as saved:
        assert len(np.unique(saved["image"], axis=0)) == 9 and size > saved["image"].nbytes
        assert saved["image"].shape[1:] == tiny.SHAPE and saved["label"].tolist() == 3 * [0, 1, 2]


@pytest.mark.long
def test_a_million_extra_images_train_under_a_cap_that_they_exceed(capsys):
    flags = "--model=mnist_cnn", "--batch_size=16", "--rounds=1", "--json"
    assert command("--work=extra_data", *flags) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["capped"]["peak_bytes"] < result["capped"]["cap_bytes"] < result["file_bytes"]
    assert "does not fit" in text.describe(result)


def test_both_sides_of_the_streaming_race_read_whole_crops(torch, tmp_path):
    folder = streaming.write_photographs(tmp_path, 9)
    assert 70_000 < (folder / "train/0/0.jpg").stat().st_size < 130_000
    assert streaming.GrainEpochs(folder, 4, 9).run() == 8
    assert streaming.LoaderEpochs(folder, 4, 9)[0][0].shape == (224, 224, 3)


@pytest.mark.long
@pytest.mark.parametrize("work", ["streaming", "methods"])
def test_the_command_reports_streams_and_methods(torch, work):
    flags = (
        f"--work={work}",
        "--model=mnist_cnn",
        "--rounds=1",
        "--batch_size=8",
        "--train_examples=16",
    )
    out, _ = tiny.finish(tiny.start("-m", "experiments.benchmark", *flags))
    assert ("DataLoader" if work == "streaming" else "fgsm, awp") in out
