"""Training in L2, and a run's evaluations in either norm."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import co_jax
from co_jax import attacks
from co_jax.errors import UserError
from co_jax.evaluation import passes
from co_jax.geometry import measure
from co_jax.options import make_config
from co_jax.options.presets import METHODS
from co_jax.plots.report import write_report
from co_jax.runs.evaluations import load_evaluations
from co_jax.runs.run import Run
from co_jax.types import Batch
from examples.my_idea import GrowingRadius
from tests import tiny
from tests.commands import command
from tests.linear_models import CENTRE, model_l
from tests.runs import MODEL

WITH_L2 = """standard fgsm rs_fgsm rs_fgsm_wo_proj boundary_rs_fgsm boundary_rs_fgsm_wo_proj r_fgsm
diff_rs_fgsm df_inf_1 rs_df_inf_1 pgd noise_ablation dropout_schedule switch_to_pgd
step_size_search free n_fgsm""".split()  # noqa: SIM905
DOWNHILL = np.array([-0.6, -0.8])  # model L's steepest way to its boundary, which is 0.1 away


def found_by(attack, epsilon, count=1):
    batch = Batch(np.repeat(CENTRE, count, 0), np.zeros(count, int), np.arange(count))
    found = jax.jit(
        lambda: attacks.in_norm(attack, "l2")(jax.random.key(0), model_l, batch, epsilon)
    )()
    return np.reshape(found.delta, (count, 2)), np.reshape(found.start, (count, 2))


@pytest.mark.parametrize(
    ("attack", "length"), [(attacks.FGSM, 0.2), (attacks.PGD(50), 0.2), (attacks.DF_INF_1, 0.102)]
)
def test_it_goes_down_the_gradient_of_a_linear_model(attack, length):
    np.testing.assert_allclose(found_by(attack, 0.2)[0][0], length * DOWNHILL, atol=1e-4)


def test_a_random_start_is_in_the_l2_ball_and_so_is_a_projected_step():
    delta, start = found_by(attacks.RS_FGSM, 0.2, 2000)
    lengths, moved = np.linalg.norm(start, axis=1), start + 0.2 * DOWNHILL
    assert lengths.max() <= 0.2 + 1e-7 and lengths.mean() == pytest.approx(0.1, abs=0.005)
    scale = np.minimum(1, 0.2 / np.linalg.norm(moved, axis=1, keepdims=True))
    np.testing.assert_allclose(delta, scale * moved, atol=1e-6)
    corners = found_by(attacks.SignStep(attacks.CORNER), 0.2, 5)[1]
    np.testing.assert_allclose(np.linalg.norm(corners, axis=1), 0.2, rtol=1e-6)
    assert attacks.SignStep(attacks.UNIFORM, threat_norm="l2") == attacks.in_norm(
        attacks.RS_FGSM, "l2"
    )


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_an_l2_form_or_says_that_it_has_none(name):
    if name not in WITH_L2:
        with pytest.raises(UserError, match=rf"{name} cannot train in l2\. \w+ has no L2 form"):
            make_config(name, norm="l2", epsilon=0.5)
        return
    attack = make_config(name, norm="l2", epsilon=1.5).bound_method.attack
    assert attack is None or getattr(attack, "inner", attack).threat_norm == "l2"


@dataclasses.dataclass(frozen=True)
class GrowingInBoth(GrowingRadius):
    norms = ("linf", "l2")


def test_a_method_of_ones_own_must_say_that_it_has_one():
    assert (
        make_config(GrowingInBoth(), norm="l2", epsilon=1).bound_method.attack.threat_norm == "l2"
    )
    for method, given, cause in [
        (GrowingRadius(), {"norm": "l2", "epsilon": 1}, "GrowingRadius has no L2 form"),
        (GrowingInBoth(lambda *_: None), {"norm": "l2", "epsilon": 1}, "has no L2 form"),
        (GrowingInBoth(attacks.PGD(threat_norm="l2")), {}, "Pass `norm=l2`"),
        ("fgsm", {"norm": "l2"}, "Give `epsilon` with `norm`"),
        ("fgsm", {"norm": "l1", "epsilon": 1}, "Unknown norm"),
    ]:
        with pytest.raises(UserError, match=cause):
            make_config(method, **given)


def test_a_guarded_run_trains_is_monitored_and_is_evaluated_in_l2(tmp_path, tiny_npz, capsys):
    flags = [*tiny.flags(tiny_npz, tmp_path, "fgsm"), "--norm=l2", "--epsilon=1.01", "--guard"]
    command(capsys, "train", *flags)
    run = Run.open(tmp_path, model=MODEL)
    last = run.metrics()[-1]
    assert 0.7 < last["perturbation_length"] <= 1.01
    assert 0.5 < run.metrics()[0]["grip"] < 1.5 and last["pgd_accuracy"] <= last["fgsm_accuracy"]
    result = co_jax.evaluate(run, attacks=["fgsm"], progress=False)
    assert (result.norm, result.epsilon) == ("l2", 1.01) and "in L2" in str(result)
    with pytest.raises(UserError, match="Give `epsilon` with `norm`"):
        co_jax.evaluate(run, norm="linf")


def test_the_geometry_follows_the_l2_step():
    batch = Batch(jnp.array(CENTRE), jnp.zeros(1, int), jnp.zeros(1, int))
    attack = attacks.in_norm(attacks.FGSM, "l2")
    found = jax.jit(lambda: measure(jax.random.key(0), model_l, batch, 0.22, attack, norm="l2"))()
    assert (found["fgsm_ray_0.4"], found["fgsm_ray_0.5"]) == (1, 0)  # in L∞ it is past at 0.4
    assert found["attack_sign_cosine"] == pytest.approx(1)


@pytest.fixture
def copy(unbroken, tmp_path):
    return Run.open(
        shutil.copytree(unbroken.path, tmp_path / "run"), model=MODEL, data=tiny.dataset()
    )


def test_a_saved_evaluation_gives_its_images_later_and_the_report_shows_some(copy, monkeypatch):
    monkeypatch.setattr("co_jax.runs.evaluations.PREVIEW", 6)
    options = {"epsilon": 0.2, "attacks": ["pgd_5"], "progress": False}
    first = co_jax.evaluate(copy, **options)
    with pytest.raises(UserError, match="keep_images"):
        first.adversarial  # noqa: B018
    indices = co_jax.evaluate(copy, keep_images=True, **options).adversarial.indices
    assert len(indices) == first.counts["clean"] - first.counts["pgd_5"] and indices.max() >= 6
    assert not first.robust[indices].any() and len(load_evaluations(copy.path)) == 1
    with monkeypatch.context() as patch:
        patch.setattr(passes, "probe", None)  # all is saved by now
        assert (
            co_jax.evaluate(copy, keep_images=True, **options).adversarial.indices == indices
        ).all()
    assert "Adversarial images" in write_report([copy], resolution=11).read_text()
    shown = np.loadtxt(
        copy.path / "figures/adversarial.csv", str, delimiter=",", skiprows=1, ndmin=2
    )
    assert (
        list(map(int, shown[:, 0])) == indices[:6].tolist() and (shown[:, 1] != shown[:, 2]).all()
    )


def test_a_run_takes_test_images_alone_and_a_transfer_from_another(copy, tmp_path, capsys):
    np.savez(tmp_path / "test.npz", **{k: v for k, v in tiny.arrays().items() if "test" in k})
    flags = [f"--workdir={copy.path}", f"--model={MODEL}", f"--data={tmp_path / 'test.npz'}"]
    flags += ["--checkpoint=final", "--attacks=pgd_50", "--epsilon=0.2", "--json"]
    line = json.loads(command(capsys, "evaluate", *flags, f"--transfer_from={copy.path}:final")[0])
    assert abs(line["accuracy"]["transfer"] - line["accuracy"]["pgd_50"]) <= 1 / 12 + 1e-9
    assert line["accuracy"]["transfer"] < line["accuracy"]["clean"]
    assert "may not be the run's own" in str(line["notes"]) and not load_evaluations(copy.path)


def test_a_sweep_runs_just_the_attacks_that_it_is_given(tmp_path):
    search = tmp_path / "search.py"
    search.write_text((tiny.ROOT / "examples/my_search.py").read_text())
    options = {"methods": ["rs_fgsm"], "epsilons": [0.05], "model": MODEL, "data": tiny.dataset()}
    options |= {"recipe": "piecewise", "epochs": 4, "overrides": [*tiny.SETTINGS, "validation=8"]}
    options |= {"attacks": ["pgd_5", f"{search}:search"], "workdir": tmp_path, "progress": False}
    row = co_jax.sweep(**options).rows()[0]
    assert "pgd_50_10" not in row and row["worst_case"] <= row["pgd_5"] <= row["clean"]
    assert row[f"{search}:search"] >= row["worst_case"]
    before = len(list(tmp_path.glob("runs/*/evaluations/*.json")))
    search.write_text(search.read_text().replace("= 20", "= 2"))
    co_jax.sweep(**options)
    assert len(list(tmp_path.glob("runs/*/evaluations/*.json"))) == 2 * before
