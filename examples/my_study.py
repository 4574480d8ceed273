"""A paper's main table: `python -m experiments.sweep --study=examples/my_study.py:study`."""

from co_jax.attacks import UNIFORM, SignStep
from co_jax.methods import Adversarial
from co_jax.studies import Case, Study

shorter_step = Adversarial(SignStep(UNIFORM, step=0.75, project=False))

study = Study(
    title="A shorter step without the projection, against three baselines",
    recipe="mnist",
    epsilons=[0.1, 0.2],
    seeds=3,
    checkpoints=["final"],
    attacks=["fgsm", "pgd_50_10"],
    examples=1000,
    cases=[
        Case("fgsm", label="FGSM"),
        Case("rs_fgsm", label="RS-FGSM", settings={"method.attack.step": 1.25}),
        Case("n_fgsm", label="N-FGSM"),
        Case(shorter_step, label="Ours"),
    ],
)
