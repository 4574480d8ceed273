"""Times this project beside PyTorch, on the same work and the device that is present.

python -m experiments.benchmark
python -m experiments.benchmark --work=rs_fgsm_wo_proj --set=model.width=32 --rounds=15
python -m experiments.benchmark --work=overheads,scaling --json

On a CPU, pgd_50_10, deepfool, overheads and scaling use mnist_cnn. Keep the machine idle.
"""

import contextlib
import json
import sys

from absl import flags

from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_list(
    "work",
    None,
    "A comma list of the steps rs_fgsm_wo_proj, pgd and grad_align, and the evaluations pgd_50_10 "
    "and deepfool: all five unless given. overheads and scaling time our training loop alone.",
    FLAGS,
)
flags.DEFINE_string("data", None, "A name or a path; stand-ins with no download otherwise.", FLAGS)
flags.DEFINE_string("model", "preact_resnet18", "A built-in model.", FLAGS)
flags.DEFINE_multi_string("set", [], "model.width=16 sets a field of it. Repeatable.", FLAGS)
flags.DEFINE_integer(
    "batch_size", None, "In training; the steps take 64 on a CPU, else 256.", 2, flag_values=FLAGS
)
flags.DEFINE_integer("rounds", None, "Timed turns a side; 3 to 9 by work.", 1, flag_values=FLAGS)
flags.DEFINE_integer("examples", 256, "Images for pgd_50_10 and deepfool.", 2, flag_values=FLAGS)
flags.DEFINE_integer(
    "train_examples", None, "Images for overheads, and scaling's most.", 10, flag_values=FLAGS
)
flags.DEFINE_bool("alone", False, "Time only our side, as on a TPU. Needs no PyTorch.", FLAGS)
flags.DEFINE_bool("json", False, "Print a JSON line for each work.", FLAGS)


def main(given: flags.FlagValues) -> None:
    from co_jax.benchmark import text, works

    names = ("data", "model", "batch_size", "rounds", "examples", "train_examples", "alone")
    plan = works.Plan(
        works=tuple(works.COMPARISONS if given.work is None else dict.fromkeys(given.work)),
        overrides=given.set,
        **{name: getattr(given, name) for name in names},
    )
    with contextlib.closing(works.benchmark(plan, cli.say)) as results:
        for index, result in enumerate(results):
            if index == 0 and not given.json:
                print(text.machine_line(result["machine"]))
            print(json.dumps(result) if given.json else f"\n{text.describe(result)}", flush=True)
    if not given.json and set(plan.works) & set(works.COMPARISONS):
        print(f"\n{text.LEGEND}")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
