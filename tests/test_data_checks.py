"""What every source of images is held to; its classes against a model's; and resizing."""

import io
import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, TiffImagePlugin

import co_jax
from co_jax.data import load_dataset, survey
from co_jax.data.classes import by_outputs
from co_jax.data.description import DataDescription
from co_jax.data.pictures import as_seen, open_picture, readable_formats
from co_jax.errors import UserError
from co_jax.evaluation import suite
from co_jax.interop import export
from co_jax.interop.hub import read_preprocessing
from co_jax.network import Network
from co_jax.options import make_config
from co_jax.runs.models import find_source
from co_jax.runs.run import Run
from co_jax.training import resuming, train
from co_jax.training.replay import zoom
from tests import tiny
from tests.commands import command
from tests.folders import coloured, photos, save, write_folder
from tests.runs import keep_only
from tests.test_data import idx_files, write_tar
from tests.test_pretrained import SMALL_VIT, random_variables

SOURCES = ["arrays", "npz", "archive", "folder"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, "uint8")


def use(source, arrays, folder):
    if source == "arrays":
        return co_jax.train("fgsm", data=tuple(arrays.values()), workdir=folder / "run")
    if source == "npz":
        np.savez(folder / "data.npz", **arrays)
        return load_dataset(folder / "data.npz")
    if source == "archive":
        return load_dataset(write_tar(folder / "data.tar", idx_files(arrays)))
    return load_dataset(write_folder(folder, arrays))


def with_repeats(count):
    arrays = coloured(channels=1)
    arrays["test_images"][:count] = arrays["train_images"][:count]
    arrays["test_images"][count:, 4] = arrays["train_images"][0, 4]  # alike in part only
    return arrays


def dimmed(brightest):
    arrays = coloured(channels=1)
    faint = np.rint(arrays["test_images"] / 255 * brightest).astype("uint8")
    return arrays | {"test_images": faint}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (with_repeats(7), "7 of the 12 test images are also training images"),
        (dimmed(16), "test images run from 0 to 16 .* too faint"),
    ],
)
def test_every_source_is_refused_alike(tmp_path, source, arrays, cause):
    with pytest.raises(UserError, match=cause):
        use(source, arrays, tmp_path)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("source", SOURCES[1:])
@pytest.mark.parametrize(
    ("arrays", "said"),
    [(with_repeats(6), "6 of the 12 test"), (dimmed(64), "from 0 to 64"), (with_repeats(0), "")],
)
def test_every_source_is_warned_of_alike(tmp_path, capsys, source, arrays, said):
    for _ in range(2):  # a folder's survey is remembered
        use(source, arrays, tmp_path)
        err = capsys.readouterr().err
        assert said in err and err.count("\n") == bool(said)


def test_a_sweep_refuses_such_data_before_any_run(tmp_path):
    with pytest.raises(UserError, match="also training images"):
        co_jax.sweep(methods=["fgsm"], data=tuple(with_repeats(12).values()), workdir=tmp_path)
    assert not list(tmp_path.glob("runs/*"))


def test_a_run_that_began_on_such_data_still_resumes(tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "data.npz", **with_repeats(12))
    config = tiny.config(data=str(tmp_path / "data.npz"), epochs=1)
    with monkeypatch.context() as patch:
        patch.setattr(resuming, "check_dataset", lambda *_, **__: None)
        train(config, tmp_path / "run")
    assert train(config, tmp_path / "run") == "finished"
    assert len(Run.open(tmp_path / "run").dataset().test_labels) == 12
    assert capsys.readouterr().err.count("12 of the 12 test images") == 2


@pytest.mark.parametrize(("bits", "brightest"), [(8, 1), (10, 4), (12, 16)])
def test_a_sensor_of_few_bits_in_files_of_sixteen(tmp_path, bits, brightest):
    for seed, name in enumerate(["train/a", "train/b", "val/a"]):
        levels = np.random.default_rng(seed).integers(0, 2**bits, (16, 16), "uint16")
        save(tmp_path / name / "x.png", levels)
    with pytest.raises(UserError, match=f"from 0 to {brightest} "):
        load_dataset(tmp_path)


