"""A sweep's folder: `studies/` holds the plans, `runs/` the runs, `jobs/` locks and failures."""

import contextlib
import glob
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from co_jax.errors import UserError, require
from co_jax.host import cache_folder
from co_jax.runs import run
from co_jax.storage import buckets
from co_jax.storage.files import local_path, try_lock, write_json
from co_jax.storage.outputs import RECORD
from co_jax.studies.plan import Plan, PlannedRun

RESULTS = ("results.csv", "results.md", "results.tex", "report.html")
RESERVED = (*RESULTS, "figures", "config.json")  # the last marks the folder of a single run
# What is copied from a bucket.
READ_FILES = (
    *("studies/*.json", "jobs/*.failure.txt"),
    *(f"figures/*/{name}" for name in (RECORD, "index.json", "*.png")),
)
RUN_FILES = (*run.READ_FILES, "report.html", "figures/cross_sections.png")


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def at(cls, path: str | Path) -> "Folder":
        folder = cls(local_path(path))
        folder.refresh()
        return folder

    def refresh(self) -> None:
        """Of a folder in a bucket, reads what other machines have written."""
        runs = (f"runs/*/{pattern}" for pattern in RUN_FILES)
        buckets.refresh(self.path, *READ_FILES, *runs)

    def refresh_run(self, task: PlannedRun) -> None:
        buckets.refresh(self.runs / task.run, *RUN_FILES)
        buckets.refresh(self.jobs, glob.escape(self.failure(task).name))

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def jobs(self) -> Path:
        return self.path / "jobs"

    @property
    def submissions(self) -> Path:
        """What submitit keeps, which must be on a disk."""
        if buckets.mirror_of(self.path) is None:
            return self.jobs.resolve()
        return cache_folder() / "jobs" / f"{zlib.crc32(buckets.address_of(self.path).encode()):x}"

    @property
    def has_studies(self) -> bool:
        return bool(self._plan_files())

    def check(self) -> None:
        """Refuses a place where a sweep would overwrite something that is not a sweep's."""
        require(not self.path.is_file(), f"{self.path} is a file. Name a folder with `workdir`.")
        taken = sorted({*RESERVED} & {*buckets.names_in(self.path)})
        require(
            not taken or self.plans(),
            f"{self.path} holds {', '.join(taken)}, and is not a sweep's folder. "
            "Name another with `workdir`.",
        )
        self.plans()

    def save(self, plan: Plan) -> None:
        """Replaces the plan of the same name. Its runs stay, for any study that needs them."""
        for folder in (self.path / "studies", self.runs, self.jobs):
            folder.mkdir(parents=True, exist_ok=True)
        write_json(self.path / "studies" / f"{plan.study.name}.json", plan.to_json())

    def plans(self) -> list[Plan]:
        return [_read_plan(file) for file in self._plan_files()]

    def lock(self, task: PlannedRun) -> contextlib.AbstractContextManager[bool]:
        return try_lock(self.jobs / f"{task.run}.lock", self.runs / task.run)

    def failure(self, task: PlannedRun) -> Path:
        """A line that gives the cause, and then the traceback."""
        return self.jobs / f"{task.key}.failure.txt"

    def _plan_files(self) -> list[Path]:
        return sorted(self.path.glob("studies/[!.]*.json"))


def _read_plan(file: Path) -> Plan:
    try:
        return Plan.from_json(json.loads(file.read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{file} is damaged, or is not a study's plan. Move it away, and run the sweep again."
        ) from None
