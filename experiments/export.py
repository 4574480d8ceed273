"""Writes a run's model for PyTorch: safetensors weights, and a module that needs nothing of ours.

Example:
  python -m experiments.export --workdir=runs/my_run --output=exported
  python -m experiments.export --workdir=runs/my_run --output=exported --model=my_net.py:model
"""

import sys

from absl import flags

from co_jax.errors import require
from co_jax.storage.files import local_path
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_string("output", None, "The folder for model.py and model.safetensors.", FLAGS)
flags.DEFINE_string("checkpoint", "best", "best, final, averaged or a kept epoch.", FLAGS)
flags.DEFINE_string("model", None, "module:attribute, if the run used your own.", FLAGS)
cli.define_edited_code(FLAGS)


def main(options: flags.FlagValues) -> None:
    require(options.workdir and options.output, "Give both --workdir=RUN and --output=FOLDER.")

    from co_jax.interop import export
    from co_jax.runs.notes import notes_on
    from co_jax.runs.run import Run

    output = local_path(options.output)
    run = Run.open(options.workdir, model=options.model, edited_code=options.edited_code)
    run = run.snapshot(options.checkpoint)
    classifier = run.classifier(options.checkpoint)
    paths = export(classifier.network, classifier.variables, run.data.image_shape, output)
    for note in notes_on(run, with_best=options.checkpoint == "best"):
        cli.say(note)
    cli.say(f"Exported epoch {run.epoch_of(options.checkpoint)}. In PyTorch, call model.load().")
    cli.show("\n".join(map(str, paths)))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
