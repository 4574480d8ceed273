"""Replays a stretch of a run batch by batch; by default, its collapse. Results go to RUN/zoom/.

python -m experiments.zoom --workdir=runs/fgsm
python -m experiments.zoom --workdir=runs/fgsm --start=12 --end=16 --every=4
python -m experiments.zoom --workdir=runs/fgsm --every=epoch --measurement=mine.py:curvature
"""

import contextlib
import os
import sys

from absl import flags

from co_jax.errors import require
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_integer("start", None, "Begin after this many epochs.", 0, flag_values=FLAGS)
flags.DEFINE_integer("end", None, "End after this many epochs.", 1, flag_values=FLAGS)
flags.DEFINE_string(
    "every", "1", "Measure every Nth batch; or epoch, through the whole run.", FLAGS
)
flags.DEFINE_integer(
    "examples", 128, "Images for accuracies; geometry uses a quarter.", 1, flag_values=FLAGS
)
flags.DEFINE_integer("frames", 25, "Cross-sections to draw.", 2, flag_values=FLAGS)
flags.DEFINE_integer("image", None, "The cross-sections' test image.", 0, flag_values=FLAGS)
flags.DEFINE_string("vector", None, "Their second vector: training, fgsm or df_inf_1.", FLAGS)
cli.define_measurement(FLAGS)
cli.define_run_flags(FLAGS)


def main(given: flags.FlagValues) -> None:
    require(given.workdir, "Name the run with --workdir.")
    by_epoch = given.every == "epoch"
    require(
        by_epoch or (given.every.isdecimal() and int(given.every) > 0),
        f"--every cannot be {given.every!r}. Give a number of batches, or epoch.",
    )
    from co_jax import devices
    from co_jax.runs.replays import save_replay
    from co_jax.training.console import Bar
    from co_jax.training.replay import stretch, zoom

    devices.configure()
    run = cli.open_run(given, given.workdir).snapshot()
    start, end = stretch(run, given.start, given.end, whole=by_epoch)
    require(os.access(run.path, os.W_OK), f"{run.path} is not writable. Zoom on a copy of it.")
    dataset = run.dataset(given.data)
    chosen = {name: getattr(given, name) for name in ("examples", "frames", "image", "vector")}
    chosen["every"] = run.steps_per_epoch if by_epoch else int(given.every)
    cli.say(f"Replaying epochs {start} to {end} on {devices.describe()}.")
    with contextlib.closing(Bar()) as bar:
        replay = zoom(
            run, dataset, start, end, measurements=given.measurement, progress=bar, **chosen
        )
    folder = save_replay(run.path, replay)
    print(
        "The replay reached the original's weights, bit for bit."
        if replay.exact
        else "The replay did NOT reach the original's weights: these devices, cores or versions "
        "do not repeat them. It is a run like the original, not the same one."
    )
    cli.show(f"{len(replay.rows)} measurements are in {folder}. Draw them with experiments.report.")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
