"""Writes a run's figures as PNG, PDF and CSV, and report.html, which works offline.

Given a sweep's folder, it writes the tables and figures of its studies, finished or not.

python -m experiments.report --workdir=runs/fgsm
python -m experiments.report --workdir=runs/fgsm --workdir=runs/rs_fgsm --image=7 --vector=df_inf_1
"""

import sys

from absl import flags

import co_jax
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "workdir", [], "A run, or a sweep's folder. Repeat it to overlay runs on the first.", FLAGS
)
flags.DEFINE_string("output", None, "The folder to write in; the first run's unless given.", FLAGS)
flags.DEFINE_integer(
    "image",
    None,
    "The index of the test image to cut through. Unless given, the replay's, or else the first "
    "that is classified correctly before and after.",
    lower_bound=0,
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "vector", None, "The cross-sections' second vector: training, fgsm or df_inf_1.", FLAGS
)
flags.DEFINE_integer(
    "resolution",
    None,
    "Points along each side of a cross-section from a checkpoint; 128 unless given. Lower it for a "
    "large model on a CPU.",
    lower_bound=2,
    upper_bound=1024,
    flag_values=FLAGS,
)
cli.define_run_flags(FLAGS)
cli.define_optimizer(FLAGS)


def main(given: flags.FlagValues) -> None:
    from co_jax import devices

    devices.configure()
    path, text = co_jax.report(given.workdir, **cli.arguments(given, without=["workdir"]))
    cli.show(f"{text}\nThe report is {path}")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
