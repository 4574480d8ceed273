"""Writes a run's figures as PNG, PDF and CSV, and report.html, which works offline.

Given a sweep's folder, it writes the tables and figures of its studies, finished or not.

python -m experiments.report --workdir=runs/fgsm
python -m experiments.report --workdir=runs/fgsm --workdir=runs/rs_fgsm --image=7 --vector=df_inf_1
"""

import sys

from absl import flags

from co_jax.errors import require
from co_jax.storage.files import local_path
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
    128,
    "Points along each side of a cross-section from a checkpoint. Lower it for a large model on "
    "a CPU.",
    lower_bound=2,
    upper_bound=1024,
    flag_values=FLAGS,
)
cli.define_run_flags(FLAGS)


def report_studies(given: flags.FlagValues) -> None:
    from co_jax.studies.folder import Folder
    from co_jax.studies.report import layout, tables
    from co_jax.studies.report.folder_files import write_results
    from co_jax.studies.results import read_results

    require(len(given.workdir) == 1, "A sweep's folder cannot be overlaid. Give it alone.")
    for name in ("image", "vector", "resolution", "data", "method", "model", "edited_code"):
        require(not given[name].present, f"--{name} is for one run. Name one in the sweep's runs/.")
    folder = Folder.at(given.workdir[0])
    output = local_path(given.output) if given.output else None
    page = write_results(folder, output, redraw=True, tell=cli.say)
    for plan in folder.plans():
        print(layout.to_text(tables.make_sheet(read_results(folder, plan))))
    cli.show(f"The report is {page}")


def main(given: flags.FlagValues) -> None:
    from co_jax import devices

    devices.configure()

    from co_jax.plots.report import snapshot_for_report, write_report
    from co_jax.runs.run import Run
    from co_jax.studies.folder import Folder

    if any(Folder.at(path).has_studies for path in given.workdir):
        report_studies(given)
        return
    require(given.workdir, "Name a run with --workdir=RUN.")
    first, *others = given.workdir
    runs = [snapshot_for_report(cli.open_run(given, first)), *map(Run.open, others)]
    path = write_report(
        runs,
        given.output,
        image=given.image,
        vector=given.vector,
        resolution=given.resolution,
        data=given.data,
        progress=cli.say,
    )
    cli.show(f"{runs[0].summary()['verdict']}\nThe report is {path}")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
