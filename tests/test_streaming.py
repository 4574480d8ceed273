"""Data that does not stay on the device."""

import collections
import time
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from co_jax import hardware
from co_jax.data import load_dataset
from co_jax.data.batches import Selection
from co_jax.data.pictures import Pictures
from co_jax.data.stream import Stream
from co_jax.errors import UserError
from co_jax.runs.run import Run
from co_jax.training import train
from co_jax.training.forks import fork_config
from co_jax.training.replay import zoom
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.commands import command
from tests.folders import coloured, photos, write_folder
from tests.runs import MODEL, Watcher, keep_only, results, trained
from tests.test_buckets import started
from tests.test_devices import in_two_processes

CROPS = ("augmentation.resized_crop=0.3", "image_size=8", "audit=true")


def weights(run):
    return [row["weights_sha256"] for row in run.metrics()]


@pytest.mark.optimised
def test_what_does_not_fit_streams_unasked_and_trains_alike(unbroken, tmp_path, monkeypatch):
    assert Trainer(tiny.config(), tiny.dataset()).stream is None
    monkeypatch.setattr(hardware, "MOST_RESIDENT_BYTES", 1000)
    assert Trainer(tiny.config(), tiny.dataset()).stream
    assert weights(trained(tmp_path)) == weights(unbroken)


@pytest.mark.optimised
def test_a_folder_streams_to_the_weights_of_its_arrays(tmp_path):
    folder = write_folder(tmp_path / "data", coloured())
    np.savez(tmp_path / "data.npz", **coloured())
    for name, data, stream in (("a", tmp_path / "data.npz", False), ("b", folder, True)):
        train(tiny.config(data=str(data), stream=stream, epochs=2), tmp_path / name)
    assert weights(Run.open(tmp_path / "a")) == weights(Run.open(tmp_path / "b"))


def test_resume_zoom_fork_and_the_other_commands_with_resized_crops(tmp_path, capsys):
    config = tiny.config("rs_fgsm", *CROPS, data=str(photos(tmp_path / "data", 50)))
    train(config, tmp_path / "whole")
    whole = Run.open(tmp_path / "whole", model=MODEL)
    for stop_at in (1, 6, None):
        train(config, tmp_path / "broken", Watcher(stop_at))
    assert weights(Run.open(tmp_path / "broken")) == weights(whole)
    assert zoom(whole, whole.dataset(), 1, 3, every=3, examples=4, frames=2).exact
    keep_only(whole, 16)
    fork, parent = fork_config(f"{whole.path}:2", model=MODEL)
    train(fork, tmp_path / "fork", parent=parent)
    assert weights(Run.open(tmp_path / "fork")) == weights(whole)[2:]
    flags = f"--workdir={whole.path}", f"--model={MODEL}", "--checkpoint=final", "--attacks=fgsm"
    assert "6 images" in command(capsys, "evaluate", *flags)[0]


def test_a_batch_depends_on_its_seed_and_step_alone(tmp_path):
    data = load_dataset(photos(tmp_path), 8)
    order = np.arange(24).reshape(3, 8)

    def read(seed, *steps):
        stream = Stream(Selection.of(data.train_images, data.train_labels), 8, seed, 0.3)
        return [np.asarray(stream.at(step, order).pixels) for step in steps]

    onward = read(0, 0, 1, 2, 3, 4)
    assert_array_equal(read(0, 4, 1, 1, 2), [onward[step] for step in (4, 1, 1, 2)])
    assert (onward[0] != onward[3]).any() and (onward[0] != read(1, 0)[0]).any()


def test_a_file_that_goes_missing_is_named(tmp_path):
    trainer = Trainer(tiny.config("fgsm", *CROPS, validation=0), load_dataset(photos(tmp_path)))
    (tmp_path / "train" / "a" / "3.jpg").unlink()
    with pytest.raises(UserError, match=r"3\.jpg can no longer be read"):
        trainer.advance(trainer.initial_state(), 0, 2)


