"""Checkpoints as training scripts and model zoos leave them, held to PyTorch's own logits."""

import collections
import datetime
import json
import random
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

from co_jax.errors import UserError
from co_jax.interop import load_weights
from experiments import cli, evaluate
from tests.test_interop import DEVIATION, MEAN, assert_same_logits, network, refusal

SHAPE = (8, 8, 3)
pytestmark = pytest.mark.filterwarnings("ignore:The file leaves")


@pytest.fixture
def reference(torch):
    from tests import torch_reference

    torch.manual_seed(0)
    return torch_reference


@pytest.fixture
def small(reference):
    model = reference.mnist_cnn(3, 8)
    model.fc2.weight.data *= 10
    return model


@pytest.fixture
def saved(torch, tmp_path):
    def save(content, name="a.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def buffers(torch, mean_key, deviation_key, unit=1):
    values = (unit * torch.tensor(each).view(1, 3, 1, 1) for each in (MEAN, DEVIATION))
    return dict(zip((mean_key, deviation_key), values, strict=True))


def standardised(torch, model):
    mean, deviation = buffers(torch, "mu", "sigma").values()
    return lambda images: model((images - mean) / deviation)


@pytest.mark.parametrize(
    ("name", "prefix", "wrapper"),
    [
        ("a.ckpt", "model.", "state_dict"),
        ("a.bin", "module.0.", None),
        ("a.model", "module.model.", "last"),
        ("a.tar", "1.module.", "best"),
    ],
)
def test_suffixes_prefixes_and_wrappers(torch, small, saved, name, prefix, wrapper):
    state = prefixed(prefix, small)
    path = saved({wrapper: state} if wrapper else state, name)
    assert_same_logits(torch, load_weights(path, network("mnist_cnn"), SHAPE), small, SHAPE)


@pytest.mark.parametrize(
    ("prefix", "mean_key", "deviation_key", "unit"),
    [
        ("", "mu", "sigma", 1),
        ("module.model.", "module.model.mu", "module.model.sigma", 1),
        ("1.", "0.mean", "0.std", 1),
        ("module.1.", "module.0.mu", "module.0.std", 1),
        ("model.", "normalize.mean", "normalize.std", 1),
        ("", "mean", "std", 255),
        ("2.", "1.mean", "1.std", 1),
        ("net.backbone.", "net.pixel_mean", "net.pixel_std", 255),
        ("module.model.", "module.normalizer.new_mean", "module.normalizer.new_std", 1),
    ],
)
def test_a_normalisation_inside_the_file(
    torch, small, saved, prefix, mean_key, deviation_key, unit
):
    path = saved(prefixed(prefix, small) | buffers(torch, mean_key, deviation_key, unit))
    notes = []
    ours = load_weights(path, network("mnist_cnn"), SHAPE, on_note=notes.append)
    assert_same_logits(torch, ours, standardised(torch, small), SHAPE)
    assert notes == []
    with pytest.raises(UserError, match="contradict"):
        load_weights(path, network("mnist_cnn"), SHAPE, stated=["normalisation"])


def test_a_later_layers_mean_is_not_the_inputs(torch, small, saved):
    path = saved(prefixed("0.", small) | buffers(torch, "1.mean", "1.std"))
    assert "does not use" in refusal(path, network("mnist_cnn"), SHAPE)


def test_the_format_before_pytorch_1_6_is_named_and_its_cure_works(torch, small, saved, tmp_path):
    path = saved(small.state_dict(), _use_new_zipfile_serialization=False)
    message = refusal(path, network("mnist_cnn"), SHAPE)
    assert "before PyTorch 1.6" in message
    assert "torch.save(torch.load(path, 'cpu', weights_only=False), new_path)" in message
    torch.save(torch.load(path, "cpu", weights_only=False), new_path := tmp_path / "new.pt")
    assert_same_logits(torch, load_weights(new_path, network("mnist_cnn"), SHAPE), small, SHAPE)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_what_lies_beside_the_weights_is_passed_over(torch, small, saved, is_wrapped):
    beside = {
        "losses": np.arange(6.0).reshape(2, 3),
        "nothing": np.empty(0),
        "numpy": (np.random.get_state(), np.random.RandomState(0), np.random.default_rng(0)),
        "python": (random.getstate(), random.Random(0)),
        "torch": torch.get_rng_state(),
        "version": torch.__version__,
        "folders": [Path("runs"), PureWindowsPath("C:/runs")],
        "date": datetime.datetime(2020, 1, 1),
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1.0, 2.0], maxlen=5),
        "best": {"epoch": 3, "accuracy": torch.tensor(0.5)},
    }
    content = {"model": small.state_dict()} if is_wrapped else dict(small.state_dict())
    path = saved(content | beside)
    assert_same_logits(torch, load_weights(path, network("mnist_cnn"), SHAPE), small, SHAPE)


