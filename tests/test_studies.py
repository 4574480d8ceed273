"""Studies as data, and their tables and figures. Nothing here trains."""

import csv
import dataclasses
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import co_jax
from co_jax.data import load_dataset
from co_jax.evaluation.results import Evaluation
from co_jax.options.presets import METHODS
from co_jax.plots.style import paper_style, save_chart
from co_jax.runs import history
from co_jax.studies.catalogue import STUDIES
from co_jax.studies.changes import list_changes
from co_jax.studies.folder import Folder
from co_jax.studies.plan import Plan, make_plan
from co_jax.studies.report import figures, layout, tables
from co_jax.studies.report.latex import all_latex, printed_latex, to_latex
from co_jax.studies.results import Group, Results, RunResult
from co_jax.studies.study import RADIUS, Case, Study
from experiments import cli, sweep


def grid(methods, epsilons, vary=(), **choices):
    return make_plan(methods=methods, epsilons=epsilons, vary=vary, **choices)


def plan_of(name, **choices):
    return make_plan(name, **choices)


def planned(*flags):
    cli.parse(sweep.FLAGS, flags)
    return co_jax.sweep(dry_run=True, **sweep.read_arguments(sweep.FLAGS)).results.plan


def changes_of(name, dataset=None, **choices):
    dataset = dataset or SimpleNamespace(
        digest="other", train_labels=range(50_000), test_labels=range(10_000)
    )
    return list(list_changes({"study": name, **choices}, plan_of(name, **choices), dataset))


def configs(name, **choices):
    return [tasks[0].config for tasks in plan_of(name, **choices).tasks]


def outcome(task, right=50, collapse_epoch=None, seconds=1.0, curve=None, **changes):
    """A finished run of four epochs, with `right` of 100 images robust."""
    curve = curve or [0.0 if epoch >= (collapse_epoch or 9) else 0.5 for epoch in range(1, 5)]
    rows = [
        {"epoch": epoch, "step": epoch, "training_seconds": seconds, "perturbation_length": 1.0}
        | {"clean_accuracy": 0.9, "fgsm_accuracy": 0.6, "training_attack_accuracy": 0.6}
        | {"pgd_accuracy": pgd, "monitored_images": 1000, "chance": 0.1}
        | changes
        for epoch, pgd in enumerate(curve, 1)
    ]
    summary = history.History(rows).summary(
        {"epochs": 4, "stop_on_collapse": False, "validation": 0, "guard": None}
    )
    counts = {"clean": 90, "pgd_50_10": right, "worst_case": right - 1}
    result = Evaluation(task.config.epsilon, 0.25, 0, counts, np.zeros(100, bool), None, 0, 0, 0, 0)
    evaluations = dict.fromkeys(task.protocol.checkpoints, result)
    return RunResult(task, "done", metrics=rows, summary=summary, evaluations=evaluations)


def results_of(plan, make=outcome):
    pairs = zip(plan.study.cases, plan.tasks, strict=True)
    return Results(plan, [Group(case, list(map(make, tasks))) for case, tasks in pairs])


