"""Writes reference.md from the docstrings of the public names. `make reference` runs it."""

import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from co_jax import attacks, geometry, methods

PAGE = Path(__file__).with_name("reference.md")
# By module, its public names. A class lists the members that are public.
PUBLIC = {
    "co_jax": "train evaluate sweep zoom diagnose report export "
    "Run:open,address,metrics,summary,classifier,method_state,kept_epochs,dataset,held_out,snapshot",
    "co_jax.evaluation.results": "Found "
    "Evaluation:accuracy,worst_case,interval,warnings,adversarial,summary",
    "co_jax.evaluation.curve": "Curve:epsilons,worst_case,adversarial,chart",
    "co_jax.evaluation.searches": "Search Objective Position Ball:clip,draw,steepest,size",
    "co_jax.diagnosis.record": "Diagnosis",
    "co_jax.guard": "Guard",
    "co_jax.studies": "Study Case",
    "co_jax.studies.sweeping": "Sweep:rows,failures",
    "co_jax.types": "Batch Perturbation Attack Penalty Task Method as_pytree",
    "co_jax.learner": "Learner:progress,epoch,classifier,as_evaluated,descend Descent "
    "LiveClassifier:intermediates",
    "co_jax.network": "Network:init,classifier TrainedClassifier:intermediates,as_nnx",
    "co_jax.ops.losses": "cross_entropy divergence is_correct",
    "co_jax.attacks": " ".join(
        n + ":advance" * (n == "SignStep")
        for n in attacks.__all__
        if not re.fullmatch(r"[A-Z]+_\w+|FGSM|[CU]\w+", n)
    ),
    "co_jax.attacks.deepfool": "DeepFool",
    "co_jax.methods": " ".join(methods.__all__),
    "co_jax.collapse": "outcome verdict collapse_epoch episodes",
    "co_jax.geometry": " ".join(
        n
        for n in geometry.__all__
        if n.islower() and n not in ("choose_image", "ray_name", "section_series")
    ),
    "co_jax.data": "load_dataset Dataset",
    "co_jax.options": "make_config",
    "co_jax.training": "train",
    "co_jax.devices": "configure",
    "co_jax.runs.evaluations": "evaluate_checkpoint load_evaluations",
    "co_jax.interop": "export load_weights",
    "co_jax.plots.report": "write_report",
    "co_jax.plots.curves": "accuracy_chart",
    "co_jax.plots.style": "paper_style save_chart",
}


def entries(module: str) -> Iterator[tuple[str, Any]]:
    for name, _, members in (word.partition(":") for word in PUBLIC[module].split()):
        value = pkgutil.resolve_name(f"{module}:{name}")
        yield name, value
        yield from ((f"{name}.{m}", getattr(value, m)) for m in members.split(",") if m)


def parameters(value: Any) -> list[inspect.Parameter]:
    every = inspect.signature(value).parameters.values()
    return [each.replace(annotation=each.empty) for each in every if each.name != "self"]


def call_of(name: str, value: Any) -> str:
    """Without types, whose spelling varies with the libraries' versions."""
    is_built_by_users = dataclasses.is_dataclass(value) and "Attributes:" not in (
        value.__doc__ or ""
    )
    is_tuple = isinstance(value, type) and issubclass(value, tuple)
    if not (inspect.isroutine(value) or is_built_by_users or is_tuple):
        return name
    short = [
        each.replace(default=_Ellipsis())
        if "(" in repr(each.default)[1:] or " at 0x" in repr(each.default)
        else each
        for each in parameters(value)
    ]
    return f"{name}{inspect.Signature(short)}"


class _Ellipsis:
    def __repr__(self) -> str:
        return "…"


def as_markdown(docstring: str) -> str:
    text = re.sub(r"\n {8}", " ", docstring)
    text = re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    return re.sub(r"^(Returns|Raises):\n(?: {4}|- )", r"**\1** ", text, flags=re.MULTILINE)


def page() -> str:
    blocks = ["# Reference", "Generated from the docstrings by `make reference`."]
    for module in PUBLIC:
        blocks.append(f"## `{module}`")
        for name, value in entries(module):
            blocks += [
                f"### {name}",
                f"`{call_of(name, value)}`",
                as_markdown(inspect.getdoc(value) or ""),
            ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
