"""Local data: every edition gives its clean twin's arrays, and bad data gets one clear line."""

import gzip
import hashlib
import io
import pickle
import shutil
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest

from co_jax.data import NAMES, dataset, load_dataset, npz
from co_jax.errors import UserError

KEYS = ("train_images", "train_labels", "test_images", "test_labels")
KERAS_KEYS = ("x_train", "y_train", "x_test", "y_test")
FINE_NAMES = [f"kind_{number}" for number in range(100)]


def twin(shape=(32, 32, 3), classes=10):
    random = np.random.default_rng(0)
    arrays = []
    for count in (5 * classes, classes):
        arrays += [random.integers(0, 256, (count, *shape), np.uint8)]
        arrays += [random.permutation(count).astype(np.int32) % classes]
    return dict(zip(KEYS, arrays, strict=True))


def assert_holds(data, arrays):
    for key in KEYS:
        np.testing.assert_array_equal(getattr(data, key), arrays[key], strict=True)


def refusal(source):
    with pytest.raises(UserError) as caught:
        load_dataset(str(source))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def planes(images):
    return np.concatenate([images[..., colour].reshape(len(images), -1) for colour in range(3)], 1)


def python2_pickle(entries):
    """As the published files are: protocol 2, with bytes and text both written as `str`."""

    class Pickler(pickle._Pickler):
        def save_text(self, value):
            value = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(value)) + value)

        dispatch = pickle._Pickler.dispatch | {bytes: save_text, str: save_text}

    file = io.BytesIO()
    Pickler(file, 2).dump(entries)
    return file.getvalue().replace(b"numpy._core.", b"numpy.core.")


