"""The folder of a run for which the user names none."""

import itertools
from pathlib import Path

from co_jax import settings
from co_jax.options import resolve
from co_jax.options.config import Config
from co_jax.radii import format_epsilon
from co_jax.runs.formats import comparable
from co_jax.runs.locking import edited_parts, is_same_name
from co_jax.runs.run import CONFIG, Run


def default_workdir(config: Config) -> Path:
    """Files of one name in two places get two folders, unless one is the other, moved."""
    first = _usual_folder(config)
    wanted, code = comparable(settings.to_plain(config)), resolve.own_code(config)
    if not any(resolve.needs_own_code(wanted, kind) for kind in resolve.KINDS):
        return first
    numbered = (first.with_name(f"{first.name}-{count}") for count in itertools.count(2))
    near = (file.parent for file in sorted(first.parent.glob(f"*/{CONFIG}")))
    runs = [
        Run.open(path)
        for path in near
        if path == first or path.name.removeprefix(f"{first.name}-").isdecimal()
    ]
    same_code = (
        run.path
        for run in runs
        if not edited_parts(run, wanted, code, {})
        and all(comparable(run.settings)[kind] == wanted[kind] for kind in resolve.KINDS)
    )
    # Training then says that the code was edited.
    same_files = (
        run.path
        for run in runs
        if all(is_same_name(run.settings, wanted, kind) for kind in resolve.KINDS)
    )
    free = (path for path in itertools.chain([first], numbered) if not (path / CONFIG).exists())
    return next(itertools.chain(same_code, same_files, free))


def _usual_folder(config: Config) -> Path:
    data = Path(config.data).name.split(".")[0]
    words = [config.method_name.rpartition("/")[2], config.recipe, data]
    words += [f"eps{format_epsilon(config.epsilon)}", f"seed{config.seed}"]
    words += [config.norm] * (config.norm != "linf")
    if config.fork:
        words = [Path(config.fork.run).name, f"fork{config.fork.epoch}", words[0], *words[3:]]
    words += ["extra"] * bool(config.extra_data) + ["guard"] * bool(config.guard)
    return Path("runs", "-".join(words).replace("/", "_").replace(":", "_"))