def test_stars_on_black_are_not_faint(tmp_path, capsys):
    for place, name in enumerate(["train/a", "train/b", "val/a"]):
        sky = np.zeros((256, 256), "uint8")
        sky[50 * place, 9] = 255
        save(tmp_path / name / "x.jpg", sky, quality=100)
    load_dataset(tmp_path)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("source", ["npz", "folder"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("spoilt", [slice(1), slice(None)])
def test_a_hot_pixel_does_not_hide_faint_images(tmp_path, source, channels, spoilt):
    arrays = coloured(channels=channels)
    arrays["test_images"] = noise(*arrays["test_images"].shape) % 5
    arrays["test_images"][spoilt, 2, 3] = 255
    with pytest.raises(UserError, match="test images run from 0 to 4 "):
        use(source, arrays, tmp_path)


@pytest.mark.parametrize(("sky", "side"), [(1, 1), (5, 2)])
def test_small_bright_things_in_the_dark_are_not_faint(tmp_path, capsys, sky, side):
    arrays = coloured(channels=1, side=28)
    arrays["test_images"] = noise(*arrays["test_images"].shape) % sky
    arrays["test_images"][-1, :side, :side] = 255
    use("npz", arrays, tmp_path)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("shape", [(96, 96, 3), (96, 96), (8, 8)])
def test_a_training_photo_is_known_as_an_rgb_png(tmp_path, shape):
    for seed, name in enumerate("ab"):
        photo = save(tmp_path / "train" / name / "x.jpg", noise(*shape, seed=seed))
        save(tmp_path / "val" / name / "x.png", np.asarray(Image.open(photo).convert("RGB")))
    with pytest.raises(UserError, match="2 of the 2 test"):
        load_dataset(tmp_path)


def test_a_training_image_is_known_in_another_format(tmp_path):
    for name, seed in {"train/a/x.png": 0, "train/b/x.png": 1, "val/b/y.bmp": 0}.items():
        save(tmp_path / name, noise(8, 8, 3, seed=seed))
    with pytest.raises(UserError, match="1 of the 1 test"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("place", ["train", "test", "train/a/disk", "val/b/more/x.png"])
def test_a_link_to_a_missing_disk_is_named(tmp_path, place):
    link = photos(tmp_path / "data") / place
    shutil.rmtree(link, ignore_errors=True)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(tmp_path / "disk")
    with pytest.raises(UserError, match=f"{link} leads nowhere"):
        load_dataset(tmp_path / "data")


@pytest.mark.parametrize("place", ["test", "train/a/disk", "val/d"])
def test_an_empty_mount_point_is_named(tmp_path, capsys, place):
    (photos(tmp_path) / place).mkdir()
    (tmp_path / "not a split").symlink_to(tmp_path / "nowhere")
    assert len(load_dataset(tmp_path).train_labels) == 24
    assert f"not mounted: {tmp_path / place}." in capsys.readouterr().err


def test_a_link_in_a_circle_is_named(tmp_path):
    (photos(tmp_path) / "train/a/again").symlink_to(".")
    with pytest.raises(UserError, match="again cannot be reached"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("witness", ["time of change", "contents"])
def test_other_pixels_under_the_same_name_size_and_time(tmp_path, monkeypatch, witness):
    def write(name, seed):
        os.utime(save(tmp_path / name, noise(8, 8, 3, seed=seed)), (0, 0))

    for seed, name in enumerate(["train/a/x.bmp", "train/b/x.bmp", "val/a/x.bmp"]):
        write(name, seed)
    if witness == "contents":
        status, stat = (tmp_path / "train/b/x.bmp").stat(), os.stat
        monkeypatch.setattr(
            os, "stat", lambda path, **k: status if isinstance(path, bytes) else stat(path, **k)
        )
    else:
        monkeypatch.setattr(survey, "REREAD", 1)
    before = load_dataset(tmp_path).digest
    write("train/b/x.bmp", 3)
    assert load_dataset(tmp_path).digest != before


def encoded(kind, **options):
    Image.fromarray(noise(8, 8, 3)).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def chunk(kind, data, is_sound=True):
    return struct.pack(
        f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data) * is_sound
    )


def png_with(extra, place=33):
    return encoded("png")[:place] + extra + encoded("png")[place:]


def jpeg_with(data):
    return b"\xff\xd8\xff\xe1" + struct.pack(">H", len(data) + 2) + data + encoded("jpeg")[2:]


def tiff_with_xmp_as_text(**options):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[700], tags.tagtype[700] = "<x:xmpmeta/>", 2
    return encoded("tiff", tiffinfo=tags, **options)


HUGE_TEXT = chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2**21)))
BAD_METADATA = {
    "EXIF.jpeg": jpeg_with(b"Exif\0\0not a header"),
    "XMP.jpeg": jpeg_with(b"http://ns.adobe.com/xap/1.0/\0<x:xmpmeta \xff\xfe\xa8"),
    "EXIF.png": png_with(chunk(b"eXIf", b"not a header")),
    "hex.png": png_with(chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nzz")),
    "checksum.png": png_with(chunk(b"tEXt", b"Title\0x", is_sound=False)),
    "huge.png": png_with(HUGE_TEXT),
    "late.png": png_with(HUGE_TEXT, -12),
    "EXIF.webp": encoded("webp", exif=b"not a header"),
    "XMP.tiff": tiff_with_xmp_as_text(),
    "big.tiff": tiff_with_xmp_as_text(big_tiff=True),
}


@pytest.mark.parametrize("name", BAD_METADATA)
def test_bad_metadata_does_not_cost_the_pixels(tmp_path, name):
    (write_folder(tmp_path, coloured()) / "train/a" / f"0-{name}").write_bytes(BAD_METADATA[name])
    clean = Image.open(io.BytesIO(encoded(name.partition(".")[2])))
    assert_array_equal(load_dataset(tmp_path).train_images[0], clean)


@pytest.mark.parametrize("shape", [(1, 40_000), (6000, 1)])
def test_a_thin_strip_is_not_enlarged_whole(tmp_path, monkeypatch, shape):
    def resize(image, size, *rest, real=Image.Image.resize):
        assert size[0] * size[1] < 2**25
        return real(image, size, *rest)

    strip = np.zeros(max(shape), "uint8")
    strip[len(strip) // 2 :] = 200
    save(photos(tmp_path) / "train/a/0.0.png", strip.reshape(shape))
    monkeypatch.setattr(Image.Image, "resize", resize)
    pixels = load_dataset(tmp_path, 224).train_images[0][..., 0]
    ramp = 100 + (np.arange(224) - 111.5) * 200 / 256  # between the two middle pixels
    assert_allclose(pixels[0] if shape[0] == 1 else pixels[:, 0], ramp, atol=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", sorted({"JPEG", "PNG", "WEBP", "AVIF"} & {*readable_formats()}))
def test_no_damage_to_the_exif_costs_the_pixels(kind):
    random, tags = np.random.default_rng(0), Image.Exif()
    tags.update({0x011A: 72, 0x010E: "a description"})
    sound, length = encoded(kind, exif=tags), len(tags.tobytes()) - 6
    first, expected = sound.index(tags.tobytes()[6:14]), Image.open(io.BytesIO(sound))
    for _ in range(200):
        damaged = np.frombuffer(sound, "uint8").copy()
        damaged[first + random.integers(length, size=3)] = random.integers(256, size=3)
        seen = as_seen(open_picture(damaged.tobytes()))  # which the damage may have turned
        assert_array_equal(np.sort(seen, axis=None), np.sort(expected, axis=None))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(65_536, 1), (11_400, 11_400), (50_000, 50_000)])
def test_a_file_past_the_limit_is_refused_by_its_header(tmp_path, size):
    header = chunk(b"IHDR", struct.pack(">2I5B", *size, 8, 2, 0, 0, 0))
    (photos(tmp_path) / "val/a/big").write_bytes(encoded("png")[:8] + header + encoded("png")[33:])
    with pytest.raises(UserError, match=r"val/a/big \(past the limit of 128,000,000 pixels"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        lambda size: load_dataset("nowhere", size),
        lambda size: co_jax.train("fgsm", data="nowhere", image_size=size),
        lambda size: co_jax.sweep(methods=["fgsm"], data="nowhere", image_size=size),
    ],
)
def test_an_image_size_past_the_limit_is_refused_before_any_data_is_read(call):
    with pytest.raises(UserError, match="from 1 to 1024, not 1025"):
        call(1025)


