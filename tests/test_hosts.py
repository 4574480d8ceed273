"""How several hosts start and end."""

import socket

import jax
import pytest

from co_jax import devices
from co_jax.runs.run import Run
from tests import tiny


@pytest.mark.parametrize(
    ("host", "resolved", "bound"),
    [
        ("node1", "127.0.1.1", None),
        ("node1", "10.0.0.1", "node1:8476"),
        ("10.0.0.1", "10.0.0.1", "10.0.0.1:8476"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1:8476"),
        ("localhost", "127.0.0.1", "localhost:8476"),
    ],
)
def test_the_coordinator_listens_where_the_others_reach_it(monkeypatch, host, resolved, bound):
    asked = {}
    monkeypatch.setattr(socket, "gethostbyname", {host: resolved}.get)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **given: asked.update(given))
    monkeypatch.setattr(devices, "_agree_on_cache", lambda: None)
    monkeypatch.setattr(devices.signals, "remember_sigterm", lambda: None)
    devices.connect(f"{host}:8476", 2, 0)
    assert asked["coordinator_bind_address"] == bound


def two_hosts(prelude, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    script = f"{prelude}\nimport runpy; runpy.run_module('experiments.train', run_name='__main__')"
    return [tiny.start("-c", script, *flags, *shared, f"--process_id={i}") for i in (0, 1)]


SIGTERM_ONCE_JOINED = """
import jax, os, signal
from co_jax import devices
connect = devices.connect
def signalled(*given):
    connect(*given)
    if jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
devices.connect = signalled
"""


@pytest.mark.long
def test_sigterm_to_one_host_while_it_starts_ends_them_all(tmp_path, tiny_npz):
    for process in two_hosts(SIGTERM_ONCE_JOINED, tiny.flags(tiny_npz, tmp_path)):
        assert "run the same command again" in tiny.finish(process, 130)[1]
    assert Run.open(tmp_path).summary()["status"] == "unfinished"


SLOW_LAST_WRITE = """
import functools, jax, time
from co_jax.runs.writer import Writer
join = jax.distributed.initialize
jax.distributed.initialize = functools.partial(join, shutdown_timeout_seconds=10)
close = Writer.__exit__
Writer.__exit__ = lambda *given: time.sleep(25) or close(*given)
"""


@pytest.mark.long
def test_the_others_wait_for_the_last_write_beyond_jaxs_patience(tmp_path, tiny_npz):
    list(map(tiny.finish, two_hosts(SLOW_LAST_WRITE, tiny.flags(tiny_npz, tmp_path))))
    assert Run.open(tmp_path).summary()["status"] == "finished"
