"""What users wait for: our commands as they type them, beside PyTorch scripts that do the same."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from co_jax.data import Dataset
from co_jax.errors import require
from experiments.accelerator_check.training import METHOD, Training
from experiments.benchmark import commands, trainings
from experiments.benchmark.commands import Command
from experiments.benchmark.jobs import Pace, PgdJob, Rival, gpu_rivals, warm_mean
from experiments.benchmark.plan import SIDES, TRAININGS, Request
from experiments.benchmark.rounds import OURS

Result = dict[str, Any]

ROUNDS, LONG_ROUNDS = 3, 1
CPU_EXAMPLES, WONG_BATCHES = 128, 100
SAME_FILE = "Both sides read the same .npz file, which is written beforehand."
TRAINING_NOTES = (
    "Each epoch, both sides monitor the held-out images, save a checkpoint and log a line.",
    "PyTorch's strong attack is PGD with as many steps. Only ours measures geometry and the grip.",
    "The sides draw their own weights and noise, so one may collapse where the other does not.",
)
GPU_TRAINING_NOTE = (
    "PyTorch has cuDNN's fastest kernels, and in float32 its default of TF32 in convolutions. "
    "Ours keeps its defaults: bfloat16, and deterministic kernels."
)
WONG_NOTE = (
    "Wong et al.: {model_name}, {epochs} epochs at batch {batch_size}, with no monitor. At most "
    "{batches} batches are timed after a warm-up, and scaled up."
)


class Setting(NamedTuple):
    on_cpu: bool
    alone: bool
    environment: Mapping[str, str]


def logged_rows(workdir: Path) -> list[Result]:
    return list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))


def last_accuracies(workdir: Path) -> dict[str, float]:
    """There are none if it was stopped within its first epoch."""
    last = (pair for row in logged_rows(workdir)[-1:] for pair in row.items())
    return {name: value for name, value in last if name.endswith("_accuracy")}


def logged_pace(workdir: Path) -> Pace:
    rows = logged_rows(workdir)
    training = warm_mean([row["training_seconds"] for row in rows])
    watching = warm_mean([row["monitor_seconds"] + row["measurement_seconds"] for row in rows])
    return Pace(rows[-1]["step"], training / rows[0]["step"], len(rows), watching)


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
        recipes = {TRAININGS[work] for work in plan.works if work in TRAININGS}
        recipes |= {"sprint_small"} if {"evaluate", "tools"} & set(plan.works) else set()
        self.trainings = {
            recipe: trainings.cifar_training(recipe, plan, dataset)
            for recipe in sorted(recipes - {"mnist"})
        }
        if {"train_mnist", "tools"} & set(plan.works):
            self.trainings["mnist"] = trainings.mnist_training(plan, dataset)
        if "evaluate" in plan.works:
            most = len(self.trainings["sprint_small"].dataset.test_labels)
            self.examples = plan.examples or (min(most, CPU_EXAMPLES) if setting.on_cpu else most)
            require(
                self.examples <= most,
                f"--examples={self.examples} is more than the {most} test images. Lower it.",
            )

    def time(self, work: str) -> Result:
        return self.train(work) if work in TRAININGS else getattr(self, work)()

    def train(self, work: str) -> Result:
        training = self.trainings[TRAININGS[work]]
        chosen = [OURS] if self.setting.alone else self.plan.sides_of(work)
        sides = [
            self.our_training(training) if side == OURS else self.rival_training(side, training)
            for side in chosen
        ]
        notes = [SAME_FILE, *TRAINING_NOTES, *([] if self.setting.on_cpu else [GPU_TRAINING_NOTE])]
        notes = notes if len(sides) > 1 else []
        if any(side.startswith("wong") for side in chosen):
            batches = self.plan.batches or WONG_BATCHES
            notes.append(WONG_NOTE.format(**vars(trainings.WONG), batches=batches))
        title = f"Training, {METHOD} by the {training.recipe} recipe"
        about = training.about() | {"whole_epochs": trainings.whole_epochs(training.config)}
        rounds = ROUNDS if work == "train_mnist" else LONG_ROUNDS
        return {"title": title, **about, **self.race(sides, rounds), "notes": notes}

    def evaluate(self) -> Result:
        training, output = self.trainings["sprint_small"], self.folder / "evaluation"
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
        return {
            "title": title,
            **about,
            **self.race(sides, ROUNDS),
            "notes": notes if rivals else [],
        }

    def tools(self) -> Result:
        rounds, runs = self.plan.rounds or LONG_ROUNDS, []
        for training in (self.trainings["mnist"], self.trainings["sprint_small"]):
            tools = self.tool_commands(training)
            timed = [self.race([tool], rounds)["sides"][0] for tool in tools]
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

    def race(self, sides: Sequence[Command], usual_rounds: int) -> Result:
        rounds = self.plan.rounds or usual_rounds
        figures = commands.race(sides, rounds, self.folder, self.tell, self.plan.warm)
        return {"rounds": rounds, "sides": figures}

    def rivals(self) -> list[Rival]:
        """In an evaluation."""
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
            self.tell(f"Training by the {training.recipe} recipe first, untimed.")
            self.prepare(command)
        return command.output

    def prepare(self, command: Command) -> None:
        commands.run(command, self.folder / "untimed_caches")

    def our_training(self, training: Training) -> Command:
        workdir = self.folder / f"{training.recipe}_run"
        flags = training.flags(self.data_file(training), workdir)
        config = training.config
        whole = (
            trainings.whole_epochs(config),
            math.ceil(training.train_examples / config.batch_size),
        )
        return self.ours(
            OURS,
            "train",
            flags,
            workdir,
            read=lambda _: last_accuracies(workdir),
            rest=lambda _: logged_pace(workdir).seconds_until(*whole),
        )

    def rival_training(self, side: str, training: Training) -> Command:
        on_cpu, is_wongs = self.setting.on_cpu, side.startswith("wong")
        rival = Rival(
            SIDES[side],
            "cpu" if on_cpu else "cuda",
            compiled=side == "compiled",
            keeps_freed_memory=on_cpu,
            bfloat16=not side.endswith("float32"),
        )
        config = trainings.WONG if is_wongs else training.config
        workdir = self.folder / f"{training.recipe}_{side}"
        job = dataclasses.replace(
            trainings.rival_job(config, training.dataset, self.data_file(training), workdir),
            most_batches=(self.plan.batches or WONG_BATCHES) if is_wongs else None,
            most_seconds=self.plan.seconds,
        )
        epochs = config.epochs if is_wongs else trainings.whole_epochs(config)
        images = len(training.dataset.train_labels) - job.validation

        def rest(stdout: str) -> float:
            pace = Pace(**json.loads(stdout.splitlines()[-1]))
            return pace.seconds_until(epochs, math.ceil(images / config.batch_size))

        command = self.theirs(rival, "train", job, workdir, lambda _: last_accuracies(workdir))
        return dataclasses.replace(command, rest=rest)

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
