"""The ViT, ResNet-50, stems and activations beside PyTorch; and training from a file."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from co_jax.data.dataset import as_dataset
from co_jax.errors import UserError
from co_jax.interop import export, load_weights
from co_jax.interop.exporting import state_dict
from co_jax.interop.hub import weights_path
from co_jax.models import MODELS, MnistCNN, PreActResNet18, ResNet18, ResNet50, ViT, WideResNet
from co_jax.network import Network
from co_jax.options import make_config
from co_jax.runs.run import Run
from co_jax.training.replay import zoom
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.commands import command
from tests.folders import coloured
from tests.runs import keep_only

SMALL_VIT = ViT(width=8, depth=1, heads=2, patch_size=4, mlp_ratio=2.0)
IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "float32")[..., None, None]


def images(side, count=2):
    return np.random.default_rng(0).random((count, side, side, 3), "float32")


def random_variables(network, shape):
    """With every bias, scale and statistic off its start."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), shape))

    def drawn(path, leaf):
        if path[-1].key in ("var", "scale"):
            return rng.uniform(0.5, 1.5, leaf.shape).astype("float32")
        fan_in = np.prod(leaf.shape[:-1]) if path[-1].key == "kernel" else 10
        return (rng.normal(size=leaf.shape) / np.sqrt(fan_in)).astype("float32")

    return jax.tree.map_with_path(drawn, shapes)


def on_torch(torch, model, pixels):
    with torch.no_grad():
        result = model(torch.tensor(pixels.transpose(0, 3, 1, 2)))
    return getattr(result, "logits", result).numpy()


def run(classifier, pixels):
    return jax.jit(lambda model, x: model(x))(classifier, pixels)


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers", reason="needs the peer: pip install transformers")


@pytest.mark.parametrize(
    "module",
    [
        ViT(width=8, depth=2, heads=2, activation="silu", norm_epsilon=0.1),
        ResNet50(width=2, stem="large"),
        PreActResNet18(width=2, stem="pooled", activation="silu"),
        ResNet18(width=2, stem="large", activation="gelu"),
        WideResNet(depth=10, width=1, stem="large", activation="silu"),
        MnistCNN(activation="gelu"),
    ],
    ids=lambda module: type(module).__name__,
)
def test_each_goes_to_pytorch_and_back(torch, tmp_path, module):
    from co_jax.interop import torch_models

    network, pixels = Network(module, (0.4, 0.5, 0.6), (0.2,)), images(28)
    variables = random_variables(network, (28, 28, 3))
    _, file = export(network, variables, (28, 28, 3), tmp_path)
    expected = on_torch(torch, torch_models.load(file), pixels)
    assert_allclose(run(network.classifier(variables), pixels), expected, 1e-4, 1e-4)
    back = load_weights(file, Network(type(module)()), (28, 28, 3))
    assert_allclose(run(back, pixels), expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("name", "count"), [("resnet50", 25_557_032), ("vit", 22_050_664)])
def test_on_imagenet_they_have_the_published_sizes(name, count):
    network = Network(MODELS[name]).with_fields(num_classes=1000)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), (224, 224, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count


def test_the_patch_suits_the_image():
    sides = {8: 1, 28: 4, 32: 4, 64: 8, 96: 12, 224: 16, 384: 16}
    assert {side: ViT().patch_size_for((side, side)) for side in sides} == sides
    with pytest.raises(UserError, match="image_size"):
        ViT().patch_size_for((37, 37))


def test_a_vit_that_transformers_saved_gives_its_logits(torch, transformers, tmp_path):
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes |= {"intermediate_size": 20, "image_size": 8, "patch_size": 4, "initializer_range": 0.5}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).eval()
    model.save_pretrained(tmp_path)
    described = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(described))
    ours = load_weights(tmp_path, Network(ViT()), (8, 8, 3))
    assert_allclose(run(ours, images(8)), on_torch(torch, model, (images(8) - 0.5) * 4), atol=1e-4)


def downloaded(name):
    try:
        return weights_path(f"hf:{name}")
    except UserError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")


@pytest.mark.parametrize(
    ("name", "model"),
    [("google/vit-base-patch16-224", "vit"), ("microsoft/resnet-50", "resnet50")],
)
def test_models_of_the_hub_give_transformers_logits(torch, transformers, name, model):
    folder, pixels = downloaded(name).parent, images(224, 1)
    peer = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    mean, deviation = (0.5, 0.5) if model == "vit" else IMAGENET.reshape(2, 3)
    ours = load_weights(f"hf:{name}", Network(MODELS[model]), (224, 224, 3))
    assert_allclose(
        run(ours, pixels), on_torch(torch, peer, (pixels - mean) / deviation), atol=1e-3
    )


