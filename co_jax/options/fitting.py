"""Settles what a configuration leaves to its data and to its first weights."""

import dataclasses

from co_jax.data import Dataset
from co_jax.data.batches import default_validation
from co_jax.data.description import recipes_normalisation
from co_jax.errors import require
from co_jax.interop.finetuning import Beginning, begin_from
from co_jax.network import Network
from co_jax.options.config import Config
from co_jax.options.making import pretrained


def validation_count(config: Config, dataset: Dataset) -> int:
    if config.validation is None:
        return default_validation(len(dataset.train_labels))
    return config.validation


def beginning(config: Config, dataset: Dataset) -> Beginning:
    """Reads the file that the run starts from."""
    weights = config.weights
    assert weights is not None
    require(
        pretrained(weights.file).sha256 == weights.sha256,
        f"{weights.file} is no longer the file that the run started from. Restore it.",
    )
    usual = Network(config.model, *recipes_normalisation(dataset, config.standardize))
    if weights.is_fitted or weights.mean is None or weights.deviation is None:
        return begin_from(weights.file, Network(config.model), dataset, usual)
    network = Network(config.model, weights.mean, weights.deviation)
    return begin_from(weights.file, network, dataset, usual, ("normalisation",))


def fitted(config: Config, dataset: Dataset) -> tuple[Config, Beginning | None]:
    """The configuration that a run saves, and its first weights if they had to be read for that."""
    config = dataclasses.replace(config, validation=validation_count(config, dataset))
    if config.weights is None or config.weights.is_fitted:
        return config, None
    begun = beginning(config, dataset)
    found = begun.network
    model = found.with_fields(num_classes=config.model.num_classes).module
    weights = dataclasses.replace(
        config.weights, mean=found.mean, deviation=found.deviation, is_fitted=True
    )
    changed = dataclasses.replace(config, model=model, weights=weights)
    return dataclasses.replace(changed, named=(config.method, model)), begun
