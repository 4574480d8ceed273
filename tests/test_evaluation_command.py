import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import co_jax
from co_jax.evaluation import passes, progress
from co_jax.runs import evaluations
from co_jax.runs.run import Run
from experiments import cli, evaluate, train

QUICK = ["--attacks=fgsm,pgd_50_10", "--batch_size=7"]


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = cli.run(evaluate.main, evaluate.FLAGS, None, list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def lines(command):
    def call(*arguments):
        status, out, err = command("--json", *arguments)
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return call


@pytest.fixture
def probes(monkeypatch):
    """One entry per pass of the model."""
    calls, probe = [], passes.probe
    monkeypatch.setattr(passes, "probe", lambda *given: calls.append(None) or probe(*given))
    return calls


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Dark and light noise."""
    labels = np.arange(64) % 2
    noise = np.random.default_rng(0).integers(0, 128, (64, 8, 8, 1))
    images = (noise + 100 * labels[:, None, None, None]).astype(np.uint8)
    path = tmp_path_factory.mktemp("data") / "shades.npz"
    np.savez(
        path,
        train_images=images[:48],
        train_labels=labels[:48],
        test_images=images[48:],
        test_labels=labels[48:],
    )
    return path


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "run"
    arguments = ["--method=standard", "--recipe=mnist", f"--data={data}", f"--workdir={path}"]
    arguments += ["--epochs=2", "--validation=0", "--epsilon=0.1"]
    settings = ["batch_size=4", "measure=false", "checkpoint_every=1", "evaluation_step=0.5"]
    arguments += [f"--set={setting}" for setting in settings]
    assert cli.run(train.main, train.FLAGS, None, arguments) == 0
    return path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def edit_metrics(run, change):
    rows = change(Run.open(run).metrics())
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_best(run, epoch):
    key = "strong_attack_accuracy"
    edit_metrics(run, lambda rows: [row | {key: float(row["epoch"] == epoch)} for row in rows])


def test_json_has_a_line_for_best_and_for_final(run, lines):
    make_best(run, 1)
    best, final = lines(f"--workdir={run}", *QUICK)
    assert [(each["checkpoint"], each["epoch"]) for each in (best, final)] == [
        ("best", 1),
        ("final", 2),
    ]
    assert (final["epsilon"], final["examples"], final["pgd_step"]) == (0.1, 16, 0.5)
    assert list(final["accuracy"]) == ["clean", "fgsm", "pgd_50_10", "worst_case"]
    assert final["accuracy"]["clean"] == Run.open(run).metrics()[-1]["clean_accuracy"]
    assert "best epoch on test images" in best["notes"][0]
    assert not any("test images" in note for note in final["notes"])
    assert final["outcome"] == Run.open(run).summary()["outcome"]
    assert [each.origin.epoch for each in evaluations.load_evaluations(run, "best")] == [1]


def test_one_checkpoint_under_two_names_is_evaluated_once(run, command, probes):
    edit_metrics(run, lambda rows: rows[:-1])
    make_best(run, 1)
    _, out, _ = command(f"--workdir={run}", "--attacks=fgsm", "--batch_size=7", "--examples=7")
    assert len(probes) <= 4  # clean, the check of batch norm, and two for FGSM
    assert "best and final (epoch 1)" in out
    assert "unfinished: it has reached epoch 1 of 2" in out
    assert "95% interval" in out


def test_results_are_reused_only_for_the_same_weights_and_settings(run, lines, probes):
    arguments = [f"--workdir={run}", "--checkpoint=final", "--attacks=fgsm", "--batch_size=7"]
    first = lines(*arguments)
    probes.clear()
    assert lines(*arguments, "--batch_size=3", "--examples=999") == first
    assert not probes
    for change in ("--examples=2", "--epsilon=0.2", "--seed=1", "--checkpoint=1"):
        probes.clear()
        lines(*arguments, change)
        assert probes, change
    found = evaluations.load_evaluations(run, "final")
    assert [each.result.examples for each in found] == [16, 16, 16, 2]
    edit_metrics(run, lambda rows: [row | {"weights_sha256": "anew"} for row in rows])
    assert evaluations.load_evaluations(run) == []


def test_an_evaluation_that_dies_resumes_to_the_same_result(run, tmp_path, probes, monkeypatch):
    monkeypatch.setattr(evaluations, "SAVE_SECONDS", 0.0)
    monkeypatch.setattr(evaluations, "write_atomically", lambda path, data: path.write_bytes(data))
    options = {"attacks": ["apgd_ce"], "batch_size": 7, "epsilon": 0.01}

    def die(status):
        if len(probes) >= 120:
            raise SystemExit  # which nothing catches

    with pytest.raises(SystemExit):
        evaluations.evaluate_checkpoint(Run.open(run), on_progress=die, **options)
    assert evaluations.load_evaluations(run) == []
    probes.clear()
    resumed = evaluations.evaluate_checkpoint(Run.open(run), **options)
    resumed_passes = len(probes)
    probes.clear()
    whole = evaluations.evaluate_checkpoint(Run.open(run), folder=tmp_path / "other", **options)
    assert resumed.result.to_json() == whole.result.to_json()
    assert resumed_passes <= len(probes) - 101
    left = sorted(path.suffixes for path in (run / "evaluations").iterdir())
    assert left == [[".images", ".npz"], [".json"]]


def test_auto_takes_up_a_result_in_either_precision_and_prefers_the_exact(run, lines, probes):
    arguments = [f"--workdir={run}", "--checkpoint=final", "--attacks=fgsm", "--batch_size=7"]
    for precision in ("bfloat16", "float32"):
        (asked,) = lines(*arguments, f"--search_precision={precision}")
        assert probes and asked["search_precision"] == precision
        probes.clear()
        assert lines(*arguments) == [asked] and not probes
        assert evaluations.load_evaluations(run)[0].result.search_precision == precision


def test_a_damaged_result_is_named(run, command):
    arguments = [f"--workdir={run}", "--checkpoint=final", "--attacks=fgsm", "--batch_size=7"]
    command(*arguments)
    (path,) = (run / "evaluations").glob("*.json")
    path.write_text("{")
    assert f"{path} is damaged" in command(*arguments)[2]
    path.rename(path.with_suffix(".npz"))
    assert ".npz is damaged" in command(*arguments)[2]


def test_a_long_evaluation_says_so(monkeypatch, capsys):
    clock = iter([0.0, 25.0])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.progress_bar("final") as show:
        show(progress.Status("clean", 10, lambda: 72_025))
        show(progress.Status("fgsm", 35, lambda: 72_000))
    err = capsys.readouterr().err
    assert "up to 20.0 hours" in err
    assert "fgsm, up to 20:00:00 left" in err


@pytest.fixture
def brightness_weights(tmp_path):
    """An mnist_cnn that says 1 if the mean of its input's positive part is above 1/2."""
    first, second = np.zeros((16, 1, 4, 4)), np.zeros((32, 16, 4, 4))
    first[0, 0, 1:3, 1:3] = second[0, 0, 1:3, 1:3] = 1 / 4
    hidden, last = np.zeros((100, 128)), np.zeros((2, 100))
    hidden[0, :4], last[1, 0] = 1 / 4, 1
    tensors = {}
    for name, weight in {"0": first, "2": second, "5": hidden, "7": last}.items():
        tensors |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(len(weight))}
    tensors["7.bias"][0] = 1 / 2
    path = tmp_path / "brightness.safetensors"
    safetensors.numpy.save_file({key: np.float32(value) for key, value in tensors.items()}, path)
    return [f"--weights={path}", "--model=mnist_cnn", "--attacks=fgsm", "--batch_size=7"]


