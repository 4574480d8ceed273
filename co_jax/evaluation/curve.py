"""Accuracy over several radii."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from tabulate import tabulate

from co_jax.errors import require
from co_jax.evaluation.names import title_of
from co_jax.evaluation.results import Evaluation, Found, images
from co_jax.radii import format_epsilon, norm_suffix

if TYPE_CHECKING:
    from co_jax.plots.style import Chart


def over_radii(
    epsilons: Iterable[float], evaluate: Callable[[float, np.ndarray | None], Evaluation]
) -> Iterator[Evaluation]:
    """From the smallest up. `evaluate` takes a radius, and the images that are lost already."""
    lost = None
    for epsilon in sorted(set(epsilons)):
        result = evaluate(epsilon, lost)
        lost = ~result.robust
        yield result


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """An evaluation at each radius. It prints as a table, and in a notebook has a figure too.

    An image that is broken at one radius counts as broken, by every attack, at all larger ones.

    Attributes:
        evaluations: From the smallest radius up.
    """

    evaluations: Sequence[Evaluation]

    def __post_init__(self) -> None:
        require(self.evaluations, "Give at least one radius.")

    @property
    def epsilons(self) -> list[float]:
        """The radii."""
        return [each.epsilon for each in self.evaluations]

    @property
    def worst_case(self) -> list[float]:
        """At each radius, the share of the images that nothing broke."""
        return [each.worst_case for each in self.evaluations]

    @property
    def notes(self) -> tuple[str, ...]:
        """On the model and the data, as each evaluation has them."""
        return self.evaluations[0].notes

    @property
    def adversarial(self) -> Found:
        """For each image that was broken, the point that did it at the smallest radius."""
        parts = [each.adversarial for each in self.evaluations]
        joined = Found(*map(np.concatenate, zip(*parts, strict=True)))
        return Found(*(each[np.argsort(joined.indices)] for each in joined))

    def chart(self) -> "Chart":
        """The figure, for `co_jax.plots.style.save_chart`."""
        from co_jax.plots.radii import radius_chart  # it imports Matplotlib

        return radius_chart({"": [each.summary() for each in self.evaluations]})

    def _table(self) -> list[list[str]]:
        every = (name for each in self.evaluations for name in each.attacks)
        names = ["clean", *dict.fromkeys(every), "worst_case"]
        rows = [
            [
                format_epsilon(each.epsilon),
                *(f"{each.accuracy[n]:.2%}" if n in each.counts else "" for n in names),
            ]
            for each in self.evaluations
        ]
        return [["ε", *map(title_of, names)], *rows]

    def _footnotes(self) -> list[str]:
        notes = ["An image broken at one radius counts as broken, in each column, at larger ones."]
        notes += [
            f"Warning at ε = {format_epsilon(each.epsilon)}: {text}"
            for each in self.evaluations
            for text in each.warnings.values()
        ]
        return notes + [f"Note: {text}" for text in self.notes]

    def _title(self) -> str:
        first = self.evaluations[0]
        return f"Accuracy by radius{norm_suffix(first.norm)}, on {images(first.examples)}"

    def __str__(self) -> str:
        header, *rows = self._table()
        table = tabulate(rows, header, "plain", disable_numparse=True, stralign="right")
        return "\n  ".join([self._title(), *table.splitlines(), *self._footnotes()])

    def _repr_html_(self) -> str:
        from co_jax.plots import notebook

        tables = [self._table()]
        return notebook.display(
            self._title(), tables, self._footnotes(), lambda: self.chart().figure
        )
