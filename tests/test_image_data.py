"""SVHN, Tiny-ImageNet and folders of images, as they are published and as people keep them."""

import io
import shutil
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from co_jax.data import load_dataset, survey
from co_jax.data.description import DataDescription
from co_jax.data.pictures import random_box
from co_jax.errors import UserError
from co_jax.runs.run import Run
from tests.commands import command
from tests.folders import coloured, photos, save, tiny_imagenet_files, write_folder


def assert_holds(dataset, arrays):
    for name, expected in arrays.items():
        assert_array_equal(np.asarray(getattr(dataset, name)), expected, name)


def kept_as(form, files, folder):
    if form == "folder":
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder
    path = folder / f"data.{form}"
    with zipfile.ZipFile(path, "w") if form == "zip" else tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            if form == "zip":
                archive.writestr(name, content)
                archive.writestr(
                    f"__MACOSX/{name.rpartition('/')[0]}/._{name.rpartition('/')[2]}", b"?"
                )
            else:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


def svhn_files():
    arrays, files = coloured(side=32), {}
    for split in ("train", "test"):
        labels, buffer = arrays[f"{split}_labels"], io.BytesIO()
        content = {"X": arrays[f"{split}_images"].transpose(1, 2, 3, 0)}
        scipy.io.savemat(buffer, content | {"y": np.where(labels, labels, 10)[:, None]})
        files[f"{split}_32x32.mat"] = buffer.getvalue()
    return files, arrays


@pytest.mark.parametrize("form", ["folder", "zip", "tar.gz"])
@pytest.mark.parametrize("make", [svhn_files, tiny_imagenet_files])
def test_the_published_files_give_the_arrays_that_went_in(tmp_path, make, form):
    files, arrays = make()
    dataset = load_dataset(kept_as(form, files, tmp_path))
    assert_holds(dataset, arrays)
    assert dataset.class_names in (tuple("0123456789"), ("n01", "n05", "n09"))


def test_tiny_imagenet_whose_val_was_sorted_into_folders(tmp_path):
    files, arrays = tiny_imagenet_files()
    moved = {name.replace("val/images", "val/n01/images"): each for name, each in files.items()}
    assert_holds(load_dataset(kept_as("folder", moved, tmp_path) / "tiny-imagenet-200"), arrays)


@pytest.mark.parametrize(
    ("make", "name", "keep", "cause"),
    [
        (svhn_files, "test_32x32.mat", 5000, "test_32x32.mat is truncated"),
        (svhn_files, "test_32x32.mat", None, "lacks test_32x32.mat"),
        (tiny_imagenet_files, "tiny-imagenet-200/val/images/val_3.JPEG", None, "lacks val/val_3"),
        (tiny_imagenet_files, "tiny-imagenet-200/val/images/val_3.JPEG", 900, "val_3.JPEG cannot"),
    ],
)
def test_damage_is_named(tmp_path, make, name, keep, cause):
    files, _ = make()
    content = files.pop(name)
    with pytest.raises(UserError, match=cause):
        load_dataset(kept_as("zip", files | ({name: content[:keep]} if keep else {}), tmp_path))


@pytest.mark.parametrize(("channels", "test"), [(3, "val"), (1, "Test")])
def test_a_folder_gives_the_arrays_that_went_in(tmp_path, channels, test):
    arrays = coloured(channels=channels)
    dataset = load_dataset(write_folder(tmp_path, arrays, test=test))
    assert_holds(dataset, arrays)
    assert_array_equal(dataset.train_images[[5, 2]], arrays["train_images"][[5, 2]])
    assert_array_equal(dataset.test_images[-1], arrays["test_images"][-1])


