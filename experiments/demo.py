"""Trains FGSM into a collapse beside its guarded twin, replays the collapse, and writes a report.

It needs no download and no GPU.

python -m experiments.demo
"""

import contextlib
import sys
from typing import Any

from absl import flags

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


def main(given: flags.FlagValues) -> int:
    from co_jax import devices
    from co_jax.options.resolve import make_config
    from co_jax.plots.report import write_report
    from co_jax.runs.notes import verdict_on
    from co_jax.runs.replays import load_replays, save_replay
    from co_jax.runs.run import Run
    from co_jax.training.console import Bar, TrainingConsole
    from co_jax.training.loop import train
    from co_jax.training.replay import stretch, zoom

    devices.configure()
    folder = local_path(given.workdir)
    for name, guard in IS_GUARDED.items():
        config = make_config(
            "fgsm", "demo", guard=guard, epochs=given.epochs, seed=given.seed, **SETTING
        )
        with contextlib.closing(TrainingConsole()) as console:
            if train(config, folder / name, console) == "interrupted":
                raise KeyboardInterrupt
    runs = [Run.open(folder / name) for name in IS_GUARDED]

    fgsm = runs[0]
    if fgsm.summary()["episodes"] and not load_replays(fgsm.path):
        start, end = stretch(fgsm, None, None)
        cli.say(f"Replaying FGSM's epochs {start} to {end}.")
        every = max(1, (end - start) * fgsm.steps_per_epoch // REPLAY_MEASUREMENTS)
        with contextlib.closing(Bar()) as bar:
            replay = zoom(fgsm, fgsm.dataset(), start, end, every=every, progress=bar)
        save_replay(fgsm.path, replay)

    report = write_report(runs, progress=cli.say)
    for run in runs:
        print(f"{run.path.name}: {verdict_on(run)}")
    cli.show(f"The report is {report}")
    return 0


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
