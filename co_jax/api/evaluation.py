"""`co_jax.evaluate`."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from co_jax.api.arguments import front_door, given_data, given_radius, listed, opened, without_torch
from co_jax.data import Dataset, load_dataset
from co_jax.data.classes import by_name, matches
from co_jax.data.dataset import channels_last
from co_jax.errors import choose, require, unknown
from co_jax.evaluation import inputs, suite
from co_jax.evaluation.curve import Curve, over_radii
from co_jax.evaluation.external_models import is_torch_module
from co_jax.evaluation.progress import progress_bar
from co_jax.evaluation.results import Evaluation, Found
from co_jax.interop.hub import Preprocessing, read_preprocessing, resizing_notes
from co_jax.models import MODELS
from co_jax.options.user_searches import find_attacks
from co_jax.radii import format_epsilon
from co_jax.runs import models
from co_jax.runs.evaluations import SPLITS, evaluate_checkpoint, evaluate_on_test_images, threat_of
from co_jax.runs.notes import notes_on, verdict_on
from co_jax.runs.run import Run
from co_jax.storage.files import local_path
from co_jax.storage.outputs import Outputs
from co_jax.terminal import say

OPTIONS = (
    *("attacks", "pgd_step", "batch_size", "seed", "search_precision", "on_progress"),
    *("transfer_from", "keep_images"),
)
INCOMPLETE = "Give `images`, `labels` and `epsilon`. Only a Run brings its own."
UNSAVED = "The result is not saved. To keep it and be able to resume, add `results=FOLDER`."


class Prepared(NamedTuple):
    """A model with its images, ready to be attacked."""

    title: str
    image_shape: tuple[int, ...]
    evaluate: Callable[..., Evaluation]  # takes `epsilon`, `lost` and the options
    notes: Sequence[str] = ()
    module: Any = None  # the kind of model in a weight file that `transfer_from` names
    dataset: Dataset | None = None


@front_door
def evaluate(
    classifier: Any = None,
    images: Any = None,
    labels: Any = None,
    epsilon: float | str | Sequence[float | str] | None = None,
    *,
    norm: str | None = None,
    checkpoint: str | int | None = None,
    split: str = "test",
    data: Any = None,
    weights: str | Path | None = None,
    torch: str | None = None,
    model: Any = None,
    method: Any = None,
    edited_code: str | None = None,
    image_size: int | None = None,
    standardize: bool | None = None,
    mean: float | Sequence[float] | None = None,
    deviation: float | Sequence[float] | None = None,
    overrides: Sequence[str] = (),
    results: str | Path | None = None,
    save_images: str | Path | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Measures the accuracy that is left within a ball around each image.

    Args:
        classifier: Any JAX function from images to logits, with its normalisation inside; an NNX
            module; a PyTorch module; or a `Run`, or its folder.
        images: NHWC, in [0, 1]; for a PyTorch module, NCHW will do. Without them the test images
            of `data` are taken, which a run knows.
        labels: One integer per image.
        epsilon: The radius, in the images' units, or a list of them. By default a run's own.
        norm: `linf` or `l2`. By default a run's own, or else `linf`.
        checkpoint: Of a run: `best`, which is the default, `final`, `averaged`, `onset` or a kept
            epoch. Of `weights`: the entry of a file that holds several.
        split: Of a run: `test`, or `validation` for the images that it held out.
        data: For a run, `weights` or `torch`: a name, a path or arrays, as for `train`. An `.npz`
            of test images alone will do.
        weights: In place of `classifier`, a PyTorch state dict or `hf:OWNER/NAME`.
        torch: In place of `classifier`, a PyTorch module as `file.py:model`.
        model: With `weights`, a built-in model's name. With a run's folder, as for `Run.open`.
        method: With a run's folder, as for `Run.open`.
        edited_code: Likewise.
        image_size: Without a run, the side of the squares that `data` is scaled to.
        standardize: Whether `weights` expect input normalised by the training images' channel
            means and deviations. If no normalisation is given, the file and the data decide.
        mean: Of the normalisation that `weights` expect: one number, or one per channel.
        deviation: Likewise.
        overrides: With `weights`, settings of the model, as `["model.shortcut=raw"]`.
        results: On test images, the folder for results and progress. By default `RUN/evaluations`;
            without a run, nothing is saved without it.
        save_images: An `.npz` for the `images` that broke the model, and their `indices`.
        progress: Whether to show a bar.
        **options: `attacks` lists names, such as `autoattack` and `pgd_20`, and searches of your
            own. `pgd_step` is in multiples of epsilon. `transfer_from` is another model, a run or
            its folder. `batch_size` is the images per pass. `seed` fixes every draw.
            `search_precision` is `auto`, `float32` or `bfloat16`. On test images, `examples`
            takes only the first so many, and `keep_images` keeps the adversarial ones.

    Returns:
        An `Evaluation`: the accuracies, their worst case, any warnings and notes, and the
        `adversarial` images in the layout of `images`. For a list of radii, a `Curve` of them.
    """
    has_images = images is not None or labels is not None
    allowed = [*OPTIONS, "ledger" if has_images else "examples"]
    for name in options.keys() - {*allowed}:
        raise unknown("argument", name, allowed)
    require(
        sum(each is not None for each in (classifier, weights, torch)) == 1,
        "Give one of a classifier or run, `weights=FILE` and `torch=file.py:model`.",
    )
    choose("split", split, SPLITS)
    require(
        split == "test" or (isinstance(classifier, Run | str | Path) and not has_images),
        "`split=validation` takes the images that a run held out. Give a run, and no images.",
    )
    if weights is None:
        only = {"standardize": standardize or None, "mean": mean, "deviation": deviation}
        _refuse("goes with `weights`", **only, overrides=overrides or None)
    if has_images:
        named = {"weights": weights, "torch": torch, "data": data, "results": results}
        _refuse("does not go with `images`", **named, image_size=image_size)
    if torch is not None:
        other = model if options.get("transfer_from") is None else None
        _refuse("does not go with `torch`", checkpoint=checkpoint, model=other)
    if isinstance(classifier, Run | str | Path):
        _refuse("does not go with a run", image_size=image_size)
        own = {"method": method, "model": model, "edited_code": edited_code}
        classifier, data = opened(classifier, data, **own)
        checkpoint = "best" if checkpoint is None else checkpoint
    else:
        _refuse("goes with a run", method=method, model=None if classifier is None else model)
    if classifier is None:
        needed = ({"model": model} if weights else {}) | {"data": data, "epsilon": epsilon}
        missing = " and ".join(f"`{name}`" for name, each in needed.items() if each is None)
        require(not missing, f"`{'weights' if weights else 'torch'}` also needs {missing}.")
        model = choose("model", model, MODELS) if isinstance(model, str) else model

    given: Any = epsilon.split(",") if isinstance(epsilon, str) and "," in epsilon else epsilon
    is_curve = np.ndim(given) > 0
    require(not (is_curve and "ledger" in options), "A `ledger` is for one radius.")
    radii, norm = _threat(classifier, given if is_curve else [given], norm)
    options = _checked_options(options | {"norm": norm}, radii, results, save_images)

    with models.room_for_torch(classifier, torch, options.get("transfer_from")):
        if isinstance(classifier, Run) and not has_images:
            prepared = _run_on_own_images(classifier, checkpoint, data, split)
        elif classifier is not None:
            prepared = _on_images(classifier, checkpoint, images, labels)
        else:
            stated: Any = standardize, _numbers(mean), _numbers(deviation), listed(overrides)
            entry = None if checkpoint is None else str(checkpoint)
            source = torch or models.WeightFile(str(weights), model, entry, *stated)
            prepared = _on_test_images(source, model, data, image_size, options.get("batch_size"))
            # Now too, as the result may be hours away.
            for note in [*prepared.notes, *[UNSAVED] * (results is None)] if progress else ():
                say(note)
        curve = _evaluated(prepared, radii, options, progress)
    if save_images is not None:
        _save_images(local_path(save_images), curve.adversarial, progress)
    return curve if is_curve else curve.evaluations[0]


