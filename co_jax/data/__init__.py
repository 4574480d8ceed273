"""Data sets by name or path, as uint8 arrays or as files that stand in for those."""

from co_jax.data.dataset import Dataset
from co_jax.data.sources import NAMES, load_dataset

__all__ = ["NAMES", "Dataset", "load_dataset"]