def test_true_is_no_image_size():
    with pytest.raises(UserError, match="from 1 to 1024, not True"):
        co_jax.data.load_dataset("digits", image_size=True)


def greys(folder, names, split="val"):
    """Class k is the grey level 20 k, under the name `names[k]`."""
    for number, name in names.items():
        level = 20 * number + (split == "val")
        save(folder / split / name / "x.png", np.full((4, 4), level, "uint8"))
    return folder


NUMERALS = {k: str(k) for k in range(12)}


@pytest.mark.parametrize("splits", [["val"], ["train", "val"]])
@pytest.mark.parametrize(
    ("names", "known"),
    [
        (NUMERALS, ()),
        (dict(enumerate(sorted(NUMERALS.values()))), ()),  # as torchvision numbered them
        ({k: str(k + 1) for k in range(12)}, ()),
        ({k: f"{k:03}" for k in (0, 2, 11)}, ()),
        (dict(enumerate("abcdefghijkl")), ()),
        ({k: f"class_{k}" for k in range(12)}, ()),
        ({0: "l", 11: "a"}, "lkjihgfedcba"),
    ],
)
def test_a_perfect_model_is_right_on_every_folder(tmp_path, splits, names, known):
    def logits_of(pixels):
        return np.eye(12)[pixels[:, 0, 0, 0] // 20]

    for split in splits:
        greys(tmp_path, names, split)
    dataset, _ = by_outputs(load_dataset(tmp_path), 12, logits_of, tuple(known))
    assert_array_equal(dataset.test_labels, dataset.test_images[:][:, 0, 0, 0] // 20)
    assert [dataset.class_names[k] for k in names] == [*names.values()]


def labelled(folder, folders, names):
    dataset = load_dataset(greys(folder, dict(enumerate(folders))))
    dataset, notes = by_outputs(dataset, len(names), None, names)
    return dataset.test_labels[np.argsort(dataset.test_images[:][:, 0, 0, 0])].tolist(), notes


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["Dog", "Cat", "Bird"], ["dog", "cat", "bird"]),
        (["sea_lion", "cat", "Blue-Jay"], ["sea lion", "cat", "BlueJay"]),
        (["tench", "goldfish"], ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"]),
        (["b_b", "b-b", "a"], ["b_b", "b-b", "A"]),
    ],
)
def test_classes_are_matched_whatever_their_spelling(tmp_path, folders, names):
    assert labelled(tmp_path, folders, names) == ([*range(len(folders))], [])


