"""The wiring and normalisation that a state dict leaves open, on networks trained in PyTorch."""

import functools
import json

import numpy as np
import pytest

from co_jax.data import load_dataset
from co_jax.data.dataset import from_arrays
from co_jax.errors import UserError
from co_jax.interop import detection, load_weights
from experiments import cli, evaluate
from tests.test_interop import assert_same_logits, network

SHAPE = (16, 16, 3)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    """Ten blocky patterns under noise, darker than any usual normalisation expects."""
    random = np.random.default_rng(0)
    patterns = random.uniform(0.2, 0.4, (10, 4, 4, 3)).repeat(4, axis=1).repeat(4, axis=2)
    labels = np.arange(600) % 10
    images = np.clip(patterns[labels] + random.normal(0, 0.05, (600, *SHAPE)), 0, 1)
    path = tmp_path_factory.mktemp("data") / "patterns.npz"
    np.savez(
        path, x_train=images[:400], y_train=labels[:400], x_test=images[400:], y_test=labels[400:]
    )
    return path


@pytest.fixture(scope="module")
def data(data_path):
    return load_dataset(str(data_path))


@pytest.fixture(scope="module")
def trained(torch, data, tmp_path_factory):
    """A file, and the function of raw pixels that it was saved from."""
    from tests import torch_reference

    pixels = data.train_images / np.float32(255)
    own = (np.round(each(axis=(0, 1, 2), dtype=float), 4) for each in (pixels.mean, pixels.std))
    normalisations = {"raw": ([0], [1]), "standardised": tuple(own), "signed": ([0.5], [0.5])}
    images = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous()
    labels = torch.tensor(data.train_labels).long()

    @functools.cache
    def train(name, settings, inputs, steps=60):
        torch.manual_seed(0)
        model = getattr(torch_reference, name)(*settings)
        mean, deviation = (torch.tensor(x).float().view(-1, 1, 1) for x in normalisations[inputs])
        optimizer = torch.optim.Adam(model.parameters(), 0.005)

        def function(x):
            return model((x - mean) / deviation)

        for step in range(steps):
            rows = torch.randperm(len(labels))[:32]
            optimizer.param_groups[0]["lr"] = 0.005 * (1 - step / steps)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(function(images[rows]), labels[rows]).backward()
            optimizer.step()
        path = tmp_path_factory.mktemp("weights") / "model.pt"
        torch.save(model.eval().state_dict(), path)
        return path, function

    return train


RAW, ACTIVATED = (4, False, "raw"), (4, True, "activated")


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        ("preact_resnet18", RAW, "standardised"),
        ("preact_resnet18", RAW, "raw"),
        ("preact_resnet18", ACTIVATED, "raw"),
        ("wide_resnet", (10, 1, "raw"), "signed"),
        ("resnet18", (4,), "standardised"),
    ],
)
def test_batch_norm_statistics_decide(torch, trained, data, name, settings, inputs):
    path, theirs = trained(name, settings, inputs)
    notes = []
    ours = load_weights(path, network(name), SHAPE, data=data, on_note=notes.append)
    assert_same_logits(torch, ours, theirs, SHAPE)
    assert len(notes) == (1 if name == "resnet18" else 2)
    assert all("batch-norm statistics" in note for note in notes)


@pytest.mark.parametrize("settings", [RAW, ACTIVATED])
def test_without_images_the_wiring_is_decided_and_the_rest_is_said(torch, trained, settings):
    path, theirs = trained("preact_resnet18", settings, "raw")
    with pytest.warns(UserWarning) as caught:
        assert_same_logits(torch, load_weights(path, network(), SHAPE), theirs, SHAPE)
    normalisation, wiring = (str(each.message) for each in caught)
    assert "raw pixels were assumed" in normalisation
    assert f"read with {settings[-1]} shortcuts: the misfit of its batch-norm" in wiring


def test_accuracy_decides_where_statistics_cannot(torch, trained, data, monkeypatch):
    monkeypatch.setattr(detection, "WORST_FIT", 0)
    path, theirs = trained("preact_resnet18", RAW, "standardised")
    notes = []
    ours = load_weights(path, network(), SHAPE, data=data, on_note=notes.append)
    assert_same_logits(torch, ours, theirs, SHAPE)
    assert ["clean accuracy on 512 images" in note for note in notes] == [True, True]


