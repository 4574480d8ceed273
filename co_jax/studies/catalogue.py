"""The paper's tables and figures as data, with its published results, and three more studies.

Kang and Moosavi-Dezfooli, "Understanding Catastrophic Overfitting in Adversarial Training", 2021.
Accuracies are written "clean / PGD-50-10", in percent.
"""

from dataclasses import replace
from typing import Any

from co_jax.options.presets import METHODS
from co_jax.studies.study import PGD_ALONE, RADIUS, Case, Study

STEP = "Step α/ε"
FIVE_SEEDS = range(5)
QUARTERS = [quarters / 4 for quarters in range(1, 9)]
UNLIKE_THE_PAPER = (
    "Departures from the paper: attack passes never update batch norm's running statistics; its "
    "statistics are over the whole batch, not four groups of 64; an epoch's last batch is filled "
    "by wrapping round; GPUs and TPUs train in bfloat16 unless precision is set; a collapse is "
    "what this project's detector finds; the monitor follows PGD-10 with APGD."
)
THRESHOLDS = "The grid is ours. The paper's collapses on it follow from its published thresholds."


def figures(text: str) -> dict[str, str]:
    return dict(zip(("clean", "pgd_50_10"), text.split(" / "), strict=True))


def at(method: str, in_255ths: int, **fields: Any) -> Case:
    return Case(method, in_255ths / 255, **fields)


def with_step(case: Case, step: float) -> Case:
    inner = ".inner" if case.method == "magnified_rs_fgsm" else ""
    settings = {f"method.attack{inner}.step": f"{step:g}"}
    return replace(case, settings=settings, detail=f"α = {step:g}ε", x=step)


def paper_study(*notes: str, **fields: Any) -> Study:
    """The paper's protocol: test images choose the best epoch, and PGD-50-10 alone judges it."""
    return Study(
        overrides=["validation=0"], attacks=PGD_ALONE, notes=[*notes, UNLIKE_THE_PAPER], **fields
    )


def table1_case(epsilon: int, step: float | None, final: str, best: str) -> Case:
    published = {"best": figures(best), "final": figures(final)}
    case = at("magnified_rs_fgsm" if step else "fgsm", epsilon, published=published)
    return with_step(case, step or 1)


TABLE1 = paper_study(
    name="table1",
    title="Table 1: RS-FGSM magnified to FGSM's length",
    cases=[
        table1_case(8, 0.25, "90.03 / 34.23", "89.88 / 34.05"),
        table1_case(8, 0.5, "87.06 / 36.36", "86.66 / 40.94"),
        table1_case(8, 0.75, "85.41 / 36.4", "85.54 / 43.8"),
        table1_case(8, 1, "90.17 / 10.09", "84.42 / 45.35"),
        table1_case(8, None, "91.07 / 0", "66.72 / 40.46"),
        table1_case(12, 0.25, "86.83 / 19.19", "86.77 / 19.15"),
        table1_case(12, 0.5, "83.18 / 18.96", "83.11 / 25.02"),
        table1_case(12, 0.75, "87.79 / 0.04", "70.8 / 30.11"),
        table1_case(12, 1, "88.55 / 0", "58.11 / 29.69"),
        table1_case(12, None, "88.35 / 0", "46.59 / 25.09"),
    ],
    findings=["Perturbations of one length differ in whether they collapse."],
)

TABLE2 = paper_study(
    name="table2",
    title="Table 2: starts on the ball's corners, on CIFAR-10",
    cases=[
        with_step(at(method, 8, published={"best": figures(best)}), step)
        for method, step, best in [
            ("fgsm", 1, "66.72 / 40.46"),
            ("rs_fgsm", 1, "86.77 / 42.69"),
            ("boundary_rs_fgsm", 1.5, "87.03 / 42.72"),
        ]
    ],
    findings=["A start on a corner does as well as one anywhere in the ball."],
)

TABLE3 = Study(
    name="table3",
    title="Table 3: starts on the ball's corners, on MNIST",
    recipe="mnist",
    # Nothing is selected, so the monitor only has to tell whether a run collapsed.
    overrides=["validation=0", "evaluation_step=1/30", "monitor_examples=500", "measure=false"],
    seeds=FIVE_SEEDS,
    checkpoints=["final"],
    attacks=PGD_ALONE,
    cases=[
        with_step(Case(method, 0.3, published={"final": {"pgd_50_10": accuracy}}), step)
        for method, step, accuracy in [
            ("r_fgsm", 0.5, "31.83±25.36"),
            ("rs_fgsm", 1, "86.11±1.4"),
            ("boundary_rs_fgsm", 1, "80.64±2.22"),
            ("boundary_rs_fgsm", 1.5, "85.44±2.1"),
        ]
    ],
    findings=["With a step of 1.5ε, a start on a corner does about as well as RS-FGSM's."],
    notes=[
        "The paper's protocol: all training images, the final model, random starts that are not "
        "clipped to [0, 1] in training, and PGD steps of ε/30.",
        "Departures from the paper: GPUs and TPUs train in bfloat16 unless precision is set; a "
        "collapse is what this project's detector finds, on 500 test images.",
    ],
)

