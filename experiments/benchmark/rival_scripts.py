"""Whole jobs as a PyTorch user would write them. It never imports JAX.

python -m experiments.benchmark.rival_scripts '{"rival": {...}, "train": {...}}'

The JSON holds a `Rival`, and a `TrainingJob` as "train" or a `PgdJob` as "evaluate". A training
ends by printing its `Pace`.
"""

import copy
import dataclasses
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import co_jax
from experiments.benchmark import rivals
from experiments.benchmark.jobs import Pace, PgdJob, Rival, StepJob, TrainingJob, warm_mean
from experiments.benchmark.rival_attacks import Judge, batch_size

MODELS_SOURCE = Path(co_jax.__file__).parent / "interop" / "torch_models.py"
# Left out of the pace: a CPU grows its heap, and a GPU tunes kernels and records its graphs.
WARM_UP_BATCHES = {"cpu": 2, "cuda": 5}


def hold_out(count: int, validation: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on and to monitor: the same ones as on our side."""
    order = np.random.RandomState(0).permutation(count)
    return np.sort(order[validation:]), order[:validation]


def channel_moments(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Means and deviations in [0, 1], from histograms, so that the data stays uint8."""
    channels = pixels.flatten(0, 2).unbind(1)
    counts = torch.stack([torch.bincount(channel, minlength=256) for channel in channels])
    shares = counts / counts.sum(1, keepdim=True)
    levels = torch.arange(256, device=pixels.device) / 255
    mean = (shares * levels).sum(1)
    deviation = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt()
    return mean, torch.where(deviation > 0, deviation, 1)


def schedule(job: TrainingJob, steps_per_epoch: int) -> np.ndarray:
    """By epoch and batch, the multiples of the learning rate and of the radius."""
    steps = np.arange(1, job.epochs * steps_per_epoch + 1).reshape(job.epochs, -1)
    done = steps / steps.size
    radii = np.minimum(done / job.epsilon_warmup, 1) if job.epsilon_warmup else np.ones_like(done)
    return np.stack([np.interp(done, job.rate_at, job.rate_factors), radii], axis=-1)


def on_device(pixels: np.ndarray, labels: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    images = rivals.as_images(torch.tensor(pixels, device=device))
    return images, torch.tensor(labels, device=device).long()


class Stopwatch:
    """Times the batches after the warm-up apart from the monitor, and says when to stop."""

    def __init__(self, job: TrainingJob, device: str) -> None:
        self.job, self.device, self.warm_up = job, device, WARM_UP_BATCHES[device]
        self.batches, self.timed_seconds, self.monitors = 0, 0.0, list[float]()
        self.began = self.last = time.perf_counter()

    def lap(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        before, self.last = self.last, time.perf_counter()
        return self.last - before

    def count_batch(self) -> None:
        self.batches += 1
        if self.batches == self.warm_up + 1:
            self.timed_seconds = 0.0
        if self.batches <= self.warm_up:  # the last of these stands in if there is no other
            self.timed_seconds = self.lap()

    @property
    def is_over(self) -> bool:
        timed, elapsed = self.batches - self.warm_up, time.perf_counter() - self.began
        is_late = timed > 0 and elapsed >= (self.job.most_seconds or math.inf)
        return is_late or timed >= (self.job.most_batches or math.inf)

    def pace(self) -> Pace:
        each = self.timed_seconds / max(self.batches - self.warm_up, 1)
        return Pace(self.batches, each, len(self.monitors), warm_mean(self.monitors))


class Average:
    """A running average of the weights and the batch statistics."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(model).requires_grad_(False).eval(), decay
        self.own, self.followed = (
            [value for value in each.state_dict().values() if value.is_floating_point()]
            for each in (self.model, model)
        )

    def follow(self) -> None:
        torch._foreach_lerp_(self.own, self.followed, 1 - self.decay)


def monitor(
    job: TrainingJob, steps: rivals.Steps, judge: Judge, images: Tensor, labels: Tensor
) -> dict[str, float]:
    def withstands_training_attack(images: Tensor, labels: Tensor) -> Tensor:
        points, _ = steps.attack(images, lambda at: judge.look(at, labels)[1])
        return judge.is_right(points, labels)

    steps.scale(rate=0, epsilon=1)
    clean, fgsm = judge.in_batches(judge.clean_and_fgsm, images, labels).unbind(1)
    pgd = judge.pgd_survivors(images, labels, clean, steps=10, restarts=1, step=0.25)
    own = judge.in_batches(withstands_training_attack, images, labels)
    right = {"clean": clean, "fgsm": fgsm, "training_attack": own, "pgd": pgd}
    row = {f"{name}_accuracy": int(each.sum()) / len(labels) for name, each in right.items()}
    sample = pgd & (pgd.cumsum(0) <= job.strong_sample)
    left = judge.pgd_survivors(images, labels, sample, job.strong_steps, restarts=1, step=0.25)
    share = int(left.sum()) / max(int(sample.sum()), 1)
    return row | {"strong_attack_accuracy": row["pgd_accuracy"] * share}


def save(steps: rivals.Steps, average: Average | None, folder: Path, is_best: bool) -> None:
    """A kill leaves the last checkpoint whole. The best is a link, so it is not written twice."""
    partial = folder / "partial.pt"
    state = {
        "model": steps.model.state_dict(),
        "optimizers": [each.state_dict() for each in steps.optimizers],
        "average": average and average.model.state_dict(),
    }
    torch.save(state, partial)
    latest = partial.replace(folder / "latest.pt")
    if is_best:
        (folder / "best.pt").unlink(missing_ok=True)
        (folder / "best.pt").hardlink_to(latest)


def train(rival: Rival, job: TrainingJob) -> Pace:
    with np.load(job.data) as arrays:
        pixels, labels = arrays["train_images"], arrays["train_labels"]
    kept, held = hold_out(len(labels), job.validation)
    model = rivals.import_models(MODELS_SOURCE).MODELS[job.model](**job.model_settings)
    model.to(rival.device, memory_format=torch.channels_last)
    steps = rivals.Steps(rival, model, job.step, pixels[kept], labels[kept])
    if job.standardize:
        model.mean[:, 0, 0], model.std[:, 0, 0] = channel_moments(steps.pixels)
    average = None if job.average_decay is None else Average(model, job.average_decay)
    held_out = on_device(pixels[held[: job.monitored]], labels[held[: job.monitored]], rival.device)
    frozen = {"": rivals.view_of(model, trainable=False).eval()}
    frozen |= {"averaged_": average.model} if average else {}
    judges = {}
    for prefix, each in frozen.items() if job.monitored else ():
        widths = [size := batch_size(rival, held_out[0]), min(size, job.strong_sample)]
        judges[prefix] = Judge(rival, each, job.step.epsilon, widths, rival.bfloat16)

    folder, best, watch = Path(job.workdir), -1.0, Stopwatch(job, rival.device)
    folder.mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as metrics:
        for epoch, scales in enumerate(schedule(job, -(-len(kept) // job.step.batch_size)), 1):
            steps.totals.zero_()
            for scale in scales.tolist():
                if watch.is_over:
                    break
                steps.scale(*scale)
                steps.advance()
                if average:
                    average.follow()
                watch.count_batch()
            watch.timed_seconds += watch.lap()
            if watch.batches < epoch * len(scales):
                break
            loss, accuracy = (steps.totals / len(scales)).tolist()
            row = {"epoch": epoch, "step": watch.batches, "train_loss": loss}
            row["train_accuracy"] = accuracy
            for prefix, judge in judges.items():
                found = monitor(job, steps, judge, *held_out)
                row |= {prefix + name: value for name, value in found.items()}
            watch.monitors.append(watch.lap())
            robust = row.get("strong_attack_accuracy", 0)
            save(steps, average, folder, is_best=robust > best)
            best = max(best, robust)
            print(json.dumps(row), file=metrics, flush=True)
            watch.lap()
    return watch.pace()


def with_batch_norm_folded(model: nn.Module) -> nn.Module:
    """Into each convolution that it directly follows."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        return model
    from torch.fx.experimental.optimization import fuse

    folded: Any = fuse(model)
    return folded.to(memory_format=torch.channels_last)


def evaluate(rival: Rival, job: PgdJob) -> dict[str, float]:
    """PGD-50-10 in PyTorch's default precision, which on a GPU is TF32 in convolutions."""
    with np.load(job.data) as arrays:
        pixels, classes = arrays["test_images"], arrays["test_labels"]
    images, labels = on_device(pixels[: job.examples], classes[: job.examples], rival.device)
    model = with_batch_norm_folded(rivals.load_exported(Path(job.exported), rival.device))
    size = batch_size(rival, images)
    widths = [size, max(size // 4, 1)]  # the narrower serves a restart's last few images
    judge = Judge(rival, model.requires_grad_(False), job.epsilon, widths, mixed=False)
    clean = judge.in_batches(judge.is_right, images, labels)
    robust = judge.pgd_survivors(images, labels, clean, steps=50, restarts=10, step=job.step)
    return {"clean": int(clean.sum()) / len(labels), "pgd_50_10": int(robust.sum()) / len(labels)}


def main(given: dict[str, Any]) -> None:
    rival = Rival(**given["rival"])
    rivals.configure(rival)
    torch.manual_seed(0)
    if "train" in given:
        job = TrainingJob(**given["train"] | {"step": StepJob(**given["train"]["step"])})
        print(json.dumps(dataclasses.asdict(train(rival, job))))
    else:
        print(json.dumps({"accuracy": evaluate(rival, PgdJob(**given["evaluate"]))}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
