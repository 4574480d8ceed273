"""Models to and from PyTorch, held to PyTorch's own logits."""

import argparse
import json
import runpy
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from co_jax.data import load_dataset
from co_jax.errors import UserError
from co_jax.interop import export, load_weights
from co_jax.models import MODELS
from co_jax.network import Network
from co_jax.runs.formats import with_added_fields, without_added_fields
from co_jax.runs.run import Run
from co_jax.settings import to_plain
from experiments import cli, train
from experiments import export as export_command

MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
SHAPE = (12, 16, 3)
pytestmark = pytest.mark.filterwarnings("ignore:The file leaves")


def network(name="preact_resnet18", mean=(0.0,), deviation=(1.0,), **fields):
    return Network(MODELS[name], mean, deviation).with_fields(**fields)


def random_variables(model, shape=SHAPE):
    """No statistic, scale or bias is left at a value that would hide a mix-up."""
    random = np.random.default_rng(0)

    def draw(leaf, size):
        if leaf == "kernel":
            return random.standard_normal(size, np.float32) / np.sqrt(np.prod(size[:-1]))
        return random.uniform(*((0.5, 1.5) if leaf in ("scale", "var") else (-0.3, 0.3)), size)

    shapes = flatten_dict(jax.eval_shape(lambda: model.init(jax.random.key(0), shape)))
    return unflatten_dict({path: np.float32(draw(path[-1], x.shape)) for path, x in shapes.items()})


def assert_same_logits(torch, ours, theirs, shape=SHAPE):
    images = np.random.default_rng(1).random((3, *shape), np.float32)
    with torch.no_grad():
        expected = theirs(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()
    assert np.abs(expected[0] - expected[1]).max() > 1e-3  # the input matters
    logits = jax.jit(lambda classifier, x: classifier(x))(ours, images)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


def load_exported(folder):
    return runpy.run_path(str(folder / "model.py"))["load"]()


def refusal(path, model, shape=SHAPE):
    with pytest.raises(UserError) as caught:
        load_weights(path, model, shape)
    assert "\n" not in str(caught.value)
    return str(caught.value)


EXPORTS = [
    ("preact_resnet18", (32, 32, 3), {}),
    ("preact_resnet18", SHAPE, {"width": 4, "final_norm": False, "num_classes": 3}),
    ("preact_resnet18", SHAPE, {"width": 4, "shortcut": "raw"}),
    ("wide_resnet", SHAPE, {"depth": 10, "width": 2, "shortcut": "raw"}),
    ("resnet18", SHAPE, {"width": 4}),
    ("wide_resnet", SHAPE, {"depth": 16, "width": 1}),
    ("wide_resnet", SHAPE, {"depth": 10, "width": 2}),
    ("mnist_cnn", (14, 19, 3), {"num_classes": 7}),
    ("resnet50", SHAPE, {"width": 2, "stem": "small"}),
    ("small_resnet", (8, 16, 3), {"width": 4}),
    ("vit", SHAPE, {"width": 8, "depth": 1, "heads": 2, "patch_size": 4}),
]


def test_every_built_in_model_is_covered():
    assert {name for name, _, _ in EXPORTS} == set(MODELS)


@pytest.mark.parametrize(("name", "shape", "fields"), EXPORTS)
def test_export_agrees_with_pytorch_and_reads_back(torch, tmp_path, name, shape, fields):
    model = network(name, MEAN, DEVIATION, **fields)
    variables = random_variables(model, shape)
    export(model, variables, shape, tmp_path / "out")
    moved = (tmp_path / "out").rename(tmp_path / "a [moved] folder")
    theirs = load_exported(moved)
    assert not any(module.training for module in theirs.modules())
    assert_same_logits(torch, model.classifier(variables), theirs, shape)

    torch.save(theirs.state_dict(), moved / "again.pt")
    plain = network(name, num_classes=model.module.num_classes)
    for file, stated in (("model.safetensors", plain), ("again.pt", network(name, **fields))):
        back = load_weights(moved / file, stated, shape)
        assert back.network == model
        jax.tree.map(np.testing.assert_array_equal, back.variables, variables)


def test_the_exported_module_needs_nothing_of_ours(torch, tmp_path, monkeypatch):
    model = network("mnist_cnn")
    variables = random_variables(model)
    export(model, variables, SHAPE, tmp_path)
    with monkeypatch.context() as patch:
        for name in list(sys.modules):
            if name.partition(".")[0] in ("co_jax", "jax", "flax"):
                patch.setitem(sys.modules, name, None)
        theirs = load_exported(tmp_path)
    assert_same_logits(torch, model.classifier(variables), theirs)


@pytest.fixture
def exported(tmp_path):
    model = network("mnist_cnn", MEAN, DEVIATION)
    return export(model, random_variables(model), SHAPE, tmp_path)[1]


def test_a_stated_normalisation_must_agree_with_the_files(exported):
    assert load_weights(exported, network("mnist_cnn", MEAN, DEVIATION), SHAPE).network.mean == MEAN
    for stated in (((0.5,), DEVIATION), (MEAN, (0.2023, 0.1994, 0.2010)), (MEAN[:2], DEVIATION)):
        message = refusal(exported, network("mnist_cnn", *stated))
        assert "contradict" in message
        assert str(DEVIATION) in message


@pytest.mark.parametrize("name", ["model.py", "model.safetensors"])
def test_export_overwrites_nothing(tmp_path, name):
    model = network("mnist_cnn")
    variables = random_variables(model)
    (tmp_path / name).write_text("mine")
    for folder in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match=name):
            export(model, variables, SHAPE, folder)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]

    (tmp_path / name).rename(tmp_path / "notes")
    assert export(model, variables, SHAPE, tmp_path) == export(model, variables, SHAPE, tmp_path)
    with pytest.raises(UserError, match="differs"):
        export(model, jax.tree.map(np.negative, variables), SHAPE, tmp_path)