GRAD_ALIGN: dict[str, Any] = {"settings": {"method.penalty.weight": "2"}, "detail": "λ = 2"}
TABLE4_FIGURES = {
    "fgsm": ("69.21±2.18 / 41.19±0.38", "34.42±2.61 / 20.41±0.95"),
    "rs_fgsm": ("86.35±0.34 / 43.57±0.30", "51.87±3.29 / 21.28±0.92"),
    "rs_fgsm_wo_proj": ("82.66±0.56 / 47.56±0.37", "57.89±5.82 / 25.63±0.38"),
    "boundary_rs_fgsm_wo_proj": ("82.29±0.46 / 47.65±0.52", "57.32±8.06 / 26.32±1.42"),
    "grad_align": ("81.34±0.45 / 46.63±0.52", "63.20±1.03 / 26.04±0.66"),
    "pgd": ("82.69±0.62 / 50.14±0.64", "65.95±1.40 / 32.86±0.50"),
}
TABLE4 = paper_study(
    "GradAlign has λ = 2 at both radii, as in the paper, and not its own authors' weights.",
    name="table4",
    title="Table 4: RS-FGSM without the projection",
    seeds=FIVE_SEEDS,
    cases=[
        at(
            method,
            epsilon,
            published={"best": figures(by_radius[column])},
            **(GRAD_ALIGN if method == "grad_align" else {}),
        )
        for column, epsilon in enumerate((8, 16))
        for method, by_radius in TABLE4_FIGURES.items()
    ],
    findings=["Leaving out the projection makes RS-FGSM about as robust as GradAlign."],
)

LARGEST_SAFE_RADIUS = {
    "fgsm": 5,
    "df_inf_1": 6,
    "rs_fgsm": 8,
    "rs_fgsm_wo_proj": 11,
    "rs_df_inf_1": 16,
}
RADIUS_SWEEP = paper_study(
    THRESHOLDS,
    name="radius_sweep",
    title="The radius at which each method collapses",
    axis=RADIUS,
    curves=["strong_attack_accuracy"],
    cases=[
        at(method, epsilon, published_collapse=epsilon > largest)
        for method, largest in LARGEST_SAFE_RADIUS.items()
        for epsilon in range(1, 17)
    ],
    findings=[
        "The largest radius without a collapse is 5/255 for FGSM, 6/255 for DF∞-1, 8/255 for "
        "RS-FGSM and 11/255 without its projection. RS-DF∞-1 lasts to 16/255, but is less robust."
    ],
)


def step_cases(method: str, epsilon: int, largest_safe: float, steps: list[float]) -> list[Case]:
    return [
        with_step(at(method, epsilon, published_collapse=step > largest_safe), step)
        for step in steps
    ]


RS_STEPS = step_cases("rs_fgsm", 8, 1, QUARTERS)
BOUNDARY_STEPS = step_cases("boundary_rs_fgsm", 8, 1.5, QUARTERS)
STEP_SWEEP = paper_study(
    THRESHOLDS,
    name="step_sweep",
    title="The step at which each method collapses",
    axis=STEP,
    curves=["strong_attack_accuracy"],
    cases=[
        *step_cases("fgsm", 8, 5 / 8, [eighths / 8 for eighths in range(1, 9)]),
        *RS_STEPS,
        *step_cases("rs_fgsm", 16, 0.5, QUARTERS),
        *BOUNDARY_STEPS,
    ],
    findings=["At each radius, a method collapses once its step passes a threshold."],
)

MAGNITUDE = paper_study(
    name="magnitude",
    title="Hypothesis 1: long perturbations cause the collapse",
    axis=STEP,
    curves=[
        "strong_attack_accuracy",
        "perturbation_length",
        "attack_sign_cosine",
        "attack_start_cosine",
    ],
    cases=[*RS_STEPS[:4], *TABLE1.cases],
    findings=[
        "Not alone: direction matters too. A small step stays near its start, and does not "
        "collapse even at FGSM's length."
    ],
)