def _refuse(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        require(value is None, f"`{name}` {reason}. Leave it out.")


def _numbers(given: Any) -> list[float]:
    values = np.ravel(() if given is None else given)
    require(values.dtype.kind in "fiu", f"`mean` and `deviation` are numbers, not {given!r}.")
    return values.astype(float).tolist()


def _threat(classifier: Any, epsilons: Any, norm: str | None) -> tuple[list[float], str]:
    """The radii and their norm."""
    radii: Any = [*map(given_radius, epsilons)]
    if not isinstance(classifier, Run):
        require(None not in radii, INCOMPLETE)
        return radii, norm or "linf"
    radii = [threat_of(classifier, each, norm)[0] for each in radii]
    return radii, norm or classifier.settings["norm"]


def _checked_options(
    given: dict[str, Any], radii: Sequence[float], results: Any, save_images: Any
) -> dict[str, Any]:
    """As the evaluation takes them. A bad one is refused before any data is read."""
    options: dict[str, Any] = given | {"attacks": find_attacks(given.get("attacks"))}
    how = options["attacks"], options.get("pgd_step") or 1, options.get("seed", 0), options["norm"]
    for radius in radii:
        inputs.checked_settings(radius, *how, options.get("transfer_from") is not None)
    if save_images is not None:
        require(str(save_images).endswith(".npz"), "`save_images` names a file that ends in .npz.")
        Outputs().check([local_path(save_images)], argument="save_images")
        options["keep_images"] = True
    return options if results is None else options | {"folder": local_path(results)}


def _run_on_own_images(run: Run, checkpoint: Any, source: str | None, split: str) -> Prepared:
    run = run.snapshot(checkpoint)
    module = run.network().module  # refuses missing or edited code before the data is read
    dataset = run.test_data(source) if split == "test" else run.dataset(source)
    notes = [*notes_on(run, with_best=checkpoint == "best")]
    if split != "test":
        chose = ", which chose this epoch" * (checkpoint == "best")
        notes.append(f"These are the validation images{chose}. Report the test images' figure.")
    if run.is_averaged(checkpoint):
        notes.append("These are the averaged weights.")
    if dataset.digest != run.data.digest:
        notes.append(f"The images are those of {source}, which may not be the run's own.")
    if run.summary()["outcome"] not in ("robust", None):
        notes.append(f"The monitor's verdict on the run: {verdict_on(run)}")

    def saved(**options: Any) -> Evaluation:
        return evaluate_checkpoint(run, checkpoint, dataset=dataset, split=split, **options).result

    return Prepared(str(checkpoint), run.data.image_shape, saved, notes, module, dataset)


def _on_test_images(
    given: models.WeightFile | str, module: Any, data: Any, size: int | None, batch_size: int | None
) -> Prepared:
    """Weights, or a PyTorch module's name. A hub model's files say how its images are resized."""

    def dataset_at(size: int | None) -> Dataset:
        source, arrays = given_data(data)
        return load_dataset(str(source), size) if arrays is None else arrays.at_size(size)

    model: models.Model
    if isinstance(given, str):
        title, own, notes = given, Preprocessing(), list[str]()
        model, dataset = models.find_torch_model(given), dataset_at(size)
    else:
        title, own = str(given.path), read_preprocessing(given.path)
        dataset = dataset_at(size or own.size).with_resizing(own.resizing)
        if {*dataset.class_names} <= {*matches(dataset.class_names, own.class_names)}:
            dataset = by_name(dataset, own.class_names)  # now, as accuracy may decide how it loads
        model, notes = given.load(dataset)
    dataset, numbering = models.labelled_for(model, dataset, own.class_names, batch_size)
    notes += [*numbering, *resizing_notes(dataset)]
    saved = functools.partial(evaluate_on_test_images, model, dataset)
    return Prepared(title, dataset.test_images.shape[1:], saved, notes, module, dataset)


def _on_images(given: Any, checkpoint: Any, images: Any, labels: Any) -> Prepared:
    require(images is not None and labels is not None, INCOMPLETE)
    given = given.classifier(checkpoint) if isinstance(given, Run) else given
    images, labels = (np.asarray(without_torch(each)) for each in (images, labels))
    is_nchw = is_torch_module(given) and images.ndim == 4
    pixels = channels_last("given", images) if is_nchw else images
    shape = inputs.checked_images(pixels).shape[1:]
    model = models.as_model(given, shape)

    def unsaved(keep_images: bool = True, **options: Any) -> Evaluation:  # they always are kept
        result = suite.evaluate(model, pixels, labels, **options)
        if pixels is images or not result.found:
            return result
        turned = result.found._replace(images=np.moveaxis(result.found.images, -1, 1).copy())
        return dataclasses.replace(result, found=turned)

    module = getattr(getattr(model, "network", None), "module", None)
    return Prepared("evaluation", shape, unsaved, module=module)


def _evaluated(
    prepared: Prepared, radii: Sequence[float], options: dict[str, Any], progress: bool
) -> Curve:
    title, shape, evaluate_at, notes, module, dataset = prepared
    inputs.check_radii(radii, options["norm"], shape)  # the last too, before the first begins
    if (source := options.get("transfer_from")) is not None:
        options = options | {"transfer_from": models.find_source(source, shape, module, dataset)}

    def at_radius(epsilon: float, lost: np.ndarray | None) -> Evaluation:
        bar = progress_bar(title + f" at {format_epsilon(epsilon)}" * (len(radii) > 1))
        with bar if progress else contextlib.nullcontext() as show:
            result = evaluate_at(epsilon=epsilon, lost=lost, **{"on_progress": show} | options)
        return dataclasses.replace(result, notes=tuple(notes))

    return Curve(list(over_radii(radii, at_radius)))


def _save_images(path: Path, found: Found, progress: bool) -> None:
    np.savez(buffer := io.BytesIO(), **found._asdict())
    Outputs().write({path: buffer.getvalue()})
    if progress:
        say(f"Saved {len(found.indices):,} adversarial images in {path}.")
