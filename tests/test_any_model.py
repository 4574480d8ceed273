"""PyTorch modules under our attacks, and Flax models of a user's own under PyTorch's."""

import copy
import json
import pkgutil

import jax
import numpy as np
import pytest
from flax import nnx

import co_jax
from co_jax.errors import UserError
from co_jax.evaluation.external_models import TorchModel
from co_jax.interop import export
from co_jax.models.nnx_model import NNXModel
from co_jax.network import Network
from co_jax.runs.models import identity_of
from tests import tiny
from tests.commands import command
from tests.runs import MODEL

NAME = "tests.torch_nets:build"


@pytest.fixture
def subject(torch):
    """The module, in training mode, with NCHW images and its own answers as their labels."""
    module = pkgutil.resolve_name(NAME)().eval()
    images = torch.tensor(tiny.arrays(test=64)["test_images"]).permute(0, 3, 1, 2) / 255
    labels = module(images.contiguous()).argmax(1)
    return module.train(), images.contiguous(), labels


def test_a_module_gets_torchattacks_fgsm_count_and_is_left_as_it_was(torch, subject):
    peer = pytest.importorskip("torchattacks", reason="needs: pip install --no-deps torchattacks")
    module, images, labels = subject
    module.drop.eval()
    with torch.inference_mode():
        result = co_jax.evaluate(module, images, labels, 0.05, attacks=["fgsm"], progress=False)
    assert module.training and module.norm.training and not module.drop.training
    assert module.norm.num_batches_tracked == 0 and module.conv.weight.grad is None
    theirs = peer.FGSM(module.eval(), 0.05)(images, labels)
    right = (module(theirs).argmax(1) == labels).numpy()
    assert result.robust.tolist() == right.tolist() and 10 < right.sum() < 54
    np.testing.assert_allclose(result.adversarial.images, theirs[~right], atol=1e-7)


@pytest.mark.parametrize(
    ("norm", "theirs", "epsilon", "attacks"),
    [
        ("linf", "Linf", 0.05, ["apgd_ce", "apgd_t"]),
        pytest.param("linf", "Linf", 0.05, ["autoattack"], marks=pytest.mark.long),
        pytest.param("l2", "L2", 0.2, ["autoattack"], marks=pytest.mark.long),
    ],
)
def test_a_module_gets_pyautoattacks_worst_case(subject, norm, theirs, epsilon, attacks):
    peer = pytest.importorskip("pyautoattack", reason="needs pyautoattack")
    module, images, labels = subject
    result = co_jax.evaluate(*subject, epsilon, norm=norm, attacks=attacks, progress=False)
    # Its targeted loss needs four classes, and its Square in L2 needs five rows.
    names = ["apgd-ce", "fab-t"]
    suite = peer.AutoAttack(
        module.eval(), norm=theirs, eps=epsilon, seed=0, version="custom", attacks=names
    )
    suite.fab.n_target_classes, suite.fab.n_restarts, suite.apgd.n_restarts = 2, 1, 1
    answers = suite.run_standard_evaluation(images, labels)[1]
    assert 10 < result.counts["worst_case"] == int((answers == labels).sum())


def test_the_search_may_be_in_bfloat16_and_the_source_a_module(subject):
    options = {"attacks": ["pgd_20"], "progress": False}
    exact = co_jax.evaluate(*subject, 0.05, **options)
    fast = co_jax.evaluate(
        *subject, 0.05, search_precision="bfloat16", transfer_from=subject[0], **options
    )
    assert abs(fast.counts["pgd_20"] - exact.counts["pgd_20"]) <= 1
    assert abs(fast.counts["transfer"] - exact.counts["pgd_20"]) <= 2


@pytest.mark.filterwarnings("ignore")
def test_half_and_exported_modules_are_the_same_model(torch, subject):
    module, images, labels = subject
    half = module.half().eval()
    whole = copy.deepcopy(half).float()
    batch = [{0: torch.export.Dim.DYNAMIC}]
    exported = torch.export.export(whole, (images,), dynamic_shapes=batch).module()
    forms = whole, half, exported
    found = [co_jax.evaluate(m, images, labels, 0.05, attacks=["fgsm"]).robust for m in forms]
    assert (np.array(found) == found[0]).all() and half.conv.weight.dtype == torch.half
    assert torch.backends.cudnn.allow_tf32  # its default, which is set back


def test_models_that_differ_only_in_what_they_compute_have_other_identities(subject):
    images, module = np.asarray(tiny.batch(4).images), subject[0]
    before = identity_of(TorchModel(module), images)
    assert before == identity_of(TorchModel(module), images)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] / 2)
    assert before != identity_of(TorchModel(module), images)
    first, second = (jax.jit(lambda x, k=k: k * x[:, 0, 0]) for k in (1, 2))
    assert identity_of(first, images) != identity_of(second, images)


@pytest.mark.parametrize(
    ("flatten", "channels_last"),
    [
        (lambda x: x.flatten(1), True),
        (lambda x: x.view(len(x), -1), False),
        (lambda x: x.as_strided((len(x), 32), (32, 1)), False),  # it reads memory, with no error
    ],
    ids=["flatten", "view", "raw"],
)
def test_channels_go_last_in_memory_only_if_the_module_allows(flatten, channels_last, torch):
    weights, images = np.linspace(-1, 1, 96, dtype=np.float32).reshape(32, 3), tiny.batch(4).images
    module = torch.nn.Identity()
    module.forward = lambda x: flatten(x) @ torch.tensor(weights)
    model = TorchModel(module)
    expected = images.transpose(0, 3, 1, 2).reshape(4, -1) @ weights
    np.testing.assert_allclose(model.logits(np.asarray(images)), expected, atol=1e-5)
    assert model.channels_last is channels_last


