"""Batches that are read ahead, for data that does not stay on the device.

A batch depends on the seed and its step alone, so a stream can begin at any step, on any hosts.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from co_jax import devices
from co_jax.data.batches import Examples, Selection, StreamedBatch
from co_jax.data.decoders import decode_elsewhere
from co_jax.data.extra import ExtraImages
from co_jax.data.pictures import thread_count

PIECE = 32  # images to a task, as handing one over costs about a photograph's time
BATCHES_AHEAD = 2
EXTRA_BATCHES_AHEAD = 8  # each in a thread, as a disk answers many requests at once


class _Sharded:
    """A batch, padded to fill every device."""

    def __init__(self, batch_size: int, image_shape: tuple[int, ...]) -> None:
        self.sharding = devices.by_image()
        count = self.sharding.num_devices
        self.shape = (math.ceil(batch_size / count) * count, *image_shape)
        # By device, its places in the batch. This host reads no others.
        self.shares = {
            device: np.arange(self.shape[0])[index[0]] % batch_size
            for device, index in self.sharding.addressable_devices_indices_map(self.shape).items()
            if index
        }
        self.places = np.concatenate(list(self.shares.values()))

    def placed(self, rows: np.ndarray) -> jax.Array:
        """From a row for each of `places`."""
        parts = jax.device_put(np.split(rows, len(self.shares)), list(self.shares))
        shape = self.shape[0], *rows.shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self.sharding, parts)


class Stream(_Sharded):
    """Training images, which Grain decodes."""

    def __init__(self, images: Selection, batch_size: int, seed: int, crop: float | None) -> None:
        super().__init__(batch_size, images.pictures.image_shape)
        self.pictures, self.seed, self.crop = images.pictures, seed, crop
        self.labels, self.positions = devices.replicate((images.labels, images.positions))
        self._batches: Iterator[np.ndarray] = iter(())
        self._latest: tuple[int, StreamedBatch] | None = None

    def abstract(self) -> StreamedBatch:
        pixels: Any = jax.ShapeDtypeStruct(self.shape, np.uint8, sharding=self.sharding)
        return StreamedBatch(pixels, self.labels, self.positions)

    def at(self, step: int, order: jax.Array) -> StreamedBatch:
        """`order` is that of the step's epoch."""
        if self._latest and self._latest[0] == step:
            return self._latest[1]
        follows = self._latest and self._latest[0] == step - 1 and step % len(order)
        self._latest = None  # until it is read, as that may fail
        if not follows:
            self._batches = self._read_from(step, np.asarray(order)[step % len(order) :])
        pixels = self.placed(next(self._batches))
        self._latest = step, StreamedBatch(pixels, self.labels, self.positions)
        return self._latest[1]

    def _read_from(self, first_step: int, order: np.ndarray) -> Iterator[np.ndarray]:
        import grain

        pieces = np.array_split(self.places, math.ceil(len(self.places) / PIECE))
        pictures, seed, crop = self.pictures, self.seed, self.crop

        def read_piece(number: int) -> np.ndarray:
            batch, piece = divmod(number, len(pieces))
            seeds = [(seed, first_step + batch, place) for place in pieces[piece].tolist()]
            return decode_elsewhere(pictures.part(order[batch, pieces[piece]]), seeds, crop)

        threads = 2 * thread_count()  # they only wait, so that each worker has its next task
        options = grain.ReadOptions(threads, max(BATCHES_AHEAD * len(pieces), threads))
        tasks = grain.MapDataset.range(len(order) * len(pieces)).map(read_piece)
        return iter(tasks.to_iter_dataset(options).batch(len(pieces), batch_fn=np.concatenate))


class ExtraStream(_Sharded):
    """Each batch's extra images, at their places in it. Other places have the position -1."""

    def __init__(
        self, images: ExtraImages, share: float, batch_size: int, seed: int, first_position: int
    ) -> None:
        super().__init__(batch_size, images.parts[0].image_shape)
        self.images, self.seed, self.first_position = images, seed, first_position
        self.batch_size, self.count = batch_size, int(round(share * batch_size, 6))
        # Spread evenly, so that each device, and an audit of the first images, has the same mix.
        self.is_extra = self.places * self.count % batch_size < self.count
        self._threads = ThreadPoolExecutor(EXTRA_BATCHES_AHEAD)
        self._ahead: dict[int, Future[Examples]] = {}

    def abstract(self) -> Examples:
        pixels: Any = jax.ShapeDtypeStruct(self.shape, np.uint8, sharding=self.sharding)
        numbers: Any = jax.ShapeDtypeStruct(self.shape[:1], np.int32, sharding=self.sharding)
        return Examples(pixels, numbers, numbers)

    def at(self, step: int) -> Examples:
        self._ahead = {
            each: self._ahead.get(each) or self._threads.submit(self._read, each)
            for each in range(step, step + EXTRA_BATCHES_AHEAD)
        }
        return self._ahead[step].result()

    def _read(self, step: int) -> Examples:
        chosen, count = self.is_extra, len(self.places)
        drawn = self.images.draw(self.seed, step, self.batch_size)[self.places[chosen]]
        pixels = np.zeros((count, *self.shape[1:]), np.uint8)
        labels, positions = np.full((2, count), -1, np.int32)
        pixels[chosen], labels[chosen] = self.images.read(drawn)
        positions[chosen] = self.first_position + drawn
        return Examples(self.placed(pixels), self.placed(labels), self.placed(positions))
