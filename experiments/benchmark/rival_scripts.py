"""Whole jobs as a PyTorch user would write them. It never imports JAX.

python -m experiments.benchmark.rival_scripts '{"rival": {...}, "train": {...}}'

The JSON holds a `Rival`, and a `TrainingJob` as "train" or a `PgdJob` as "evaluate".
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import co_jax
from experiments.benchmark import rivals
from experiments.benchmark.jobs import PgdJob, Rival, StepJob, TrainingJob
from experiments.benchmark.rival_attacks import Judge, batch_size

MODELS_SOURCE = Path(co_jax.__file__).parent / "interop" / "torch_models.py"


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


def learning_rates(job: TrainingJob, steps_per_epoch: int) -> np.ndarray:
    """A row for each epoch."""
    done = np.arange(1, job.epochs * steps_per_epoch + 1).reshape(job.epochs, -1)
    return job.step.learning_rate * np.interp(done / done.size, job.rate_at, job.rate_factors)


def on_device(pixels: np.ndarray, labels: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    images = rivals.as_images(torch.tensor(pixels, device=device))
    return images, torch.tensor(labels, device=device).long()


def train_epoch(steps: rivals.Steps, rates: np.ndarray) -> dict[str, float]:
    steps.totals.zero_()
    for rate in rates.tolist():
        steps.optimizer.param_groups[0]["lr"] = rate
        steps.advance()
    loss, accuracy = (steps.totals / len(rates)).tolist()
    return {"train_loss": loss, "train_accuracy": accuracy, "learning_rate": rate}


def monitor(steps: rivals.Steps, judge: Judge, images: Tensor, labels: Tensor) -> dict[str, float]:
    def withstands_training_attack(images: Tensor, labels: Tensor) -> Tensor:
        points, _ = steps.attack(images, lambda at: judge.look(at, labels)[1])
        return judge.is_right(points, labels)

    clean, fgsm = judge.in_batches(judge.clean_and_fgsm, images, labels).unbind(1)
    counts: dict[str, Tensor | int] = {
        "clean": clean.sum(),
        "fgsm": fgsm.sum(),
        "training_attack": judge.in_batches(withstands_training_attack, images, labels).sum(),
        "pgd": judge.pgd_survivors(images, labels, clean, steps=10, restarts=1, step=0.25),
    }
    return {f"{name}_accuracy": int(count) / len(labels) for name, count in counts.items()}


def save(steps: rivals.Steps, folder: Path, is_best: bool) -> None:
    """A kill leaves the last checkpoint whole. The best is a link, so it is not written twice."""
    partial = folder / "partial.pt"
    state = {"model": steps.model.state_dict(), "optimizer": steps.optimizer.state_dict()}
    torch.save(state, partial)
    latest = partial.replace(folder / "latest.pt")
    if is_best:
        (folder / "best.pt").unlink(missing_ok=True)
        (folder / "best.pt").hardlink_to(latest)


def train(rival: Rival, job: TrainingJob) -> None:
    with np.load(job.data) as arrays:
        pixels, labels = arrays["train_images"], arrays["train_labels"]
    kept, held = hold_out(len(labels), job.validation)
    model = rivals.import_models(MODELS_SOURCE).MODELS[job.model](**job.model_settings)
    model.to(rival.device, memory_format=torch.channels_last)
    steps = rivals.Steps(rival, model, job.step, pixels[kept], labels[kept])
    if job.standardize:
        model.mean[:, 0, 0], model.std[:, 0, 0] = channel_moments(steps.pixels)
    held_out = on_device(pixels[held], labels[held], rival.device)
    frozen = rivals.view_of(model, trainable=False).eval()
    judge = Judge(rival, frozen, job.step.epsilon, [batch_size(rival, held_out[0])], mixed=True)

    folder, best = Path(job.workdir), -1.0
    folder.mkdir(parents=True)
    schedule = learning_rates(job, -(-len(kept) // job.step.batch_size))
    with (folder / "metrics.jsonl").open("w") as metrics:
        for epoch, rates in enumerate(schedule, start=1):
            row = {"epoch": epoch, "step": epoch * len(rates), **train_epoch(steps, rates)}
            row |= monitor(steps, judge, *held_out)
            save(steps, folder, is_best=row["pgd_accuracy"] > best)
            best = max(best, row["pgd_accuracy"])
            print(json.dumps(row), file=metrics, flush=True)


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
    return {"clean": int(clean.sum()) / len(labels), "pgd_50_10": robust / len(labels)}


def main(given: dict[str, Any]) -> None:
    rival = Rival(**given["rival"])
    rivals.configure(rival)
    torch.manual_seed(0)
    if "train" in given:
        train(rival, TrainingJob(**given["train"] | {"step": StepJob(**given["train"]["step"])}))
    else:
        print(json.dumps({"accuracy": evaluate(rival, PgdJob(**given["evaluate"]))}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
