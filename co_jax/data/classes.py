"""The one check of a data set's classes against a model's, which gives it the model's labels."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np

from co_jax.data.dataset import Dataset
from co_jax.data.folders import is_folder
from co_jax.data.survey import some_of
from co_jax.errors import require, unknown

SAMPLE = 256  # test images, to choose between numberings


def by_name(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """For a model whose classes' names are known. Arrays keep their labels if either has none."""
    own = dataset.class_names
    if not is_folder(dataset) and (_is_unnamed(own) or _is_unnamed(names)):
        return dataset
    found = matches(own, names)
    for name in sorted({own[label] for label in np.unique(dataset.test_labels)} - {*found}):
        raise unknown("class", name, [*names[:20], *["..."] * (len(names) > 20)])
    if tuple(names) == own:  # some of which may be alike
        return dataset
    return _renumbered(dataset, [found.get(name, 0) for name in own], names)


def matches(own: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The place among `names` of each of `own` that is there, or has just one near match.

    Case and the gaps between words may differ, and a name may list synonyms, as ImageNet's do.
    """
    exact = {name: names.index(name) for name in own if name in names}
    places: dict[str, set[int]] = {}
    for place, name in enumerate(names):
        for synonym in (name, *name.split(",")):
            places.setdefault(_spelling(synonym), set()).add(place)
    near = {name: places.get(_spelling(name), set()) for name in own if name not in exact}
    taken = {*exact.values()}
    return exact | {name: min(at) for name, at in near.items() if len(at) == 1 and not at & taken}


def _spelling(name: str) -> str:
    return re.sub(r"(?<=\S)[\s_-]+", "", name.strip().casefold())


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
    is_named = len(names) == count and (is_folder(dataset) or not _is_unnamed(own))
    found = matches(own, names) if is_named else {}
    if not (missing := [repr(name) for name in own if name not in found]):
        return by_name(dataset, names), []
    choices = _numberings(own, count) if is_folder(dataset) else {tuple(range(len(own))): ""}
    notes = []
    if found:  # the rest are guessed only by a numbering that these bear out
        choices = {
            each: how
            for each, how in choices.items()
            if found.items() <= {*zip(own, each, strict=True)}
        }
        notes = [f"The model names some of the data's classes, but not {some_of(missing)}."]
        unused = [repr(name) for k, name in enumerate(names) if k not in found.values()]
        require(choices, f"{notes[0]} Rename each as one of its others: {some_of(unused)}.")
    differs = f"The model has {count} classes, and the data {len(own)}"
    if not is_folder(dataset):  # of test images alone, it may be any part
        if len(dataset.train_labels) and count != len(own):
            notes.append(f"{differs}. Its labels are taken to be the model's.")
        return dataset, notes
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
    return renumbered, [*notes, f"The folders' classes are numbered {choices[numbers]}.{note}"]


def _numberings(names: Sequence[str], count: int) -> dict[tuple[int, ...], str]:
    """Each way to give folders `count` outputs. torchvision puts 10 before 2, and others do not."""
    found: dict[tuple[int, ...], str] = {}
    values = [int(name) for name in names if name.isdecimal()]
    if len({*values}) == len(names) and max(values) < count:
        found[tuple(values)] = "as their names say"
    if len(names) == count:
        found.setdefault(_ranks(names), "in alphabetical order")
        padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
        found.setdefault(_ranks(padded), "in numerical order")
    return found


def _ranks(keys: Sequence[str]) -> tuple[int, ...]:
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
    for name, number in sorted(matches(ours, theirs).items()):
        require(
            ours.index(name) == number,
            f"The class {name!r} is number {number} in {owner}, and "
            f"{ours.index(name)} here. Name a model that was trained on the same classes.",
        )


def _is_unnamed(names: Sequence[str]) -> bool:
    return all(name == str(number) for number, name in enumerate(names))
