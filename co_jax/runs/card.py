"""The model card of an export. It names files without their folders, as it is made to be shared."""

import functools
import hashlib
import operator
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from co_jax import settings
from co_jax.data.sources import ARRAYS
from co_jax.evaluation.results import Evaluation
from co_jax.interop.hub import HUB
from co_jax.models.nnx_model import NNXModel
from co_jax.norms import NORMS
from co_jax.options.presets import METHOD_TITLES, PENALTIES, RECIPES
from co_jax.options.resolve import KINDS, make_config, needs_own_code
from co_jax.options.user_code import OBJECT_PREFIX
from co_jax.radii import format_epsilon, parse_number
from co_jax.runs.evaluations import load_evaluations, origin_of
from co_jax.runs.formats import comparable
from co_jax.runs.notes import notes_on
from co_jax.runs.run import Run
from co_jax.storage import buckets
from co_jax.storage.files import write_atomically

CARD = "README.md"  # where model hubs look for it
MOST_CLASSES = 100  # that it lists
YOURS = "YOUR_FILE"
# Flags say these, or the run found them out.
NOT_SET = (
    *("method_name", "model_name", "recipe", "data", "epsilon", "norm", "fork", "extra_data"),
    *("weights", "optimizer.digest", "epochs", "seed"),
)
LOADING = """```python
from model import load  # the model.py beside this file

logits = load()(images)  # a float tensor of shape (N, {2}, {0}, {1}) in [0, 1]
```"""


def write_card(run: Run, checkpoint: str | int, folder: Path, needs_jax: bool) -> Path | None:
    """None if the folder has such a file that is someone else's, or was edited."""
    path = folder / CARD
    buckets.refresh(folder, CARD)
    if buckets.exists(path):
        found = path.read_text("utf-8", "replace") if path.is_file() else ""
        if found != _signed(found.rpartition("\n<!--")[0]):
            return None
    write_atomically(path, _signed("\n\n".join(_blocks(run, checkpoint, needs_jax)) + "\n"))
    return path


def results_of(run: Run, checkpoint: str | int) -> list[Evaluation]:
    """The most thorough at each radius. By the weights, as a live run's `best` may move on."""
    found: dict[tuple[str, float], Evaluation] = {}
    for saved in load_evaluations(run.path):
        if saved.origin == origin_of(run, checkpoint):
            found.setdefault((saved.result.norm, saved.result.epsilon), saved.result)
    return list(found.values())


def _signed(text: str) -> str:
    return f"{text}\n<!-- co_jax {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def _blocks(run: Run, checkpoint: str | int, needs_jax: bool) -> Iterator[str]:
    saved, data, summary = run.settings, run.data, run.summary()
    method, model, source = (_short(saved[key]) for key in ("method_name", "model_name", "data"))
    guarded = ", with the guard against collapse" * bool(saved["guard"])
    weights = "averaged weights" if run.is_averaged(checkpoint) else "weights"
    chosen = f", chosen on {summary['selected_on']} images" * (checkpoint == "best")
    yield f"# {model} on {source}, trained with {METHOD_TITLES.get(method, method)}"
    yield (
        f"The {weights} of epoch {run.epoch_of(checkpoint)} of {saved['epochs']}{chosen}. Trained "
        f"by co_jax {run.environment.get('co_jax')} under the recipe `{saved['recipe']}`{guarded}."
    )
    yield f"The monitor's verdict on the run: {summary['verdict']}"
    yield from notes_on(run, with_best=checkpoint == "best")
    yield "## Threat model"
    yield (
        f"An attacker who knows the model moves an image by at most ε = "
        f"{format_epsilon(saved['epsilon'])} in {NORMS[saved['norm']].title}, with pixels in "
        "[0, 1]. Robustness is measured by attacks, and is not certified."
    )
    yield "## Data"
    yield (
        f"{source} (SHA-256 {data.digest[:16]}), less {saved['validation']:,} training images that "
        f"were held out. It has {data.num_classes:,} classes"
        + f", in this order: {', '.join(data.class_names)}" * (data.num_classes <= MOST_CLASSES)
        + "."
    )
    if extra := saved["extra_data"]:
        yield f"{saved['extra_share']:.0%} of each batch is extra data (digest {extra['digest']})."
    if first := saved["weights"]:
        yield f"Training began from {_short(first['file'])} (SHA-256 {first['sha256'][:16]})."
    for path, value in settings.flatten(saved).items():
        if str(value).startswith(settings.ARRAYS):
            yield f"Training also used `{path}` ({value}), which this export does not hold."
    yield "## Accuracy on test images"
    results = [f"```text\n{result}\n```" for result in results_of(run, checkpoint)]
    yield from results or ["These weights have not been evaluated."]
    yield "## Load it"
    yield LOADING.format(*data.image_shape)
    yield f"It normalises inside. Install torch{', jax, flatbuffers' * needs_jax} and safetensors."
    yield "## Repeat the run"
    flags = [*training_flags(comparable(saved))]
    yield (
        "```sh\npython -m experiments.train " + " \\\n    ".join(map(shlex.quote, flags)) + "\n```"
    )
    if any(YOURS in flag for flag in flags):
        yield f"{YOURS} stands for what was given as a Python object, which a run cannot keep."
    if saved["fork"]:
        yield "It goes on from another run, and keeps that one's value of any other setting."
    yield f"It ran on {run.environment.get('devices')}. Other devices or versions round otherwise."