def cifar_files(arrays, classes, edition, dumps=python2_pickle):
    images, labels = arrays["train_images"], arrays["train_labels"]
    test = arrays["test_images"], arrays["test_labels"]
    if classes == 10:
        names = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
        batches = [*zip(np.split(images, 5), np.split(labels, 5), strict=True), test]
    else:
        names, batches = ["train", "test"], [(images, labels), test]
    files = {}
    for name, (x, y) in zip(names, batches, strict=True):
        if edition == "binary":
            columns = [y] if classes == 10 else [y // 5, y]
            files[f"{name}.bin"] = np.column_stack([*columns, planes(x)]).astype(np.uint8).tobytes()
        else:
            columns = (
                {"labels": y} if classes == 10 else {"fine_labels": y, "coarse_labels": y // 5}
            )
            lists = {key: value.tolist() for key, value in columns.items()}
            files[name] = dumps({"data": planes(x), "filenames": ["a.png"] * len(x), **lists})
    if classes == 100 and edition == "binary":
        files["fine_label_names.txt"] = "\n".join(FINE_NAMES).encode() + b"\n\n"
    elif classes == 100:
        files["meta"] = dumps({"fine_label_names": FINE_NAMES})
    return files


def idx_files(arrays):
    files = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"].astype(np.uint8)
        header = struct.pack(">4I", 2051, *images.shape[:3])
        files[f"{prefix}-images-idx3-ubyte"] = header + images.tobytes()
        files[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2I", 2049, len(labels)) + bytes(labels)
    return files


def gzipped(files):
    return {f"{name}.gz": gzip.compress(content, 1) for name, content in files.items()}


def write_folder(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def write_tar(path, files, folder="inner"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in sorted(files, reverse=True):  # the published archives are out of order too
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(files[name])
            archive.addfile(member, io.BytesIO(files[name]))
    path.write_bytes(gzip.compress(file.getvalue(), 1) if path.suffix == ".gz" else file.getvalue())
    return path


def write_npz(folder, arrays):
    np.savez(folder / "mine.npz", **arrays)
    return folder / "mine.npz"


@pytest.mark.parametrize("form", ["tar.gz", "tar", "folder", "root", "root of the archive"])
@pytest.mark.parametrize(
    ("classes", "edition", "folder"),
    [
        (10, "binary", "cifar-10-batches-bin"),
        (10, "python", "cifar-10-batches-py"),
        (100, "binary", "cifar-100-binary"),
        (100, "python", "cifar-100-python"),
    ],
)
def test_cifar_in_every_edition(tmp_path, classes, edition, folder, form):
    arrays = twin(classes=classes)
    files = cifar_files(arrays, classes, edition)
    if form in ("folder", "root"):
        path = write_folder(tmp_path / folder, files)
    else:
        suffix = "tar" if form == "tar" else "tar.gz"
        path = write_tar(tmp_path / f"cifar-{classes}-{edition}.{suffix}", files, folder)
    data = load_dataset(str(tmp_path if form.startswith("root") else path))
    assert_holds(data, arrays)
    assert data.num_classes == classes
    assert data.class_names[3] == ("cat" if classes == 10 else "kind_3")


@pytest.mark.parametrize("protocol", range(6))
def test_cifar_pickled_again_by_python_3(tmp_path, protocol):
    def dumps(entries):
        entries["labels"] = list(np.array(entries["labels"]))  # NumPy scalars
        return pickle.dumps({key.encode(): value for key, value in entries.items()}, protocol)

    arrays = twin()
    write_folder(tmp_path, cifar_files(arrays, 10, "python", dumps))
    assert_holds(load_dataset(str(tmp_path)), arrays)


@pytest.mark.parametrize("form", ["plain", "gzipped", "dotted", "torchvision", "tar", "keras"])
def test_mnist_in_every_edition(tmp_path, form):
    arrays = twin((28, 28, 1))
    files, path = idx_files(arrays), tmp_path
    if form == "keras":
        values = (np.squeeze(arrays[key]).astype(np.uint8) for key in KEYS)
        path = write_npz(tmp_path, dict(zip(KERAS_KEYS, values, strict=True)))
    elif form == "tar":
        path = write_tar(tmp_path / "mnist.tar", gzipped(files))
    elif form == "torchvision":
        write_folder(tmp_path / "MNIST" / "raw", files | gzipped(files))
    elif form == "dotted":
        write_folder(tmp_path, {name.replace("-idx", ".idx"): files[name] for name in files})
    else:
        write_folder(tmp_path, gzipped(files) if form == "gzipped" else files)
    assert_holds(load_dataset(str(path)), arrays)


def changed(arrays, part, change):
    return {key: change(value) if part in key else value for key, value in arrays.items()}


@pytest.mark.parametrize(("shape", "classes"), [((9, 14, 3), 2), ((8, 8, 1), 300), ((3, 3, 1), 3)])
@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("images", lambda x: x),
        ("images", lambda x: x.transpose(0, 3, 1, 2)),
        ("images", lambda x: x[..., 0] if x.shape[-1] == 1 else x),
        ("images", np.asfortranarray),
        ("images", lambda x: x.astype(np.int64)),
        ("images", lambda x: x / 255),
        ("images", lambda x: (x / 255).astype(np.float16)),
        ("images", lambda x: ((x + 0.2 * (-1.0) ** x) / 255).astype(np.float32)),  # rounded
        ("labels", lambda y: y[:, None]),
        ("labels", lambda y: y.astype(np.float32)),
    ],
)
def test_npz_in_every_form(tmp_path, shape, classes, part, change):
    arrays = twin(shape, classes)
    data = load_dataset(str(write_npz(tmp_path, changed(arrays, part, change))))
    assert_holds(data, arrays)
    assert data.num_classes == classes


def test_npz_may_name_its_classes(tmp_path):
    names = ["unused", "<b>&", "50%"]
    arrays = changed(twin((8, 8, 1), 2), "labels", lambda y: y + 1)
    data = load_dataset(str(write_npz(tmp_path, arrays | {"class_names": names})))
    assert (data.num_classes, list(data.class_names)) == (3, names)


def with_first(value):
    def change(array):
        array = array.astype(np.float64)
        array.flat[0] = value
        return array

    return change


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("images", lambda x: (x - x.mean()) / x.std(), "standardised"),
        ("images", lambda x: x.astype(np.float32), "Divide by 255"),
        ("images", lambda x: x.astype(np.uint16) * 257, "0..255"),
        ("images", lambda x: x // 128, "multiply by 255"),
        ("images", lambda x: x / 255 / 255, "divided by 255 twice"),
        ("train_images", lambda x: np.float16(x / 255 / 255), "divided by 255 twice"),
        ("test_images", lambda x: np.float32(x / 255 / 255), "divided by 255 twice"),
        ("images", lambda x: x / 4095 / 4, "too faint"),
        ("test_images", with_first(np.nan), "test images hold NaN"),
        ("train_images", with_first(np.inf), "infinity"),
        ("images", lambda x: x.reshape(len(x), -1), "Reshape"),
        ("images", lambda x: x[:, :3], "ambiguous"),
        ("images", lambda x: x.astype(str), "Use uint8"),
        ("images", lambda x: x.astype(object), "pickled objects"),
        ("test_images", lambda x: x[:, :6], "one size"),
        ("test", lambda x: x[:0], "no test images"),
        ("train_labels", lambda y: y[1:], "50 training images but 49 labels"),
        ("train_labels", with_first(-1), "label -1 is out of range"),
        ("train_labels", with_first(0.5), "label 0.5 is out of range"),
        ("train_labels", with_first(2**32), "out of range"),
        ("train_labels", with_first(255), "out of range"),
        ("train_labels", with_first(np.nan), "labels hold NaN"),
        ("test_labels", with_first(10), "test label 10 is out of range"),
        ("labels", lambda y: y + 1, "Number them from 0"),
        ("labels", lambda y: y * 0, "one class"),
        ("labels", lambda y: np.eye(10)[y], "one-hot"),
        ("labels", lambda y: y.astype(str), "Number the classes"),
    ],
)
def test_wrong_arrays_are_refused_with_the_cause(tmp_path, part, change, cause):
    message = refusal(write_npz(tmp_path, changed(twin((8, 8, 3)), part, change)))
    assert cause in message
    assert "mine.npz" in message


def test_npz_with_other_keys_is_told_the_right_ones(tmp_path):
    message = refusal(write_npz(tmp_path, {"pictures": np.zeros(3)}))
    assert all(word in message for word in ("pictures", "train_images", "x_train"))


@pytest.mark.parametrize("keys", [KEYS[2:], KERAS_KEYS[2:]])
def test_test_images_alone_load_and_do_not_train(tmp_path, keys):
    from co_jax.options import make_config
    from co_jax.training import train

    images, labels = twin((8, 8, 1))["test_images"], np.full(10, 3)
    path = write_npz(tmp_path, dict(zip(keys, (images, labels), strict=True)))
    data = load_dataset(str(path))
    np.testing.assert_array_equal(data.test_images, images)
    assert (data.train_images.shape, data.test_labels.tolist()) == ((0, 8, 8, 1), [3] * 10)
    with pytest.raises(UserError, match=r"only test images.*train_images"):
        train(make_config("fgsm", "demo", data=str(path)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_half_a_training_split_is_not_taken_for_none(tmp_path):
    arrays = {key: value for key, value in twin((8, 8, 1)).items() if key != "train_labels"}
    assert "needs train_images, train_labels" in refusal(write_npz(tmp_path, arrays))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("is_directory_wrong_too", [False, True])
def test_a_small_npz_that_declares_gigabytes(tmp_path, compression, is_directory_wrong_too):
    path = write_npz(tmp_path, {key: np.zeros(1) for key in KEYS[1:]})
    with zipfile.ZipFile(path, "a", compression) as archive:
        with archive.open("train_images.npy", "w") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 32, 32, 3)}
            np.lib.format.write_array_header_1_0(file, header)
        if is_directory_wrong_too:
            archive.getinfo("train_images.npy").file_size = 4 * 10**9
    tracemalloc.start()
    try:
        assert "damaged (train_images declares 3,072,000,000 bytes but holds" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_data_that_does_not_fit_in_memory_is_named_as_the_cause(tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    path = write_npz(tmp_path, twin())
    monkeypatch.setattr(npz, "read_array", exhausted)
    assert "does not fit in memory" in refusal(path)
    monkeypatch.setattr("os.sysconf", lambda _: 100)
    assert "this machine's memory is smaller" in refusal(path)


@pytest.mark.parametrize("damage", ["half", "last bytes", "flipped bit"])
@pytest.mark.parametrize("form", ["tar.gz", "npz", "idx.gz"])
def test_a_damaged_download_is_noticed(tmp_path, form, damage):
    if form == "tar.gz":
        path = source = write_tar(tmp_path / "c.tar.gz", cifar_files(twin(), 10, "binary"))
    elif form == "npz":
        path = source = write_npz(tmp_path, twin())
    else:
        source = write_folder(tmp_path, gzipped(idx_files(twin((28, 28, 1)))))
        path = source / "train-images-idx3-ubyte.gz"
    content = bytearray(path.read_bytes())
    if damage == "flipped bit":
        content[len(content) // 2] ^= 1
    path.write_bytes(
        {"half": content[: len(content) // 2], "last bytes": content[:-3]}.get(damage, content)
    )
    assert "truncated or damaged" in refusal(source)


@pytest.mark.parametrize(
    ("edition", "name", "lost", "cause"),
    [
        ("binary", "data_batch_2.bin", 100, "truncated"),
        ("binary", "data_batch_2.bin", 3073, "truncated"),
        ("binary", "test_batch.bin", 1, "truncated"),
        ("python", "data_batch_2", 100, "not a whole pickle"),
        ("idx", "t10k-images-idx3-ubyte", 784, "truncated"),
        ("idx", "t10k-labels-idx1-ubyte", 15, "not an IDX file"),
    ],
)
def test_a_short_or_missing_file_is_named(tmp_path, edition, name, lost, cause):
    files = idx_files(twin((28, 28, 1))) if edition == "idx" else cifar_files(twin(), 10, edition)
    write_folder(tmp_path, files | {name: files[name][:-lost]})
    assert f"{name} is {cause}" in refusal(tmp_path)
    (tmp_path / name).unlink()
    assert f"lacks {name}" in refusal(tmp_path)


def test_wrong_places_get_the_choices(tmp_path):
    for source in ("cifar_10", "", tmp_path / "absent", "~nobody-at-all/data"):
        assert all(name in refusal(source) for name in (*NAMES, "tfds:NAME", ".npz"))
    assert "holds no data set" in refusal(tmp_path)
    assert "is not a folder of images" in refusal(write_folder(tmp_path, {"a.txt": b"a"}) / "a.txt")
    mnist = write_folder(tmp_path / "MNIST" / "raw", gzipped(idx_files(twin((28, 28, 1)))))
    assert "Pass its folder" in refusal(mnist / "train-images-idx3-ubyte.gz")
    write_folder(tmp_path / "cifar-10-batches-bin", cifar_files(twin(), 10, "binary"))
    assert all(word in refusal(tmp_path) for word in ("several", "cifar-10-batches-bin", "MNIST"))


def test_a_pickle_runs_no_code(tmp_path):
    class Copier:
        def __reduce__(self):
            return shutil.copy, (str(tmp_path / "test_batch"), str(tmp_path / "copy"))

    files = cifar_files(twin(), 10, "python")
    for content, cause in (
        (pickle.dumps({"data": Copier()}), "shutil.copy"),
        (pickle.dumps({"data": np.array([None])}), "array of object"),
        (b"\x80\x02}r\xff\xff\xff\x00.", "an index lies outside"),
    ):
        write_folder(tmp_path, files | {"data_batch_1": content})
        assert cause in refusal(tmp_path)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("form", ["npz", "tar", "file", "gzip"])
def test_the_size_limit_holds_before_allocating(tmp_path, monkeypatch, form):
    path = tmp_path
    if form == "npz":
        path = write_npz(tmp_path, {key: np.zeros(1) for key in KEYS[1:]})
        with zipfile.ZipFile(path, "a") as archive, archive.open("train_images.npy", "w") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 32, 32, 3)}
            np.lib.format.write_array_header_1_0(file, header)
    elif form == "tar":
        path, member = tmp_path / "large.tar", tarfile.TarInfo("train.bin")
        member.size = 2**35
        path.write_bytes(member.tobuf(tarfile.GNU_FORMAT))
    else:
        monkeypatch.setattr(dataset, "MAX_BYTES", 2**24)
        files = {"train-images-idx3-ubyte": bytes(2**25)}
        write_folder(tmp_path, gzipped(files) if form == "gzip" else files)
    tracemalloc.start()
    try:
        assert "past the limit" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_the_digest_follows_the_arrays_alone(tmp_path):
    def digest(arrays):
        return load_dataset(str(write_npz(tmp_path, arrays))).digest

    arrays = twin()
    cifar = write_tar(tmp_path / "c.tar", cifar_files(arrays, 10, "python"))
    assert load_dataset(str(cifar)).digest == digest(arrays)
    others = [changed(arrays, key, lambda x: np.roll(x, 1)) for key in KEYS]
    others += [changed(arrays, "images", lambda x: x.reshape(-1, 16, 64, 3)), arrays]
    assert len({digest(other) for other in others}) == 6


def test_digits_are_scikit_learns_resized():
    from PIL import Image
    from sklearn.datasets import load_digits

    data, original = load_dataset("digits"), load_digits()
    assert (data.train_images.shape, data.test_images.shape) == (
        (1437, 28, 28, 1),
        (360, 28, 28, 1),
    )
    np.testing.assert_array_equal(data.test_labels, original.target[::5])
    np.testing.assert_array_equal(data.train_labels, np.delete(original.target, np.s_[::5]))
    for ours, small in zip(data.test_images, original.images[::5], strict=True):
        resized = Image.fromarray(np.float32(small * 255 / 16)).resize((28, 28), Image.BILINEAR)
        np.testing.assert_allclose(ours[..., 0], resized, atol=0.501)


def test_real_cifar10_has_the_official_checksums(cifar10_path, tmp_path):
    data = load_dataset(str(cifar10_path))
    files = cifar_files(vars(data), 10, "binary")
    assert [hashlib.sha1(content).hexdigest()[:12] for content in files.values()] == [
        *("aadd24acce27", "c0ba65cce705", "1dd00a74ab1d"),
        *("aab85764eb35", "26e2849e66a8", "67eb016db431"),
    ]
    write_folder(tmp_path, files | {"test_batch.bin": files["test_batch.bin"][:-3073]})
    assert "test_batch.bin is truncated" in refusal(tmp_path)


def test_real_mnist_has_the_official_checksum(mnist_path):
    data = load_dataset(str(mnist_path))
    content = idx_files(vars(data))["train-images-idx3-ubyte"]
    assert hashlib.md5(content).hexdigest() == "6bbc9ace898e44ae57da46a324031adb"
    assert data.test_labels[:5].tolist() == [7, 2, 1, 0, 4]
