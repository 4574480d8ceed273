"""Writes a run's model for PyTorch: safetensors weights, and a module that needs nothing of ours.

Example:
  python -m experiments.export --workdir=runs/my_run --output=exported
"""

import sys

from absl import flags

from co_jax._core.files import local_path
from co_jax.errors import require
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_string("output", None, "The folder for model.py and model.safetensors.", FLAGS)
flags.DEFINE_string("checkpoint", "best", "best, final, averaged or a kept epoch.", FLAGS)


def main(options: flags.FlagValues) -> None:
    require(options.workdir and options.output, "Give both --workdir=RUN and --output=FOLDER.")

    from co_jax.interop import export
    from co_jax.models import MODELS
    from co_jax.options.making import needs_own_code
    from co_jax.runs.notes import notes_on
    from co_jax.runs.run import Run

    output, run = local_path(options.output), Run.open(options.workdir)
    require(
        not needs_own_code(run.settings, "model"),
        f"{run.settings['model_name']!r} is your own model, and has no PyTorch twin here. "
        f"These can be exported: {', '.join(MODELS)}.",
    )
    run = run.snapshot(options.checkpoint)
    classifier = run.classifier(options.checkpoint)
    paths = export(classifier.network, classifier.variables, run.data.image_shape, output)
    for note in notes_on(run, with_best=options.checkpoint == "best"):
        cli.say(note)
    cli.say(f"Exported epoch {run.epoch_of(options.checkpoint)}. In PyTorch, call model.load().")
    print(*paths, sep="\n")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
