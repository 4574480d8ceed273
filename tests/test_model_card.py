"""The card that comes with an export."""

import dataclasses
import json
import re
import shlex
import shutil

import numpy as np
import pytest

import co_jax
from co_jax import settings
from co_jax.options import make_config
from co_jax.runs.card import training_flags, write_card
from co_jax.runs.run import Run
from tests import tiny
from tests.commands import command
from tests.runs import MODEL

OWN = """
import dataclasses, typing
from co_jax.attacks import FGSM
from co_jax.methods import Adversarial

@dataclasses.dataclass(frozen=True)
class Own(Adversarial):
    weights: tuple[float, ...] = (1.0, 2.0)
    most: float | None = 1.0
    layer: str | None = None
    distance: typing.Callable = abs
    nameless: typing.Callable = lambda x: x
    untyped: typing.Any = 2

method = Own(FGSM)
"""


def assert_repeats(capsys, flags, saved):
    out, _ = command(capsys, "train", *flags, "--dry_run")
    wanted = settings.flatten(saved)
    assert out.splitlines() == [f"{k} = {json.dumps(v)}" for k, v in wanted.items()]


@pytest.mark.parametrize(
    ("method", "recipe", "given"),
    [
        ("fgsm", "sprint_small", {"guard": True, "overrides": ["guard.every=7", "model.width=8"]}),
        ("grad_align", "mnist", {"epsilon": 0.1234567891, "overrides": ["method.penalty=none"]}),
        ("pgd", "mnist", {"overrides": ["epsilon_warmup=0", "optimizer.frozen=*,!fc2"]}),
        ("n_fgsm", "cyclic", {"overrides": ["method.penalty=aaer", "method.attack.step=1/3"]}),
        ("pgd", "imagenet100", {"model": "resnet50", "norm": "l2", "epsilon": 3.0, "seed": 4}),
        ("fgsm", "cyclic", {"extra_data": "extra.npz", "extra_share": 0.5, "validation": 0}),
        ("fare.py:method", "demo", {"overrides": ["method.attack.step=2", "method.layer=fc1"]}),
        ("own.py:method", "demo", {"overrides": ["method.weights=3,4", "method.most=none"]}),
    ],
)
def test_the_command_gives_the_runs_configuration(
    method, recipe, given, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tiny.extra_file(tmp_path / "extra.npz")
    shutil.copy(tiny.ROOT / "examples/fare.py", tmp_path)
    (tmp_path / "own.py").write_text(OWN, "utf-8")
    saved = settings.to_plain(make_config(method, recipe, **given))
    flags = list(training_flags(saved))
    assert str(tmp_path) not in " ".join(flags)
    assert_repeats(capsys, flags, saved)


def test_the_card_follows_the_evaluations_and_replaces_no_one_elses_words(
    tmp_path, capsys, tiny_npz, monkeypatch
):
    monkeypatch.chdir(tiny_npz.parent)
    command(capsys, "train", *tiny.flags(tiny_npz, tmp_path / "run"), "--epochs=1")
    run, card = Run.open(tmp_path / "run", model=MODEL), tmp_path / "out/README.md"
    co_jax.evaluate(run, attacks=["fgsm"], split="validation", progress=False)
    assert card in co_jax.export(run, card.parent)
    assert "have not been evaluated" in card.read_text("utf-8")
    result = co_jax.evaluate(run, attacks=["fgsm"], progress=False)
    co_jax.export(run, card.parent)
    text = card.read_text("utf-8")
    assert str(result).splitlines()[0] in text and "ε = 0.05 in L∞" in text
    assert str(tiny_npz.parent) not in text and "(N, 2, 4, 4)" in text
    flags = shlex.split(re.search(r"experiments.train (.*?)```", text, re.DOTALL)[1])
    assert_repeats(capsys, [flag for flag in flags if flag.strip()], run.settings)

    card.write_text(edited := text.replace("## Data", "## Our data"), "utf-8")
    assert card not in co_jax.export(run, card.parent) and card.read_text("utf-8") == edited
    assert "no new model card" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folder", "own", "flag"),
    [("format_1", {"model": MODEL}, "--method=elle_a"), ("format_4", {}, "--weights=")],
)
def test_a_released_format_gets_a_card(folder, own, flag, tmp_path):
    run = Run.open(tiny.ROOT / "tests" / folder, **own)
    text = write_card(run, "final", tmp_path, needs_jax=False).read_text("utf-8")
    assert flag in text and "None" not in text


def test_the_card_names_a_teacher(tmp_path):
    run = Run.open(tiny.ROOT / "tests/format_4")
    held = dataclasses.make_dataclass("Held", ["teacher"], frozen=True)(np.ones(2))
    digest = settings.to_plain(held)["teacher"]
    method = run.settings["method"] | {"teacher": digest}
    run = dataclasses.replace(run, settings=run.settings | {"method": method})
    text = write_card(run, "final", tmp_path, needs_jax=False).read_text("utf-8")
    assert f"also used `method.teacher` ({digest})" in text