def test_names_that_match_in_part_must_bear_the_numbering_out(tmp_path):
    names = ["airplane", "bird", "cat"]
    labels, notes = labelled(tmp_path / "in order", ["aeroplane", "bird", "cat"], names)
    assert labels == [0, 1, 2] and "but not 'aeroplane'" in notes[0]
    with pytest.raises(UserError, match=r"but not 'plane'\. Rename .*: 'airplane'\."):
        labelled(tmp_path / "out of order", ["plane", "bird", "cat"], names)
    arrays = {"test_images": noise(2, 4, 4), "test_labels": [0, 1], "class_names": ["cat", "jet"]}
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UserError, match="but not 'jet'"):
        by_outputs(load_dataset(tmp_path / "data.npz"), 3, None, names)


def test_a_missing_class_is_refused_and_an_empty_folder_mends_it(torch, tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return -(255 * x[:, 0, 0, :1] - 20 * torch.arange(12)).abs()\n"
    )
    folder = greys(tmp_path / "data", {k: "abcdefghijkl"[k] for k in range(12) if k != 1})
    flags = f"--torch={tmp_path}/net.py:Net", f"--data={folder}", "--epsilon=1/255", "--json"
    assert "12 classes, and the data 11 folders" in command(capsys, "evaluate", *flags, status=1)[1]
    (folder / "val/b").mkdir()
    out, _ = command(capsys, "evaluate", *flags, "--attacks=fgsm")
    assert json.loads(out)["accuracy"]["clean"] == 1


