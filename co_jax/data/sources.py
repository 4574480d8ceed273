"""What `--data` may say."""

from pathlib import Path

from co_jax.data.dataset import Dataset
from co_jax.data.digits import load_digits
from co_jax.data.local import ACCEPTED, read_path
from co_jax.errors import UserError

NAMES = ("digits",)


def load_dataset(source: str) -> Dataset:
    """A built-in name or a path. A name wins over a folder of that name."""
    if source == "digits":
        return load_digits()
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise UserError(
            f"No data set or path {source!r}. Choose from: {', '.join(NAMES)}, or {ACCEPTED}."
        )
    return read_path(path)
