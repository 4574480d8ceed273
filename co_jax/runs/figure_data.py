"""What a report draws from a run's checkpoints: cross-sections, surfaces and broken images."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from co_jax import collapse, devices, hardware
from co_jax.data import Dataset
from co_jax.errors import UserError
from co_jax.geometry import choose_image, section_series
from co_jax.geometry.series import Film, Frame, Replay, choose_vector, evenly
from co_jax.geometry.surfaces import LossSurface, loss_surface
from co_jax.metrics import Rows, robust_accuracy
from co_jax.ops.images import to_unit_range
from co_jax.plots.adversarial import SHOWN, Pair
from co_jax.radii import describe_radius
from co_jax.runs.evaluations import load_evaluations, read_images
from co_jax.runs.run import Run, Snapshot

MOST_CHECKPOINTS = 6  # each costs a pass through the network for every point of its section
_surface = jax.jit(loss_surface, static_argnames="norm", compiler_options=hardware.lightly())


def film_from_replays(
    replays: Sequence[Replay], rows: Rows, image: int | None, vector: str | None
) -> Film | None:
    """From the replay that best shows the last collapse, of those with this image and vector."""
    episodes = collapse.episodes(rows)

    def merit(replay: Replay) -> tuple[bool, int]:
        covers = [replay.start_epoch < e.collapse_epoch <= replay.end_epoch for e in episodes]
        return any(covers[-1:]), len(replay.frames)

    fitting = [
        replay
        for replay in replays
        if replay.frames and image in (None, replay.image) and vector in (None, replay.vector)
    ]
    if not fitting:
        return None
    replay = max(fitting, key=merit)
    steps, epochs = ([row[key] for row in replay.rows] for key in ("step", "epoch"))
    frames = [
        Frame(step, f"Epoch {round(np.interp(step, steps, epochs), 2):g}, step {step}", section)
        for step, section in sorted(replay.frames.items())
    ]
    # Before is the most robust frame, since a replay may begin with an untrained model.
    pgd = np.interp([f.time for f in frames], steps, [row["pgd_accuracy"] for row in replay.rows])
    before = int(np.argmax(pgd[:-1])) if len(frames) > 1 else 0
    ends = [frames[index] for index in sorted({before, len(frames) - 1})]
    return Film(frames, ends, replay.image, replay.vector, "step", replay.rows, replay.choice)


def film_from_checkpoints(
    run: Run,
    load: Callable[[], Dataset],
    image: int | None,
    vector: str | None,
    resolution: int,
    progress: Callable[[str], None],
) -> Film:
    vector, attack = choose_vector(vector, run.attack, run.settings["norm"])
    dataset = load()
    if image is not None and not 0 <= image < len(dataset.test_images):
        raise UserError(f"`image` must be from 0 to {len(dataset.test_images) - 1}, not {image}.")
    ends, epochs = choose_epochs(run)
    classifiers = {epoch: run.classifier(epoch) for epoch in epochs}
    at_ends = [classifiers[epoch] for epoch in ends]
    choice, tests = "", (dataset.test_images, dataset.test_labels)
    if image is None:
        image, choice = choose_image(at_ends, *tests, run.settings["epsilon"], attack)

    subject = (
        dataset.test_images[image],
        dataset.test_labels[image],
        run.settings["epsilon"],
        attack,
    )
    series = section_series(classifiers.values(), at_ends, *subject, resolution)
    frames: list[Frame] = []
    progress(f"Computing on {devices.describe()}.")
    for epoch in classifiers:
        progress(f"Cross-section {len(frames) + 1} of {len(epochs)}, at `resolution={resolution}`")
        frames.append(Frame(epoch, f"Epoch {epoch}", next(series)))
    before_and_after = [frame for frame in frames if frame.time in ends]
    return Film(frames, before_and_after, image, vector, "epoch", run.history().rows, choice)


def loss_surfaces(run: Run, dataset: Dataset, image: int) -> dict[int, LossSurface]:
    """Around a test image, at the epochs before and after."""
    pixels, label = (
        to_unit_range(jnp.asarray(dataset.test_images[image])),
        dataset.test_labels[image],
    )
    subject, key = (pixels, label, run.settings["epsilon"], run.settings["norm"]), jax.random.key(0)
    return {e: _surface(key, run.classifier(e), *subject) for e in choose_epochs(run)[0]}


def choose_epochs(run: Run) -> tuple[list[int], list[int]]:
    """The epochs before and after, and all those that get a frame."""
    history = run.history()
    robust = {row["epoch"]: robust_accuracy(row) or 0 for row in history.rows}
    measured = [epoch for epoch in run.kept_epochs() if epoch in robust]
    if not measured:
        raise UserError("The run has no checkpoint of a whole epoch yet.")
    ends, landmarks = {measured[0], measured[-1]}, set()
    for episode in history.detector.episodes[-1:]:
        during = [epoch for epoch in measured if episode.covers(epoch)]
        if episode.onset_epoch in measured and during:
            # The boundary goes on bending after a collapse is detected, even with PGD at zero.
            ends = {episode.onset_epoch, min(reversed(during), key=robust.__getitem__)}
        landmarks.update(during[:1])
    landmarks |= ends
    others = [epoch for epoch in measured if epoch not in landmarks]
    spread = {others[index] for index in evenly(len(others), MOST_CHECKPOINTS - len(landmarks))}
    return sorted(ends), sorted(landmarks | spread)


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
