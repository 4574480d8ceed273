"""Writes a run's figures as PNG, PDF and CSV, and report.html, which works offline.

python -m experiments.report --workdir=runs/fgsm
python -m experiments.report --workdir=runs/fgsm --workdir=runs/rs_fgsm --image=7 --vector=df_inf_1
"""

import sys

from absl import flags

from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "workdir", [], "The run. Repeat it to overlay others on the first.", FLAGS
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
    128,
    "Points along each side of a cross-section from a checkpoint. Lower it for a large model on "
    "a CPU.",
    lower_bound=2,
    upper_bound=1024,
    flag_values=FLAGS,
)
cli.define_run_flags(FLAGS)


def main(given: flags.FlagValues) -> None:
    from co_jax import devices

    devices.configure()

    from co_jax.plots.report import write_report
    from co_jax.runs.run import Run

    runs = [Run.open(path, given.method, given.model) for path in given.workdir]
    path = write_report(
        runs,
        given.output,
        image=given.image,
        vector=given.vector,
        resolution=given.resolution,
        data=given.data,
        progress=cli.say,
    )
    print(f"{runs[0].summary()['verdict']}\nThe report is {path}")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
