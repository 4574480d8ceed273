"""Replays a stretch of a run batch by batch; by default, its collapse. Results go to RUN/zoom/.

python -m experiments.zoom --workdir=runs/fgsm
python -m experiments.zoom --workdir=runs/fgsm --start=12 --end=16 --every=4
python -m experiments.zoom --workdir=runs/fgsm --every=epoch --measurement=mine.py:curvature
"""

import sys

from absl import flags

import co_jax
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
cli.define_optimizer(FLAGS)


def main(given: flags.FlagValues) -> None:
    require(given.workdir, "Name the run with --workdir.")
    from co_jax import devices

    devices.configure()
    every = int(given.every) if given.every.isdecimal() else given.every
    replay = co_jax.zoom(given.workdir, every=every, **cli.arguments(given, ("workdir", "every")))
    print(
        "The replay reached the original's weights, bit for bit."
        if replay.exact
        else "The replay did NOT reach the original's weights: these devices, cores or versions "
        "do not repeat them. It is a run like the original, not the same one."
    )
    found = f"{len(replay.rows)} measurements are in {replay.folder}."
    cli.show(f"{found} Draw them with experiments.report.")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