SPAN = paper_study(
    THRESHOLDS,
    "The MNIST half of this hypothesis is the study table3.",
    name="span",
    title="Hypothesis 2: perturbations must fill the whole ball",
    axis=STEP,
    curves=["strong_attack_accuracy", "training_attack_accuracy", "perturbation_length"],
    cases=[
        replace(TABLE2.cases[0], published_collapse=True),
        *(
            replace(case, published=row.published) if case.x == row.x else case
            for row, cases in zip(TABLE2.cases[1:], (RS_STEPS, BOUNDARY_STEPS), strict=True)
            for case in cases
        ),
    ],
    findings=["Rejected: Boundary-RS-FGSM starts on corners only, and does as well as RS-FGSM."],
)

DIVERSITY = paper_study(
    THRESHOLDS,
    name="diversity",
    title="Hypothesis 3: diverse perturbations prevent the collapse",
    axis="t",
    curves=["strong_attack_accuracy", "diversity", "loss_gap"],
    cases=[
        at(
            "diff_rs_fgsm",
            8,
            settings={"method.attack.t": f"{t:g}"},
            detail=f"t = {t:g}",
            x=t,
            published_collapse=t > 0.4,
        )
        for t in (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    ],
    findings=[
        "Rejected: diversity and the loss gap are alike for every t until the collapse, which "
        "comes sooner as t grows. After it, diversity is near 1."
    ],
)


def noise_case(in_sum: str, in_gradient: str, detail: str) -> Case:
    settings = {
        "method.attack.noise_in_sum": in_sum,
        "method.attack.noise_in_gradient": in_gradient,
    }
    return at("noise_ablation", 8, settings=settings, detail=detail, published_collapse=True)


NOISE_ABLATION = paper_study(
    name="noise_ablation",
    title="Where RS-FGSM's noise acts",
    cases=[
        at("rs_fgsm", 8, detail="noise in both", published_collapse=False),
        noise_case("false", "true", "in the gradient only"),
        noise_case("true", "false", "in the sum only"),
        at("fgsm", 8, detail="no noise", published_collapse=True),
    ],
    findings=["RS-FGSM collapses if its start is left out of either the gradient or the sum."],
)

GEOMETRY = paper_study(
    "DF² measurements leave out images that are already wrong; the paper's do not.",
    name="geometry",
    title="The decision boundary through a collapse",
    replays=True,
    curves=[],
    cases=[
        at("fgsm", 8, published_collapse=True),
        at("df_inf_1", 8, published_collapse=True),
        at("rs_fgsm", 8, published_collapse=False),
    ],
    findings=[
        "FGSM collapses in epoch 13. DF² length falls from about 1.1 to about 0.05, DF² steps rise "
        "from 2–2.7 to 3–4, and then accuracy along FGSM's ray is lowest near k = 0.2.",
        "DF∞-1 declines from about epoch 36 to 0 at about 65. Its DF² length falls less, and its "
        "gradient grows almost ten times less than FGSM's.",
    ],
)

LEADERBOARD = Study(
    name="leaderboard",
    title="Every method under one recipe",
    recipe="cyclic",
    overrides=["measure=false"],
    seeds=range(3),
    ranked=True,
    curves=[],
    cases=[at(method, 8) for method in METHODS],
    notes=[
        "Each method has its published settings, and none is tuned to this recipe. Methods marked "
        "'after' follow their authors' description, with no code of theirs to check against.",
        "All methods get the same epochs. Free training repeats each batch, and so takes several "
        "times as many descent steps as the others.",
        "Training time is the whole run's, without monitoring or compilation. It "
        "compares only runs on like devices.",
    ],
)

# Pan and Yao, "FastAT Benchmark", arXiv 2604.22853: clean / PGD-50 / AutoAttack on CIFAR-10.
SMOOTHED = {"method.attack.label_smoothing": "0.4"}
FASTAT_ROWS: list[tuple[str, dict[str, str], str]] = [
    ("fgsm", SMOOTHED, "69.17±0.95 / 42.49±0.27 / 37.28±0.30"),
    ("rs_fgsm", SMOOTHED | {"method.attack.step": "1.25"}, "77.66±4.65 / 48.27±5.33 / 43.09±5.33"),
    ("n_fgsm", SMOOTHED, "78.59±2.34 / 53.07±0.28 / 47.77±0.41"),
    ("grad_align", {}, "79.39±1.97 / 52.87±0.29 / 47.99±0.62"),
    ("elle", {}, "77.78±8.82 / 47.19±8.82 / 32.46±25.27"),
    ("n_aaer", {}, "77.67±0.48 / 52.37±0.15 / 47.38±0.18"),
    ("zero_grad", {}, "75.85±3.07 / 51.06±1.98 / 45.94±2.19"),
    ("free", {"method.repeats": "4"}, "75.20±0.43 / 48.83±0.26 / 44.34±0.17"),
    ("step_size_search", {}, "84.80±2.24 / 51.46±0.57 / 38.33±1.55"),
    ("fgsm_mep", {"method.reset_every": "0.4"}, "79.72±0.63 / 55.82±0.21 / 49.89±0.08"),
    (
        "nuat",
        SMOOTHED | {"method.weight": "4", "method.ramp": "1"},
        "80.98±0.91 / 54.63±0.25 / 50.10±0.18",
    ),
    ("gat", SMOOTHED, "85.10±0.13 / 53.81±0.14 / 49.15±0.15"),
    ("fgsm_pco", {}, "84.69±0.32 / 54.18±0.21 / 48.52±0.32"),
    ("fgsm_uap", {}, "80.61±0.48 / 55.77±0.13 / 49.44±0.14"),
    ("fgsm_cuap", {}, "80.76±2.10 / 55.58±0.22 / 49.55±0.22"),
    ("converge_smooth", SMOOTHED, "80.54±2.06 / 53.12±0.29 / 48.64±0.38"),
    ("liet", {}, "80.68±0.51 / 55.97±0.19 / 49.99±0.15"),
    ("pgd", {"method.attack.step": "0.25"}, "82.36±0.32 / 54.17±0.17 / 50.49±0.15"),
]
FASTAT_CASES = {
    method: at(
        method,
        8,
        settings=settings,
        published={
            "best": dict(zip(("clean", "pgd_50", "autoattack"), text.split(" / "), strict=True))
        },
    )
    for method, settings, text in FASTAT_ROWS
}
LEADERBOARD_FASTAT = replace(
    LEADERBOARD,
    name="leaderboard_fastat",
    title="Every method under FastAT Benchmark's protocol",
    recipe="averaged",
    checkpoints=["best"],
    attacks=["pgd_50", "autoattack"],
    cases=[FASTAT_CASES.get(case.method, case) for case in LEADERBOARD.cases],
    notes=[
        "The paper's columns are FastAT Benchmark's (Pan and Yao, arXiv 2604.22853), for CIFAR-10 "
        "and three seeds. Its pgd is the one with weight averaging.",
        "Departures from it: the 1,000 validation images are scattered, not the last; the best "
        "weights are chosen by PGD-10 and then APGD; attacks never update batch norm's statistics. "
        "Its elle has λ = 1 and a random start, and its free makes 50 passes, resets δ and never "
        "lowers the rate: ours follow their authors. Its fgsm_pco and converge_smooth smooth their "
        "targets twice, and ours once.",
        LEADERBOARD.notes[-1],
    ],
)

GUARDED = {"guard": "true"}
GUARD_ROWS = [
    Case("fgsm"),
    Case("fgsm", settings=GUARDED, detail="guarded"),
    Case("fgsm", settings={"epsilon_warmup": "0.2"}, detail="ramp alone"),
    Case(
        "fgsm",
        settings=GUARDED | {"guard.ramp": "0", "guard.threshold": "none", "guard.patience": "none"},
        detail="audits alone",
    ),
    Case("rs_fgsm_wo_proj"),
    Case("rs_fgsm_wo_proj", settings=GUARDED, detail="guarded"),
    *map(Case, ["n_fgsm", "grad_align", "switch_to_pgd", "pgd"]),
]
GUARD = Study(
    name="guard",
    title="The guard, its parts, and other remedies",
    recipe="cyclic",
    overrides=["measure=false"],
    seeds=range(3),
    checkpoints=["final"],
    ranked=True,
    curves=[],
    cases=[replace(row, epsilon=radius / 255) for radius in (8, 12, 16) for row in GUARD_ROWS],
    notes=[
        "The guard is this project's own, and not a published method. 'Ramp alone' grows the "
        "radius as the guard does, with no audits. 'Audits alone' has the audits' strong steps, "
        "but no ramp, and never steps in or goes back.",
        LEADERBOARD.notes[-1],
    ],
)

STUDIES = {
    study.name: study
    for study in (
        *(TABLE1, TABLE2, TABLE3, TABLE4, RADIUS_SWEEP, STEP_SWEEP),
        *(MAGNITUDE, SPAN, DIVERSITY, NOISE_ABLATION, GEOMETRY),
        *(LEADERBOARD, LEADERBOARD_FASTAT, GUARD),
    )
}