def test_a_module_is_spared_the_empty_rows(subject, monkeypatch):
    widths = []
    subject[0].register_forward_pre_hook(lambda _, inputs: widths.append(len(inputs[0])))
    options = {"attacks": ["pgd_20_2"], "progress": False}
    spared, passes = co_jax.evaluate(*subject, 0.05, **options), sum(widths)
    monkeypatch.setattr("co_jax.evaluation.passes.WIDTH_STEP", 1000)
    widths.clear()
    padded = co_jax.evaluate(*subject, 0.05, **options)
    assert passes < 0.7 * sum(widths) and spared.robust.tolist() == padded.robust.tolist()
    np.testing.assert_array_equal(spared.adversarial.images, padded.adversarial.images)


def test_a_module_with_no_gradient_is_sent_to_square(subject):
    subject[0].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    with pytest.raises(UserError, match=r"no gradient.*`attacks=square`"):
        co_jax.evaluate(*subject, 0.05, progress=False)


def test_the_command_takes_a_module_and_test_images_alone(subject, tmp_path, capsys, monkeypatch):
    module, _, labels = subject
    monkeypatch.chdir(tmp_path)
    np.savez("test.npz", test_images=tiny.arrays(test=64)["test_images"], test_labels=labels)
    flags = [
        f"--torch={NAME}",
        "--data=test.npz",
        "--epsilon=0.05,0.02",
        "--attacks=fgsm",
        "--json",
    ]
    flags += ["--results=kept", "--save_images=found.npz"]
    lines = list(map(json.loads, command(capsys, "evaluate", *flags)[0].splitlines()))
    curve = co_jax.evaluate(*subject, [0.02, 0.05], attacks=["fgsm"], progress=False)
    assert [line["accuracy"]["worst_case"] for line in lines] == curve.worst_case
    saved = np.load("found.npz")
    assert saved["indices"].tolist() == curve.adversarial.indices.tolist()
    np.testing.assert_allclose(
        np.moveaxis(saved["images"], -1, 1), curve.adversarial.images, atol=1e-6
    )
    assert (tmp_path / "kept/figures/radii.png").exists()

    module.shift = 0.4  # the same state dict, and another function
    monkeypatch.setattr(NAME.replace(":", "."), module)
    command(capsys, "evaluate", *flags)
    assert len(list(tmp_path.glob("kept/[0-9a-f]*.json"))) == 4
    for name, cause in {MODEL: "is not a torch.nn.Module", "weights.pt": "--weights"}.items():
        assert cause in command(capsys, "evaluate", *flags, f"--torch={name}", status=1)[1]


ATTACK_EXPORT = """
import sys, numpy as np, torch
sys.modules["co_jax"] = sys.modules["flax"] = None
from model import load
images = torch.tensor(np.load("images.npy")).permute(0, 3, 1, 2).requires_grad_()
logits = load()(images)
torch.nn.functional.cross_entropy(logits, torch.zeros(5).long(), reduction="sum").backward()
np.savez("found.npz", logits=logits.detach(), gradient=images.grad.permute(0, 2, 3, 1))
"""


def test_a_model_of_ones_own_exports_with_its_gradient(torch, unbroken, tmp_path, capsys):
    flags = [f"--workdir={unbroken.path}", f"--output={tmp_path}", "--checkpoint=final"]
    assert "--model=" in command(capsys, "export", *flags, status=1)[1]
    command(capsys, "export", *flags, f"--model={MODEL}")
    images, classifier = tiny.batch(5).images, unbroken.classifier("final")
    np.save(tmp_path / "images.npy", images)
    tiny.finish(tiny.start("-c", ATTACK_EXPORT, cwd=tmp_path))
    found = np.load(tmp_path / "found.npz")
    gradient = jax.jit(jax.grad(lambda x: -jax.nn.log_softmax(classifier(x))[:, 0].sum()))(images)
    np.testing.assert_allclose(found["logits"], classifier(images), atol=1e-5)
    np.testing.assert_allclose(found["gradient"], gradient, atol=1e-5)


class Pooled(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(2, 3, (3, 3), rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, images):
        x = nnx.max_pool(self.drop(self.norm(self.conv(images))), (2, 2), (2, 2))
        return x.mean(axis=(1, 2))


def test_torchattacks_breaks_an_exported_nnx_model_as_we_do(torch, tmp_path):
    peer = pytest.importorskip("torchattacks", reason="needs: pip install --no-deps torchattacks")
    from experiments.benchmark.rivals import import_models

    network = Network(NNXModel.of(Pooled(nnx.Rngs(0))), (0.5,), (0.25,))
    classifier = network.classifier(network.init(jax.random.key(0), tiny.SHAPE))
    export(network, classifier.variables, tiny.SHAPE, tmp_path)
    module = import_models(tmp_path / "model.py").load()
    images = torch.tensor(np.asarray(tiny.batch(30).images)).permute(0, 3, 1, 2)
    labels = module(images).argmax(1)
    right = module(peer.FGSM(module, 0.05)(images, labels)).argmax(1) == labels
    ours = co_jax.evaluate(classifier, tiny.batch(30).images, labels, 0.05, attacks=["fgsm"])
    assert ours.robust.tolist() == right.tolist() and 0 < right.sum() < 30