def run_on(folder):
    described = DataDescription.of(load_dataset(folder), ((0,), (1,)))
    return Run(folder, {"data": "x", "image_size": None}, described, 1)


def test_a_run_keeps_its_numbering_for_any_test_images(tmp_path):
    run = run_on(greys(greys(tmp_path / "own", NUMERALS), NUMERALS, "train"))
    assert run.data.class_names[:4] == ("0", "1", "10", "11")
    other = greys(tmp_path / "other", {2: "2", 10: "10"})
    assert run.test_data(str(other)).test_labels.tolist() == [2, 4]
    assert run.test_data(str(greys(tmp_path / "one", {2: "2"}))).test_labels.tolist() == [4]
    arrays = {"test_images": noise(2, 4, 4), "test_labels": [0, 1], "class_names": ["2", "10"]}
    np.savez(tmp_path / "other.npz", **arrays)
    assert run.test_data(str(tmp_path / "other.npz")).test_labels.tolist() == [4, 2]


def test_a_source_of_transfer_must_number_the_classes_alike(tmp_path):
    source = run_on(write_folder(tmp_path / "theirs", coloured(), "bcd"))
    with pytest.raises(UserError, match=r"'b' is number 0 in .*theirs, and 1 here"):
        find_source(source, (8, 8, 3), data=load_dataset(write_folder(tmp_path, coloured())))