@pytest.mark.parametrize("inputs", ["raw", "standardised"])
def test_accuracy_decides_without_batch_norm(torch, trained, data, inputs):
    path, theirs = trained("mnist_cnn", (3, 16), inputs, steps=300)
    with pytest.warns(UserWarning, match="clean accuracy on 600 images"):
        ours = load_weights(path, network("mnist_cnn"), SHAPE, data=data)
    assert_same_logits(torch, ours, theirs, SHAPE)


def test_it_asks_where_only_the_confidence_speaks_against_raw_pixels(torch, tmp_path):
    """A linear model of the contrast between two pixels is right under every normalisation."""
    from tests import torch_reference

    labels = np.arange(100) % 2
    images = np.full((100, 4, 4, 1), 100, np.uint8)
    images[np.arange(100), 0, labels] = 200
    state = {k: 0 * x for k, x in torch_reference.mnist_cnn(1, 4).state_dict().items()}
    for label in (0, 1):
        state["conv1.weight"][label, 0, 1, [1 + label, 2 - label]] = torch.tensor([1.0, -1.0])
        state["conv2.weight"][label, label, 1, 1] = state["fc1.weight"][label, label] = 1
        state["fc2.weight"][label, label] = 5
    torch.save(state, tmp_path / "model.pt")
    data = from_arrays((images, labels), (images, labels))
    with pytest.raises(UserError, match=r"normalisation open.* 100.0% .* and 100.0%"):
        load_weights(tmp_path / "model.pt", network("mnist_cnn"), (4, 4, 1), data=data)


@pytest.mark.filterwarnings("error")
def test_what_is_stated_is_not_overruled(trained, data):
    path, _ = trained("preact_resnet18", RAW, "standardised")
    ours = load_weights(path, network(), SHAPE, data=data, stated=["shortcut", "normalisation"])
    assert ours.network == network(width=4, final_norm=False)
    with pytest.raises(UserError, match="Unknown setting 'wiring'"):
        load_weights(path, network(), SHAPE, stated=["wiring"])


@pytest.fixture
def command(data_path, capsys):
    def call(path, *more):
        arguments = [f"--weights={path}", "--model=preact_resnet18", f"--data={data_path}"]
        arguments += ["--epsilon=1/255", "--attacks=fgsm", "--json", *more]
        return cli.run(evaluate.main, evaluate.FLAGS, None, arguments), *capsys.readouterr()

    return call


def test_the_command_gives_pytorchs_accuracy_and_its_evidence(torch, trained, data, command):
    path, theirs = trained("preact_resnet18", RAW, "standardised")
    answers = theirs(torch.tensor(data.test_images / np.float32(255)).permute(0, 3, 1, 2)).argmax(1)
    result = json.loads(command(path)[1])
    assert result["accuracy"]["clean"] == np.mean(answers.numpy() == data.test_labels) > 0.9
    assert "training images' standardisation: the misfit of its batch-norm" in result["notes"][1]
    assert "raw shortcuts: the misfit of its batch-norm" in result["notes"][2]


def test_it_asks_when_nothing_decides(trained, data, command):
    path, _ = trained("preact_resnet18", RAW, "raw", steps=0)
    with pytest.raises(UserError, match=r"normalisation open.*stated=\['normalisation'\]"):
        load_weights(path, network(), SHAPE, data=data)
    with pytest.warns(UserWarning, match="activated shortcuts were assumed"):
        load_weights(path, network(), SHAPE, stated=["normalisation"])

    raw_pixels = ["--mean=0", "--deviation=1"]
    for given, flag in (([], "--standardize"), (raw_pixels, "--set=model.shortcut=raw")):
        status, out, error = command(path, *given)
        assert (status, out, error.count("\n"), flag in error) == (1, "", 1, True)
    assert command(path, *raw_pixels, "--set=model.shortcut=activated")[0] == 0


def test_the_published_mnist_network_takes_raw_pixels(mnist_path, mnist_weights_path):
    """Although it is more accurate on standardised ones."""
    data = load_dataset(str(mnist_path))
    with pytest.warns(UserWarning, match="96.3% .* with raw pixels and 96.8%"):
        ours = load_weights(mnist_weights_path, network("mnist_cnn"), (28, 28, 1), data=data)
    assert ours.network == network("mnist_cnn")