def test_a_choice_between_sets_of_weights_is_never_silent(torch, reference, small, saved):
    other, model = reference.mnist_cnn(3, 8), network("mnist_cnn")
    other.fc2.weight.data *= 10
    path = saved({"last": small.state_dict(), "best": other.state_dict()})
    assert "both best and last. Choose one with checkpoint=" in refusal(path, model, SHAPE)
    for name, theirs in (("last", small), ("best", other)):
        with pytest.warns(UserWarning, match=f"under '{name}'"):
            ours = load_weights(path, model, SHAPE, checkpoint=name)
        assert_same_logits(torch, ours, theirs, SHAPE)
    with pytest.raises(UserError, match="Choose from: best, last"):
        load_weights(path, model, SHAPE, checkpoint="final")

    path = saved({"model": small.state_dict(), "ema": other.state_dict()})
    with pytest.warns(UserWarning, match="not those under 'ema'"):
        assert_same_logits(torch, load_weights(path, model, SHAPE), small, SHAPE)
    with pytest.warns(UserWarning, match="under 'ema' were read"):
        assert_same_logits(torch, load_weights(path, model, SHAPE, checkpoint="ema"), other, SHAPE)
    with pytest.raises(UserError, match="no weights under 'best'"):
        load_weights(path, model, SHAPE, checkpoint="best")


def endless(state):
    content = {"weights": state, "log": []}
    content["log"] += [content["log"]] * 50
    return content


@pytest.mark.parametrize(
    "around",
    [
        lambda state: {"checkpoint": {"state": {"classifier": state}}, "epoch": 3},
        lambda state: (state, {"state": {0: {"momentum_buffer": state["conv1.weight"]}}}, 3),
        lambda state: {"nets": [{"weights": state}]},
        lambda state: {"best": state, "last": dict(state)},
        lambda state: {"teacher": state, "student": {f"net.{k}": x for k, x in state.items()}},
        lambda state: dict(state) | {f"module.{key}": x for key, x in state.items()},
        lambda state: {key.replace(".", "._orig_mod."): x for key, x in state.items()},
        endless,
    ],
)
def test_weights_that_are_nested_or_there_twice_need_no_choice(torch, small, saved, around):
    notes, path = [], saved(around(small.state_dict()))
    ours = load_weights(path, network("mnist_cnn"), SHAPE, on_note=notes.append)
    assert_same_logits(torch, ours, small, SHAPE)
    assert not [note for note in notes if "read" in note]


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
def test_networks_and_other_tensors_in_one_state_dict(torch, reference, small, saved, name):
    from safetensors.torch import save_file

    def file(*parts):
        path = saved({}, name)
        state = {key: x.clone() for part in parts for key, x in part.items()}
        save_file(state, path) if "safe" in name else torch.save({"state_dict": state}, path)
        return path

    def loaded(path, **options):
        notes = []
        ours = load_weights(path, network("mnist_cnn"), SHAPE, on_note=notes.append, **options)
        return ours, " ".join(notes)

    other = reference.mnist_cnn(3, 8)
    other.fc2.weight.data *= 10
    beside = {"criterion.weight": torch.ones(10), "averaged.n_averaged": torch.tensor(7)}
    path = file(prefixed("averaged.module.", other), prefixed("model.", small), beside)
    ours, notes = loaded(path)
    assert_same_logits(torch, ours, small, SHAPE)
    assert "averaged'." in notes and "not read: 'criterion.weight'." in notes
    assert_same_logits(torch, loaded(path, checkpoint="averaged")[0], other, SHAPE)

    # Each has its own normalisation, or none.
    teacher = prefixed("teacher.1.", other) | buffers(torch, "teacher.0.mean", "teacher.0.std")
    path = file(teacher, prefixed("student.", small))
    assert "Choose one with checkpoint=" in refusal(path, network("mnist_cnn"), SHAPE)
    assert_same_logits(torch, loaded(path, checkpoint="student")[0], small, SHAPE)
    theirs = standardised(torch, other)
    assert_same_logits(torch, loaded(path, checkpoint="teacher")[0], theirs, SHAPE)

    copies = prefixed("model.", small), prefixed("attacker.model.", small)
    normalisers = [buffers(torch, f"{n}.new_mean", f"{n}.new_std") for n in ("norm", "attacker.n")]
    ours, _ = loaded(file(*copies, *normalisers))
    assert_same_logits(torch, ours, standardised(torch, small), SHAPE)

    twice = buffers(torch, "mean", "std"), buffers(torch, "model.std", "model.mean")
    assert "normalises by both" in refusal(file(copies[0], *twice), network("mnist_cnn"), SHAPE)


