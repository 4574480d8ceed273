"""What is timed, at what size, and against whom. This runs in the parent, off the device."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from co_jax.data import Dataset, load_dataset
from co_jax.data.batches import default_validation
from co_jax.data.pictures import thread_count
from co_jax.errors import require
from co_jax.options.config import Config
from co_jax.options.presets import METHODS
from co_jax.options.resolve import make_config
from experiments.accelerator_check.training import resized
from experiments.accelerator_check.workers import Worker
from experiments.benchmark.jobs import Rival, gpu_rivals
from experiments.benchmark.loops import WARM_EPOCHS
from experiments.benchmark.plan import COMPARISONS, WHOLE_JOBS, Comparison, Request, require_peers
from experiments.benchmark.rounds import OURS, Entry, race
from experiments.benchmark.stand_ins import cifar_shaped, random_cifar
from experiments.benchmark.streaming import write_photographs
from experiments.benchmark.whole_jobs import Setting, WholeJobs

Result = dict[str, Any]


COLD = {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def benchmark(plan: Request, tell: Callable[[str], None]) -> Generator[Result, None, None]:
    """A result for each work, as it ends."""
    dataset = None if plan.data is None else load_dataset(plan.data)
    with tempfile.TemporaryDirectory(prefix="co_jax_benchmark_") as folder:
        bench = Bench(plan, dataset, Path(folder), tell)
        jobs = WholeJobs(plan, dataset, Path(folder), bench.setting, tell)
        for work in plan.works:
            tell(f"Timing {work}.")
            if work in WHOLE_JOBS:
                result = jobs.time(work)
            else:
                result = bench.compare(work) if work in COMPARISONS else getattr(bench, work)()
            yield {"work": work, **result, "machine": bench.machine}


class Bench:
    def __init__(
        self, plan: Request, dataset: Dataset | None, folder: Path, tell: Callable[[str], None]
    ) -> None:
        self.plan, self.dataset, self.folder, self.tell = plan, dataset, folder, tell
        self.environment = {
            # Both sides share one GPU, so JAX must not claim most of its memory.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        }
        with self.our_worker() as worker:
            self.machine = worker.call("describe_machine")
            self.on_cpu = self.machine["platform"] == "cpu"
            self.alone = plan.alone or self.machine["platform"] not in ("cpu", "gpu")
            packages = ["jax", *([] if self.alone else require_peers(plan.works))]
            self.machine["versions"] = {name: importlib.metadata.version(name) for name in packages}
            self.step_precision = "float32" if self.on_cpu else "bfloat16"
            self.machine["matrix_product_rates"] = {
                dtype: worker.call("matrix_product_rate", dtype)
                for dtype in sorted({"float32", self.step_precision})
            }

    @property
    def setting(self) -> Setting:
        """A whole job has the GPU to itself, so JAX claims memory as it does for a user."""
        one_gpu = {"CUDA_VISIBLE_DEVICES": self.environment["CUDA_VISIBLE_DEVICES"]}
        return Setting(self.on_cpu, self.alone, one_gpu)

    @contextlib.contextmanager
    def our_worker(self, module: str = "ours", cold: bool = False, **more: str) -> Iterator[Worker]:
        environment = self.environment | (COLD if cold else {}) | more
        with Worker(f"experiments.benchmark.{module}", environment) as worker:
            worker.call("configure")
            yield worker

    def rivals(self, comparison: Comparison) -> list[Rival]:
        name = "PyTorch" if comparison.peer == "torch" else comparison.peer
        if self.alone:
            return []
        if self.on_cpu and comparison.peer == "pyautoattack":
            return [Rival(name)]
        if self.on_cpu:
            return [Rival(name), Rival(f"{name}, tuned malloc", keeps_freed_memory=True)]
        if comparison.contender != "Steps":
            return [Rival(name, "cuda")]
        return [rival for deterministic in (False, True) for rival in gpu_rivals(deterministic)]

    def rival_worker(self, rival: Rival) -> Worker:
        return Worker("experiments.benchmark.rivals", self.environment | rival.environment)

    def compare(self, work: str) -> Result:
        comparison = COMPARISONS[work]
        rivals = self.rivals(comparison)
        enter = self.enter_steps if comparison.contender == "Steps" else self.enter_evaluation
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(self.rival_worker(rival)) for rival in rivals]
            entries, briefing, about = enter(work, stack)
            for rival, worker in zip(rivals, workers, strict=True):
                entries.append(Entry(rival.name, rival.deterministic, worker))
                with entries[-1].reporting_failure():
                    worker.call("configure", rival)
                    worker.call(comparison.contender, rival, *briefing, become=True)
            entries.sort(key=lambda entry: bool(entry.deterministic))
            is_slow = self.on_cpu or work in ("pgd_50_10", "autoattack")
            on_cpu = comparison.cpu_warm_ups, comparison.cpu_rounds
            warm_ups, rounds = on_cpu if is_slow else (2, 5)
            sides = race(entries, warm_ups, self.plan.rounds or rounds)
        rate = self.machine["matrix_product_rates"][about["precision"]]
        for side in sides:
            if "flops" in side:
                side["matrix_product_share"] = side["flops"] / side["median_seconds"] / rate
        if work == "grad_align" and any(rival.compiled for rival in rivals):
            about["note"] = (
                "torch.compile cannot differentiate twice, so the compiled rival compiles its "
                "attack and descent and runs the penalty eagerly."
            )
        if comparison.contender != "Steps" and rivals and not self.on_cpu:
            about["note"] = "The rival keeps PyTorch's default of TF32 in convolutions."
        return {"title": comparison.title, **about, "sides": sides}

    def enter_steps(
        self, method: str, stack: contextlib.ExitStack
    ) -> tuple[list[Entry], tuple[Any, ...], Result]:
        """Our entries, what a rival needs to do the same, and what the reader needs to know."""
        plan, dataset, folder = self.plan, self.dataset or random_cifar(), self.folder / method
        size = plan.batch_size or (64 if self.on_cpu else 256)
        require(
            size <= len(dataset.train_labels),
            f"A batch of {size} is more than the {len(dataset.train_labels)} training images. "
            "Lower --batch_size.",
        )
        config = self.config(method, "piecewise", batch_size=size, validation=0)
        entries = []
        for deterministic in (False, True) if self.machine["platform"] == "gpu" else (None,):
            worker = stack.enter_context(self.our_worker(cold=True))
            own = dataclasses.replace(config, deterministic=bool(deterministic))
            worker.send("Steps", own, dataset, become=True)
            entries.append(Entry(OURS, deterministic, worker))
        for entry in entries:
            entry.worker.receive()
        job = entries[0].worker.call("brief_rivals", folder)
        about = self.about(config, "random CIFAR-shaped pixels") | {"batch_size": size}
        about["precision"] = self.step_precision
        return entries, (folder, job, dataset.train_images, dataset.train_labels), about

    def enter_evaluation(
        self, work: str, stack: contextlib.ExitStack
    ) -> tuple[list[Entry], tuple[Any, ...], Result]:
        config, subject = self.half_robust
        worker = stack.enter_context(self.our_worker(cold=True))
        worker.call(COMPARISONS[work].contender, subject, become=True)
        about = self.about(config, "digits") | {"precision": "float32"}
        about["examples"] = len(subject.labels)
        if work != "deepfool":
            about["epsilon"] = subject.epsilon
        briefing = (self.folder / "half_robust", subject.images, subject.labels, subject.epsilon)
        return [Entry(OURS, None, worker)], briefing, about

    @functools.cached_property
    def half_robust(self) -> tuple[Config, Any]:
        self.tell("Training a model briefly, and finding the radius at which half survive.")
        dataset = self.dataset or load_dataset("digits")
        count = min(len(dataset.train_labels), 10_000)
        config = self.config(
            "rs_fgsm",
            "mnist" if self.on_cpu else "cyclic",
            epsilon=0.1 if dataset.train_images.shape[-1] == 1 else 4 / 255,
            epochs=min(math.ceil((15_000 if self.on_cpu else 100_000) / count), 100),
            batch_size=min(count, 64),
            validation=0,
        )
        examples = self.plan.examples or 256
        arguments = (resized(dataset, count), examples, self.folder / "half_robust")
        with self.our_worker() as worker:
            return config, worker.call("half_robust", config, *arguments)

    def overheads(self) -> Result:
        config, dataset, about = self.loop_inputs(epochs=WARM_EPOCHS + 3)
        usual = len(dataset.train_labels) if self.dataset else 60_000 if self.on_cpu else 50_000
        count = self.plan.train_examples or usual
        about["images"] = count - default_validation(count)
        with self.our_worker("loops") as worker:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            return about | worker.call("overheads", config, resized(dataset, count), folder)

    def scaling(self) -> Result:
        config, dataset, about = self.loop_inputs(epochs=WARM_EPOCHS + 2, validation=100)
        images = (self.plan.train_examples or (20_000 if self.on_cpu else 50_000)) // 10
        require(
            images >= config.batch_size,
            f"A tenth of the images must fill a batch. Pass --train_examples="
            f"{10 * config.batch_size} or more.",
        )
        runs = []
        for more_epochs, more_images in ((1, 1), (10, 1), (1, 10)):
            longer = dataclasses.replace(config, epochs=more_epochs * config.epochs)
            larger = resized(dataset, more_images * images + 100)
            # Cold each time, as compiling raises the peak of memory.
            with self.our_worker("loops", cold=True) as worker:
                folder = Path(tempfile.mkdtemp(dir=self.folder))
                runs.append(worker.call("scaling_point", longer, larger, folder))
        return about | {"runs": runs}

    def methods(self) -> Result:
        size = self.plan.batch_size or (64 if self.on_cpu else 256)
        dataset = resized(self.dataset or random_cifar(), 4 * size)
        fields: Result = {"batch_size": size, "validation": size, "audit": False}
        configs = {name: self.config(name, "cyclic", **fields) for name in METHODS}
        configs["fgsm, awp"] = self.config("fgsm", "cyclic", awp=0.01, **fields)
        costs, rounds = {}, self.plan.rounds or 5
        with self.our_worker("method_costs") as worker:
            for name, config in configs.items():
                costs[name] = worker.call("cost", config, configs["fgsm"], dataset, rounds)
                self.tell(f"  {name}: {costs[name]['times_fgsm']:.2f} times FGSM's step")
        about = self.about(configs["fgsm"], "random CIFAR-shaped pixels")
        return about | {"recipe": "cyclic", "batch_size": size, "costs": costs}

    def streaming(self) -> Result:
        size = self.plan.batch_size or 128
        count = max(self.plan.train_examples or 2560, size)
        few, many = (write_photographs(self.folder / f"photos{n}", n) for n in (count, 10 * count))
        sides = {OURS: "GrainEpochs"} | ({} if self.alone else {"DataLoader": "LoaderEpochs"})

        def started(stack: contextlib.ExitStack, side: str, folder: Path, images: int) -> Worker:
            environment = self.environment | {"XDG_CACHE_HOME": str(self.folder)}
            worker = stack.enter_context(Worker("experiments.benchmark.streaming", environment))
            worker.call(sides[side], folder, size, images, become=True)
            worker.call("run")
            return worker

        def rate(worker: Worker) -> float:
            worker.send("run")
            images, seconds = worker.receive()
            return images / seconds

        with contextlib.ExitStack() as stack:
            workers = [started(stack, side, few, count) for side in sides]
            turns = [list(map(rate, workers)) for _ in range(self.plan.rounds or 5)]
        peaks = {}
        for folder, images in ((few, count), (many, 10 * count)):
            with contextlib.ExitStack() as stack:
                peaks[images] = started(stack, OURS, folder, images).call("peak")
        rates = dict(zip(sides, map(statistics.median, zip(*turns, strict=True)), strict=True))
        about = {"batch_size": size, "workers": thread_count()}
        return about | {"images_per_second": rates, "peak_bytes_by_images": peaks}

    def extra_data(self) -> Result:
        size, module = self.plan.batch_size or (64 if self.on_cpu else 256), "extra_data"
        config = self.config("rs_fgsm_wo_proj", "sprint", batch_size=size, audit=False, epochs=1000)
        dataset, count = self.dataset or random_cifar(), self.plan.train_examples or 1_000_000
        file, about = self.folder / "extra.npz", self.about(config, "random CIFAR-shaped pixels")
        about |= {"recipe": config.recipe, "batch_size": size, "images": count}
        with self.our_worker(module, XDG_CACHE_HOME=str(self.folder / "raced")) as worker:
            about["file_bytes"] = worker.call("write_noise", file, count, dataset)
            about |= worker.call("race", config, dataset, file, self.plan.rounds or 9)
        if sys.platform == "linux":
            # On the CPU, as a GPU's driver maps more than the cap; and with nothing cached.
            caches = str(self.folder / "capped")
            small = make_config("rs_fgsm_wo_proj", "sprint_small", batch_size=size, audit=False)
            with self.our_worker(module, JAX_PLATFORMS="cpu", XDG_CACHE_HOME=caches) as worker:
                worker.call("keep_two_cores")
                about["capped"] = worker.call("capped", small, dataset, file)
        file.unlink()
        return about

    def loop_inputs(self, **fields: Any) -> tuple[Config, Dataset, Result]:
        """Digits stand in, as DeepFool's cost depends on the model having learnt something."""
        recipe = "mnist" if self.on_cpu else "piecewise"
        config = self.config("rs_fgsm_wo_proj", recipe, batch_size=self.plan.batch_size, **fields)
        dataset = self.dataset or load_dataset("digits")
        if self.dataset is None and not self.on_cpu:
            dataset = cifar_shaped(dataset)
        about = self.about(config, f"repeated {'MNIST' if self.on_cpu else 'CIFAR'}-shaped digits")
        return config, dataset, about | {"recipe": recipe, "batch_size": config.batch_size}

    def config(self, method: str, recipe: str, **fields: Any) -> Config:
        """The `mnist` recipe keeps its own small network, whatever the plan's is."""
        if recipe != "mnist":
            fields |= {"model": self.plan.model, "overrides": self.plan.overrides}
        return make_config(method, recipe, **fields)

    def about(self, config: Config, stand_in: str) -> Result:
        overrides = () if config.recipe == "mnist" else self.plan.overrides
        model = " ".join([config.model_name, *overrides])
        return {"model": model, "data": self.plan.data or stand_in}
