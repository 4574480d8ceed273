"""Folders of images, and the published layouts of SVHN and Tiny-ImageNet."""

import io

import numpy as np
from PIL import Image


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def write_folder(folder, arrays, names="abc", test="val"):
    for split, name in (("train", "train"), ("test", test)):
        pairs = zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)
        for index, (pixels, label) in enumerate(pairs):
            save(folder / name / names[label] / f"{index:05}.png", np.squeeze(pixels))
    return folder


def coloured(train=48, test=12, side=8, channels=3):
    """Sorted by class for training and in turn for testing, as a folder is read."""
    rng = np.random.default_rng(0)
    labels = np.concatenate([np.sort(np.arange(train) % 3), np.arange(test) % 3]).astype("int32")
    shape = (side, side, channels)
    noisy = rng.uniform(0, 255, (3, *shape))[labels] + rng.normal(0, 60, (len(labels), *shape))
    images = noisy.clip(0, 255).astype("uint8")
    return {
        "train_images": images[:train],
        "train_labels": labels[:train],
        "test_images": images[train:],
        "test_labels": labels[train:],
    }


def photos(folder, count=24, **options):
    """JPEGs of many sizes."""
    rng = np.random.default_rng(0)
    for index in range(count + 6):
        pixels = rng.integers(0, 256, (*rng.integers(10, 40, 2), 3), "uint8")
        split = "train" if index < count else "val"
        save(folder / split / "abc"[index % 3] / f"{index}.jpg", pixels, **options)
    return folder


def tiny_imagenet_files():
    """By path, each file's content; and the arrays that they hold."""
    rng, wnids = np.random.default_rng(0), ["n09", "n01", "n05"]
    files, arrays = {"wnids.txt": "\n".join(wnids).encode(), "words.txt": b"n01\tfish\n"}, {}

    def jpeg(path, is_grey):
        buffer = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (64, 64, 3)[: 3 - is_grey], "uint8")).save(
            buffer, "jpeg"
        )
        files[path] = buffer.getvalue()
        return np.asarray(Image.open(buffer).convert("RGB"))

    train = [(wnid, index) for wnid in sorted(wnids) for index in range(2)]
    arrays["train_images"] = np.stack([jpeg(f"train/{w}/images/{w}_{i}.JPEG", i) for w, i in train])
    arrays["train_labels"] = np.repeat([0, 1, 2], 2)
    files |= {f"train/{wnid}/{wnid}_boxes.txt": b"0 0 1 1" for wnid in wnids}
    arrays["test_images"] = np.stack([jpeg(f"val/images/val_{i}.JPEG", i == 3) for i in range(12)])
    arrays["test_labels"] = np.array([2, 0, 1] * 4)
    lines = (f"val_{i}.JPEG\t{wnids[i % 3]}\t0\t0\t9\t9\n" for i in range(12))
    files["val/val_annotations.txt"] = "".join(lines).encode()
    jpeg("test/images/test_0.JPEG", False)
    return {f"tiny-imagenet-200/{path}": content for path, content in files.items()}, arrays
