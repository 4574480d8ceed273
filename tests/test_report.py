import csv
import dataclasses
import html
import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.colors import to_hex
from PIL import Image

from co_jax.geometry import RAY_FRACTIONS, CrossSection, Window, ray_name
from co_jax.geometry.series import Replay
from co_jax.plots import curves, sections
from co_jax.plots.style import paper_style, render
from co_jax.plots.tables import to_csv
from co_jax.runs import figure_data
from co_jax.runs.history import History
from co_jax.runs.replays import save_replay
from co_jax.runs.run import Run
from experiments import cli, report, train
from tests.browser import open_page

# Markup for HTML, broken mathematics for matplotlib, and a formula for a spreadsheet.
NAME = "=$\\oops$ <img src=x onerror=document.title=1> & [1]"
CLASS_NAME = "</script><b id=injected>$\\oops$"


def row_at(epoch, step, pgd):
    accuracies = {"clean": 0.9, "fgsm": 0.8, "training_attack": 0.8, "pgd": pgd}
    return {
        "epoch": epoch,
        "step": step,
        **{f"{name}_accuracy": value for name, value in accuracies.items()},
        **{ray_name(ray, k): 1 - k / 2 for ray in ("fgsm", "df_inf_1") for k in RAY_FRACTIONS},
        **{"deepfool_length": pgd, "gradient_length": 1 / pgd, "distortion": None},
        **{"attack_length": 2.0, "training_seconds": 1.0, "weights_sha256": "made up"},
        **{"monitored_images": 1000, "chance": 0.1},
    }


def section_with(wrong_rows):
    """Class 1 fills the top rows of the plane."""
    classes = np.zeros((8, 8), int)
    classes[8 - wrong_rows :] = 1
    tips = np.array([[3.0 - wrong_rows, 0], [1, 2]])
    return CrossSection(classes, Window(-2, 5), *tips, label=0, prediction=0, spanned=True)


def write_report(*arguments):
    return cli.run(report.main, report.FLAGS, None, [str(each) for each in arguments])


