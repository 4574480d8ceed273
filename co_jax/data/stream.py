"""Batches that Grain reads ahead, for data that does not stay on the device.

A batch depends on the seed and its step alone, so a stream can begin at any step, on any hosts.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from co_jax import devices
from co_jax.data.batches import Selection, StreamedBatch
from co_jax.data.decoders import decode_elsewhere
from co_jax.data.pictures import thread_count

PIECE = 32  # images to a task, as handing one over costs about a photograph's time
BATCHES_AHEAD = 2


class Stream:
    def __init__(self, images: Selection, batch_size: int, seed: int, crop: float | None) -> None:
        self.pictures, self.seed, self.crop = images.pictures, seed, crop
        self.labels, self.positions = devices.replicate((images.labels, images.positions))
        self.sharding = devices.by_image()
        count = self.sharding.num_devices
        self.shape = (math.ceil(batch_size / count) * count, *self.pictures.image_shape)
        # By device, its places in the batch. This host reads no others.
        self.shares = {
            device: np.arange(self.shape[0])[index[0]] % batch_size
            for device, index in self.sharding.addressable_devices_indices_map(self.shape).items()
            if index
        }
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
        parts = np.split(next(self._batches), len(self.shares))
        placed = jax.device_put(parts, list(self.shares))
        pixels = jax.make_array_from_single_device_arrays(self.shape, self.sharding, placed)
        self._latest = step, StreamedBatch(pixels, self.labels, self.positions)
        return self._latest[1]

    def _read_from(self, first_step: int, order: np.ndarray) -> Iterator[np.ndarray]:
        import grain

        places = np.concatenate(list(self.shares.values()))
        pieces = np.array_split(places, math.ceil(len(places) / PIECE))
        pictures, seed, crop = self.pictures, self.seed, self.crop

        def read_piece(number: int) -> np.ndarray:
            batch, piece = divmod(number, len(pieces))
            seeds = [(seed, first_step + batch, place) for place in pieces[piece].tolist()]
            return decode_elsewhere(pictures.part(order[batch, pieces[piece]]), seeds, crop)

        threads = 2 * thread_count()  # they only wait, so that each worker has its next task
        options = grain.ReadOptions(threads, max(BATCHES_AHEAD * len(pieces), threads))
        tasks = grain.MapDataset.range(len(order) * len(pieces)).map(read_piece)
        return iter(tasks.to_iter_dataset(options).batch(len(pieces), batch_fn=np.concatenate))
