"""The package as users install it: in a new environment, away from the checkout."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.commands import command as run
from tests.tiny import ROOT

COMMANDS = sorted(
    path.relative_to(ROOT / "experiments").parts[0].removesuffix(".py")
    for path in [*ROOT.glob("experiments/*.py"), *ROOT.glob("experiments/*/__main__.py")]
    if "__main__" in path.read_text()
)


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train_evaluate_and_report(python, folder):
    # A user's own `experiments` folder must not hide ours, nor ours theirs.
    (folder / "experiments").mkdir()
    (folder / "experiments" / "mine.py").write_text("import co_jax; print(co_jax.__file__)")
    assert Path(call(python, "-m", "experiments.mine", cwd=folder)).is_relative_to(folder)
    for command, *flags in [
        ("train", "--recipe=demo", "--method=fgsm", "--epochs=2"),
        ("evaluate", "--examples=8", "--attacks=fgsm,pgd_50_10", "--checkpoint=final"),
        ("report", "--resolution=16"),
    ]:
        call(python, "-m", f"experiments.{command}", "--workdir=run", *flags, cwd=folder)
    assert "data:image/png" in (folder / "run" / "report.html").read_text(encoding="utf-8")


def test_the_wheel_trains_evaluates_and_reports(tmp_path):
    """The dependencies are borrowed from this environment, so nothing is downloaded."""
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, cwd=ROOT)
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    install = ["install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")]
    call(sys.executable, "-m", "pip", "--python", python, *install, cwd=tmp_path)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    train_evaluate_and_report(python, tmp_path)
    assert not (packages / "experiments" / "benchmark").exists()
    call(python, "-c", "import experiments.accelerator_check.runner", cwd=tmp_path)


@pytest.mark.long
def test_an_install_from_git_trains_evaluates_and_reports(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    call(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    train_evaluate_and_report(python, tmp_path)


def test_a_bucket_without_its_extra_is_refused_with_the_pip_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    _, error = run(capsys, "report", "--workdir=gs://bucket/run", status=1)
    assert "gcsfs" in error and error.count("\n") == 1 and "pip install '.[buckets]'" in error


def test_the_package_imports_without_its_extras():
    script = """
import importlib, pkgutil, sys, co_jax
sys.modules |= dict.fromkeys(["gcsfs", "submitit", "huggingface_hub", "torch"])
for module in pkgutil.walk_packages(co_jax.__path__, "co_jax."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert error.name == "torch", error
    except co_jax.errors.UserError as error:
        assert "pip install" in str(error)
co_jax.train, co_jax.evaluate, co_jax.sweep
"""
    call(sys.executable, "-c", script, cwd=ROOT)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_imports_no_heavy_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", f"experiments.{command}", "--help"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    assert f"python -m experiments.{command}" in done.stdout and "Flags:" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "absl.flags" in imported and not imported & {"jax", "torch", "matplotlib"}
