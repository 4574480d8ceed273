"""Writes a run's model for PyTorch: safetensors weights, and a module that needs nothing of ours.

Example:
  python -m experiments.export --workdir=runs/my_run --output=exported
  python -m experiments.export --workdir=runs/my_run --output=exported --model=my_net.py:model
"""

import sys

from absl import flags

import co_jax
from co_jax.errors import require
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_string("output", None, "The folder for the model and its card, README.md.", FLAGS)
flags.DEFINE_string("checkpoint", "best", "best, final, averaged or a kept epoch.", FLAGS)
flags.DEFINE_string("model", None, "module:attribute, if the run used your own.", FLAGS)
cli.define_edited_code(FLAGS)


def main(given: flags.FlagValues) -> None:
    require(given.workdir and given.output, "Give both --workdir=RUN and --output=FOLDER.")
    paths = co_jax.export(given.workdir, **cli.arguments(given, without=["workdir"]))
    cli.show("\n".join(map(str, paths)))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
