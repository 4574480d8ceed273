"""Streams JPEGs as resized crops, through Grain and through PyTorch's DataLoader. For workers."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from co_jax.data import load_dataset
from co_jax.data.pictures import Pictures, thread_count
from experiments.benchmark.jobs import peak_resident_bytes

SIZE, LEAST_AREA = 224, 0.08
DISTINCT = 64  # files; the rest are links to those


def write_photographs(folder: Path, count: int) -> Path:
    """Of ImageNet's usual size and weight: 500×375, and about 100 kB."""
    random = np.random.default_rng(0)
    names = [f"train/{index % 2}/{index}.jpg" for index in range(count)]
    paths = [folder / name for name in [*names, "val/0/0.jpg"]]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if DISTINCT <= index < count:  # the test image must be no training image
            os.link(paths[index % DISTINCT], path)
            continue
        coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8))
        pixels = np.asarray(coarse.resize((500, 375))) + random.normal(0, 14, (375, 500, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return folder


class _Epochs:
    def __init__(self, folder: Path, batch_size: int, count: int) -> None:
        dataset = load_dataset(str(folder), SIZE)
        self.pictures, self.labels = Pictures.of(dataset.train_images), dataset.train_labels
        self.batches, self.batch_size = min(count, len(self.labels)) // batch_size, batch_size
        self.epoch = 0

    def peak(self) -> int:
        return peak_resident_bytes()


class GrainEpochs(_Epochs):
    def run(self) -> int:
        """Returns the images that reached the device."""
        from co_jax.data.batches import Selection
        from co_jax.data.stream import Stream

        stream = Stream(Selection.of(self.pictures, self.labels), self.batch_size, 0, LEAST_AREA)
        order: Any = np.random.default_rng(self.epoch).permutation(len(self.labels))
        order = np.resize(order, (self.batches, self.batch_size))
        self.epoch += 1
        batches = (stream.at(step, order).pixels for step in range(self.batches))
        return sum(len(pixels.block_until_ready()) for pixels in batches)


class LoaderEpochs(_Epochs):
    """The same Pillow calls, in as many worker processes as ours."""

    loader: Any = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        pixels = self.pictures.read_cropped(index, np.random.default_rng(index), LEAST_AREA)
        return np.array(pixels), self.labels[index]

    def run(self) -> int:
        from torch.utils import data

        source: Any = self
        if self.loader is None:
            sampler = data.RandomSampler(source, num_samples=self.batches * self.batch_size)
            self.loader = data.DataLoader(
                source,
                self.batch_size,
                sampler=sampler,
                num_workers=thread_count(),
                persistent_workers=True,
            )
        return sum(len(pixels) for pixels, _ in self.loader)
