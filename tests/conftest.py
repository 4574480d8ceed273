import os
from pathlib import Path

import pytest

# Four simulated devices would slow every test; those that need them start their own process.
os.environ.setdefault("JAX_PLATFORMS", "cpu")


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CO_JAX_FORBID_SKIPS"):
        report.outcome = "failed"
    return report