def test_clutter_accents_and_moving_change_nothing(tmp_path):
    names = ["café", "cafz", "été"]
    clean = load_dataset(write_folder(tmp_path / "clean", coloured(), names))
    folder = write_folder(
        tmp_path / "as kept [1]", coloured(), [unicodedata.normalize("NFD", n) for n in names]
    )
    for place in (folder, folder / "train", *folder.glob("*/*")):
        for name in (
            ".DS_Store",
            "Thumbs.db",
            "desktop.ini",
            "._00001.png",
            "notes.txt",
            "README",
            "Icon\r",
        ):
            (place / name).write_bytes(b"not an image")
        for name in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
            save(place / name / "x.png", np.zeros((3, 3), "uint8"))
    for path in [*folder.glob("*/*/0*.png")][::2]:
        path.rename(path.with_suffix(".PNG"))
    save(folder / "test" / "images" / "unlabelled.png", np.zeros((3, 3), "uint8"))
    kept = load_dataset(folder)
    assert (kept.digest, kept.class_names) == (clean.digest, clean.class_names)
    assert kept.class_names == ("cafz", "café", "été")


def test_every_kind_of_file_is_read_as_a_viewer_shows_it(tmp_path):
    upright = np.zeros((16, 16, 3), "uint8")
    upright[:8] = 200, 100, 50
    image, grey = Image.fromarray(upright), np.full((16, 16), 77, "uint8")
    turned = Image.Exif()
    turned[0x0112] = 6
    hidden = np.dstack([upright, np.where(upright[..., 0], 255, 0).astype("uint8")])
    on_white = np.where(upright[..., :1], upright, 255)
    cases = {
        "0.JPG": (image.convert("CMYK"), {"quality": 100}, upright),
        "1.jpeg": (image.rotate(90), {"exif": turned, "quality": 100, "subsampling": 0}, upright),
        "2.png": (hidden, {}, on_white),
        "3.gif": (
            image.quantize(2),
            {"transparency": image.quantize(2).getpixel((0, 15))},
            on_white,
        ),
        "4.png": (grey, {}, np.dstack([grey] * 3)),
        "5.png": (grey.astype("uint16") * 257, {}, np.dstack([grey] * 3)),
        "6.jpg": (image, {"format": "png"}, upright),
        "6.jpg_large": (image, {"format": "png"}, upright),
        "7.webp": (image, {"lossless": True}, upright),
        "8.bmp": (np.pad(upright, [(0, 0), (5, 5), (0, 0)]), {}, upright),
    }
    for name, (content, options, _) in cases.items():
        save(tmp_path / "train" / "a" / name, content, **options)
    for path in ("train/b/x.png", "val/a/x.png"):
        save(tmp_path / path, np.roll(upright, len(path), 0))
    found = load_dataset(tmp_path).train_images[:10]
    for pixels, (name, (*_, expected)) in zip(found, cases.items(), strict=True):
        assert_allclose(pixels, expected, atol=3, err_msg=name)


@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(tmp_path, orientation, suffix):
    pixels, tags = np.random.default_rng(0).integers(0, 256, (6, 10, 3), "uint8"), Image.Exif()
    tags[0x0112] = orientation
    for name in ("train/a", "train/b", "val/a"):
        path = save(tmp_path / name / f"x.{suffix}", pixels := np.roll(pixels, 1, 0), exif=tags)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert_array_equal(load_dataset(tmp_path).test_images[0], expected)


def test_test_images_alone_are_numbered_as_the_run_numbers_them(tmp_path):
    data = write_folder(tmp_path / "data", coloured())
    run = Run(
        tmp_path,
        {"data": "x", "image_size": None},
        DataDescription.of(load_dataset(data), ((0,), (1,))),
        1,
    )
    for part in ("train", "val/a"):
        shutil.rmtree(data / part)
    assert run.test_data(str(data)).test_labels.tolist() == [1, 2] * 4
    (data / "val/b").rename(data / "val/z")
    with pytest.raises(UserError, match="Unknown class 'z'"):
        run.test_data(str(data))


def test_a_stray_test_folder_does_not_replace_a_whole_val(tmp_path):
    save(write_folder(tmp_path, coloured()) / "test/a/x.png", np.zeros((8, 8, 3), "uint8"))
    assert len(load_dataset(tmp_path).test_labels) == 12


