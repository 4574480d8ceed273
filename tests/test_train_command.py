import json
import shutil

import pytest

from experiments import cli, evaluate, train
from tests import tiny


def run(*arguments, command=train):
    return cli.run(command.main, command.FLAGS, command.__doc__, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method=rs-fgsm", "rs_fgsm_wo_proj"),
        ("--method=", "Choose from: standard"),
        ("--recipe=cylic", "piecewise, cyclic"),
        ("--model=resnet", "preact_resnet18"),
        ("--data=cifar", "cifar10"),
        ("--data=no/such.npz", "no/such.npz"),
        ("--epsilon=8", "--epsilon=8/255"),
        ("--epsilon=8/0", "8/255"),
        ("--epsilon=0,3", "0.3"),
        ("--epsilon=nan", "0.3"),
        ("--epsilon=-0.1", "negative"),
        ("--epochs=0", "above 0"),
        ("--epochs=two", "--epochs"),
        ("--seed=-1", "from 0"),
        ("--validation=5000", "leaves none"),
        ("--set=batch_size=5000", "Lower it"),
        ("--set=batch_size=1.5", "whole number"),
        ("--set=batch_size", "field=value"),
        ("--set=method.attack.alpha=1", "method.attack.step"),
        ("--set=method.attack=pgd", "method.attack.FIELD"),
        ("--set=method.penalty=gradalign", "grad_align | elle"),
        ("--set=epochs.x=1", "has no fields"),
        ("--set=optimizer.kind=lion", "sgd | adam"),
        ("--set=optimizer.schedule.at=0,1", "one of `factors` for each"),
        ("--set=measure=maybe", "true | false"),
        ("--set=model.width=0", "width"),
        ("--set=recipe=mnist", "--recipe"),
        ("--method=nowhere:method", "PYTHONPATH"),
        ("--method=tests.tiny:SHAPE", "not a method"),
        ("--model=tests.tiny:Tinny", "Tiny"),
        ("--method=switch_to_pgd --validation=0", "test images"),
        ("--processes=2", "together"),
        ("--metod=fgsm", "--method"),
        ("fgsm", "--name=value"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run("--method=fgsm", "--recipe=demo", "--model=resnet18", *flags.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_penalty_goes_with_any_attack_from_the_command_line(capsys):
    flags = ["--set=method.penalty=grad_align", "--set=method.penalty.weight=1/2", "--dry_run"]
    assert run("--method=n_fgsm", *flags) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {'method.penalty = "GradAlign"', "method.penalty.weight = 0.5"} <= set(lines)


def test_a_long_cpu_run_says_so_before_it_compiles(capsys):
    from co_jax.data import load_dataset
    from co_jax.options import make_config
    from co_jax.training.console import TrainingConsole
    from co_jax.training.trainer import Trainer

    for recipe, epochs, is_long in [("demo", None, False), ("piecewise", 7000, True)]:
        config = make_config("standard", recipe, epochs=epochs)
        TrainingConsole().prepared(Trainer(config, load_dataset("digits")))
        assert ("`recipe=demo`" in capsys.readouterr().err) == is_long


def test_running_out_of_memory_names_the_setting_and_blocks_no_retry(
    tmp_path, tiny_npz, monkeypatch, capsys
):
    import jax.numpy as jnp

    monkeypatch.setattr(
        "co_jax.training.trainer.Trainer.advance", lambda *_: jnp.ones((2**24, 2**24)) + 1
    )
    assert run(*tiny.flags(tiny_npz, tmp_path / "new" / "run")) == 1
    assert "--set=batch_size" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_examples_train_resume_and_evaluate_from_outside(
    tmp_path, tiny_npz, monkeypatch, capsys
):
    shutil.copytree(tiny.ROOT / "examples", tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "mine")
    own = ["--method=my_idea:method", "--model=mine/my_net.py:model", "--workdir=run"]
    flags = [*tiny.flags(tiny_npz, "run"), *own, "--set=method.ramp=1", "--set=model.hidden=8"]
    assert run(*flags) == 0
    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    last = json.loads(lines[-1])
    assert last["radius"] == pytest.approx(tiny.EPSILON * 13.5 / 16)
    assert capsys.readouterr().out.count("PGD-10") == 4

    shutil.rmtree(tmp_path / "run" / "checkpoints" / "16")
    assert run(*flags) == 0
    again = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert again["weights_sha256"] == last["weights_sha256"]

    assert run("--workdir=run", command=evaluate) == 1
    assert "--model=module:attribute" in capsys.readouterr().err
    assert run(*own, "--attacks=fgsm", "--checkpoint=final", "--json", command=evaluate) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"]["clean"] > 1 / 3