def read_csv(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def copy_of(trained, path, rows=None, **settings):
    shutil.copytree(trained, path)
    saved = json.loads((path / "config.json").read_text())
    saved["config"] |= settings
    saved["data"]["class_names"][1] = CLASS_NAME
    (path / "config.json").write_text(json.dumps(saved))
    if rows is not None:
        (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One epoch of standard training, with no geometry."""
    folder = tmp_path_factory.mktemp("trained")
    labels = np.arange(40) % 2
    train_images, test_images = (
        np.uint8(np.random.default_rng(seed).integers(0, 99, (40, 8, 8, 1)).T + 150 * labels).T
        for seed in range(2)
    )
    splits = {"x_train": train_images, "y_train": labels, "x_test": test_images, "y_test": labels}
    np.savez(folder / "data.npz", **splits)
    arguments = ["--method=standard", "--recipe=demo", "--epochs=1", "--set=measure=false"]
    arguments += ["--set=batch_size=8", f"--data={folder}/data.npz", f"--workdir={folder}/run"]
    assert cli.run(train.main, train.FLAGS, None, arguments) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def reported(trained, tmp_path_factory):
    """An unfinished run that collapsed in epoch 2, with a replay, and another overlaid."""
    rows = [row_at(1, 10, 0.5), row_at(2, 20, 0.05), row_at(3, 30, 0.01)]
    folder = tmp_path_factory.mktemp("reported") / NAME
    run = copy_of(trained, folder, rows, epochs=9, validation=0, method_name=CLASS_NAME)
    replayed = [row_at(1, 10, 0.5), row_at(1.5, 15, 0.25), row_at(2, 20, 0.05)]
    by_step = {10: section_with(0), 15: section_with(1), 20: section_with(2)}
    replay = Replay(1, 2, 5, False, 3, replayed, by_step)
    save_replay(run, replay)
    save_replay(run, dataclasses.replace(replay, image=4, frames={}))
    assert write_report(f"--workdir={run}", f"--workdir={trained}") == 0
    return run


def test_every_figure_comes_as_png_pdf_and_csv(reported):
    names = ["accuracy", "cross_sections", "overlay", "replay_1-2"]
    names += ["loss_surface", "rays", "geometry", "perturbation"]
    for name in names:
        assert Image.open(reported / f"figures/{name}.png").width >= (
            700 if name == "loss_surface" else 1400
        )
        assert (reported / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert read_csv(reported / f"figures/{name}.csv")
    assert len(list((reported / "figures").glob("[!.]*"))) == 3 * len(names)


def test_the_tables_hold_the_numbers(reported):
    accuracy = read_csv(reported / "figures/accuracy.csv")
    found = [(row["epoch"], row["pgd_accuracy"], row["collapsed"]) for row in accuracy]
    assert found == [("1", "0.5", "0"), ("2", "0.05", "1"), ("3", "0.01", "1")]
    assert read_csv(reported / "figures/rays.csv")[0]["df_inf_1_ray_0.2"] == "0.9"
    assert {row["run"] for row in read_csv(reported / "figures/overlay.csv")} == {f"'{NAME}", "run"}
    points = read_csv(reported / "figures/cross_sections.csv")
    wrong = {(row["step"], row["orthogonal"]) for row in points if row["predicted_class"] == "1"}
    assert wrong == {("20", "4.0"), ("20", "5.0")}


def test_the_page_gives_the_verdict_and_its_caveats(reported):
    page = html.unescape((reported / "report.html").read_text())
    assert "Collapsed in epoch 2, from a peak of 50.0% in epoch 1" in page
    assert "is unfinished: it has reached epoch 3 of 9" in page
    assert "chose its best epoch on test images" in page
    assert "The replay from epoch 1 to 2 was not exact" in page


def test_the_slider_moves_the_section_and_the_cursor_in_a_browser(reported, tmp_path):
    alone = shutil.copy(reported / "report.html", tmp_path / "alone.html")
    with open_page(alone, tmp_path / "profile") as page:

        def state():
            """The title, the cursor's place, DF²'s tip, and the colour on screen at the top."""
            box = page.evaluate("byId('picture').getBoundingClientRect().toJSON()")
            point = (box["x"] + 0.9 * box["width"], box["y"] + 0.2 * box["height"])
            pixel = Image.open(io.BytesIO(page.screenshot())).getpixel(point)
            return (
                page.evaluate("byId('title').textContent"),
                page.evaluate("byId('cursor').getBoundingClientRect().x"),
                page.evaluate("byId('deepfool').x2.baseVal.value"),
                to_hex(np.divide(pixel, 255)),
            )

        page.evaluate("byId('slider').focus()")
        states = [state()]
        for _ in range(2):
            page.press("ArrowRight")
            states.append(state())
        titles, cursors, tips, colours = zip(*states, strict=True)
        assert titles == ("Epoch 1, step 10", "Epoch 1.5, step 15", "Epoch 2, step 20")
        assert cursors[1] - cursors[0] == pytest.approx(cursors[2] - cursors[1], abs=1)
        assert cursors[1] - cursors[0] > 100
        assert tips == (275, 225, 175)  # 400 units span -2.5 to 5.5
        assert colours == (sections.TRUE_COLOUR, sections.TRUE_COLOUR, sections.WRONG_COLOURS[0])
        assert "PGD-10 5.0%" in page.evaluate("byId('readout').textContent")

        assert (
            page.evaluate("[document.title, document.querySelector('h1').innerText]") == [NAME] * 2
        )
        assert page.evaluate("document.body.innerText").count(CLASS_NAME) == 2
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        requested = {each["request"]["url"] for each in page.seen("Network.requestWillBeSent")}
        assert {url for url in requested if not url.startswith("data:")} == {alone.as_uri()}
        assert page.seen("Runtime.exceptionThrown") == page.seen("Log.entryAdded") == []


def test_sections_from_a_checkpoint_of_one_epoch_of_standard_training(trained, tmp_path, capsys):
    arguments = (f"--workdir={trained}", f"--output={tmp_path}/out", "--image=5", "--resolution=9")
    assert write_report(*arguments) == 0
    assert capsys.readouterr().out.endswith(f"{tmp_path}/out/report.html\n")
    page = (tmp_path / "out/report.html").read_text()
    assert "test image 5" in page and 'class="note"' not in page
    assert not (trained / "figures").exists()

    points = read_csv(tmp_path / "out/figures/cross_sections.csv")
    assert [row["point"] for row in points] == ["deepfool", "fgsm"] + ["grid"] * 81
    run = Run.open(trained)
    # FGSM moves each of 64 pixels by ε at most.
    tip = [float(points[1][axis]) for axis in ("along_deepfool", "orthogonal")]
    assert 0.5 < np.hypot(*tip) / (8 * run.settings["epsilon"]) <= 1.001


def test_before_is_the_onset_and_after_is_the_deepest_point():
    def choose_epochs(kept, rows):
        run = SimpleNamespace(history=lambda: History(rows), kept_epochs=lambda: kept)
        return figure_data.choose_epochs(run)

    curve = [0.45, 0.6, 0.5, 0.45, 0.3, 0.2, 0.1, 0.01, 0.05, 0.05]
    rows = [row_at(epoch, epoch, pgd) for epoch, pgd in enumerate(curve, 1)]
    ends, epochs = choose_epochs(range(11), rows)
    assert ends == [2, 8]
    assert len(epochs) == 6 and {1, 2, 6, 8, 10} < set(epochs)
    assert choose_epochs([1, 3, 4], rows[:4]) == ([1, 4], [1, 3, 4])
    tied = [row_at(epoch, epoch, pgd) for epoch, pgd in enumerate([0.5, 0.01, 0.01, 0.01], 1)]
    assert choose_epochs(range(5), tied)[0] == [1, 4]


def test_a_replay_from_an_untrained_model_is_shown_from_its_peak():
    rows = [row_at(step / 4, step, pgd) for step, pgd in enumerate([0.01, 0.3, 0.2, 0.02, 0.01])]
    replay = Replay(0, 1, 1, True, 3, rows, dict.fromkeys(range(5), section_with(1)))
    film = figure_data.film_from_replays([replay], [], image=None, vector=None)
    assert [frame.time for frame in film.before_and_after] == [1, 4]
    assert figure_data.film_from_replays([replay], [], image=4, vector=None) is None
    assert figure_data.film_from_replays([replay], [], image=3, vector="df_inf_1") is None


def test_the_curves_survive_the_loss_of_the_data(trained, tmp_path):
    run = copy_of(trained, tmp_path / "moved", data=str(tmp_path / "gone.npz"))
    assert write_report(f"--workdir={run}") == 0
    assert "No cross-sections" in (run / "report.html").read_text()
    assert (run / "figures/accuracy.png").exists()


def test_a_run_that_has_not_finished_an_epoch(trained, tmp_path):
    run = copy_of(trained, tmp_path / "young", rows=[])
    assert write_report(f"--workdir={run}") == 0
    assert "no epoch has been measured" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--image=40", "from 0 to 39"),
        ("--vector=pgd", "Choose from: training, fgsm, df_inf_1"),
        ("--vector=training", "no training attack"),
        ("--workdir=nowhere", "not a run folder"),
        ("--output=page.html", "names the folder"),
    ],
)
def test_bad_input_gets_one_line(trained, tmp_path, capsys, monkeypatch, argument, message):
    monkeypatch.chdir(tmp_path)
    assert write_report(f"--workdir={trained}", "--output=out", argument) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_the_collapse_is_shaded_and_accuracies_are_percentages():
    rows = [row_at(epoch, epoch, pgd) for epoch, pgd in enumerate([0.5, 0.1, 0.6, 0.5, 0.1], 1)]
    with paper_style():
        (axes,) = curves.accuracy_chart(rows).figure.axes
    assert [(p.get_x(), p.get_width()) for p in axes.patches] == [(1.5, 1), (4.5, 1)]
    assert [line.get_xdata()[0] for line in axes.lines if line.get_label() == "Onset"] == [1, 3]
    (pgd,) = (line for line in axes.lines if line.get_label() == "PGD-10")
    np.testing.assert_allclose(pgd.get_ydata(), [50, 10, 60, 50, 10])


def test_an_overlay_names_every_run_even_an_empty_one():
    with paper_style():
        figure = curves.overlay_chart({"_hidden": [row_at(1, 1, 0.5)], "empty": []}).figure
        render(figure, "png")
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["_hidden", "empty"]


def test_text_is_never_a_formula_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+1", "-x", "@a", "\t=1"]
    table = [*({"=a": text} for text in texts), {"=a": -0.5, "b": 'x,"y'}]
    (tmp_path / "t.csv").write_bytes(to_csv(table))
    rows = read_csv(tmp_path / "t.csv")
    assert [row["'=a"] for row in rows] == [*(f"'{text}" for text in texts), "-0.5"]
    assert [row["b"] for row in rows] == [""] * 5 + ['x,"y']
