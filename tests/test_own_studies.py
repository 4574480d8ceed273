"""A study of one's own, from flags or a file, and the table that it prints."""

import re
import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
import scipy.stats

import co_jax
from co_jax.attacks import SignStep
from co_jax.errors import UserError
from co_jax.methods import Adversarial
from co_jax.plots import curves
from co_jax.plots.style import paper_style
from co_jax.runs.run import Run
from co_jax.studies import Case, Study
from co_jax.studies.plan import make_plan
from co_jax.studies.report import figures, tables
from co_jax.studies.report.printed import paired_interval
from tests import test_studies, test_sweep, tiny
from tests.commands import command
from tests.runs import MODEL
from tests.test_sweep import no_figures  # noqa: F401

IDEA = f"{tiny.ROOT}/examples/my_idea.py:method"
LABEL = "Ours: βℓ₂ & 5% <b>"


def planned(*flags):
    plan = test_studies.planned(*flags)
    return [(case, tasks[0]) for case, tasks in zip(plan.study.cases, plan.tasks, strict=True)]


def test_a_varied_field_applies_to_the_methods_that_have_it():
    rows = planned("--methods=standard,fgsm,grad_align", "--vary=method.penalty.weight=1,2")
    assert [(case.method, case.detail) for case, _ in rows] == [
        ("standard", ""),
        ("fgsm", ""),
        ("grad_align", "method.penalty.weight=1"),
        ("grad_align", "method.penalty.weight=2"),
    ]


def test_models_vary_and_each_takes_its_own_fields():
    rows = planned("--methods=fgsm", "--vary=model=resnet18,vit", "--vary=model.depth=2,3")
    assert [
        (task.config.model_name, getattr(task.config.model, "depth", None)) for _, task in rows
    ] == [
        ("resnet18", None),
        ("vit", 2),
        ("vit", 3),
    ]


def test_a_row_has_its_own_settings():
    flags = "--methods=fgsm,Short=fgsm,n_fgsm", "--set=Short:method.attack.step=0.5"
    rows = planned(*flags, "--set=fgsm:epochs=3", "--vary=n_fgsm:awp=0,0.01")
    found = [(c.label, t.config.method.attack.step, t.config.epochs, t.config.awp) for c, t in rows]
    assert found == [
        (None, 1, 3, 0),
        ("Short", 0.5, 200, 0),
        (None, 1, 200, 0),
        (None, 1, 200, 0.01),
    ]


def test_what_is_said_of_one_row_comes_first():
    flags = "--methods=fgsm,Fixed=fgsm,n_fgsm", "--set=Fixed:awp=0.3", "--vary=n_fgsm:awp=0.4,0.5"
    rows = planned(*flags, "--vary=awp=0.1,0.2")
    assert [task.config.awp for _, task in rows] == [0.1, 0.2, 0.3, 0.4, 0.5]


def test_the_guard_varies_with_its_settings():
    rows = planned("--methods=fgsm", "--vary=guard=false,true", "--set=guard.ramp=0.1")
    assert [(guard := task.config.guard) and guard.ramp for _, task in rows] == [None, 0.1]


def test_a_flag_replaces_the_studys_own_value():
    study = Study(cases=[Case("fgsm")], overrides=["epochs=30"])
    assert make_plan(study, epochs=2).tasks[0][0].config.epochs == 2
    with pytest.raises(UserError, match="Set seed with"):
        make_plan(Study(cases=[Case("fgsm")], overrides=["seed=1"]))


def test_a_method_joins_a_built_in_study_at_each_radius():
    rows = planned("--study=table4", f"--methods=Ours={IDEA}")
    assert [task.config.epsilon for case, task in rows if case.label == "Ours"] == [
        8 / 255,
        16 / 255,
    ]
    assert len(rows) == 14 and all("validation=0" in task.overrides for _, task in rows)
    assert len(planned("--study=table4", "--methods=pgd,n_fgsm")) == 4


def test_the_example_study_scales_down_by_flags():
    rows = planned(f"--study={tiny.ROOT}/examples/my_study.py:study", "--data=digits", "--epochs=2")
    assert [(case.label, task.config.epsilon) for case, task in rows][-2:] == [
        ("Ours", 0.1),
        ("Ours", 0.2),
    ]
    assert rows[2][1].config.method.attack.step == 1.25 and rows[-1][1].config.epochs == 2


