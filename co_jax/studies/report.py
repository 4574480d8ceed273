"""The results of every study in a sweep's folder, finished or not, as files."""

from pathlib import Path

from co_jax.files import write_atomically
from co_jax.plots.tables import write_csv
from co_jax.studies import tables
from co_jax.studies.folder import Folder
from co_jax.studies.results import read_results


def write_results(folder: Folder) -> Path:
    every = [read_results(folder, plan) for plan in folder.plans()]
    sheets = [tables.make_sheet(results) for results in every]
    write_csv(folder.path / "results.csv", [row for results in every for row in results.rows()])
    write_atomically(folder.path / "results.md", "\n".join(map(tables.to_markdown, sheets)))
    write_atomically(folder.path / "results.tex", "\n".join(map(tables.to_latex, sheets)))
    return folder.path / "results.md"
