"""The processes that decode a stream's images."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from co_jax.data import decoders, load_dataset
from co_jax.data.pictures import Pictures
from tests import tiny
from tests.folders import photos

SEEDS = [(0, 1, place) for place in range(3)]
UNGUARDED_SCRIPT = """
import signal, sys
import numpy as np
from co_jax.data import decoders
from co_jax.data.pictures import Pictures
import multiprocessing

decoders.thread_count = lambda: 2
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
while True:
    decoders.decode_elsewhere(Pictures.of(np.zeros((1, 4, 4, 3), "uint8"), 8), [], None)
    print(*sorted(each.pid for each in multiprocessing.active_children()), flush=True)
    sys.stdin.readline()
"""
KILLED_SCRIPT = """
import os, signal
import numpy as np
from co_jax.data import decoders
from co_jax.data.pictures import Pictures

def die_holding(file, _):
    print(len(file.read()), flush=True)
    os.killpg(os.getpid(), signal.SIGKILL)

decoders.thread_count, np.fromfile = lambda: 2, die_holding
decoders.decode_elsewhere(Pictures.of(np.zeros((1, 4, 4, 3), "uint8"), 8), [], None)
"""


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr(decoders, "thread_count", lambda: 2)


@pytest.fixture(params=["files", "array"])
def pictures(request, tmp_path):
    files = load_dataset(photos(tmp_path), 8).train_images
    return Pictures.of(files if request.param == "files" else files[:], 12).part([5, 0, 5])


@pytest.mark.parametrize("crop", [None, 0.3])
def test_workers_give_the_pixels_of_this_process(pictures, crop, monkeypatch):
    expected = decoders.decode(pictures, SEEDS, crop)
    monkeypatch.delattr(Pictures, "_original")  # so that only a worker can answer
    assert_array_equal(decoders.decode_elsewhere(pictures, SEEDS, crop), expected)


def test_a_killed_worker_loses_no_image_and_is_replaced(pictures, monkeypatch):
    expected = decoders.decode_elsewhere(pictures, SEEDS, 0.3)
    assert decoders._pool().submit(os._exit, 1).exception()
    assert_array_equal(decoders.decode_elsewhere(pictures, SEEDS, 0.3), expected)
    monkeypatch.delattr(Pictures, "_original")
    assert_array_equal(decoders.decode_elsewhere(pictures, SEEDS, 0.3), expected)


def test_a_daemon_which_may_have_no_children_decodes_for_itself(pictures, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    monkeypatch.delattr(decoders, "_pool")
    assert_array_equal(decoders.decode_elsewhere(pictures, SEEDS, None), np.asarray(pictures))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_workers_outlast_a_request_to_stop_but_not_their_parent(tmp_path):
    def status(pid, field):
        return Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]

    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as parent:
        try:
            workers = parent.stdout.readline().decode().split()
            assert len(workers) == 2
            last = 1 << signal.SIGUSR2 - 1
            tiny.wait_for(lambda: all(int(status(pid, "SigIgn"), 16) & last for pid in workers), 60)
            for number in (signal.SIGINT, signal.SIGTERM):
                os.killpg(parent.pid, number)
            os.write(parent.stdin.fileno(), b"\n")
            assert parent.stdout.readline().decode().split() == workers
        finally:
            parent.kill()
        parent.communicate(timeout=60)  # the workers hold its output open while they live


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the pixels go through a pipe.")
def test_a_job_that_is_killed_with_its_workers_leaves_no_pixels(tmp_path):
    (tmp_path / "script.py").write_text(KILLED_SCRIPT)
    (scratch := tmp_path / "scratch").mkdir()
    job = tiny.start(tmp_path / "script.py", env={"TMPDIR": str(scratch)}, start_new_session=True)
    assert tiny.finish(job, -signal.SIGKILL)[0] == "192\n"
    assert not list(scratch.iterdir())


def test_a_worker_writes_to_no_file_but_the_one_that_was_meant(pictures, tmp_path):
    (other := tmp_path / "other").write_bytes(b"kept")
    with pytest.raises(FileNotFoundError):
        decoders._decode_into(other, tmp_path.stat(), pictures, SEEDS, None)
    assert other.read_bytes() == b"kept"