def test_the_command_takes_a_checkpoint_and_test_images_alone(
    torch, reference, small, saved, tmp_path, capsys
):
    pixels = np.random.default_rng(0).integers(0, 256, (12, *SHAPE), np.uint8)
    small.fc2.bias.data[9] = -100  # so the labels lack the last class
    labels = small(torch.tensor(pixels / np.float32(255)).permute(0, 3, 1, 2)).argmax(1)
    np.savez(tmp_path / "test.npz", test_images=pixels, test_labels=labels.numpy())
    path = saved({"last": small.state_dict(), "best": reference.mnist_cnn(3, 8).state_dict()})

    def command(*more):
        arguments = [f"--weights={path}", "--model=mnist_cnn", f"--data={tmp_path / 'test.npz'}"]
        arguments += ["--epsilon=0.1", "--attacks=fgsm", "--json", *more]
        return cli.run(evaluate.main, evaluate.FLAGS, None, arguments), *capsys.readouterr()

    assert "--checkpoint=NAME" in command()[2]
    assert "needs training images" in command("--standardize")[2]
    status, out, _ = command("--checkpoint=last")
    assert (status, json.loads(out)["accuracy"]["clean"]) == (0, 1)


# RobustBench's layouts, with narrower layers. No size, wiring or normalisation is stated.
@pytest.mark.parametrize(
    ("name", "settings", "has_sub_block", "has_buffers"),
    [
        pytest.param("wide_resnet", (28, 2), False, False, id="Standard"),
        pytest.param("wide_resnet", (34, 2), True, False, id="Zhang2019Theoretically"),
        pytest.param("wide_resnet", (16, 3), False, True, id="Rice2020Overfitting"),
        pytest.param("preact_resnet18", (8, False, "raw"), False, True, id="Wong2020Fast"),
        pytest.param("preact_resnet18", (8, False, "raw"), False, False, id="Andriushchenko2020"),
        pytest.param("resnet18", (4,), False, False, id="Addepalli2022Efficient_RN18"),
    ],
)
def test_robustbench_layouts(torch, reference, saved, name, settings, has_sub_block, has_buffers):
    model = getattr(reference, name)(*settings)
    theirs = standardised(torch, model) if has_buffers else model
    with torch.no_grad():
        for _ in range(40):
            theirs(torch.rand(8, 3, 16, 16))
    state = prefixed("module.", model.eval())
    state |= prefixed("module.sub_block1.", model.block1) if has_sub_block else {}
    state |= buffers(torch, "module.mu", "module.sigma") if has_buffers else {}
    ours = load_weights(saved({"state_dict": state}), network(name), (16, 16, 3))
    assert_same_logits(torch, ours, theirs, (16, 16, 3))


def test_another_architecture_is_named_as_the_cause(torch, reference, saved):
    state = reference.resnet18(4).state_dict()
    assert "those of resnet18" in refusal(saved(state), network("preact_resnet18"))
    bottleneck = state | {"layer1.0.conv3.weight": torch.zeros(16, 4, 1, 1)}
    deepmind = {"init_conv.weight": torch.zeros(16, 3, 3, 3), "logits.bias": torch.zeros(10)}
    for content, name in ((bottleneck, "resnet18"), (deepmind, "wide_resnet")):
        assert "architecture is none of those" in refusal(saved(content), network(name))
