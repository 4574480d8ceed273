"""Each test plants a cause in a small model that is robust by construction."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
from flax import nnx

import co_jax
from co_jax.attacks import FGSM
from co_jax.diagnosis.charts import diagnosis_charts
from co_jax.diagnosis.layers import find_layers
from co_jax.diagnosis.probes import Probe
from co_jax.diagnosis.questions import Comparison, is_clearly_above
from co_jax.diagnosis.record import Diagnosis, load_diagnosis
from co_jax.errors import UserError
from co_jax.models.nnx_model import NNXModel
from co_jax.network import Network
from co_jax.types import Batch
from tests import tiny
from tests.runs import MODEL

BASIS = scipy.fft.idctn(np.eye(64).reshape(8, 8, 8, 8), axes=(2, 3), norm="ortho").reshape(8, 8, 64)
TEMPLATES = BASIS[[0, 1, 1, 2], [1, 0, 1, 0]]  # a low frequency for each class
LABELS = np.arange(200) % 4
NOISE = np.random.default_rng(0).normal(0, 0.03, (200, 64)) @ TEMPLATES.T @ TEMPLATES
IMAGES = np.float32(0.5 + 0.6 * TEMPLATES[LABELS] + NOISE).reshape(-1, 8, 8, 1)


class Net(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = images.reshape(len(images), -1) - 0.5
        for name, width in {"stem": 8, "middle": 8, "head": 4}.items():
            x = nn.Dense(width, use_bias=False, name=name)(x)
        return x


def healthy():
    """Channels 0 to 3 match the templates, and 4 to 7 are all but idle."""
    stem = np.concatenate([TEMPLATES, 0.01 * BASIS[3, :4]]).T
    return {"stem": stem, "middle": np.eye(8), "head": np.tile(np.eye(4), (2, 1))}


def classifier(kernels):
    params = {name: {"kernel": jnp.float32(kernel)} for name, kernel in kernels.items()}
    return Network(Net()).classifier({"params": params})


def compared(after, attack=FGSM):
    probe = Probe(Batch(IMAGES, LABELS, np.arange(200)), 0.02, "linf", attack, 100)
    comparison = Comparison(probe, [classifier(healthy()), classifier(after)], "abcd")
    overview, findings = comparison.ask()
    return Diagnosis(1, 2, overview, findings, comparison.tables, [])


def subjects(diagnosis):
    return {finding["kind"]: finding["subject"] for finding in diagnosis.findings}


def test_a_high_gain_filter_at_a_known_frequency():
    after = healthy()
    after["stem"][:, 6] = 20 * BASIS[7, 6]
    diagnosis = compared(after)
    found = subjects(diagnosis)
    assert found["amplifying_layer"] == found["restored_layer"] == "stem"
    assert found["dominant_channel"] == found["removed_channels"] == ["stem", 6]
    assert found["frequency"] == [7, 6] and {"low_pass", "high_frequencies"} <= found.keys()
    assert not {"class", "label", "abnormal_examples"} & found.keys()
    assert len([*diagnosis_charts(diagnosis, [])]) == 5


def test_a_high_gain_in_a_later_layer():
    after = healthy()
    after["middle"][5, 5] = 2000
    found = subjects(compared(after))
    assert found["amplifying_layer"] == found["restored_layer"] == "middle"
    assert found["removed_channels"] == ["middle", 5]


def test_one_broken_class():
    after = healthy()
    after["head"][2, 2] = 0.05
    diagnosis = compared(after)
    assert [each["subject"] for each in diagnosis.findings if each["kind"] == "class"] == ["c"]
    assert subjects(diagnosis)["restored_layer"] == "head"


def test_a_perturbation_that_gives_the_label_away():
    def telling(key, model, batch, epsilon):
        delta = 0.1 * jnp.asarray(BASIS[3, :4])[batch.labels].reshape(batch.images.shape)
        return FGSM(key, model, batch, epsilon)._replace(delta=delta)

    after = healthy()
    after["stem"][:, 4:] *= 2000
    assert subjects(compared(after, telling))["label"] == "an image of another class"


def test_two_healthy_checkpoints_have_no_cause():
    draw = np.random.default_rng(1).normal
    diagnosis = compared({name: 3 * w + draw(0, 0.03, w.shape) for name, w in healthy().items()})
    assert not diagnosis.findings and "no cause" in diagnosis.overview


def test_more_comparisons_need_more_evidence():
    gained, none = np.arange(100) < 12, np.zeros(100, bool)  # McNemar's z is √12
    assert is_clearly_above(gained, none) and not is_clearly_above(gained, none, comparisons=10)


def test_an_nnx_models_layers_come_in_order_with_their_norms():
    class Blocks(nnx.Module):
        def __init__(self, rngs):
            self.stem, self.norm = nnx.Conv(1, 3, (3, 3), rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
            self.heads = nnx.List([nnx.Linear(3, 4, rngs=rngs)])

        def __call__(self, images):
            return self.heads[0](self.norm(self.stem(images)).mean((1, 2)))

    network = Network(NNXModel.of(Blocks(nnx.Rngs(0))))
    layers = find_layers(network.classifier(network.init(jax.random.key(0), (8, 8, 1))), IMAGES)
    found = [(layer.output, len(layer.paths), bool(layer.kernel)) for layer in layers]
    assert found == [("stem", 6, True), ("heads/0", 2, True)]


def test_a_run_gets_its_file_its_section_and_heatmaps(unbroken, tmp_path):
    def own(key, model, batch, epsilon):
        return {"bias": model.variables["params"]["Dense_1"]["bias"], "group": {"b": 1, "a": 2.0}}

    path = shutil.copytree(unbroken.path, tmp_path / "run")
    run = co_jax.Run.open(path, model=MODEL, data=tiny.dataset())
    with pytest.raises(UserError, match="no collapse"):
        co_jax.diagnose(run)
    with pytest.raises(UserError, match="the same checkpoint"):
        co_jax.diagnose(run, 4, "final")
    found = co_jax.diagnose(run, run.kept_epochs()[0], measurements=[own])
    assert found == load_diagnosis(path) and "on 8 held-out images" in found.overview
    last = json.loads((path / "diagnosis.json").read_text())["measurements"][-1]
    assert [*last][2:] == ["bias[0]", "bias[1]", "bias[2]", "group[b]", "group[a]"]
    assert last["bias[1]"] == run.classifier("final").variables["params"]["Dense_1"]["bias"][1]
    page = (path / "report.html").read_text()
    assert found.overview in page and 'id="own_diagnosed"' in page
