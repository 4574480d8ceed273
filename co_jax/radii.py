"""Radii and other numbers, as people type them and read them."""

import math
from fractions import Fraction

from co_jax.errors import UserError, require


def parse_number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    numerator, _, denominator = text.partition("/") if "/" in text else (text, "", "1")
    try:
        return float(Fraction(numerator) / Fraction(denominator))
    except (ZeroDivisionError, OverflowError) as error:
        raise ValueError(text) from error


def check_epsilon(epsilon: float, diameter: float = math.inf) -> float:
    """`diameter` is that of the set of all images, if it is known yet."""
    cause = "is negative" if epsilon < 0 else "is no number"
    require(
        epsilon >= 0, f"The radius {epsilon:g} {cause}. It must be at least 0, as 8/255 or 0.3."
    )
    require(
        epsilon < diameter,
        f"A radius of {epsilon:g} covers every image, as pixels lie in [0, 1]. "
        f"Did you mean `epsilon={epsilon:g}/255`{', or `norm=l2`' * (diameter == 1)}?",
    )
    return epsilon


def known_diameter(norm: str) -> float:
    """Before the images' size is known."""
    return 1 if norm == "linf" else math.inf


def describe_radius(epsilon: float, norm: str) -> str:
    return f"ε = {format_epsilon(epsilon)}{norm_suffix(norm)}"


def norm_suffix(norm: str) -> str:
    """Such as " in L2". L∞ goes without saying."""
    if norm == "linf":
        return ""
    from co_jax.norms import NORMS  # it imports JAX, which reading results does without

    return f" in {NORMS[norm].title}"


def parse_epsilon(text: str) -> float:
    try:
        number = parse_number(text)
    except ValueError:
        raise UserError(f"Cannot read the radius {text!r}. Write it as 8/255 or 0.3.") from None
    return check_epsilon(number)


def format_epsilon(epsilon: float) -> str:
    """8/255 or 0.2, whichever is likelier to be how it was typed."""
    in_255ths = round(epsilon * 255, 6)
    is_short = round(epsilon, 4) == epsilon
    return (
        f"{in_255ths:g}/255"
        if round(in_255ths, 2) == in_255ths and not is_short
        else f"{epsilon:g}"
    )
