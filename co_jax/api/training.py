"""`co_jax.train`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from co_jax import devices, training
from co_jax.api.arguments import (
    NO_AUGMENTATION,
    front_door,
    given_data,
    given_radius,
    listed,
    scratch_folder,
)
from co_jax.data import load_dataset
from co_jax.errors import require
from co_jax.guard import Guard
from co_jax.options.config import Config
from co_jax.options.resolve import METHODS, fitted, make_config, needs_own_code
from co_jax.progress import Progress
from co_jax.runs.run import Run
from co_jax.storage.files import local_path
from co_jax.training.console import TrainingConsole
from co_jax.training.forks import fork_config
from co_jax.types import Measurement, Method


@front_door
def train(
    method: str | Method | None = None,
    recipe: str | None = None,
    *,
    model: Any = None,
    data: Any = None,
    optimizer: Any = None,
    epsilon: float | str | None = None,
    guard: bool | Guard | None = None,
    measurements: Sequence[str | Measurement] = (),
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    workdir: str | Path | Callable[[Config], Path] | None = None,
    fork: str | None = None,
    overrides: Sequence[str] = (),
    edited_code: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
    **fields: Any,
) -> Any:
    """Trains a model. With a `workdir`, the same call again resumes it.

    Args:
        method: A built-in name, `file.py:attribute`, or the method itself.
        recipe: The name of the defaults for all else; `piecewise` unless given. Its crops and flips
            are left out if `data` is an object and no recipe is named.
        model: A built-in name, `file.py:attribute`, a Linen module or an NNX module. An NNX module
            starts from the weights that it has, and is left unchanged.
        data: A name, a path, a `Dataset`, or arrays: `(train_images, train_labels, test_images,
            test_labels)`.
        optimizer: Any Optax optimiser, or its `file.py:attribute`, in place of the recipe's and its
            schedule.
        epsilon: The radius in pixels of [0, 1], as `8 / 255` or `"8/255"`.
        guard: True, or a `co_jax.guard.Guard`, trains so that a collapse does not last. A fork
            keeps its parent's unless this is given.
        measurements: Functions of `(key, classifier, batch, epsilon)` that give a dict of scalars.
            They are logged after every epoch.
        on_epoch: A function, such as `wandb.log`, that gets each epoch's row once, also across a
            resume. Of several hosts, only process 0 calls it.
        workdir: The run's folder, or an address such as `gs://BUCKET/RUN`. It may be a function
            of the configuration. Without one, the run lasts as long as this process.
        fork: `RUN:EPOCH`, to go on from there with what you change. The epoch may be `best`,
            `final`, or `onset`, the last before the lasting collapse.
        overrides: Settings by their paths, as `["method.attack.step=0.5"]`.
        edited_code: `"accept"` resumes a run although your code has changed since it began.
        dry_run: Only returns the configuration.
        progress: Whether to show a bar, and a line for each epoch.
        **fields: Any other setting, such as `epochs`, `batch_size`, `seed`, `validation`, `norm` or
            `image_size`. `weights` starts from a PyTorch file, or from `hf:OWNER/NAME`.
            `extra_data` names `.npz` files of generated images, for a share of each batch.

    Returns:
        The `Run`, which remembers the objects that it was given. Of several hosts, only process 0
        gets it.

    Raises:
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the run is saved.
    """
    overrides, measurements = listed(overrides), listed(measurements)
    name, dataset = given_data(data)
    fields |= {"model": model, "data": name, "optimizer": optimizer, "guard": guard}
    fields["epsilon"], parent = given_radius(epsilon), None
    if fork is not None:
        require(recipe is None, "A fork keeps its parent's recipe. Leave `recipe` out.")
        fields |= {"overrides": overrides, "edited_code": edited_code}
        require(isinstance(fork, str), 'Give `fork` as RUN:EPOCH, such as f"{run.path}:best".')
        config, parent = fork_config(fork, method, **fields)
    else:
        require(method, f"Give a `method`. Choose from: {', '.join(METHODS)}.")
        is_plain = dataset and recipe is None and "augmentation" not in fields
        overrides = [*(NO_AUGMENTATION if is_plain else ()), *overrides]
        config = make_config(method, recipe or "piecewise", overrides=overrides, **fields)
    if dry_run:
        if config.weights and not config.fork:  # whether they fit depends on the data
            config, _ = fitted(
                config, (dataset or load_dataset(config.data)).at_size(config.image_size)
            )
        return config
    dataset = dataset or (parent.dataset(name) if parent else None)
    path = workdir(config) if callable(workdir) else workdir or scratch_folder() / "run"
    given: dict[str, Any] = {"dataset": dataset, "parent": parent, "edited_code": edited_code}
    given["on_epoch"] = on_epoch
    with contextlib.closing(TrainingConsole() if progress else Progress()) as shown:
        ending = training.train(config, path, shown, measurements=measurements, **given)
    if ending == "interrupted":
        raise KeyboardInterrupt(f"Saved in {path}.")
    if not devices.is_leader():
        return None
    saved = Run.open(path := local_path(path)).settings
    own = (getattr(config, k) if needs_own_code(saved, k) else None for k in ("method", "model"))
    return Run.open(path, *own, optimizer=config.optimizer, data=dataset)
