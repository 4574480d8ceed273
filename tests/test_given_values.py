"""What a user types or passes is taken as it is meant, or refused before any work."""

import dataclasses
import json
import math

import numpy as np
import pytest
import safetensors.numpy

import co_jax
from co_jax import settings
from co_jax.attacks import SignStep
from co_jax.errors import UserError
from co_jax.interop import export
from co_jax.methods import Adversarial
from co_jax.options import make_config
from tests import tiny
from tests.commands import command
from tests.linear_models import CENTRE, model_l
from tests.test_interop import network, random_variables


@dataclasses.dataclass(frozen=True)
class Biased(SignStep):
    step: float = 1.25
    bias: float = 0.0
    shifts: tuple[int, ...] = ()
    floor: float | None = -math.inf


METHOD = Adversarial(Biased())


def test_a_users_own_field_takes_a_negative_number():
    texts = ["bias=-1/2", "shifts=-1,2", "floor=-3e-1"]
    attack = make_config(METHOD, overrides=[f"method.attack.{x}" for x in texts]).method.attack
    assert (attack.bias, attack.shifts, attack.floor) == (-0.5, (-1, 2), -0.3)
    with pytest.raises(UserError, match=r"Give a number\.$"):
        make_config(METHOD, overrides=["method.attack.bias=low"])


@pytest.mark.parametrize("field", ["method.attack.step", "method.attack.start.radius", "patience"])
def test_a_built_in_field_does_not_even_in_a_subclass(field):
    with pytest.raises(UserError, match="of at least 0"):
        make_config(METHOD, overrides=[f"{field}=-1"])


def test_a_sweep_varies_it(capsys, tmp_path):
    flags = [f"--methods={__name__}:METHOD", "--vary=method.attack.bias=-0.5,0.5", "--seeds=1"]
    out, _ = command(capsys, "sweep", *flags, "--recipe=demo", "--dry_run", f"--workdir={tmp_path}")
    assert "bias=-0.5" in out and len({line.split()[-1] for line in out.splitlines()}) == 2


@pytest.mark.parametrize("template", [Biased(), Biased(floor=1.0)])
def test_an_infinite_field_is_saved_as_json_and_read_back(template):
    saved = json.loads(json.dumps(settings.to_plain(Biased()), allow_nan=False))
    assert settings.from_plain(saved, template, {}) == Biased()


@pytest.mark.parametrize("progress", [print, "no", [], None])
def test_progress_is_true_or_false(progress, tmp_path):
    for call in (
        lambda: co_jax.train("fgsm", "demo", workdir=tmp_path, progress=progress),
        lambda: co_jax.evaluate(model_l, CENTRE, [0], 0.1, progress=progress),
        lambda: co_jax.sweep(methods=["fgsm"], recipe="demo", workdir=tmp_path, progress=progress),
    ):
        with pytest.raises(UserError, match="`progress` is True or False"):
            call()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["train", "sweep"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("none", None),
        ("architecture", "architecture is none of those"),
        ("model", "exported from 'resnet18'"),
        ("channels", "in the file and"),
        ("mean", "one for each of"),
        ("truncated", "truncated"),
    ],
)
def test_a_dry_run_refuses_the_weights_that_training_would(capsys, tmp_path, name, fault, words):
    arrays = {k: x[..., [0, 1, 1]] if x.ndim > 1 else x for k, x in tiny.arrays().items()}
    np.savez(tmp_path / "data.npz", **arrays)
    model, shape = network("resnet18", width=2), (4, 4, 1 if fault == "channels" else 3)
    _, path = export(model, random_variables(model, shape), shape, tmp_path / "exported")
    flags = [
        f"--weights={path}",
        f"--data={tmp_path / 'data.npz'}",
        f"--workdir={tmp_path / 'run'}",
    ]
    flags += ["--method=fgsm"] if name == "train" else ["--methods=fgsm", "--seeds=1"]
    flags += [f"--model={'resnet50' if fault == 'model' else 'resnet18'}"]
    if fault == "architecture":
        safetensors.numpy.save_file({"embeddings.mask_token": np.zeros((1, 8), np.float32)}, path)
    elif fault == "truncated":
        path.write_bytes(path.read_bytes()[:-9])
    elif fault == "mean":
        tensors = safetensors.numpy.load_file(path)
        safetensors.numpy.save_file({k: x for k, x in tensors.items() if "." in k}, path)
        flags += ["--set=weights.mean=0.4,0.5", "--set=weights.deviation=0.2,0.3"]
    out, err = command(capsys, name, *flags, "--dry_run", status=bool(words))
    if words:
        assert words in err and err == command(capsys, name, *flags, status=1)[1]
    else:
        assert ("model.width = 2" if name == "train" else "fgsm") in out
    assert not (tmp_path / "run").exists()
