"""Checks and times training and evaluation on a GPU or TPU, in under 8 minutes, with no download.

make accelerator-check
python -m experiments.accelerator_check --data=path/to/cifar-10-binary.tar.gz

On a CPU it runs the accelerator's code path, scaled down. It exits with 1 if a check fails.
"""

import contextlib
import json
import sys

from absl import flags

from co_jax.storage.files import local_path
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("data", None, "A path to CIFAR-10; made-up images otherwise.", FLAGS)
flags.DEFINE_string("output", "accelerator_check.json", "The file for the results.", FLAGS)
flags.DEFINE_float("minutes", 7.5, "The time for all checks together.", 0, flag_values=FLAGS)
flags.DEFINE_string("model", None, "preact_resnet18, or mnist_cnn on a CPU, unless given.", FLAGS)
flags.DEFINE_multi_string("set", [], "model.width=16 sets a field of the run. Repeatable.", FLAGS)
flags.DEFINE_integer("epochs", None, "15, or 4 on a CPU, unless given.", 3, flag_values=FLAGS)
flags.DEFINE_integer("train_examples", None, "Training images.", 10, flag_values=FLAGS)
flags.DEFINE_integer("examples", None, "Test images to evaluate.", 1, flag_values=FLAGS)


def main(given: flags.FlagValues) -> int:
    from experiments.accelerator_check.runner import CheckOptions, check_accelerator

    names = ("minutes", "data", "model", "epochs", "train_examples", "examples")
    output, failed = local_path(given.output), []
    choices = CheckOptions(
        output, overrides=given.set, **{name: getattr(given, name) for name in names}
    )
    with contextlib.closing(check_accelerator(choices)) as results:
        for name, result in results:
            figures = json.loads(json.dumps(result), parse_float=lambda x: float(f"{float(x):.4g}"))
            print(f"{name}: {figures.pop('status')}")
            print(*(f"  {key}: {value}" for key, value in figures.items()), sep="\n", flush=True)
            failed += [name] if result["status"] == "failed" else []
    verdict = f"Failed: {', '.join(failed)}." if failed else "No check failed."
    cli.show(f"{verdict} See {output}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
