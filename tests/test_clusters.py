"""Slurm's options, the local executor, a host's GPUs, and the compilation cache."""

import os
import socket

import pytest
import submitit

from co_jax.host import gpus_of_this_task
from co_jax.studies import cluster
from co_jax.studies.folder import Folder
from tests import test_sweep, tiny
from tests.commands import command
from tests.test_sweep import no_figures  # noqa: F401


@pytest.fixture
def submitted(tmp_path, monkeypatch, capsys, tiny_npz):
    """The script that a stand-in for sbatch is given."""
    scripts = {
        "sbatch": f'cp "$1" {tmp_path}/script; echo Submitted batch job 7',
        "srun": "",
        "squeue": "",
        "sacct": "",
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def submit(*options, workdir=tmp_path / "sweep"):
        flags = test_sweep.flags(tiny_npz, workdir, "--executor=slurm", "--cpus=6")
        command(capsys, "sweep", *flags, *(f"--sbatch={each}" for each in options))
        return (tmp_path / "script").read_text().splitlines()

    return submit


def test_srun_is_told_the_cores_too(submitted):
    lines = submitted()
    assert {"#SBATCH --mem=16G", "#SBATCH --cpus-per-task=6", "#SBATCH --gpus-per-node=1"} <= {
        *lines
    }
    assert "--cpus-per-task=6" in next(line for line in lines if line.startswith("srun"))


def test_the_users_options_replace_those_that_they_exclude(submitted):
    lines = submitted("mem-per-cpu=3G", "exclusive", "gres=gpu:a100:1", "cpus-per-gpu=2")
    assert {"#SBATCH --mem-per-cpu=3G", "#SBATCH --exclusive"} <= {*lines}
    assert not [x for x in lines if "--mem=" in x or "gpus-per-node" in x or "cpus-per-task" in x]


def test_jobs_of_a_bucket_keep_their_logs_on_a_disk(submitted, tmp_path):
    assert not [x for x in submitted(workdir=f"file://{tmp_path}/bucket") if "co_jax_bucket" in x]
    assert (tmp_path / "bucket" / "studies" / "grid.json").exists()


def test_the_local_executor_goes_on_past_submitits_six_attempts(
    tmp_path, tiny_npz, monkeypatch, capsys
):
    jobs = []

    def six_attempts(executor, job):
        jobs.append(job)
        cluster._out_of_time(Folder(tmp_path), job.task()).touch() if len(jobs) < 3 else job()
        return type("Done", (), {"done": lambda _: True})()

    monkeypatch.setattr(submitit.LocalExecutor, "submit", six_attempts)
    command(capsys, "sweep", *test_sweep.flags(tiny_npz, tmp_path, "--executor=local", "--seeds=1"))
    assert len(jobs) == 3 and test_sweep.rows(tmp_path)[0]["status"] == "done"


@pytest.mark.parametrize(
    ("tasks", "task", "more", "gpus"),
    [
        ("1(x4)", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [0, 1, 2, 3]),
        ("1", 0, {"SLURM_GPUS_ON_NODE": "2"}, [0, 1]),
        ("4(x2)", 2, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2]),
        ("4,2", 1, {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_NODEID": "1"}, [2, 3]),
        ("4", 3, {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("1", 0, {"CUDA_VISIBLE_DEVICES": "0,1", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("1", 0, {}, None),
    ],
)
def test_a_task_takes_its_share_of_the_hosts_gpus(tasks, task, more, gpus):
    slurm = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(task)}
    assert gpus_of_this_task(slurm | more) == gpus


SCRIPT = """
import jax, sys
from co_jax import devices
devices.configure()
if sys.argv[1:]:
    jax.default_backend = lambda: "gpu"  # hosts with CPUs alone never use the cache
    devices.connect(sys.argv[1], 2, int(sys.argv[2]))
def doubled(x): return 2 * x
print(jax.jit(doubled)(2), jax.config.jax_persistent_cache_enable_xla_caches)
"""


def test_a_torn_entry_of_the_cache_is_written_anew(tmp_path):
    def run():
        return tiny.finish(
            tiny.start("-c", SCRIPT, env={"JAX_COMPILATION_CACHE_DIR": str(tmp_path)})
        )

    run()
    (entry,) = tmp_path.glob("jit_doubled-*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert run() == ("4 none\n", "") and entry.stat().st_size > 100


@pytest.mark.parametrize("is_shared", [True, False])
def test_gpu_hosts_use_the_cache_only_if_they_share_it(tmp_path, is_shared):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    caches = [tmp_path / "a", tmp_path / ("a" if is_shared else "b")]
    processes = [
        tiny.start("-c", SCRIPT, address, index, env={"JAX_COMPILATION_CACHE_DIR": str(cache)})
        for index, cache in enumerate(caches)
    ]
    (_, said), _ = map(tiny.finish, processes)
    assert bool([*tmp_path.glob("*/jit_doubled-*")]) == is_shared != ("share no" in said)
