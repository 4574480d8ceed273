"""Counts the work in a traced program, without running it."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jax.interpreters import partial_eval

from co_jax.models.convolution import convolution_flops


class Cost(NamedTuple):
    """A branch counts as its cheaper side, and a loop of unknown length as one round."""

    least: int
    branches: tuple[int, ...] = ()  # for each whose sides differ, what the dearer one adds

    def given(self, shares: Iterable[float]) -> float:
        """The mean, if the branches take their dearer sides in these shares of the calls."""
        return self.least + sum(a * b for a, b in zip(shares, self.branches, strict=False))


def count(jaxpr: Any, cost_of: Callable[[Any], int]) -> Cost:
    """Sums `cost_of` over the equations, and those within them."""
    least, branches = 0, []
    for equation in jaxpr.eqns:
        settings = equation.params
        if own := cost_of(equation):
            least += own
        elif "branches" in settings:
            sides = [count(side, cost_of).least for side in settings["branches"]]
            least += min(sides)
            branches += [max(sides) - min(sides)] * (max(sides) > min(sides))
        else:
            rounds = settings.get("length", 1)
            for inner in (count(x, cost_of) for x in settings.values() if hasattr(x, "eqns")):
                least += rounds * inner.least
                branches += [rounds * each for each in inner.branches]
    return Cost(least, tuple(branches))


def flops(traced: Any) -> Cost:
    """Twice the multiply-adds of the convolutions and matrix products whose results are used."""
    used, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    return count(used, _flops_of)


def _flops_of(equation: Any) -> int:
    name, settings = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated", "co_jax_convolution"):
        return 0
    left, right, result = (each.aval.shape for each in (*equation.invars, *equation.outvars))
    if name == "co_jax_convolution":
        return convolution_flops(left, right, result, **settings)
    if name == "dot_general":
        (summed, _), (batched, _) = settings["dimension_numbers"]
        has_matrix = len(result) > len(batched)  # a product of two vectors is left out
        return 2 * math.prod(result) * math.prod(left[axis] for axis in summed) * has_matrix
    of_left, _, of_result = settings["dimension_numbers"]
    places = math.prod(result[axis] for axis in of_result[2:])
    if of_left[0] == 0:  # not a kernel's gradient, which exchanges the batch and the channels
        # The image's gradient costs what the convolution did: it skips the zeros that it inserts.
        places = min(places, math.prod(left[axis] for axis in of_left[2:]))
    return 2 * result[of_result[0]] * places * math.prod(right)