def _short(name: str) -> str:
    return name if name.startswith((HUB, "tfds:")) else Path(name).name


def training_flags(saved: Mapping[str, Any]) -> Iterator[str]:
    """Those of `experiments.train` for a saved configuration."""
    recipe, fork, wanted = RECIPES[saved["recipe"]].config, saved["fork"], settings.flatten(saved)
    names = {kind: saved[f"{kind}_name"] for kind in KINDS}
    own = [kind for kind in KINDS if needs_own_code(saved, kind) or names[kind] == "custom"]
    for kind, name in names.items():
        is_object = name.startswith((OBJECT_PREFIX, "__main__:")) or ":" not in name
        yield f"--{kind}={f'{YOURS}.py:{kind}' if kind in own and is_object else _short(name)}"
    yield f"--fork={_short(fork['run'])}:{fork['epoch']}" if fork else f"--recipe={recipe.recipe}"
    yield f"--data={f'{YOURS}.npz' if saved['data'].startswith(ARRAYS) else _short(saved['data'])}"
    radius = format_epsilon(saved["epsilon"])
    yield f"--epsilon={radius if parse_number(radius) == saved['epsilon'] else saved['epsilon']}"
    yield from (f"--{name}={saved[name]}" for name in ("norm", "epochs", "seed"))
    if saved["extra_data"]:
        yield f"--extra_data={','.join(map(_short, saved['extra_data']['files']))}"
    if saved["weights"] and not fork:
        yield f"--weights={_short(saved['weights']['file'])}"
        for path in filter(wanted.get, ("weights.mean", "weights.deviation")):
            yield f"--set={path}={settings.as_typed(wanted[path])}"
    if "optimizer.digest" in wanted:
        yield f"--optimizer={YOURS}.py:optimizer"

    # A part is set before its fields can be compared.
    penalties = {type(part).__name__: name for name, part in PENALTIES.items()}
    built_in = {kind: None if kind in own else name for kind, name in names.items()}

    def usual(overrides: list[str]) -> dict[str, Any]:
        given: dict[str, Any] = built_in | {"recipe": recipe.recipe, "overrides": overrides}
        return settings.flatten(settings.to_plain(make_config(**given)))

    parts, penalty = ["guard=true"] * bool(saved["guard"]), wanted.get("method.penalty")
    if "method" not in own and penalty and penalty != usual([]).get("method.penalty"):
        parts.append(f"method.penalty={penalties.get(penalty, penalty)}")
    yield from (f"--set={each}" for each in parts)
    base, left_out = usual(parts), {*NOT_SET, *["model"] * (wanted["model"] == NNXModel.__name__)}
    for path, value in wanted.items():
        top = path.partition(".")[0]
        is_part = isinstance(functools.reduce(operator.getitem, path.split("."), saved), dict)
        # The defaults of the user's own parts are not known.
        is_set = _is_typable(value) if top in own else value != base.get(path)
        if is_set and not is_part and not {top, path} & left_out:
            yield f"--set={path}={settings.as_typed(value)}"


def _is_typable(value: Any) -> bool:
    """Not so are arrays, partial and nameless functions, and lists of lists or parts."""
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(x, list | dict) or re.search(r"[\s<]", str(x)) for x in items)