def test_weights_take_the_stated_normalisation(brightness_weights, data, lines, tmp_path):
    arguments = [*brightness_weights, f"--data={data}", "--epsilon=0.2", f"--results={tmp_path}/r"]
    # Means are near 0.25 and 0.64, and the threshold is 0.5, or 0.75 once normalised.
    (raw,) = lines(*arguments)
    (normalised,) = lines(*arguments, "--mean=0.25", "--deviation=1")
    assert raw["accuracy"] == {"clean": 1, "fgsm": 0.5, "worst_case": 0.5}
    assert "raw pixels" in raw["notes"][0]
    assert normalised["accuracy"]["clean"] == 0.5
    assert "mean 0.25 and deviation 1" in normalised["notes"][0]


WEIGHTS = "--weights={weights} --model=mnist_cnn --data={data} --epsilon=0.1"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("", "one of --workdir"),
        ("--workdir={run}x", "not a run folder"),
        ("--workdir={run} --checkpoint=9", "best, final"),
        ("--workdir={run} --attacks=pgd", "pgd_K_R"),
        ("--workdir={run} --epsilon=8", "8/255"),
        ("--workdir={run} --examples=0", "--examples"),
        ("--workdir={run} --pgd_step=big", "--pgd_step"),
        ("--workdir={run} --mean=0.5", "goes with --weights"),
        ("--weights={weights}", "--model and --data and --epsilon"),
        (WEIGHTS + " --weights=missing.pt", "no such file"),
        (WEIGHTS + " --model=vgg", "preact_resnet18"),
        (WEIGHTS + " --mean=0.5", "together"),
        (WEIGHTS + " --mean=0.5,0.5 --deviation=1", "one per channel"),
        (WEIGHTS + " --mean=0.5 --deviation=0", "positive"),
        (WEIGHTS + " --mean=125 --deviation=63", "255"),
        (WEIGHTS + " --model=resnet18 --set=model.wdth=16", "model.width"),
        (WEIGHTS + " --set=model=3", "model cannot be"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(
    arguments, reason, run, data, brightness_weights, command
):
    weights = brightness_weights[0].partition("=")[2]
    filled = [each.format(run=run, data=data, weights=weights) for each in arguments.split()]
    status, out, err = command(*filled)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert reason in err
    assert not (run / "evaluations").exists()


# Images right among the first 1,000 under torchattacks 3.5.1's FGSM and PGD-50-10, and under
# pyautoattack 0.2.0's APGD-CE followed by targeted APGD.
PEERS = {0.1: (919, 913, 912), 0.2: (884, 853, 852)}


@pytest.fixture
def mnist_counts(mnist_path, mnist_weights_path, lines):
    def count(epsilon, attacks):
        (line,) = lines(
            f"--weights={mnist_weights_path}",
            "--model=mnist_cnn",
            f"--data={mnist_path}",
            f"--epsilon={epsilon}",
            "--examples=1000",
            f"--attacks={attacks}",
        )
        return {name: round(1000 * share) for name, share in line["accuracy"].items()}

    return count


@pytest.mark.parametrize("epsilon", PEERS)
def test_a_public_mnist_network_has_its_known_clean_and_fgsm_counts(epsilon, mnist_counts):
    counts = mnist_counts(epsilon, "fgsm")
    assert counts["clean"] == pytest.approx(956, abs=1)
    assert counts["fgsm"] == pytest.approx(PEERS[epsilon][0], abs=1)


@pytest.mark.long
@pytest.mark.parametrize("epsilon", PEERS)
def test_pgd_and_apgd_are_as_strong_as_their_peers_on_it(epsilon, mnist_counts):
    pgd = mnist_counts(epsilon, "pgd_50_10")["pgd_50_10"]
    apgd = mnist_counts(epsilon, "apgd_ce,apgd_t")["apgd_t"]
    assert pgd <= PEERS[epsilon][1] + 5
    assert apgd <= PEERS[epsilon][2] + 5


def test_python_takes_a_runs_path_and_finds_what_the_command_saved(run, lines, probes):
    (line,) = lines(f"--workdir={run}", "--checkpoint=best", "--attacks=fgsm", "--batch_size=7")
    probes.clear()
    result = co_jax.evaluate(run, attacks="fgsm", progress=False)
    assert not probes and result.accuracy == line["accuracy"]
    assert "best epoch on test images" in result.notes[0] and result.notes[0] in str(result)


def test_python_takes_weights_and_saves_the_images(brightness_weights, data, tmp_path, capsys):
    arrays = np.load(data)
    options = {"weights": brightness_weights[0].partition("=")[2], "model": "mnist_cnn"}
    options |= {"epsilon": 0.2, "attacks": "fgsm", "batch_size": 7, "progress": False}
    raw = co_jax.evaluate(**options, data=[*arrays.values()], save_images=tmp_path / "found.npz")
    # Only the light images, whose mean is near 0.64, can be brought across the threshold of 0.5.
    assert np.load(tmp_path / "found.npz")["indices"].tolist() == list(range(1, 16, 2))
    shifted = co_jax.evaluate(**options, data=data, mean=0.25, deviation=1, results=tmp_path / "r")
    assert (raw.accuracy["clean"], shifted.accuracy["clean"]) == (1, 0.5)
    assert len(list(tmp_path.glob("r/*.json"))) == 1 and capsys.readouterr() == ("", "")
