import csv
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from co_jax.errors import UserError
from co_jax.geometry import loss_surface
from co_jax.geometry.surfaces import SURFACE_STEPS
from co_jax.metrics import own_names
from co_jax.options.user_code import find_measurement
from co_jax.runs.replays import load_replays
from co_jax.runs.run import Run
from co_jax.types import Batch, as_pytree
from tests import tiny
from tests.commands import command
from tests.linear_models import CENTRE, model_l
from tests.runs import MODEL, results, trained

EXAMPLES = f"{tiny.ROOT}/examples/measurements.py"
BOTH = [f"--measurement={EXAMPLES}:{name}" for name in ("curvature", "activation_norms")]


def test_they_reach_every_output_and_leave_the_weights_alone(capsys, tmp_path, tiny_npz, unbroken):
    command(capsys, "train", *tiny.flags(tiny_npz, tmp_path), *BOTH)
    run = Run.open(tmp_path, model=MODEL)
    names = own_names(run.metrics())
    assert set(names) == {
        "curvature",
        *(f"norm/{n}" for n in ("Dense_0", "BatchNorm_0", "ReLU_0", "Dense_1")),
    }
    assert [{k: v for k, v in r.items() if k not in names} for r in results(run)] == results(
        unbroken
    )
    values = [row["curvature"] for row in run.metrics()]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("curvature")
    assert [event.value for event in events] == pytest.approx(values)
    command(capsys, "report", f"--workdir={tmp_path}", f"--model={MODEL}", "--resolution=4")
    table = csv.DictReader((tmp_path / "figures" / "own.csv").open())
    assert [float(row["curvature"]) for row in table] == values
    assert all(
        title in (tmp_path / "report.html").read_text() for title in ("Your own", "loss surface")
    )

    later = shutil.copytree(unbroken.path, tmp_path / "later")
    flags = [f"--workdir={later}", f"--model={MODEL}", f"--data={tiny_npz}"]
    command(capsys, "zoom", *flags, "--every=epoch", "--frames=2", BOTH[0])
    assert [row["curvature"] for row in load_replays(later)[0].rows[1:]] == pytest.approx(values)
    command(capsys, "report", *flags)
    assert "curvature" in (later / "figures" / "own_replayed.csv").read_text()


def test_only_a_methods_own_scalars_count_as_the_users(tmp_path):
    config = tiny.config("dropout_schedule", "measure=true", "average_decay=0.5", epochs=1)
    assert own_names(trained(tmp_path, config).metrics()) == ["dropout_rate"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (1.0, "a dict of scalars"),
        ({"a": np.ones((2, 2))}, "not a scalar"),
        ({"a": "text"}, "not a scalar"),
        ({"pgd_accuracy": 1.0}, "is taken"),
        ({"train_loss": 1.0}, "is taken"),
    ],
)
def test_a_wrong_result_is_refused_before_training(tmp_path, value, message):
    with pytest.raises(UserError, match=message):
        trained(tmp_path / "run", measurements=[lambda key, classifier, batch, epsilon: value])
    assert not list(tmp_path.iterdir())


def entropy_of_l(lead):
    return np.logaddexp(0, -lead)


def test_curvature_on_a_linear_model():
    """The gradient is -σ(-lead) (3, 4), and FGSM takes the lead from 0.5 to -0.2."""
    batch = Batch(jnp.asarray([CENTRE]), jnp.zeros(1, int), jnp.zeros(1, int))
    found = find_measurement(f"{EXAMPLES}:curvature")(None, model_l, batch, 0.1)
    change = 5 * float(jax.nn.sigmoid(0.2) - jax.nn.sigmoid(-0.5))
    assert float(found["curvature"]) == pytest.approx(change / (0.1 * 2**0.5), rel=1e-4)


def test_the_loss_surface_keeps_its_slope_where_the_softmax_saturates():
    sure = as_pytree(lambda images: 1000 * model_l(images))
    surface = loss_surface(jax.random.key(0), sure, jnp.asarray(CENTRE), 0, 0.01)
    assert np.abs(surface.loss).max() < 1e-4  # nothing but the rounding of logits near 500
    np.testing.assert_allclose(surface.log_odds[8], 70 * SURFACE_STEPS - 500, rtol=1e-4)


def test_the_loss_surface_on_a_linear_model():
    surface = loss_surface(jax.random.key(0), as_pytree(model_l), jnp.asarray(CENTRE), 0, 0.1)
    leads = 0.5 - 0.7 * SURFACE_STEPS
    np.testing.assert_allclose(surface.loss[8], entropy_of_l(leads), rtol=1e-5)
    np.testing.assert_array_equal(surface.is_right[8], leads > 0)
    sideways = [entropy_of_l(0.5 + slope * SURFACE_STEPS) for slope in (0.7, -0.7, 0.1, -0.1)]
    assert any(np.allclose(surface.loss[:, 8], each, rtol=1e-5) for each in sideways)