def test_timms_resnet50_gives_pytorchs_logits(torch):
    from co_jax.interop import torch_models

    tensors = safetensors.numpy.load_file(downloaded("timm/resnet50.a1_in1k"))
    peer = torch_models.ResNet50(num_classes=1000).eval()
    tensors |= {"mean": IMAGENET[0], "std": IMAGENET[1]}
    peer.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    ours = load_weights("hf:timm/resnet50.a1_in1k", Network(ResNet50()), (224, 224, 3))
    assert_allclose(run(ours, images(224, 1)), on_torch(torch, peer, images(224, 1)), atol=1e-3)


@pytest.fixture
def vit_file(tmp_path):
    def make(classes):
        network = Network(SMALL_VIT.clone(num_classes=classes), (0.5,), (0.25,))
        variables = random_variables(network, (8, 8, 3))
        return export(network, variables, (8, 8, 3), tmp_path / f"vit{classes}")[1], variables

    return make


def fields(file, **more):
    return {"model": "vit", "weights": file, "epochs": 2, "validation": 8, "epsilon": 0.05} | more


@pytest.mark.parametrize("classes", [3, 7])
def test_training_starts_from_the_file_with_a_new_head_if_need_be(vit_file, classes):
    file, variables = vit_file(classes)
    config = make_config("fgsm", overrides=[*tiny.SETTINGS, "average_decay=0.5"], **fields(file))
    trainer = Trainer(config, as_dataset(tuple(coloured().values())))
    state = jax.device_get(trainer.initial_state())
    assert (trainer.description.mean, trainer.config.model.depth) == ((0.5,), 1)
    for begun in (state.variables["params"], state.average["params"]):
        assert begun["head"]["kernel"].shape == (8, 3)
        assert begun["head"]["bias"].any() == (classes == 3)
        assert_array_equal(begun["pos_embed"], variables["params"]["pos_embed"])
    assert ("head is new" in " ".join(trainer.notes)) == (classes == 7)


def test_grey_images_of_another_size_take_the_same_file(vit_file):
    file, variables = vit_file(7)
    config = make_config("fgsm", overrides=tiny.SETTINGS, **fields(file, image_size=12))
    data = as_dataset(tuple(coloured(channels=1).values()))
    begun = Trainer(config, data).initial_state().variables["params"]
    summed = variables["params"]["patch_embed_proj"]["kernel"].sum(2, keepdims=True)
    assert_allclose(begun["patch_embed_proj"]["kernel"], summed, atol=1e-6)
    assert begun["pos_embed"].shape == (1, 10, 8)


def test_a_run_from_a_file_resumes_and_replays_without_it(vit_file, tmp_path, capsys):
    file, _ = vit_file(7)
    np.savez(tmp_path / "data.npz", **coloured())
    flags = [*tiny.flags(tmp_path / "data.npz", tmp_path / "run"), "--model=vit", "--epochs=2"]
    command(capsys, "train", *flags, f"--weights={file}")
    done = Run.open(tmp_path / "run")
    final = done.summary()["weights_sha256"]
    keep_only(done, 0, 4)
    moved = file.rename(tmp_path / "moved.safetensors")
    command(capsys, "train", *flags, f"--weights={moved}")
    assert done.summary()["weights_sha256"] == final
    assert (
        "weights.sha256"
        in command(capsys, "train", *flags, f"--weights={vit_file(3)[0]}", status=1)[1]
    )
    moved.unlink()
    assert zoom(done, done.dataset(), 0, 1, every=4, examples=4, frames=2).exact


def test_no_test_image_decides_how_a_file_is_read(tmp_path):
    network = Network(MnistCNN(num_classes=3))
    tensors = state_dict(network, random_variables(network, (8, 8, 3)), 3)
    del tensors["mean"], tensors["std"]
    safetensors.numpy.save_file(tensors, file := tmp_path / "bare.safetensors")
    config = make_config("fgsm", overrides=tiny.SETTINGS, **fields(file, model="mnist_cnn"))
    arrays = coloured()
    spoilt = arrays | {"test_images": 255 - arrays["test_images"]}
    first, second = (Trainer(config, as_dataset(tuple(a.values()))).notes for a in (arrays, spoilt))
    assert first == second and "on 48 images" in first[0]


def test_the_wrong_model_is_told_the_right_one(vit_file, capsys, tmp_path):
    np.savez(tmp_path / "data.npz", **coloured())
    flags = "--method=fgsm", f"--data={tmp_path / 'data.npz'}", f"--weights={vit_file(3)[0]}"
    assert "'vit'" in command(capsys, "train", *flags, f"--workdir={tmp_path / 'run'}", status=1)[1]
