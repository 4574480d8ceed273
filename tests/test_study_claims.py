"""What a study's tables and figures claim: what is best, what is robust, and how surely."""

import csv
import dataclasses
import itertools
import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.text import Text

import co_jax
from co_jax.attacks import SignStep
from co_jax.geometry import ray_name
from co_jax.geometry.series import Replay
from co_jax.methods import Adversarial
from co_jax.plots import curves
from co_jax.plots.report import write_report
from co_jax.plots.style import paper_style
from co_jax.runs.run import Run
from co_jax.studies import Case, Study
from co_jax.studies import results as reading
from co_jax.studies.folder import Folder
from co_jax.studies.plan import make_plan
from co_jax.studies.report import figures, folder_files, layout, tables
from co_jax.studies.report.latex import all_latex
from co_jax.studies.results import RunResult
from tests import tiny
from tests.test_studies import cells, compile_latex, outcome, plan_of, planned, results_of


def rising(plan):
    """Each row is more robust than the one before it."""
    runs = [task.run for task in plan.unique_tasks]
    return lambda task: outcome(task, 40 + runs.index(task.run) // len(plan.study.seeds))


def marked_rows(results):
    """By accuracy, in any table."""
    return {
        table.rows[row][0]
        for table in tables.make_sheet(results).printed
        for row, column in table.bold
        if table.headings[column] != "Training"
    }


def texts(chart):
    return [text.get_text() for text in chart.figure.findobj(Text)]


def warned(result):
    found = {
        name: dataclasses.replace(each, zero_gradients=3)
        for name, each in result.evaluations.items()
    }
    return dataclasses.replace(result, evaluations=found)


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        (["--methods=fgsm,pgd"], {"PGD"}),
        (["--methods=fgsm,rs_fgsm", "--epsilons=0.1,0.2"], {"RS-FGSM"}),
        (["--methods=fgsm,pgd", "--vary=data=mnist,svhn"], {"PGD"}),
        (["--methods=n_fgsm,pgd", "--vary=n_fgsm:method.attack.step=0.3,0.5"], {"PGD"}),
        (["--methods=n_fgsm", "--vary=method.attack.step=0.3,0.5,0.7"], set()),
        (["--methods=pgd,n_fgsm", "--vary=method.attack.step=0.3,0.5"], set()),
        (["--methods=fgsm,pgd", "--vary=model=resnet18,vit"], set()),
        (["--methods=A=n_fgsm,B=n_fgsm", "--set=B:method.attack.step=0.3"], set()),
        (["--methods=A=n_fgsm,n_fgsm", "--set=A:method.attack.step=0.3"], set()),
        (["--study=step_sweep"], set()),
        (["--study=diversity"], set()),
    ],
    ids=str,
)
def test_a_method_is_marked_best_and_a_setting_is_not(flags, best):
    plan = planned(*flags)
    results = results_of(plan, rising(plan))
    assert marked_rows(results) == best
    sheet = tables.make_sheet(results)
    assert (r"\textbf" in all_latex([sheet])) == (" *" in layout.to_text(sheet)) == bool(best)
    assert best or "would choose on the test images" in sheet.printed[0].caption


def test_objects_that_differ_in_their_values_are_one_method(tiny_npz, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_files, "study_charts", lambda *_: [])
    methods = {
        "Low": Adversarial(SignStep(step=0.3)),
        "High": Adversarial(SignStep(step=0.7)),
        "Plain": Adversarial(None),
    }
    asked = {"model": tiny.Tiny(), "data": tiny_npz, "epochs": 1, "attacks": ["fgsm"]}
    asked |= {"epsilons": [tiny.EPSILON], "overrides": [*tiny.SETTINGS, "validation=8"]}
    results = co_jax.sweep(methods=methods, workdir=tmp_path, progress=False, **asked).results
    assert [*map(results.is_one_of_several_settings, results.groups)] == [True, True, False]


@pytest.mark.parametrize("has_settings", [False, True])
def test_settings_are_not_ranked(has_settings, tmp_path, monkeypatch):
    second = Case("fgsm", settings={"awp": "0.01"}, label="B") if has_settings else Case("pgd")
    plan = make_plan(Study(cases=[Case("fgsm"), second], ranked=True))
    monkeypatch.setattr(reading, "read_outcome", lambda _, task: rising(plan)(task))
    results = reading.read_results(Folder(tmp_path), plan)
    figure = figures.cost_chart(results).figure
    legend = [text.get_text().strip() for text in figure.legends[0].texts]
    assert legend == (["FGSM", "B"] if has_settings else ["1. PGD", "2. FGSM"])
    frontiers = [line for line in figure.axes[0].lines if line.get_drawstyle() == "steps-post"]
    assert len(frontiers) == (not has_settings)


