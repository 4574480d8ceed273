"""Trains a model. The same command again resumes it.

python -m experiments.train --method=rs_fgsm_wo_proj
python -m experiments.train --method=fgsm --recipe=mnist --epsilon=0.2 --set=optimizer.momentum=0.8
python -m experiments.train --fork=runs/fgsm:12 --method=grad_align
python -m experiments.train --fork=runs/fgsm:onset --guard
"""

import json
import sys
from typing import Any

from absl import flags

import co_jax
from co_jax.errors import require
from experiments import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string("method", None, "A built-in name, or module:attribute for your own.", FLAGS)
cli.define_training_choices(FLAGS)
flags.DEFINE_string("epsilon", None, "The radius in pixels of [0, 1]: 8/255 or 0.3.", FLAGS)
flags.DEFINE_integer("epochs", None, "Stretches the recipe's whole schedule.", flag_values=FLAGS)
flags.DEFINE_integer("seed", None, "Decides every random draw; 0 unless given.", flag_values=FLAGS)
flags.DEFINE_integer(
    "validation",
    None,
    "Training images held out to monitor and to choose the best epoch: 1,000 unless given, or a "
    "fifth of a smaller set. 0 uses the test images, as the paper did.",
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "workdir", None, "The run's folder or address; a name under runs/ unless given.", FLAGS
)
flags.DEFINE_multi_string("set", [], "a.b=value sets any field of --dry_run. Repeatable.", FLAGS)
flags.DEFINE_string(
    "fork",
    None,
    "RUN:EPOCH goes on from that run, with what you change. EPOCH may be best, final, or "
    "onset: the last epoch before the lasting collapse.",
    FLAGS,
)
flags.DEFINE_bool(
    "stop_on_collapse",
    None,
    "End a run that stays collapsed, or has learned only its own attack.",
    FLAGS,
)
cli.define_norm(FLAGS)
cli.define_guard(FLAGS)
cli.define_search_precision(FLAGS)
cli.define_edited_code(FLAGS)
cli.define_measurement(FLAGS)
flags.DEFINE_bool("dry_run", False, "Print the configuration, and stop.", FLAGS)
flags.DEFINE_bool("distributed", False, "Span the hosts of a TPU pod or a Slurm job.", FLAGS)
flags.DEFINE_string("coordinator", None, "host:port of process 0, to span hosts by hand.", FLAGS)
flags.DEFINE_integer("processes", None, "With --coordinator: how many.", 1, flag_values=FLAGS)
flags.DEFINE_integer("process_id", None, "With --coordinator: which, from 0.", 0, flag_values=FLAGS)


def arguments(given: flags.FlagValues) -> dict[str, Any]:
    return cli.arguments(given, without=("distributed", "coordinator", "processes", "process_id"))


def join_other_hosts(given: flags.FlagValues) -> None:
    from co_jax import devices

    by_hand = (given.coordinator, given.processes, given.process_id)
    if by_hand != (None, None, None):
        require(
            None not in by_hand and given.process_id < given.processes,
            "Give --coordinator, --processes and a --process_id below that number together.",
        )
    if given.distributed or given.coordinator:
        devices.connect(*by_hand)


def main(given: flags.FlagValues) -> None:
    from co_jax import devices, settings

    devices.configure()
    join_other_hosts(given)

    from co_jax.runs.default_folder import default_workdir
    from co_jax.runs.notes import notes_on, verdict_on

    chosen: dict[str, Any] = {"workdir": default_workdir} | arguments(given)
    result = co_jax.train(**chosen)
    if given.dry_run:
        for path, value in settings.flatten(settings.to_plain(result)).items():
            print(f"{path} = {json.dumps(value)}")
    elif result:
        run = result.snapshot()
        for note in notes_on(run, with_best=False):
            cli.say(note)
        summary = run.summary()
        ending = "Finished" if summary["status"] == "finished" else "Stopped"
        best = f"best epoch is {summary['best_epoch']}, chosen on {summary['selected_on']} images"
        print(f"{verdict_on(run)}\n{ending}; the {best}. The run is in {run.address}")


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
