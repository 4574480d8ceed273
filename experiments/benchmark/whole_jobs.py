"""What users wait for: our commands as they type them, beside PyTorch scripts that do the same."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from co_jax.data import Dataset
from co_jax.errors import require
from experiments.accelerator_check.training import METHOD, Training
from experiments.benchmark import commands
from experiments.benchmark.commands import Command
from experiments.benchmark.jobs import PgdJob, Rival, gpu_rivals
from experiments.benchmark.plan import Request
from experiments.benchmark.rounds import OURS
from experiments.benchmark.trainings import cifar_training, mnist_training, rival_job

Result = dict[str, Any]

ROUNDS, TOOL_ROUNDS = 3, 1
CPU_EXAMPLES = 128
SAME_FILE = "Both sides read the same .npz file, which is written beforehand."
TRAINING_NOTES = (
    "Each epoch, both sides monitor the held-out images, save a checkpoint and log a line.",
    "Ours also runs the strong attack and measures geometry each epoch; the rival does not.",
    "The sides draw their own weights and noise, so one may collapse where the other does not.",
)
GPU_TRAINING_NOTE = (
    "The rival trains and monitors in bfloat16, with cuDNN's fastest kernels. Ours keeps its "
    "default of deterministic ones."
)


class Setting(NamedTuple):
    on_cpu: bool
    alone: bool
    environment: Mapping[str, str]


def last_accuracies(workdir: Path) -> dict[str, float]:
    row = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])
    return {name: value for name, value in row.items() if name.endswith("_accuracy")}


def printed_accuracies(stdout: str) -> dict[str, float]:
    accuracy = json.loads(stdout.splitlines()[-1])["accuracy"]
    return {f"{name}_accuracy": accuracy[name] for name in ("clean", "pgd_50_10")}


class WholeJobs:
    """Making one checks the plan's sizes, so that a bad one is refused before anything is timed."""

    def __init__(
        self,
        plan: Request,
        dataset: Dataset | None,
        folder: Path,
        setting: Setting,
        tell: Callable[[str], None],
    ) -> None:
        self.plan, self.folder, self.setting, self.tell = plan, folder, setting, tell
        if {"train_mnist", "tools"} & set(plan.works):
            self.mnist = mnist_training(plan, dataset)
        if {"train_cifar", "evaluate", "tools"} & set(plan.works):
            self.cifar = cifar_training(plan, dataset, setting.on_cpu)
        if "evaluate" in plan.works:
            most = len(self.cifar.dataset.test_labels)
            self.examples = plan.examples or (min(most, CPU_EXAMPLES) if setting.on_cpu else most)
            require(
                self.examples <= most,
                f"--examples={self.examples} is more than the {most} test images. Lower it.",
            )

    def train_mnist(self) -> Result:
        return self.race_training(self.mnist)

    def train_cifar(self) -> Result:
        return self.race_training(self.cifar)

    def race_training(self, training: Training) -> Result:
        sides = [self.our_training(training)]
        sides += [self.rival_training(rival, training) for rival in self.rivals()]
        notes = [SAME_FILE, *TRAINING_NOTES, *([] if self.setting.on_cpu else [GPU_TRAINING_NOTE])]
        title = f"Training, {METHOD} by the {training.recipe} recipe"
        return {"title": title, **training.about(), **self.race(sides, notes)}

    def evaluate(self) -> Result:
        training, output = self.cifar, self.folder / "evaluation"
        run, config = self.trained(training), training.config
        flags = [f"--workdir={run}", "--checkpoint=final", "--attacks=pgd_50_10", "--json"]
        flags += [f"--examples={self.examples}", f"--results={output}"]
        sides = [self.ours(OURS, "evaluate", flags, output, read=printed_accuracies)]
        if rivals := self.rivals():
            export = self.export(run)
            self.prepare(export)
            files = str(self.data_file(training)), str(export.output)
            job = PgdJob(*files, self.examples, config.epsilon, config.evaluation_step)
            sides += [
                self.theirs(rival, "evaluate", job, output, printed_accuracies) for rival in rivals
            ]
        notes = [SAME_FILE, "Both attack the same weights, and drop the images that they break."]
        if not self.setting.on_cpu:
            notes.append("The rival keeps PyTorch's default of TF32 in convolutions.")
        title = f"PGD-50-10 on {self.examples:,} test images"
        about = training.about() | {"examples": self.examples, "epsilon": config.epsilon}
        return {"title": title, **about, **self.race(sides, notes)}

    def tools(self) -> Result:
        rounds, runs = self.plan.rounds or TOOL_ROUNDS, []
        for training in (self.mnist, self.cifar):
            tools = self.tool_commands(training)
            timed = [commands.race([tool], rounds, self.folder, self.tell)[0] for tool in tools]
            runs.append(training.about() | {"commands": timed})
        notes = ["zoom replays the last epoch, and report draws the run with that replay."]
        return {"title": "zoom, report and export", "rounds": rounds, "runs": runs, "notes": notes}

    def tool_commands(self, training: Training) -> list[Command]:
        """`zoom` and `report` write in a run's folder, so each gets a copy."""
        run, zoomed, drawn = self.trained(training), self.folder / "zoomed", self.folder / "drawn"
        zoom_flags = [f"--workdir={zoomed}", f"--end={training.config.epochs}"]
        return [
            self.ours("zoom", "zoom", zoom_flags, zoomed, copied_from=run),
            self.ours("report", "report", [f"--workdir={drawn}"], drawn, copied_from=zoomed),
            self.export(run),
        ]

    def race(self, sides: Sequence[Command], notes: list[str]) -> Result:
        rounds = self.plan.rounds or ROUNDS
        figures = commands.race(sides, rounds, self.folder, self.tell)
        return {"rounds": rounds, "sides": figures, "notes": notes if len(sides) > 1 else []}

    def rivals(self) -> list[Rival]:
        if self.setting.alone:
            return []
        if self.setting.on_cpu:
            return [Rival("PyTorch, tuned malloc", keeps_freed_memory=True)]
        return gpu_rivals(deterministic=False)

    def data_file(self, training: Training) -> Path:
        path = self.folder / f"{training.recipe}.npz"
        if not path.exists():
            training.write_data(path)
        return path

    def trained(self, training: Training) -> Path:
        """The run that a race has left, or else a new one."""
        command = self.our_training(training)
        if not command.output.exists():
            self.tell(f"Training {training.model} by the {training.recipe} recipe first, untimed.")
            self.prepare(command)
        return command.output

    def prepare(self, command: Command) -> None:
        commands.run(command, self.folder / "untimed_caches")

    def our_training(self, training: Training) -> Command:
        workdir = self.folder / f"{training.recipe}_run"
        flags = training.flags(self.data_file(training), workdir)
        return self.ours(OURS, "train", flags, workdir, read=lambda _: last_accuracies(workdir))

    def rival_training(self, rival: Rival, training: Training) -> Command:
        workdir = self.folder / f"{training.recipe}_{'compiled' if rival.compiled else 'eager'}"
        job = rival_job(training, self.data_file(training), workdir)
        return self.theirs(rival, "train", job, workdir, lambda _: last_accuracies(workdir))

    def export(self, run: Path) -> Command:
        output = self.folder / "exported"
        flags = [f"--workdir={run}", "--checkpoint=final", f"--output={output}"]
        return self.ours("export", "export", flags, output)

    def ours(self, name: str, module: str, flags: list[str], output: Path, **rest: Any) -> Command:
        arguments = ["-m", f"experiments.{module}", *flags]
        return Command(name, arguments, output, self.setting.environment, **rest)

    def theirs(
        self, rival: Rival, kind: str, job: Any, output: Path, read: Callable[[str], Result]
    ) -> Command:
        given = json.dumps({"rival": dataclasses.asdict(rival), kind: dataclasses.asdict(job)})
        environment = {**self.setting.environment, **rival.environment}
        arguments = ["-m", "experiments.benchmark.rival_scripts", given]
        return Command(rival.name, arguments, output, environment, read)
