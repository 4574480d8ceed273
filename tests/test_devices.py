"""Several devices, several processes, and platforms that are not here."""

import socket

import chex
import jax
import numpy as np
import pytest

from co_jax.options import make_config
from co_jax.runs.run import Run
from co_jax.training.trainer import Trainer
from tests import guarded, tiny
from tests.on_four_devices import FAMILIES, MORE_FAMILIES, one_step
from tests.runs import MODEL, Watcher, keep_only, results, trained


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return on_four(tmp_path_factory.mktemp("four"), *FAMILIES)


def on_four(folder, *names):
    script = ["-m", "tests.on_four_devices", folder / "steps.npz", folder / "run", *names]
    compiled, _ = tiny.finish(tiny.start(*script, env={"JAX_NUM_CPU_DEVICES": "4"}))
    return folder, compiled


@pytest.mark.parametrize("name", FAMILIES)
def test_one_step_on_four_devices_matches_one(four, name):
    expected = one_step(name)
    assert np.count_nonzero(expected) > 100
    np.testing.assert_allclose(np.load(four[0] / "steps.npz")[name], expected, 1e-3, 2e-5)


@pytest.mark.long
@pytest.mark.parametrize("name", [*MORE_FAMILIES, "preact_resnet18"])
def test_other_methods_and_a_resnet_do_too(name, tmp_path):
    test_one_step_on_four_devices_matches_one(on_four(tmp_path, name), name)


def test_each_device_takes_a_quarter_of_the_batch_and_the_state_is_donated(four):
    assert "f32[3,4,4,2]" in four[1] and "f32[12,4,4,2]" not in four[1]
    assert "all-reduce" in four[1] and "input_output_alias" in four[1]


def assert_close(run, other):
    chex.assert_trees_all_close(*(r.classifier("final").variables for r in (run, other)), atol=1e-4)


def test_a_run_saved_on_four_devices_resumes_on_one(four, unbroken):
    watcher = Watcher()
    assert_close(trained(four[0] / "run", progress=watcher), unbroken)
    assert "4 x cpu" in watcher.notes[0] and "1 x cpu" in watcher.notes[0]


def in_two_processes(flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    command = ["-m", "experiments.train", *flags, *shared]
    processes = [tiny.start(*command, f"--process_id={index}") for index in (0, 1)]
    return [tiny.finish(process) for process in processes]


def test_two_processes_train_resume_and_fork_one_run(tmp_path, tiny_npz, unbroken):
    run_path = tmp_path / "run"

    def both(flags=None):
        return in_two_processes(flags or tiny.flags(tiny_npz, run_path))

    (leader, _), (follower, _) = both()
    assert (leader.count("PGD-10"), follower.count("PGD-10")) == (4, 0)
    run = Run.open(run_path, model=MODEL)
    assert_close(run, unbroken)
    final = run.summary()["weights_sha256"]
    keep_only(run, 12)
    (leader, note), _ = both()
    assert leader.count("PGD-10") == 1 and "Resuming after 3 epochs" in note
    assert run.summary()["weights_sha256"] == final
    both([f"--fork={run_path}:3", f"--model={MODEL}", f"--workdir={tmp_path / 'fork'}"])
    assert Run.open(tmp_path / "fork").summary()["weights_sha256"] == final


@pytest.mark.long
def test_two_processes_guard_and_resume_one_run(tmp_path, tiny_npz):
    flags = [*tiny.flags(tiny_npz, tmp_path, "tests.guarded:METHOD"), "--guard", "--epochs=8"]
    flags += ["--epsilon=0.1", *(f"--set={each}" for each in guarded.SETTINGS)]
    in_two_processes(flags)
    run = Run.open(tmp_path)
    before = results(run)
    assert run.summary()["guard"]["returns"] == 1
    keep_only(run, run.checkpoints.steps()[0])
    in_two_processes(flags)
    assert results(run) == before


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_bfloat16_step_lowers_for_accelerators(platform):
    settings = ["precision=bfloat16", "batch_size=12", "model.width=8"]
    trainer = Trainer(make_config("rs_fgsm_wo_proj", overrides=settings), tiny.dataset())
    order = jax.eval_shape(trainer.program.order, trainer.seed, 0)
    export = jax.export.export(jax.jit(trainer.program.step), platforms=[platform])
    exported = export(trainer.shapes.bare(), trainer.data, order, trainer.seed, trainer.epsilon)
    convolutions = [line for line in exported.mlir_module().splitlines() if ".convolution" in line]
    assert convolutions and all("bf16" in line and "f32" not in line for line in convolutions)
    assert {str(value.dtype) for value in exported.out_avals} == {"float32", "int32"}


def test_xla_knows_the_option_for_deterministic_kernels(monkeypatch):
    from co_jax import devices

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert devices.jit(lambda x: x + 1, deterministic=True)(1) == 2
