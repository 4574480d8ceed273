import gc
import os
import signal
from pathlib import Path

import pytest

# Four simulated devices would slow every test; those that need them start their own process.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".compile_cache")
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface").expanduser())
)
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".compile_cache" / "home")
# Some mirrors of the hub ask for years, and its HTTP client overflows past 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
SLOW_FIXTURES = {"torch", "cifar10_path", "mnist_path", "mnist_weights_path"}


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """Marks as slow what slow.txt lists, and what needs PyTorch, real data or XLA's optimiser."""
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    is_listed = {line.removeprefix("!"): not line.startswith("!") for line in lines}
    for item in items:
        names = item.name, item.originalname
        entries = *(f"{item.path.name}::{name}" for name in names), item.path.name
        is_slow = next((is_listed[entry] for entry in entries if entry in is_listed), False)
        if is_slow or SLOW_FIXTURES & {*item.fixturenames} or item.get_closest_marker("optimised"):
            item.add_marker("slow")


def pytest_configure():
    """As the commands do, so that a run in this process equals one in a process of its own."""
    from co_jax import devices

    devices.configure()
    # A shell starts background jobs with Ctrl-C ignored, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    keep_fsspec_on_this_machine()


def keep_fsspec_on_this_machine():
    """A cloud's client looks for its servers and for credentials as soon as it is made."""
    import fsspec

    def refuse(*_, **__):
        pytest.fail("A test may use only local and memory file systems.")

    refusing = type("Refusing", (fsspec.AbstractFileSystem,), {"__init__": refuse})
    for protocol in {*fsspec.available_protocols()} - {"file", "local", "memory"}:
        fsspec.register_implementation(protocol, refusing, clobber=True)


@pytest.fixture(autouse=True, scope="module")
def spare_the_collector():
    """It would walk all modules and JAX's growing caches again and again."""
    gc.collect()
    gc.freeze()


def real_data(name):
    folder = os.environ.get("CO_JAX_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set CO_JAX_TEST_DATA (see docs/development.md)")
    return Path(folder).resolve() / name


@pytest.fixture(scope="session")
def cifar10_path():
    return real_data("cifar-10-binary.tar.gz")


@pytest.fixture(scope="session")
def mnist_path():
    return real_data("mnist")


@pytest.fixture(scope="session")
def mnist_weights_path():
    return real_data("mnist_cnn_a_adv.safetensors")


@pytest.fixture(scope="session")
def torch():
    module = pytest.importorskip("torch", reason="needs PyTorch: pip install '.[torch]'")
    module.set_num_threads(1)
    return module


@pytest.fixture
def accelerator_path(monkeypatch):
    monkeypatch.setenv("CO_JAX_ACCELERATOR_PATH", "1")


@pytest.fixture(params=["cpu", "accelerator"])
def either_path(request, monkeypatch):
    monkeypatch.setenv("CO_JAX_ACCELERATOR_PATH", str(int(request.param == "accelerator")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CO_JAX_FORBID_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished tiny run. Copy it before changing it."""
    from tests.runs import trained

    return trained(tmp_path_factory.mktemp("unbroken") / "run")


@pytest.fixture(scope="session")
def tiny_npz(tmp_path_factory):
    import numpy as np

    from tests import tiny

    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(path, **tiny.arrays())
    return path