class Rounding(nn.Module):
    """Its gradients are zero, so only a search without them breaks it."""

    num_classes: int = 2

    @nn.compact
    def __call__(self, images, train):
        lightness = jnp.round(images).mean(axis=(1, 2, 3)) - 0.5
        bias = self.param("bias", nn.initializers.zeros, (self.num_classes,))
        return bias + 20 * jnp.stack([-lightness, lightness], axis=1)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """The classes are two greys, each within the radius of the threshold, so nothing is robust."""
    labels = np.arange(96) % 2
    images = np.broadcast_to(102 + 51 * labels[:, None, None, None], (96, 4, 4, 1))
    images = (images + np.random.default_rng(0).integers(-2, 3, images.shape)).astype(np.uint8)
    folder = tmp_path_factory.mktemp("masked")
    parts = {"train": slice(80), "test": slice(80, None)}
    arrays = {"images": images, "labels": labels}
    np.savez(folder / "a.npz", **{f"{p}_{n}": arrays[n][parts[p]] for p in parts for n in arrays})
    study = Study(cases=[Case("fgsm"), Case("fgsm", label="Ours")], checkpoints="final")
    return co_jax.sweep(
        study,
        model=Rounding(),
        data=folder / "a.npz",
        epsilons=[0.12],
        epochs=1,
        attacks=["pgd_10", "square"],
        overrides=[*tiny.SETTINGS, "validation=40", "standardize=false"],
        workdir=folder / "sweep",
        progress=False,
    )


def test_every_file_carries_a_warning_and_none_calls_the_row_robust(masked):
    folder = masked.report.parent
    assert {each.summary["outcome"] for each in masked.results.outcomes} == {"robust"}
    for row in csv.DictReader((folder / "results.csv").open()):
        assert (row["pgd_10"], row["worst_case"]) == ("1.0", "0.0")
        assert row["outcome"] == "broken_by_evaluation"
        assert {"zero_gradients", "black_box_beats_white_box"} < {*row["warnings"].split()}
    names = ("results.md", "results.tex", "tables/study.tex", "report.html")
    for text in (str(masked), masked._repr_html_(), *((folder / n).read_text() for n in names)):
        text = " ".join(re.sub(r"<img[^>]*>", "", text).split())
        assert "zero gradients" in text and "broken by evaluation" in text
        assert re.search(r"100\.0(‡|\$\^\\ddagger)", text)
        assert not re.search(r"\b[Rr]obust\b", text)
    captions = re.findall(r"\\caption.*", (folder / "tables/study.tex").read_text())
    assert len(captions) == 2 and all("zero gradients" in each for each in captions)
    numbers = list(folder.glob("figures/study/*.csv"))
    assert numbers and all("zero_gradients" in path.read_text() for path in numbers)


def test_a_runs_own_report_carries_its_evaluations_warning(masked, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "co_jax.plots.report.chart_files", lambda chart, folder: {tmp_path / "a": b""}
    )
    run = Run.open(masked.report.parent / masked.rows()[0]["run"])
    page = write_report([run], tmp_path).read_text()
    assert "a worst case of 0.0%" in page and "Gradients are zero" in page


@pytest.mark.parametrize("name", ["table2", "span", "geometry", "guard"])
def test_every_figure_marks_a_warned_row_and_names_methods_as_the_tables_do(name, tmp_path):
    plan = plan_of(name, methods=["fgsm", "rs_fgsm", "n_fgsm"], seeds=[0], epochs=4)
    results = results_of(
        plan, lambda t: warned(outcome(t)) if t.config.method_name == "fgsm" else outcome(t)
    )
    with paper_style():
        for chart in figures.study_charts(Folder(tmp_path), results):
            assert any(text.endswith("‡") for text in texts(chart)), chart.name
            assert any("FGSM" in text for text in texts(chart)), chart.name
            assert not any("fgsm" in text for text in texts(chart)), chart.name
            assert "zero gradients" in folder_files._stamped(chart, results).figure.get_suptitle()


@pytest.mark.parametrize(
    ("right", "fate"),
    [(1, "broken by evaluation"), (11, "broken by evaluation"), (13, "robust"), (51, "robust")],
)
def test_a_worst_case_at_chance_is_not_called_robust(right, fate):
    """Of 100 images, where chance is 10% and the monitor saw 25%."""
    results = results_of(planned("--methods=fgsm"), lambda t: outcome(t, right, curve=[0.25] * 4))
    assert cells(tables.make_sheet(results).tables[0])[0]["Outcome"] == fate


