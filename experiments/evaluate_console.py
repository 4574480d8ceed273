"""What `experiments.evaluate` does with each model: its radii in turn, and then the results."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from co_jax.errors import require
from co_jax.storage.files import local_path
from experiments import cli

if TYPE_CHECKING:
    from co_jax.evaluation.curve import Curve
    from co_jax.evaluation.results import Evaluation


class Evaluated(NamedTuple):
    """A model, under the names that it was asked for by."""

    names: list[str]
    evaluate: Callable[..., Evaluation]  # takes `epsilon`, `lost` and `on_progress`
    notes: list[str]
    epoch: int | None = None
    outcome: str | None = None


def carry_out(
    given: flags.FlagValues,
    models: Sequence[Evaluated],
    radii: Sequence[float],
    norm: str,
    folder: Path,
) -> None:
    """A curve's figure goes in `folder`, under figures/."""
    from co_jax.errors import UserError
    from co_jax.storage.outputs import Outputs

    require(
        len(models) == 1 or not given.save_images,
        "--save_images takes one model's images. Choose a --checkpoint, such as best.",
    )
    try:
        Outputs().check([local_path(given.save_images)] if given.save_images else [])
        if len(radii) > 1:
            from co_jax.plots.radii import NAMES
            from co_jax.plots.style import chart_paths

            Outputs().check(chart_paths(NAMES[norm], folder / "figures"))
    except UserError as error:
        raise UserError(str(error).replace(", or name another `output`", "")) from None
    curves = {" and ".join(each.names): _evaluated(given, each, radii) for each in models}
    if given.save_images:
        _save_images(local_path(given.save_images), *curves.values())
    if len(radii) > 1:
        _save_figure(curves, folder / "figures")


def _evaluated(given: flags.FlagValues, model: Evaluated, radii: Sequence[float]) -> Curve:
    from co_jax.evaluation.console import progress_bar
    from co_jax.evaluation.curve import Curve, over_radii
    from co_jax.radii import format_epsilon

    title, results = " and ".join(model.names), []
    notes = [cli.with_flags(given, note) for note in model.notes]

    def at_radius(epsilon: float, lost: Any) -> Evaluation:
        radius = f" at {format_epsilon(epsilon)}" * (len(radii) > 1)
        with progress_bar(title + radius) as on_progress:
            return model.evaluate(epsilon=epsilon, lost=lost, on_progress=on_progress)

    for result in over_radii(radii, at_radius):
        results.append(result)
        if given.json:
            for name in model.names:
                subject = {"checkpoint": name, "epoch": model.epoch, "outcome": model.outcome}
                print(json.dumps({**subject, **result.summary(), "notes": notes}), flush=True)
            for text in result.warnings.values():
                cli.say(text)
    if given.json:
        for text in notes:
            cli.say(text)
    else:
        title += "" if model.epoch is None else f" (epoch {model.epoch})"
        shown = Curve(results) if len(results) > 1 else results[0]
        print(title, shown, *(f"  Note: {note}" for note in notes), sep="\n")
    sys.stdout.flush()
    return Curve(results)


def _save_images(path: Path, curve: Curve) -> None:
    import numpy as np

    from co_jax.storage.outputs import Outputs

    found, buffer = curve.adversarial, io.BytesIO()
    np.savez(buffer, **found._asdict())
    Outputs().write({path: buffer.getvalue()})
    cli.say(f"Saved {len(found.indices):,} adversarial images in {path}.")


def _save_figure(curves: Mapping[str, Curve], folder: Path) -> None:
    from co_jax.plots.radii import radius_chart
    from co_jax.plots.style import paper_style, save_chart

    summaries = {name: [e.summary() for e in curve.evaluations] for name, curve in curves.items()}
    with paper_style():
        save_chart(chart := radius_chart(summaries), folder)
    cli.say(f"The figure is {folder / chart.name}.png")
