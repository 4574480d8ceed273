"""The data that a run trains on. One that has begun, and a fork, keep the way that it is shown."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from co_jax import devices
from co_jax._core.terminal import say
from co_jax.data import Dataset
from co_jax.data.checks import check_dataset
from co_jax.data.resizing import Resizing
from co_jax.data.sources import read_dataset
from co_jax.interop.preprocessing import read_preprocessing, resizing_notes
from co_jax.options.config import Config
from co_jax.runs.claims import check_folder
from co_jax.runs.run import CONFIG, Run

MESSAGE_BYTES = 256


def data_for(config: Config, given: Dataset | None, path: Path, parent: Run | None) -> Dataset:
    """Every process calls it, and the leader alone looks at the run's folder."""
    resizing = None
    with devices.fail_together():
        if devices.is_leader():
            check_folder(path)
        dataset = given or read_dataset(config.data)
        if devices.is_leader():
            begun = Run.open(path) if (path / CONFIG).is_file() else parent
            check_dataset(dataset, config.data, is_new=begun is None)
            if begun:
                resizing = begun.data.resizing
            elif config.weights:
                resizing = read_preprocessing(config.weights.file).resizing
    dataset = dataset.at_size(config.image_size).with_resizing(_from_leader(resizing))
    for note in resizing_notes(dataset) if config.weights and devices.is_leader() else ():
        say(note)
    return dataset


def _from_leader(resizing: Resizing | None) -> Resizing | None:
    text = json.dumps(resizing and dataclasses.astuple(resizing)).ljust(MESSAGE_BYTES)
    fields = json.loads(bytes(devices.from_leader(np.array([*text.encode()])).tolist()))
    return fields and Resizing(*fields)
