"""Commands, run in this process."""

import importlib

from experiments import cli


def command(capsys, name, *flags, status=0):
    """What it wrote to stdout and to stderr."""
    module = importlib.import_module(f"experiments.{name}")
    capsys.readouterr()
    found = cli.run(module.main, module.FLAGS, module.__doc__, [str(flag) for flag in flags])
    out, err = capsys.readouterr()
    assert found == status, err
    return out, err
