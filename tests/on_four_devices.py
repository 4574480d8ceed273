"""Run by test_devices.py, in processes with different numbers of devices."""

import sys

import jax
import numpy as np

from co_jax import devices
from co_jax.options import make_config
from co_jax.training.trainer import Trainer
from tests import guarded, tiny

FAMILIES = ("grad_align", "dropout_schedule", "fgsm_mep", "sora")
MORE_FAMILIES = ("rs_df_inf_1", "elle_a", "switch_to_pgd", "free", "nuat")
MORE_FAMILIES += ("atas", "fgsm_pco", "fgsm_uap", "fgsm_cuap", "converge_smooth", "liet", "lap")


def one_step(name):
    """The change in every array of the state over the first step."""
    if name == "preact_resnet18":
        settings = ["model.width=4", "batch_size=12"]
        config = make_config("rs_fgsm_wo_proj", overrides=settings, validation=8)
    else:
        config = tiny.config(name, *(["batch_size=10"] if name == "sora" else []))  # uneven
    trainer = Trainer(config, tiny.dataset())
    state = trainer.initial_state()
    before = jax.tree.map(lambda leaf: np.array(leaf, float), state)
    after = trainer.advance(state, 0, 1)
    return np.concatenate(
        jax.tree.leaves(jax.tree.map(lambda a, b: np.ravel(b - a), before, after))
    )


if __name__ == "__main__":
    devices.configure()
    assert jax.device_count() == 4
    np.savez(sys.argv[1], **{name: one_step(name) for name in sys.argv[3:]})
    trainer = Trainer(tiny.config(), tiny.dataset())
    order = trainer.compiled.order(trainer.seed, np.int32(0))
    arguments = (trainer.initial_state(), trainer.data, order, trainer.seed, trainer.epsilon)
    print(trainer.compiled.step.lower(*arguments).compile().as_text())

    from tests.runs import Watcher, trained

    trained(sys.argv[2], progress=Watcher(stop_at=1))

    # Batch by batch, with each state through the host as a checkpoint's is.
    trainer = Trainer(guarded.config(), tiny.dataset())
    unbroken, resumed = trainer.advance(trainer.initial_state(), 0, 24), trainer.initial_state()
    for step in range(24):
        resumed = trainer.advance(devices.replicate(jax.device_get(resumed)), step, step + 1)
    assert unbroken.guard.memory.deaths == 1
    np.testing.assert_equal(*map(jax.tree.leaves, jax.device_get((resumed, unbroken))))