def test_weights_for_a_users_own_model_are_refused(tmp_path, exported):
    class Derived(type(MODELS["mnist_cnn"])):
        pass

    for module in (nn.Dense(2), Derived()):
        assert "your own model" in refusal(exported, Network(module))


def reference(torch, **options):
    """An independent PreActResNet-18, whose running statistics have moved."""
    from tests import torch_reference

    torch.manual_seed(0)
    model = torch_reference.preact_resnet18(width=4, **options)
    for _ in range(20):
        model(torch.rand(4, 3, 16, 16))
    return model.eval()


@pytest.mark.parametrize(
    ("file", "precision", "prefix", "wrapper", "final_norm"),
    [
        ("a.pt", "float32", "", None, True),
        ("a.pth", "float16", "module.", "state_dict", False),
        ("a.pth.tar", "bfloat16", "_orig_mod.module.", "model", True),
        ("a.safetensors", "float16", "module.", None, True),
        ("a.safetensors", "bfloat16", "", None, False),
    ],
)
def test_checkpoints_as_pytorch_users_save_them(
    torch, tmp_path, file, precision, prefix, wrapper, final_norm
):
    from safetensors.torch import save_file

    theirs = reference(torch, final_norm=final_norm).to(getattr(torch, precision))
    state = {prefix + key: value for key, value in theirs.state_dict().items()}
    extras = {"epoch": 3, "score": np.float64(0.5), "flags": argparse.Namespace(rate=0.1)}
    save = save_file if file.endswith("safetensors") else torch.save
    save({wrapper: state, **extras} if wrapper else state, tmp_path / file)
    ours = load_weights(tmp_path / file, network(mean=(0.5,), deviation=(0.25,), width=4), SHAPE)
    assert ours.network.module.final_norm == final_norm
    assert_same_logits(torch, ours, lambda images: theirs.float()((images - 0.5) / 0.25))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_safetensors_need_no_torch(exported, monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "torch", None)
    tensors = {key: x.astype(dtype) for key, x in safetensors.numpy.load_file(exported).items()}
    safetensors.numpy.save_file(tensors, exported)
    ours = load_weights(exported, network("mnist_cnn", MEAN, DEVIATION), SHAPE)
    kernel = ours.variables["params"]["fc2"]["kernel"]
    np.testing.assert_array_equal(kernel, tensors["fc2.weight"].T.astype(np.float32), strict=True)
    assert "pip install torch" in refusal(
        exported.rename(exported.with_suffix(".pt")), ours.network
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fc2.weight": np.zeros((4, 100))}, ["'fc2.weight'", "(4, 100)", "(10, 100)"]),
        ({"conv1.weight": np.zeros((16, 1, 4, 4))}, ["(16, 1, 4, 4)", "(16, 3, 4, 4)"]),
        ({"mean": np.zeros(2)}, ["'mean'", "(2,)", "(3, 1, 1)"]),
        ({"fc1.bias": None}, ["lacks 'fc1.bias'"]),
        ({"head.weight": np.zeros(1)}, ["'head.weight'", "does not use"]),
        ({"std": None}, ["'mean'", "does not use"]),
        ({"std": np.zeros(3)}, ["positive"]),
        ({"module.fc2.bias": np.zeros(10)}, ["with and without"]),
        ({"fc2.bias": np.full(10, np.nan)}, ["'fc2.bias'", "NaN"]),
        ({"fc2.bias": np.zeros(10, np.int8)}, ["'fc2.bias'", "I8"]),
    ],
)
def test_a_mismatch_is_named(exported, changes, words):
    tensors = safetensors.numpy.load_file(exported) | changes
    safetensors.numpy.save_file({key: x for key, x in tensors.items() if x is not None}, exported)
    message = refusal(exported, network("mnist_cnn"))
    assert all(word in message for word in words)


def test_a_stated_width_or_model_is_not_overruled(tmp_path):
    model = network(width=4)
    _, path = export(model, random_variables(model), SHAPE, tmp_path)
    assert " in the file and " in refusal(path, network(width=8))
    assert "exported from 'preact_resnet18'" in refusal(path, network("resnet18"))