def test_fastats_figures_stand_beside_its_protocol():
    rows = {case.method: (case, task) for case, task in planned("--study=leaderboard_fastat")}
    case, task = rows["liet"]
    assert case.published["best"]["autoattack"] == "49.99±0.15" and not rows["lap"][0].published
    assert (task.config.recipe, tuple(task.protocol.attacks)) == (
        "averaged",
        ("pgd_50", "autoattack"),
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--methods=fgsm", "--vary=method.nothing=1,2"], "Unknown field 'method.nothing'"),
        (["--methods=fgsm", "--vary=method.attack.step=1,x"], "cannot be 'x'"),
        (["--methods=A=fgsm,A=pgd"], "label of its own"),
        (["--methods=fgsm,fgsm=pgd"], "label of its own"),
        (["--study=step_sweep", "--set=fgsm:method.attack.step=2"], "themselves"),
        (["--methods=fgsm", "--set=Mine:awp=0.1"], "Unknown row 'Mine'"),
        (["--methods=fgsm", "--vary=model=vit,resnet18", "--model=vit"], "set model themselves"),
        (["--study=examples/my_study.py"], "my_study.py:study"),
        ([f"--study={IDEA}"], "is not a co_jax.studies.Study"),
        (["--methods=fgsm", "--devices_per_run=2"], "from 1 to the 1"),
    ],
)
def test_bad_input_is_refused_before_any_folder(capsys, tmp_path, flags, cause):
    assert cause in command(capsys, "sweep", *flags, f"--workdir={tmp_path / 'new'}", status=1)[1]
    assert not (tmp_path / "new").exists()


@pytest.fixture(scope="module")
def compared(tmp_path_factory, tiny_npz):
    study = Study(
        name="main",
        title="Table 1: Our idea",
        data=tiny_npz,
        model=tiny.Tiny(),
        epochs=2,
        epsilons=[0.05, "26/255"],
        seeds=3,
        checkpoints="final",
        attacks=["fgsm", "pgd_10"],
        overrides=[*tiny.SETTINGS, "validation=8"],
        cases=[Case("standard"), Case(Adversarial(SignStep(step=0.9)), label=LABEL)],
    )
    return co_jax.sweep(study, workdir=tmp_path_factory.mktemp("compared"), progress=False)


def test_the_printed_table_has_the_csvs_means_and_marks_the_best(compared):
    main, differences = tables.make_sheet(compared.results).printed
    assert main.spans == [("", 1), ("ε = 0.05", 4), ("ε = 26/255", 4), ("Training", 2)]
    assert [row[0] for row in main.rows] == ["Standard", LABEL]
    assert main.header[1:5] == ["Clean", "FGSM", "PGD-10", "Worst case"]

    def values(method, measure, epsilon=26 / 255):
        rows = (
            row for row in compared.rows() if (row["method"], row["epsilon"]) == (method, epsilon)
        )
        return np.array([100 * row[measure] for row in rows])

    for column, measure in enumerate(("clean", "fgsm", "pgd_10", "worst_case"), 5):
        both = [values(method, measure) for method in ("standard", LABEL)]
        shown = [f"{each.mean():.1f} ± {each.std(ddof=1):.1f}" for each in both]
        assert [row[column].removesuffix("‡") for row in main.rows] == shown
        means = np.round([each.mean() for each in both], 1)
        best = {*np.flatnonzero(means == means.max())} if np.ptp(means) else set()
        is_warned = any(main.rows[row][column].endswith("‡") for row in best)
        assert {row for row, at in main.bold if at == column} == (set() if is_warned else best)
    assert all(row["peak_memory_bytes"] > 42 * 32 for row in compared.rows())
    gaps = values(LABEL, "worst_case") - values("standard", "worst_case")
    numbers = re.findall(r"[+-][\d.]+", differences.rows[0][-1].replace("−", "-"))
    half = 4.303 * gaps.std(ddof=1) / np.sqrt(3)
    assert list(map(float, numbers)) == pytest.approx(
        gaps.mean() + np.array([0, -half, half]), abs=0.06
    )


def test_the_interval_is_that_of_scipys_paired_test():
    a, b = np.random.default_rng(0).normal(50, 2, (2, 5))
    mean, half = paired_interval(list(a - b))
    assert (mean - half, mean + half) == pytest.approx(
        scipy.stats.ttest_rel(a, b).confidence_interval()
    )


