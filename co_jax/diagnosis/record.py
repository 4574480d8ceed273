"""A diagnosis as data, and `diagnosis.json`."""

import base64
import dataclasses
import io
import json
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image

from co_jax.errors import UserError
from co_jax.storage.files import write_json

FILE = "diagnosis.json"
Table = list[dict[str, Any]]


class Finding(TypedDict):
    kind: str
    subject: Any  # the layer, channels, class or frequency that it names
    sentence: str


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What differs between two checkpoints. Printing it gives its sentences.

    Attributes:
        before: The first checkpoint's epoch.
        after: The second's.
        overview: A sentence on whether robustness fell, and on which images.
        findings: What noise cannot explain, each with its `kind`, `subject` and `sentence`.
        tables: By name, the rows behind the sentences and figures. Accuracies are fractions.
        measurements: Your own, with a row for each kept checkpoint.
    """

    before: int
    after: int
    overview: str
    findings: list[Finding]
    tables: dict[str, Table]
    measurements: Table

    def __str__(self) -> str:
        return "\n".join([self.overview, *(finding["sentence"] for finding in self.findings)])

    def __repr__(self) -> str:
        return f"<Diagnosis of epochs {self.before} and {self.after}: {self.overview}>"


def save_diagnosis(folder: Path, diagnosis: Diagnosis) -> Diagnosis:
    """Returns it as it will be read: with Python's numbers, and None where one is undefined."""
    text = json.dumps(vars(diagnosis), default=lambda value: value.tolist())
    plain = json.loads(text, parse_constant=lambda _: None)
    write_json(folder / FILE, plain)
    return Diagnosis(**plain)


def load_diagnosis(folder: Path) -> Diagnosis | None:
    try:
        return Diagnosis(**json.loads((folder / FILE).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / FILE} is damaged. Delete it, or diagnose again.") from error


def encode_picture(image: np.ndarray) -> str:
    """An image in [0, 1] as a PNG in base 64. It is grey unless it has three channels."""
    shown, buffer = image if image.shape[-1] == 3 else image.mean(axis=-1), io.BytesIO()
    Image.fromarray(np.round(255 * np.nan_to_num(shown)).astype(np.uint8)).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def decode_picture(text: str) -> np.ndarray:
    with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as picture:
        return np.asarray(picture.convert("RGB"))
