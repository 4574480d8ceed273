"""A few of the images that a run's evaluations broke, for its report."""

import jax

from co_jax._core.radii import describe_radius
from co_jax.data import Dataset
from co_jax.plots.adversarial import SHOWN, Pair
from co_jax.runs.evaluations import load_evaluations, read_images
from co_jax.runs.run import Snapshot


def adversarial_pairs(run: Snapshot, dataset: Dataset) -> tuple[list[Pair], str] | None:
    """From the best evaluation that kept some, the run's radius first; and its setting."""
    every = load_evaluations(run.path)
    for saved in sorted(every, key=lambda each: each.result.epsilon != run.settings["epsilon"]):
        found, origin = read_images(saved.path)[0] if saved.path else None, saved.origin
        if not (found and len(found.indices) and origin.epoch in run.kept_epochs()):
            continue
        weights = run.weights_at(origin.epoch)["average" if origin.averaged else "variables"]
        classifier, points = run.network().classifier(weights), found.images[:SHOWN]
        answers = jax.jit(lambda model, x: model(x).argmax(axis=1))(classifier, points).tolist()
        names, places = run.data.class_names, found.indices[:SHOWN].tolist()
        originals, labels = dataset.test_images[places] / 255, dataset.test_labels[places]
        labelled = ([names[each] for each in classes] for classes in (labels, answers))
        radius = describe_radius(saved.result.epsilon, saved.result.norm)
        return [
            *map(Pair, places, originals, points, *labelled)
        ], f"epoch {origin.epoch} at {radius}"
    return None
