"""Times this project beside PyTorch, on the same work and the device that is present.

python -m experiments.benchmark
python -m experiments.benchmark --work=rs_fgsm_wo_proj --set=model.width=32 --rounds=15
python -m experiments.benchmark --work=overheads,scaling --json
python -m experiments.benchmark --work=sprint,sprint_small --data=cifar10
python -m experiments.benchmark --work=sprint --data=cifar10 --epochs=2 --seconds=300 --nowarm
python -m experiments.benchmark --work=train_mnist,evaluate,tools --mnist_data=mnist --data=cifar10

On a CPU, the evaluations, overheads and scaling use mnist_cnn.
Keep the machine idle.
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
    "and deepfool: all five unless given. autoattack is a sixth. "
    "overheads and scaling time our training loop alone. methods times every method's step "
    "against FGSM's. streaming reads 224-pixel JPEGs beside a DataLoader. "
    "extra_data times a step with a million extra images, and trains under a memory cap. "
    "Whole jobs, from the command to its exit, are the trainings sprint, sprint_small and "
    "train_mnist, evaluate (PGD-50-10 on sprint_small's model) and tools (zoom, report and export "
    "on the last two runs).",
    FLAGS,
)
flags.DEFINE_string("data", None, "A name or a path; stand-ins with no download otherwise.", FLAGS)
flags.DEFINE_string("mnist_data", None, "In place of --data, for the mnist recipe's jobs.", FLAGS)
flags.DEFINE_string(
    "model", "preact_resnet18", "A built-in model. Whole jobs keep their own.", FLAGS
)
flags.DEFINE_multi_string("set", [], "model.width=16 sets a field of it. Repeatable.", FLAGS)
flags.DEFINE_integer(
    "batch_size", None, "In training; the steps take 64 on a CPU, else 256.", 2, flag_values=FLAGS
)
flags.DEFINE_integer("rounds", None, "Timed turns a side; 1 to 9 by work.", 1, flag_values=FLAGS)
flags.DEFINE_integer(
    "examples",
    None,
    "Images to attack: 256; but in evaluate, 128 on a CPU, and else all.",
    2,
    flag_values=FLAGS,
)
flags.DEFINE_integer(
    "train_examples",
    None,
    "Images for overheads, streaming, extra_data and the whole jobs' training, and scaling's most.",
    10,
    flag_values=FLAGS,
)
flags.DEFINE_integer(
    "epochs",
    None,
    "Of whole jobs. With fewer than its recipe's, a training's time is scaled up.",
    1,
    flag_values=FLAGS,
)
flags.DEFINE_list(
    "sides",
    None,
    "Of the trainings: co_jax; the same work in PyTorch as float32, bfloat16 and compiled; and "
    "beside sprint, Wong et al.'s recipe as wong_float32 and wong_bfloat16. All but compiled "
    "unless given.",
    FLAGS,
)
flags.DEFINE_integer(
    "batches", None, "Of Wong et al.'s recipe to time and scale up: 100.", 1, flag_values=FLAGS
)
flags.DEFINE_float(
    "seconds",
    None,
    "Stops each PyTorch training after about so long, and scales its time up.",
    1,
    flag_values=FLAGS,
)
flags.DEFINE_bool("warm", True, "--nowarm runs each whole job only once, cold.", FLAGS)
flags.DEFINE_bool("alone", False, "Time only our side, as on a TPU. Needs no PyTorch.", FLAGS)
flags.DEFINE_bool("json", False, "Print a JSON line for each work.", FLAGS)


def main(given: flags.FlagValues) -> None:
    from experiments.benchmark import text, works
    from experiments.benchmark.plan import COMPARISONS, USUAL_WORKS, WHOLE_JOBS, Request

    choices = ("data", "mnist_data", "model", "alone", "sides", "warm")
    sizes = ("batch_size", "rounds", "examples", "train_examples", "epochs", "batches", "seconds")
    plan = Request(
        works=tuple(USUAL_WORKS if given.work is None else dict.fromkeys(given.work)),
        overrides=given.set,
        **{name: getattr(given, name) for name in (*choices, *sizes)},
    )
    with contextlib.closing(works.benchmark(plan, cli.say)) as results:
        for index, result in enumerate(results):
            if index == 0 and not given.json:
                print(text.machine_line(result["machine"]))
            print(json.dumps(result) if given.json else f"\n{text.describe(result)}", flush=True)
    for kind, legend in ((COMPARISONS, text.LEGEND), (WHOLE_JOBS, text.JOB_LEGEND)):
        if not given.json and set(plan.works) & set(kind):
            print(f"\n{legend}")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