def test_its_latex_compiles_and_can_be_cited(compared, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    shutil.copy(compared.report.parent / "tables" / "main.tex", tmp_path / "tables.tex")
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(preamble + r"Text.\input{tables}\end{document}")
    run = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    log = subprocess.run(
        run, cwd=tmp_path, capture_output=True, errors="replace", stdin=subprocess.DEVNULL
    )
    assert log.returncode == 0 and "Overfull" not in log.stdout, log.stdout
    assert r"\newlabel{tab:main-final}" in (tmp_path / "paper.aux").read_text()
    assert r"\caption{Table 1: Our idea. " in (tmp_path / "tables.tex").read_text()
    assert (
        "5% &lt;b&gt;" in compared.report.read_text()
        and "5% <b>" not in compared.report.read_text()
    )


def test_a_few_radii_get_a_legend(compared):
    with paper_style():
        figure = figures.curves_chart(compared.results).figure
    assert [text.get_text() for text in figure.legends[0].texts] == ["ε = 0.05", "ε = 26/255"]
    assert len(figure.axes) == 4


def test_data_sets_are_columns_and_remedies_start_from_one_run(capsys, tiny_npz, tmp_path):
    np.savez(tmp_path / "more.npz", **tiny.arrays(train=62))
    flags = [
        each
        for each in test_sweep.flags(tiny_npz, tmp_path / "s", "--seeds=1")
        if "--data" not in each
    ]
    out, _ = command(capsys, "sweep", *flags, f"--vary=data={tiny_npz},{tmp_path / 'more.npz'}")
    assert "tiny.npz, ε = 0.05" in out and "more.npz, ε = 0.05" in out
    parent = Run.open(tmp_path / "s" / test_sweep.rows(tmp_path / "s")[0]["run"])
    flags = (
        f"--fork={parent.path}:3",
        f"--model={MODEL}",
        "--methods=rs_fgsm,n_fgsm",
        "--attacks=fgsm",
    )
    for to_do in (2, 0):
        assert (
            f"{to_do} to do" in command(capsys, "sweep", *flags, f"--workdir={tmp_path / 'f'}")[1]
        )
    same, other = (
        Run.open(tmp_path / "f" / row["run"]) for row in test_sweep.rows(tmp_path / "f")[::2]
    )
    assert same.summary()["weights_sha256"] == parent.summary()["weights_sha256"]
    assert (
        other.settings["fork"] == same.settings["fork"]
        and other.settings["method_name"] == "n_fgsm"
    )


NAMING_DEVICES = """
import runpy, sys
from co_jax.studies.report import folder_files
from co_jax.training.trainer import Trainer

def advance(*given, advance=Trainer.advance):
    state = advance(*given)
    sys.stdout.write(f"trained on {[device.id for device in state.step.devices()]}\\n")
    return state

Trainer.advance, folder_files.study_charts = advance, lambda *_: []
runpy.run_module("experiments.sweep", run_name="__main__")
"""


@pytest.mark.long
def test_a_sweep_over_four_devices_gives_the_results_of_one(capsys, tiny_npz, tmp_path):
    def flags(name):
        return test_sweep.flags(tiny_npz, tmp_path / name, "--seeds=5", "--attacks=fgsm")

    process = tiny.start("-c", NAMING_DEVICES, *flags("four"), env={"JAX_NUM_CPU_DEVICES": "4"})
    out, err = tiny.finish(process)
    assert "4 runs at a time" in err and {*re.findall(r"trained on \[(.*)\]", out)} == {*"0123"}
    command(capsys, "sweep", *flags("one"))
    four, one = (
        [row | {"training_seconds": 0} for row in test_sweep.rows(tmp_path / n)]
        for n in ("four", "one")
    )
    assert four == one and test_sweep.weights(tmp_path / "four") == test_sweep.weights(
        tmp_path / "one"
    )


def loss_axes(losses):
    rows = [{"epoch": epoch, "step": epoch, "wild": loss} for epoch, loss in enumerate(losses, 1)]
    with paper_style():
        return next(curves.own_charts(rows)).figure.axes[0]


@pytest.mark.parametrize("place", [0, 4, 9])
def test_one_wild_epoch_runs_off_the_scale_with_its_value(place):
    losses = np.linspace(2, 1, 10)
    losses[place] = 4000
    axes = loss_axes(losses)
    assert 1.8 < axes.get_ylim()[1] < 3 and "4e+03" in axes.texts[0].get_text()


def test_a_rise_that_lasts_stays_on_the_scale():
    assert loss_axes([1, 1, 2, 1, 1, 1, 300, 400]).get_ylim()[1] > 400


def test_no_legend_covers_data(unbroken):
    keys = ("attack_sign_cosine", "attack_start_cosine", "gradient_alignment", "attack_length")
    rows = [row | dict.fromkeys(keys, row["epoch"] / 4) for row in unbroken.history().rows]
    with paper_style():
        charts = [curves.geometry_chart(rows), curves.perturbation_chart(rows)]
    for figure in (chart.figure for chart in charts):
        figure.draw_without_rendering()
        legends = figure.findobj(matplotlib.legend.Legend)
        assert legends
        for legend in legends:
            assert not any(legend.get_window_extent().overlaps(each.bbox) for each in figure.axes)