def test_the_stream_holds_no_more_for_ten_times_the_images(monkeypatch):
    monkeypatch.setattr("co_jax.data.pictures.MOST_THREADS", 2)

    def peak(count):
        pictures = Pictures.of(np.zeros((1, 8, 8, 3), "uint8"), 128).part(np.zeros(count, int))
        stream, order = (
            Stream(Selection.of(pictures, np.zeros(count)), 8, 0, None),
            np.arange(count).reshape(-1, 8),
        )
        tracemalloc.start()
        collections.deque((stream.at(step, order) for step in range(len(order))), maxlen=0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(8)  # imports
    assert peak(2000) < 2000 * 128 * 128 * 3 / 10


def test_a_method_that_keeps_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(hardware, "device_memory", lambda: 5000)
    with pytest.raises(UserError, match="more than a device holds"):
        Trainer(tiny.config("fgsm_mep"), tiny.dataset())


def counting_reads():
    """Imported by each process of the test below, as its measurement."""
    import atexit
    import sys

    from co_jax.data import stream

    read, counts = stream.decode_elsewhere, []

    def counted(pictures, *arguments):
        counts.append(len(pictures))
        return read(pictures, *arguments)

    stream.decode_elsewhere = counted
    atexit.register(lambda: print(f"cropped {sum(counts)} images", file=sys.stderr))
    return lambda key, classifier, batch, epsilon: {"radius": epsilon}


@pytest.mark.long
def test_two_processes_each_read_their_share(tmp_path):
    (tmp_path / "count.py").write_text(
        "from tests.test_streaming import *\nnothing = counting_reads()\n"
    )
    data = photos(tmp_path / "data", 50)
    flags = [*tiny.flags(data, tmp_path / "two"), *(f"--set={each}" for each in CROPS)]
    for _, err in in_two_processes([*flags, f"--measurement={tmp_path / 'count.py'}:nothing"]):
        assert f"cropped {16 * 12 // 2} images" in err
    train(tiny.config("rs_fgsm", *CROPS, data=str(data)), tmp_path / "one")
    one, two = (Run.open(tmp_path / name).metrics()[0]["train_loss"] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_a_folder_of_cifar_10_streams_through_five_kills(cifar10_path, tmp_path, processes):
    data = load_dataset(str(cifar10_path))
    parts = (f"{split}_{part}" for split in ("train", "test") for part in ("images", "labels"))
    arrays = {name: getattr(data, name)[:5000] for name in parts}
    folder = write_folder(tmp_path / "data", arrays, data.class_names)
    flags = ["--method=rs_fgsm_wo_proj", "--recipe=cyclic", "--model=mnist_cnn", f"--data={folder}"]
    settings = [
        "stream=true",
        "checkpoint_seconds=0.3",
        "measure=false",
        "optimizer.kind=adam",
        "optimizer.learning_rate=0.002",
    ]
    flags += [
        "--epochs=12",
        "--epsilon=4/255",
        "--validation=100",
        *(f"--set={each}" for each in settings),
    ]

    def saved():
        return max(
            (
                int(path.name)
                for path in tmp_path.glob("run/checkpoints/*[0-9]")
                if path.name.isdecimal()
            ),
            default=0,
        )

    for _ in range(5):
        reached = saved()
        running, _ = started(tmp_path, [*flags, f"--workdir={tmp_path / 'run'}"], processes)
        while saved() < reached + 20 and running[0].poll() is None:
            time.sleep(0.02)
        for process in running:
            process.kill()
        [tiny.finish(process, -9) for process in running]
    for name in ("run", "whole"):
        list(
            map(
                tiny.finish,
                started(tmp_path, [*flags, f"--workdir={tmp_path / name}"], processes)[0],
            )
        )
    run, whole = Run.open(tmp_path / "run"), Run.open(tmp_path / "whole")
    assert results(run) == results(whole) and run.metrics()[-1]["clean_accuracy"] > 0.25