@pytest.mark.filterwarnings("error")
def test_an_export_that_names_no_wiring_has_activated_shortcuts(torch, tmp_path):
    model = network(width=4)
    variables = random_variables(model)
    _, path = export(model, variables, SHAPE, tmp_path)
    settings = {"model": "preact_resnet18", "image_shape": SHAPE, "width": 4, "final_norm": True}
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(tensors, path, {"co_jax": json.dumps(settings)})
    back = load_weights(path, network(), SHAPE)
    assert back.network == model
    assert_same_logits(torch, back, load_exported(tmp_path))
    assert "contradicts" in refusal(path, network(shortcut="raw"))


def test_the_default_wiring_renames_nothing_on_disk():
    for name, saved in (
        ("preact_resnet18", {"type": "PreActResNet18", "width": 64, "final_norm": True}),
        ("wide_resnet", {"type": "WideResNet", "depth": 28, "width": 10}),
    ):
        assert without_added_fields(to_plain(MODELS[name])) == saved
        assert with_added_fields(saved) == to_plain(MODELS[name])
        raw = to_plain(MODELS[name].clone(shortcut="raw"))
        assert without_added_fields(raw) == saved | {"shortcut": "raw"}


def test_wrong_files(exported):
    model = network("mnist_cnn")
    assert "no such file" in refusal(exported.with_name("absent.pt"), model)
    assert "must end in" in refusal(exported.with_name("model.py"), model)
    exported.write_bytes(exported.read_bytes()[:-10])
    assert "truncated" in refusal(exported, model)


def test_wrong_pytorch_files_and_pickled_code(torch, tmp_path):
    path, model = tmp_path / "a.pt", network("mnist_cnn")

    class Copier:
        def __reduce__(self):
            return shutil.copy, (str(path), str(tmp_path / "copy"))

    for content, cause in (
        ({"state_dict": {}, "note": Copier()}, "never run"),
        (torch.nn.Linear(2, 2), "model.state_dict()"),
        (torch.zeros(2), "holds a Tensor"),
        ({"weights": {}, "epoch": 1}, "holds no tensors"),
        ([torch.zeros(2)], "holds no tensors"),
    ):
        torch.save(content, path)
        assert cause in refusal(path, model)
    assert not (tmp_path / "copy").exists()
    path.write_bytes(path.read_bytes()[:-30])
    assert "truncated" in refusal(path, model)


def test_sequential_names_are_ordered_by_number(torch, tmp_path):
    from tests import torch_reference

    torch.manual_seed(0)
    layers = [torch.nn.Identity()] * 4 + list(torch_reference.mnist_cnn())  # 4, 6, 9 and 11
    theirs = torch.nn.Sequential(*layers)
    torch.save(theirs.state_dict(), tmp_path / "a.pt")
    ours = load_weights(tmp_path / "a.pt", network("mnist_cnn"), (28, 28, 1))
    assert_same_logits(torch, ours, theirs, (28, 28, 1))
    assert "'11.bias'" in refusal(
        tmp_path / "a.pt", network("mnist_cnn", num_classes=3), (28, 28, 1)
    )


def test_the_published_mnist_network_gives_pytorchs_logits(torch, mnist_path, mnist_weights_path):
    from safetensors.torch import load_file

    from tests import torch_reference

    theirs = torch.nn.Sequential(*torch_reference.mnist_cnn())
    theirs.load_state_dict(load_file(mnist_weights_path))
    ours = load_weights(mnist_weights_path, network("mnist_cnn"), (28, 28, 1))
    images = load_dataset(str(mnist_path)).test_images[:1000] / np.float32(255)
    expected = theirs(torch.from_numpy(images).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(ours(images), expected, atol=1e-4)


def test_the_command_exports_a_trained_run(torch, tmp_path, capsys):
    def command(module, *arguments):
        status = cli.run(module.main, module.FLAGS, None, [f"--workdir={workdir}", *arguments])
        return status, *capsys.readouterr()

    workdir, output = tmp_path / "run", tmp_path / "new" / "out"
    assert command(train, "--method=standard", "--recipe=demo", "--epochs=2")[0] == 0
    for arguments, cause in (
        ([], "--output=FOLDER"),
        ([f"--output={output}", "--checkpoint=last"], "best, final"),
    ):
        status, _, error = command(export_command, *arguments)
        assert (status, cause in error, output.parent.exists()) == (1, True, False)

    status, printed, _ = command(export_command, f"--output={output}", "--checkpoint=final")
    names = "model.py", "model.safetensors", "README.md"
    assert (status, printed) == (0, "".join(f"{output / name}\n" for name in names))
    run = Run.open(workdir)
    assert_same_logits(torch, run.classifier("final"), load_exported(output), run.data.image_shape)

    saved = json.loads((workdir / "config.json").read_text())
    saved["config"]["model_name"] = "my_models:tiny"
    (workdir / "config.json").write_text(json.dumps(saved))
    status, _, error = command(export_command, f"--output={tmp_path / 'own'}")
    assert (status, "--model=" in error, (tmp_path / "own").exists()) == (1, True, False)