def cells(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


RUNS = {
    **{"table1": 10, "table2": 3, "table3": 20, "table4": 60, "radius_sweep": 80},
    **{"step_sweep": 32, "magnitude": 14, "span": 17, "diversity": 6, "noise_ablation": 4},
    **{"geometry": 3, "leaderboard": 3 * len(METHODS), "guard": 90},
    "leaderboard_fastat": 3 * len(METHODS),
}


@pytest.mark.parametrize("name", STUDIES)
def test_each_study_has_its_runs_and_its_protocol(name):
    plan = plan_of(name)
    assert len(plan.unique_tasks) == RUNS[name]
    assert name in sweep.FLAGS["study"].help
    assert not changes_of(name)
    assert Plan.from_json(plan.to_json()).unique_tasks == plan.unique_tasks
    is_papers = name not in ("leaderboard", "leaderboard_fastat", "guard")
    assert {config.validation for config in configs(name)} == {0 if is_papers else None}
    others = ("pgd_50", "autoattack") if name == "leaderboard_fastat" else None
    assert plan.study.attacks == (("pgd_50_10",) if is_papers else others)
    assert any("Departures from the paper" in note for note in plan.study.notes) == is_papers


def test_table3_is_the_papers():
    found = configs("table3")
    attacks = [config.method.attack for config in found]
    assert [(attack.step, attack.start.radius, attack.start.clip) for attack in attacks] == [
        (0.5, 0.5, False),
        (1, 1, False),
        (1, 1, False),
        (1.5, 1, False),
    ]
    assert {(c.data, c.epsilon, c.epochs, c.evaluation_step) for c in found} == {
        ("mnist", 0.3, 10, 1 / 30)
    }
    assert list(STUDIES["table3"].checkpoints) == ["final"]


def test_settings_reach_the_methods():
    assert [c.method.penalty.weight for c in configs("table4", methods=["grad_align"])] == [2, 2]
    steps = [c.method.attack.step * c.epsilon * 255 for c in configs("step_sweep")[:8]]
    assert steps == pytest.approx(range(1, 9))
    assert [c.method.attack.inner.step for c in configs("table1")[:4]] == [0.25, 0.5, 0.75, 1]
    assert [c.method.attack.t for c in configs("diversity")] == [0, 0.2, 0.4, 0.6, 0.8, 1]
    ablated = [c.method.attack for c in configs("noise_ablation", methods=["noise_ablation"])]
    assert [(a.noise_in_sum, a.noise_in_gradient) for a in ablated] == [
        (False, True),
        (True, False),
    ]


def test_studies_name_one_configuration_alike():
    def runs(name):
        return {task.run for task in plan_of(name).unique_tasks}

    assert runs("table1") < runs("magnitude")
    assert runs("table2") < runs("span") < runs("step_sweep")
    assert runs("geometry") < runs("radius_sweep")


@pytest.mark.parametrize(
    ("restated", "changed", "words"),
    [
        ({"recipe": "mnist"}, {"recipe": "demo"}, "recipe demo"),
        ({"data": "mnist"}, {"data": "a/mnist"}, "data mnist in place of the published mnist"),
        ({"model": "mnist_cnn"}, {"model": "resnet18"}, "model resnet18"),
        ({"epochs": 10}, {"epochs": 1}, "1 epoch"),
        ({"seeds": [4, 3, 2, 1, 0]}, {"seeds": range(1, 6)}, "other seeds"),
        ({"epsilon_scale": 1}, {"epsilon_scale": 2}, "radii times 2"),
        ({"examples": 20_000}, {"examples": 9_999}, "9,999 test images"),
        ({"attacks": ["pgd_50_10"]}, {"attacks": ["fgsm"]}, "attacks fgsm"),
        ({"epsilons": [0.3]}, {"methods": ["r_fgsm"]}, "only some rows"),
        ({"overrides": ["batch_size=100"]}, {"overrides": ["batch_size=50"]}, "batch_size=50"),
        ({"overrides": ["patience=7"]}, {"overrides": ["patience=7", "epochs=2"]}, "2 epochs"),
        ({"overrides": ["validation=0"]}, {"overrides": ["validation=9"]}, "validation=9"),
        (
            {"overrides": ["checkpoint_seconds=5"]},
            {"overrides": ["checkpoint_seconds=5", "stop_on_collapse=true"]},
            "stop_on_collapse=true",
        ),
    ],
)
def test_only_a_flag_that_changes_a_study_is_listed(restated, changed, words):
    assert changes_of("table3", **restated) == []
    assert changes_of("table3", **changed)[0] == words


def test_the_default_validation_may_be_spelled_out():
    assert changes_of("leaderboard", overrides=["validation=1000"]) == []


def test_a_local_copy_of_a_studys_data_is_no_change(mnist_path, cifar10_path):
    mnist, cifar10 = (load_dataset(str(path)) for path in (mnist_path, cifar10_path))
    assert changes_of("table3", mnist, data=str(mnist_path)) == []
    assert changes_of("table2", cifar10, data=str(cifar10_path)) == []
    assert changes_of("table2", mnist, data=str(mnist_path)) != []
    relabelled = dataclasses.replace(mnist, test_labels=mnist.test_labels[::-1])
    assert changes_of("table3", relabelled, data=str(mnist_path)) != []


def test_a_grid_is_the_product_of_its_axes():
    varied = ["epochs=1,2", "label_smoothing=0,0.0"]
    plan = grid(["fgsm", "pgd", "fgsm"], [0.1, 0.2], varied, seeds=[0, 7])
    study = plan.study
    assert len(study.cases) == 16
    assert study.axis == RADIUS
    assert len(plan.unique_tasks) == 16  # 0 and 0.0 are one configuration
    assert grid(["fgsm"], [], ["method.attack.step=1/2,1"]).study.cases[0].x == 0.5
    assert [
        *grid(["elle"], [], ["method.penalty.weight=1,2;3,4"]).study.cases[1].settings.values()
    ] == ["3,4"]


def test_a_table_gives_mean_deviation_collapses_and_the_paper():
    choices = {"seeds": range(3), "epsilon_scale": 0.5, "data": "digits"}
    plan = plan_of("table3", **choices)
    plan = dataclasses.replace(plan, changes=changes_of("table3", **choices))
    results = results_of(
        plan, lambda t: outcome(t, 10 * (t.config.seed + 4), 3 if t.config.seed == 1 else None)
    )
    sheet = tables.make_sheet(results)
    assert cells(sheet.tables[0])[1] == {
        "Method": "RS-FGSM",
        "ε": "0.15",
        "Setting": "α = 1ε",
        "Model": "final",
        "Clean": "90.00 ± 0.00",
        "PGD-50-10": "50.00 ± 10.00",
        "Unscaled ε": "0.3",
        "Paper: PGD-50-10": "86.11 ± 1.4",
        "Outcome": "seed 1 collapsed in epoch 3, others robust",
        "Runs": "3 of 3",
    }
    for write in (layout.to_text, layout.to_markdown, to_latex):
        text = " ".join(write(sheet).split())
        data = "data digits in place of the published mnist"
        assert f"{data}; 3 seeds in place of 5; radii times 0.5" in text


@pytest.mark.parametrize(
    ("pgd", "cell"),
    [
        ([0.1, 0.2, 0.5, 0.5], "robust"),
        ([0.5, 0.1, 0.5, 0.5], "robust after a collapse in epoch 2"),
        ([0.1, 0.5, 0.1, 0.1], "collapsed in epoch 3"),
        ([0.1, 0.1, 0.1, 0.1], "never robust"),
        ([0.3, 0.25, 0.5, 0.5], "robust"),
    ],
)
def test_a_slow_start_is_not_listed_as_a_collapse(pgd, cell):
    results = results_of(plan_of("table3", seeds=[0]), lambda task: outcome(task, curve=pgd))
    assert cells(tables.make_sheet(results).tables[0])[0]["Outcome"] == cell


def test_a_sweeps_figure_keeps_the_four_outcomes_apart():
    dead = {"curve": [0.1] * 4, "clean_accuracy": 0.1, "training_attack_accuracy": 0.1}
    kinds = [{}, {"collapse_epoch": 3}, {"curve": [0.0] * 4}, dead]
    plan = grid(["fgsm"], [0.1, 0.2, 0.3, 0.4], epochs=4)
    results = results_of(
        plan, lambda task: outcome(task, **kinds[round(10 * task.config.epsilon) - 1])
    )
    axes = figures.sweep_chart(results).figure.axes[-1]
    labels = {tick.get_position()[1]: tick.get_text() for tick in axes.get_yticklabels()}
    robust, collapsed, *others = (line.get_ydata()[0] for line in axes.lines)
    assert collapsed == 3
    assert [labels[y] for y in (robust, *others)] == ["robust", "never robust", "learned nothing"]


def test_a_radius_without_robustness_is_not_called_safe():
    def make(task):
        is_robust = (
            round(task.config.epsilon * 255)
            <= {"rs_fgsm": 3, "df_inf_1": 0}[task.config.method_name]
        )
        return outcome(task, curve=None if is_robust else [0.08] * 4)

    plan = plan_of("radius_sweep", methods=["df_inf_1", "rs_fgsm"])
    accuracies, limits = tables.make_sheet(results_of(plan, make)).tables
    assert [row["Ours"] for row in cells(limits)] == ["none", "3/255 or more"]
    assert cells(accuracies)[0]["Outcome"] == "never robust"


def test_the_largest_safe_radius_waits_for_the_runs_it_hangs_on():
    def make(task):
        radius = round(task.config.epsilon * 255)
        if task.config.method_name == "df_inf_1" and radius == 2:
            return RunResult(task)
        return outcome(
            task, collapse_epoch=2 if task.config.method_name == "fgsm" and radius == 4 else None
        )

    limits = tables.make_sheet(results_of(plan_of("radius_sweep"), make)).tables[1]
    assert [row[1:] for row in limits.rows] == [
        ["3/255", "5/255"],
        ["not known yet", "6/255"],
        ["16/255 or more", "8/255"],
        ["16/255 or more", "11/255"],
        ["16/255 or more", "16/255 or more"],
    ]


def test_methods_without_their_authors_code_are_marked():
    results = results_of(plan_of("leaderboard", methods=["fgsm", "switch_to_pgd"], seeds=[0]))
    names = {row["Method"] for row in cells(tables.make_sheet(results).tables[0])}
    assert names == {"FGSM", "Switch to PGD (after Li et al.)"}


AWKWARD = r"a|b <i>*c*</i> \input{x} 5% & $y_1$ #"


def awkward_sheet():
    study = Study(name="g", title="g", cases=[Case("fgsm", detail=AWKWARD)])
    return tables.make_sheet(results_of(make_plan(study)))


def test_users_text_stays_text():
    sheet = awkward_sheet()
    assert r"a\|b \<i\>\*c\*\</i\> \\input{x} 5% \& \$y_1\$ #" in layout.to_markdown(sheet)
    assert r"\textbackslash{}input\{x\} 5\% \& \$y\_1\$ \#" in to_latex(sheet)


def test_latex_needs_no_unicode():
    for name in STUDIES:
        sheet = tables.make_sheet(results_of(plan_of(name, seeds=[0])))
        assert (to_latex(sheet) + printed_latex(sheet)).isascii()


def compile_latex(folder, packages, sheets):
    """Returns the log."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex, with booktabs (see docs/development.md)")
    lines = [r"\documentclass{article}", rf"\usepackage{{{packages}}}", r"\begin{document}"]
    (folder / "a.tex").write_text("\n".join([*lines, all_latex([*sheets]), r"\end{document}"]))
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
    for _ in range(2):  # the second knows the labels
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_every_studys_latex_fits_on_the_page(tmp_path):
    def collapsed(task):
        return outcome(task, collapse_epoch=3)

    def failed(task):
        return RunResult(task, "failed", "The loss stopped being finite. " * 5)

    every = [results_of(plan_of(name), collapsed) for name in STUDIES]
    every.append(results_of(plan_of("table4"), failed))
    log = compile_latex(tmp_path, "booktabs,graphicx", map(tables.make_sheet, every))
    assert "Overfull" not in log and "too large" not in log


def test_latex_compiles_with_booktabs_alone(tmp_path):
    assert "Warning" not in compile_latex(tmp_path, "booktabs", [awkward_sheet()])


def test_latex_keeps_every_row_of_a_long_table():
    source = to_latex(tables.make_sheet(results_of(plan_of("radius_sweep"))))
    assert source.count(" & 90.00 & 50.00 & ") == 2 * 5 * 16
    assert source.count(r"\caption") == 1 < source.count(r"\begin{table}")


def test_the_accuracy_figure_shows_ours_and_the_papers(tmp_path):
    results = results_of(
        plan_of("table3", seeds=[0, 1]), lambda t: outcome(t, 40 + 20 * t.config.seed)
    )
    with paper_style():
        chart = figures.accuracy_chart(results)
        save_chart(chart, tmp_path)
    drawn = [bars.lines[0].get_xdata()[0] for bars in chart.figure.axes[1].containers]
    assert drawn == pytest.approx([50, 31.83, 50, 86.11, 50, 80.64, 50, 85.44])
    last = list(csv.DictReader((tmp_path / "accuracy.csv").open()))[-1]
    assert float(last["deviation_percent"]) == pytest.approx(200**0.5)


@pytest.mark.parametrize("name", ["span", "geometry"])
def test_a_shared_scale_holds_every_line(name):
    results = results_of(plan_of(name))
    for index, group in enumerate(results.groups):
        for row in group.outcomes[0].metrics:
            row["perturbation_length"] = row["gradient_length"] = 1.0 + index
    draw = figures.side_by_side_chart if name == "geometry" else figures.curves_chart
    for axes in draw(results).figure.axes:
        low, high = axes.get_ylim()
        heights = np.concatenate([[], *(line.get_ydata() for line in axes.lines)])
        assert not ((heights < low) | (heights > high)).any()


@pytest.mark.long
@pytest.mark.parametrize("name", STUDIES)
def test_each_study_is_drawn_when_half_done(name, tmp_path):
    plan = plan_of(name, seeds=[0], epochs=4)
    done = plan.unique_tasks[::2]
    results = results_of(plan, lambda task: outcome(task) if task in done else RunResult(task))
    with paper_style():
        charts = list(figures.study_charts(Folder(tmp_path), results))
        assert all(save_chart(chart, tmp_path).startswith(b"\x89PNG") for chart in charts)
    assert len(charts) >= 2