def test_photographs_are_shown_as_imagenets_are(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 451, 3), "uint8")
    for path in ("train/a/x.png", "train/b/x.png", "val/a/x.png"):
        save(tmp_path / path, pixels := np.roll(pixels, 1, 0))
    expected = np.asarray(Image.fromarray(pixels).resize((384, 256), Image.Resampling.BILINEAR))
    assert_array_equal(load_dataset(tmp_path).test_images[0], expected[16:240, 80:304])
    assert load_dataset(tmp_path, image_size=32).train_images.shape == (2, 32, 32, 3)
    assert load_dataset(tmp_path, 32).digest != load_dataset(tmp_path, 33).digest


def test_arrays_are_resized_whole():
    small, large = load_dataset("digits"), load_dataset("digits", image_size=56)
    expected = Image.fromarray(small.test_images[3, ..., 0]).resize(
        (56, 56), Image.Resampling.BILINEAR
    )
    assert_array_equal(large.test_images[3][..., 0], expected)
    assert load_dataset("digits", 28).digest == small.digest != large.digest


def test_the_first_test_images_are_a_fair_sample(tmp_path):
    arrays = coloured(test=30) | {"test_labels": np.repeat([0, 1, 2], [20, 5, 5])}
    labels = load_dataset(write_folder(tmp_path, arrays)).test_labels
    assert np.bincount(labels[:12]).tolist() == [8, 2, 2]


@pytest.mark.parametrize(
    ("name", "content"),
    [("cut.jpg", 700), ("empty.png", 0), ("phone.HEIC", b"ftypheic"), ("page.jpg", b"%!PS-Adobe")],
)
def test_a_file_that_cannot_be_decoded_is_named_before_training(capsys, tmp_path, name, content):
    folder = photos(tmp_path / "data", quality=100)
    load_dataset(folder)  # what is remembered of the sound folder must not hide it
    whole = max((path.read_bytes() for path in folder.glob("train/a/*")), key=len)
    (folder / "val" / "b" / name).write_bytes(
        whole[:content] if isinstance(content, int) else content
    )
    flags = "--method=fgsm", f"--data={folder}", f"--workdir={tmp_path / 'run'}"
    _, err = command(capsys, "train", *flags, status=1)
    assert str(folder / "val" / "b" / name) in err and err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_folder_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    before = load_dataset(photos(tmp_path)).digest
    with monkeypatch.context() as patch:
        patch.delattr(survey, "open_picture")
        assert load_dataset(tmp_path).digest == before
    save(tmp_path / "train" / "a" / "0.jpg", np.zeros((20, 20, 3), "uint8"))
    assert load_dataset(tmp_path).digest != before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "val"), "no val/ or test/"),
        (lambda folder: (folder / "val/a").rename(folder / "val/A"), "not one of the training"),
        (lambda folder: (folder / "train/d").mkdir(), "'d' has no training images"),
        (lambda folder: (folder / "train/d").symlink_to("/nowhere"), "leads nowhere"),
        (lambda folder: (folder / "train/a/0.jpg").rename(folder / "train/0.jpg"), "in no class"),
    ],
)
def test_a_folder_that_would_lose_images_is_refused(tmp_path, spoil, cause):
    spoil(photos(tmp_path))
    with pytest.raises(UserError, match=cause):
        load_dataset(tmp_path)


def test_imagenet100_asks_for_a_folder(capsys):
    assert (
        "--data=FOLDER"
        in command(capsys, "train", "--method=fgsm", "--recipe=imagenet100", status=1)[1]
    )


def test_resized_crops_lie_in_the_image_and_span_their_range():
    random = np.random.default_rng(0)
    left, top, right, bottom = np.transpose(
        [random_box(random, (500, 375), 0.08) for _ in range(3000)]
    )
    assert left.min() == top.min() == 0 and (right.max(), bottom.max()) == (500, 375)
    areas, aspects = (right - left) * (bottom - top) / (500 * 375), (right - left) / (bottom - top)
    assert 0.079 < areas.min() < 0.085 and areas.max() > 0.95
    assert_allclose([aspects.min(), aspects.max()], [3 / 4, 4 / 3], atol=0.01)
    assert random_box(random, (1000, 3), 0.5) == (498, 0, 502, 3)
