"""What a run that has begun keeps, whatever the defaults are now. A fork keeps its data so too."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from co_jax import devices
from co_jax.data import Dataset
from co_jax.data.checks import check_dataset
from co_jax.data.resizing import Resizing
from co_jax.data.sources import read_dataset
from co_jax.interop.hub import read_preprocessing, resizing_notes
from co_jax.options.config import Config
from co_jax.runs.formats import FORMAT_VERSION
from co_jax.runs.locking import check_folder
from co_jax.runs.migrations import method_as_begun
from co_jax.runs.run import CONFIG, Run
from co_jax.terminal import say

MESSAGE_BYTES = 256


def as_begun(
    config: Config, given: Dataset | None, path: Path, parent: Run | None
) -> tuple[Config, Dataset]:
    """Every process calls it, and the leader alone looks at the run's folder."""
    resizing, age = None, 0
    with devices.fail_together():
        if devices.is_leader():
            check_folder(path)
        dataset = given or read_dataset(config.data)
        if devices.is_leader():
            begun = Run.open(path) if (path / CONFIG).is_file() else parent
            check_dataset(dataset, config.data, is_new=begun is None)
            if begun:
                resizing = begun.data.resizing
                age = 0 if begun is parent else FORMAT_VERSION - begun.first_format
            elif config.weights:
                resizing = read_preprocessing(config.weights.file).resizing
    dataset = dataset.at_size(config.image_size).with_resizing(_from_leader(resizing))
    for note in resizing_notes(dataset) if config.weights and devices.is_leader() else ():
        say(note)
    method = method_as_begun(config.method, FORMAT_VERSION - devices.largest(age)[0])
    return dataclasses.replace(config, method=method), dataset


def _from_leader(resizing: Resizing | None) -> Resizing | None:
    text = json.dumps(resizing and dataclasses.astuple(resizing)).ljust(MESSAGE_BYTES)
    fields = json.loads(bytes(devices.from_leader(np.array([*text.encode()])).tolist()))
    return fields and Resizing(*fields)
