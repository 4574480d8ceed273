"""Says where and why a run collapsed, from its checkpoints before and after. It trains nothing.

python -m experiments.diagnose --workdir=runs/fgsm
python -m experiments.diagnose --workdir=runs/fgsm --before=best --after=final
python -m experiments.diagnose --workdir=runs/fgsm --measurement=mine.py:curvature
"""

import sys

from absl import flags

import co_jax
from co_jax.errors import require
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_string(
    "before", None, "A kept epoch, best or final. By default the collapse's onset.", FLAGS
)
flags.DEFINE_string(
    "after", None, "Likewise. By default the first kept epoch after the fall, or final.", FLAGS
)
flags.DEFINE_integer("examples", 500, "The most held-out images to use.", 2, flag_values=FLAGS)
flags.DEFINE_bool("report", True, "Draw the run's report anew, with the diagnosis.", FLAGS)
cli.define_measurement(FLAGS)
cli.define_run_flags(FLAGS)


def main(given: flags.FlagValues) -> None:
    require(given.workdir, "Name the run with --workdir.")
    from co_jax import devices

    devices.configure()
    cli.show(co_jax.diagnose(given.workdir, **cli.arguments(given, ["workdir"])))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
