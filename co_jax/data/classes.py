"""The one check of a data set's classes against a model's, which gives it the model's labels."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from co_jax.data.dataset import Dataset
from co_jax.data.folders import is_folder
from co_jax.errors import require, unknown

SAMPLE = 256  # test images, to choose between numberings


def by_name(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """For a model whose classes' names are known. Arrays keep their labels if either has none."""
    own = dataset.class_names
    if not is_folder(dataset) and (_is_unnamed(own) or _is_unnamed(names)):
        return dataset
    for name in sorted({own[label] for label in np.unique(dataset.test_labels)} - {*names}):
        raise unknown("class", name, [*names[:20], *["..."] * (len(names) > 20)])
    if tuple(names) == own:  # some of which may be alike
        return dataset
    return _renumbered(dataset, [names.index(name) if name in names else 0 for name in own], names)


def by_outputs(
    dataset: Dataset,
    count: int,
    logits_of: Callable[[np.ndarray], np.ndarray],
    names: Sequence[str] = (),
) -> tuple[Dataset, list[str]]:
    """For a model of `count` outputs, whose files may give their `names`. Also returns notes.

    A folder does not say which output is which class, so its names and the model must agree.
    """
    own = dataset.class_names
    if len(names) == count and {*own} <= {*names}:
        return by_name(dataset, names), []
    differs = f"The model has {count} classes, and the data {len(own)}"
    if not is_folder(dataset):  # of test images alone, it may be any part
        is_odd = len(dataset.train_labels) and count != len(own)
        return dataset, [f"{differs}. Its labels are taken to be the model's."] if is_odd else []
    choices = _numberings(own, count)
    require(
        choices,
        f"{differs} folders. Give each of the model's classes a folder, if only an empty one, or "
        "name each folder by its class's number, from 0.",
    )
    numbers, note = next(iter(choices)), ""
    if len(choices) > 1:
        guesses = logits_of(dataset.test_images[:SAMPLE]).argmax(axis=1)
        labels = dataset.test_labels[:SAMPLE]
        scores = {each: np.mean(np.take(each, labels) == guesses) for each in choices}
        numbers = max(scores, key=scores.__getitem__)
        evidence = " and ".join(f"{scores[each]:.0%} {how}" for each, how in choices.items())
        note = f" The clean accuracy on {len(labels)} images is {evidence}."
    named = dict(zip(numbers, own, strict=True))
    renumbered = _renumbered(dataset, numbers, [named.get(k, str(k)) for k in range(count)])
    return renumbered, [f"The folders' classes are numbered {choices[numbers]}.{note}"]


def _numberings(names: Sequence[str], count: int) -> dict[tuple[int, ...], str]:
    """Each way to give folders `count` outputs. torchvision puts 10 before 2, and others do not."""
    found: dict[tuple[int, ...], str] = {}
    values = [int(name) for name in names if name.isdecimal()]
    is_numeric = len({*values}) == len(names)
    if is_numeric and max(values) < count:
        found[tuple(values)] = "as their names say"
    if len(names) == count:
        found.setdefault(_ranks(names), "in alphabetical order")
        if is_numeric:
            found.setdefault(_ranks(values), "in numerical order")
    return found


def _ranks(keys: Sequence[str] | Sequence[int]) -> tuple[int, ...]:
    return tuple(np.argsort(np.argsort(keys)).tolist())


def _renumbered(dataset: Dataset, numbers: Sequence[int], names: Sequence[str]) -> Dataset:
    table = np.array(numbers, np.int32)
    return dataclasses.replace(
        dataset,
        train_labels=table[dataset.train_labels],
        test_labels=table[dataset.test_labels],
        num_classes=len(names),
        class_names=tuple(names),
    )


def check_same_numbers(ours: Sequence[str], theirs: Sequence[str], owner: str) -> None:
    """Of the classes that both name."""
    if _is_unnamed(ours) or _is_unnamed(theirs):
        return
    for name in sorted({*ours} & {*theirs}):
        require(
            ours.index(name) == theirs.index(name),
            f"The class {name!r} is number {theirs.index(name)} in {owner}, and "
            f"{ours.index(name)} here. Name a model that was trained on the same classes.",
        )


def _is_unnamed(names: Sequence[str]) -> bool:
    return all(name == str(number) for number, name in enumerate(names))