@pytest.mark.parametrize(("height", "width"), [(8, 8), (8, 12)])
def test_other_photos_are_scaled_as_the_runs_were(tmp_path, height, width):
    arrays = coloured(side=12)
    cut = {k: v[:, :height, :width] for k, v in arrays.items() if "images" in k}
    run = run_on(write_folder(tmp_path / "own", arrays | cut))
    for seed, name in enumerate("ab"):
        save(tmp_path / "other/val" / name / "x.png", noise(24, 48, seed=seed))
    scaled = Image.fromarray(noise(24, 48)).resize((16, 8), Image.Resampling.BILINEAR)
    expected = np.asarray(scaled.convert("RGB"))[:, 8 - width // 2 : 8 + width // 2]
    assert_array_equal(run.test_data(str(tmp_path / "other")).test_images[0], expected)


def described_as(folder, file, description):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").touch()
    (folder / file).write_text(json.dumps(description))
    return folder


@pytest.mark.parametrize(
    ("kind", "description"),
    [
        ("ViT", {"size": 224}),
        ("ViT", {"size": {"height": 32, "width": 32}, "resample": 1}),
        ("ConvNext", {"size": 224, "crop_pct": 0.875, "resample": 3}),
        ("ConvNext", {"size": {"shortest_edge": 100}, "crop_pct": 0.9}),
        ("ConvNext", {"size": 384, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("CLIP", {"size": 32, "crop_size": 32}),
        ("CLIP", {"size": {"height": 40, "width": 40}, "crop_size": 32}),
        ("Bit", {"size": 256}),
        ("DeiT", {"size": 256}),
        ("DeiT", {"size": 63, "crop_size": 56, "do_center_crop": True, "resample": 3}),
        (
            "Bit",
            {"size": {"shortest_edge": 64}, "crop_size": 56, "do_center_crop": True, "resample": 3},
        ),
    ],
)
def test_resizing_gives_the_pixels_of_transformers(torch, tmp_path, kind, description):
    transformers = pytest.importorskip("transformers", reason="needs the peer")
    name = f"{kind}ImageProcessor"
    peer = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    size, resizing, _ = read_preprocessing(
        described_as(
            tmp_path, "preprocessor_config.json", description | {"image_processor_type": name}
        )
    )
    for shape in [(300, 451), (97, 61), (250, 253)]:
        image = Image.fromarray(noise(*shape, 3))
        expected = peer(**description)(image, do_rescale=False, do_normalize=False).pixel_values[0]
        assert_array_equal(resizing(image, size, size), np.moveaxis(np.asarray(expected), 0, -1))


TIMM = {"pretrained_cfg": {"input_size": [3, 8, 8], "crop_pct": 0.75, "interpolation": "bicubic"}}


def as_timm_shows(pixels):
    """Of 20×40 pixels: the shorter side becomes ⌊8 / 0.75⌋."""
    return np.asarray(Image.fromarray(pixels).resize((20, 10), Image.Resampling.BICUBIC))[1:9, 6:14]


@pytest.fixture
def hub_like(tmp_path):
    """A model's folder, and photos with the first of their test images."""
    network = Network(SMALL_VIT.clone(num_classes=3), (0.5,), (0.25,))
    _, file = export(network, random_variables(network, (8, 8, 3)), (8, 8, 3), tmp_path / "export")
    model = described_as(tmp_path / "model", "config.json", TIMM)
    file.replace(model / "model.safetensors")
    save(photos(tmp_path / "data") / "val/a/0.png", noise(20, 40, 3))
    return model, tmp_path / "data", noise(20, 40, 3)


def test_hub_weights_are_evaluated_on_images_of_their_own_resizing(hub_like, monkeypatch, capsys):
    def evaluate(model, images, *rest, real=suite.evaluate, **options):
        seen.append(images[0] * 255)
        return real(model, images, *rest, **options)

    (model, data, first), seen = hub_like, []
    monkeypatch.setattr(suite, "evaluate", evaluate)
    flags = f"--weights={model}", "--model=vit", f"--data={data}", "--epsilon=1/255"
    out, _ = command(capsys, "evaluate", *flags, "--attacks=fgsm", "--json")
    assert "10×10 (bicubic) and cut to the central 8×8" in " ".join(json.loads(out)["notes"])
    assert_allclose(seen, [as_timm_shows(first)], atol=0.01)


@pytest.mark.parametrize("is_described", [True, False])
def test_a_run_keeps_the_resizing_that_it_began_with(hub_like, tmp_path, is_described):
    model, data, first = hub_like
    fields = {"model": "vit", "weights": model, "data": str(data), "image_size": 8, "epochs": 2}
    config = make_config("fgsm", overrides=tiny.SETTINGS, **fields)
    (model / "config.json").write_text(json.dumps(TIMM if is_described else {}))
    train(config, tmp_path / "run")
    run = Run.open(tmp_path / "run")
    final = run.summary()["weights_sha256"]
    keep_only(run, 0, run.steps_per_epoch)
    (model / "config.json").write_text(json.dumps({} if is_described else TIMM))
    train(config, tmp_path / "run")
    assert run.summary()["weights_sha256"] == final
    usual = np.asarray(Image.fromarray(first).resize((16, 8), Image.Resampling.BILINEAR))[:, 4:12]
    assert_array_equal(
        run.dataset().test_images[0], as_timm_shows(first) if is_described else usual
    )
    if is_described:
        assert zoom(run, load_dataset(data), 0, 1, every=4, examples=4, frames=2).exact


@pytest.mark.parametrize("change", [{"crop_mode": "border"}, {"input_size": [3, 9000, 9000]}])
def test_a_resizing_that_cannot_be_followed_is_refused(tmp_path, change):
    description = {"pretrained_cfg": TIMM["pretrained_cfg"] | change}
    with pytest.raises(UserError, match="ask for what cannot be done"):
        read_preprocessing(described_as(tmp_path, "config.json", description))