def test_a_worst_case_far_under_the_monitors_figure_is_not_called_robust():
    plan = planned("--methods=fgsm", "--epsilons=0.1,0.2")
    results = results_of(
        plan, lambda t: outcome(t, 21 if t.config.epsilon > 0.1 else 61, curve=[0.9] * 4)
    )
    assert [row["outcome"] for row in results.rows()][::2] == ["robust", "broken_by_evaluation"]
    axes = figures.sweep_chart(results).figure.axes[-1]
    labels = {tick.get_position()[1]: tick.get_text() for tick in axes.get_yticklabels()}
    found = [labels[line.get_ydata()[0]] for line in axes.lines]
    assert found == ["robust", "broken by evaluation"]


def test_a_warned_row_is_not_the_best_and_nor_is_a_worse_one():
    plan = planned("--methods=fgsm,pgd")
    for method, best in (("fgsm", {"PGD"}), ("pgd", set())):
        made = {task.run: rising(plan)(task) for task in plan.unique_tasks}
        made |= {
            run: warned(each)
            for run, each in made.items()
            if each.task.config.method_name == method
        }
        assert marked_rows(results_of(plan, lambda task, made=made: made[task.run])) == best


def test_many_troubled_runs_give_one_warning_of_each_kind(tmp_path):
    def make(task):
        return RunResult(task, "failed", "No.") if task.config.seed == 4 else warned(outcome(task))

    plan = planned("--study=table4", "--methods=Ours=n_fgsm")
    sheet = tables.make_sheet(results_of(plan, make))
    incomplete, signs = sheet.warnings
    assert "56 of 70 runs done, and 14 FAILED" in incomplete and "zero gradients" in signs
    assert sum(note.startswith("FAILED") for note in sheet.notes) == 14
    assert all(t.rows[0][-3].endswith("†‡") and "† marks" in t.caption for t in sheet.printed)
    log = compile_latex(tmp_path, "booktabs,graphicx", [sheet])
    assert "Overfull" not in log and "too large" not in log


def difference(gaps):
    """The cell for a row that leads its baseline by so many points, seed by seed."""
    plan = planned("--methods=Ours=pgd,fgsm", f"--seeds={len(gaps)}", "--attacks=pgd_50_10")

    def make(task):
        lead = gaps[task.config.seed] * (1 if task.config.method_name == "pgd" else -1)
        return outcome(task, max(lead, 0) + 5, curve=[0.0] * 4)

    return tables.make_sheet(results_of(plan, make)).printed[1].rows[0][-1]


@pytest.mark.parametrize(
    ("gaps", "cell"),
    [
        ([4], "+4.0"),
        ([-14, 19], "+2.5"),
        ([-3, -3], "−3.0"),
        ([-3, -3, -3, -3], "−3.0"),
        ([-70, 0, 70], "+0.0 [−100.0, +100.0]"),
    ],
)
def test_no_interval_is_impossible_or_without_width(gaps, cell):
    assert difference(gaps) == cell


def test_three_seeds_give_students_interval():
    low, high = scipy.stats.ttest_1samp([2, 3, 7], 0).confidence_interval()
    assert difference([2, 3, 7]) == f"+4.0 [{low:+.1f}, {high:+.1f}]".replace("-", "−")


def test_a_label_that_is_another_rows_title_keeps_the_two_apart(tmp_path):
    results = reading.read_results(Folder(tmp_path), planned("--methods=FGSM=pgd,fgsm"))
    assert [group.title for group in results.groups] == ["FGSM", "fgsm"]


def test_no_two_lines_of_a_replay_look_alike():
    keys = ["clean_accuracy", "fgsm_accuracy", "pgd_accuracy", "training_attack_accuracy"]
    keys += ["strong_attack_accuracy"]
    keys += itertools.starmap(ray_name, itertools.product(("fgsm", "df_inf_1"), (0.2, 0.6, 1.0)))
    rows = [{"epoch": 1, "step": 1} | {key: at / 20 for at, key in enumerate(keys)}]
    fields = dict.fromkeys((field.name for field in dataclasses.fields(Replay)), 1)
    (legend,) = curves.replay_chart(Replay(**fields | {"rows": rows})).figure.legends
    lines = [each for each in legend.legend_handles if isinstance(each, Line2D)]
    assert len({to_hex(line.get_color()) for line in lines}) == len(lines) == 8


def test_the_titles_of_rows_with_settings_do_not_overlap():
    flags = "--methods=fgsm,pgd,rs_fgsm", "--vary=rs_fgsm:method.attack.step=0.5,1"
    results = results_of(planned(*flags, "--set=rs_fgsm:awp=0.01", "--epsilons=0.1,0.2"))
    with paper_style():
        figure = figures.curves_chart(results).figure
        figure.draw_without_rendering()
    boxes = [axes.title.get_window_extent() for axes in figure.axes if axes.get_title()]
    assert len(boxes) == 4 and not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
