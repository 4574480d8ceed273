"""Trains FGSM into a collapse beside its guarded twin, replays the collapse, and writes a report.

It needs no download and no GPU.

python -m experiments.demo
"""

import sys
from typing import Any

from absl import flags

import co_jax
from co_jax.storage.files import local_path
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", "runs/demo", "The folder for the two runs.", FLAGS)
flags.DEFINE_integer("epochs", None, "Stretches the schedule.", 1, flag_values=FLAGS)
flags.DEFINE_integer("seed", None, "Decides every random draw; 0 unless given.", flag_values=FLAGS)

IS_GUARDED = {"fgsm": False, "fgsm_guarded": True}  # by the run's name
# With these FGSM gains much robustness, and then loses it at once.
SETTING: dict[str, Any] = {"epsilon": 0.14, "overrides": ["optimizer.learning_rate=0.015"]}
REPLAY_MEASUREMENTS = 60


def main(given: flags.FlagValues) -> None:
    from co_jax import devices
    from co_jax.runs.notes import verdict_on
    from co_jax.runs.replays import load_replays
    from co_jax.training.replay import stretch

    devices.configure()
    folder, chosen = local_path(given.workdir), SETTING | cli.arguments(given, without=["workdir"])
    runs = [
        co_jax.train("fgsm", "demo", guard=guard, workdir=folder / name, **chosen)
        for name, guard in IS_GUARDED.items()
    ]
    fgsm = runs[0]
    if fgsm.summary()["episodes"] and not load_replays(fgsm.path):
        start, end = stretch(fgsm, None, None)
        co_jax.zoom(fgsm, every=max(1, (end - start) * fgsm.steps_per_epoch // REPLAY_MEASUREMENTS))
    report = co_jax.report(runs)
    for run in runs:
        print(f"{run.path.name}: {verdict_on(run)}")
    cli.show(f"The report is {report.path}")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
