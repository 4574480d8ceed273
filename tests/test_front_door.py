"""`co_jax.train`, `evaluate` and `sweep`, given the user's own objects."""

import json
import shutil
import signal
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import co_jax
from co_jax.attacks import RS_FGSM, UNIFORM, SignStep
from co_jax.errors import UserError
from co_jax.methods import Adversarial
from co_jax.network import Network
from co_jax.options.fingerprints import fingerprint
from co_jax.options.user_code import find_model, find_optimizer
from co_jax.runs.checkpoints import digest
from tests import tiny
from tests.runs import contents, results

ARRAYS = tuple(tiny.arrays().values())
SMALL = {"epochs": 2, "batch_size": 12, "epsilon": 0.05, "measure": False, "progress": False}


class Plain(nn.Module):
    """It has no `train` argument."""

    @nn.compact
    def __call__(self, images):
        return nn.Dense(3)(images.reshape(len(images), -1))


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, images, deterministic):
        noise = nn.Dropout(0.2, deterministic=deterministic, rng_collection="its own")
        return Plain()(noise(images))


class AlwaysNoisy(nn.Module):
    @nn.compact
    def __call__(self, images):
        return Noisy()(images, False)


def flat(images):
    return images.reshape(len(images), -1)


def train(method="rs_fgsm", **changes):
    return co_jax.train(method, **SMALL | {"model": Plain(), "data": ARRAYS} | changes)


@pytest.mark.parametrize("model", [Plain(), Noisy(), nn.Sequential([flat, nn.Dense(3)])])
def test_linen_modules_train_with_no_folder_and_are_evaluated(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(model=model, optimizer=optax.adamw(0.05), epochs=5)
    result = co_jax.evaluate(run, attacks=["fgsm"], progress=False)
    logits = run.classifier("best")(ARRAYS[2] / np.float32(255))
    assert result.accuracy["clean"] == np.mean(logits.argmax(1) == ARRAYS[3]) > 0.8
    assert not list(tmp_path.iterdir()) and not run.settings["augmentation"]["flip"]


def test_optax_sgd_is_the_recipes_own_sgd():
    constant = ["optimizer.schedule.at=0", "optimizer.schedule.factors=1"]
    ours = train(overrides=[*constant, "optimizer.weight_decay=0"])
    theirs = train(optimizer=optax.sgd(0.1, 0.9))
    leaves = (jax.tree.leaves(run.classifier("final").variables) for run in (ours, theirs))
    for first, second in zip(*leaves, strict=True):
        np.testing.assert_allclose(first, second, atol=1e-6)
    assert theirs.metrics()[0]["learning_rate"] is None


def test_a_folder_knows_the_optimiser_and_the_arrays(tmp_path):
    run = train(optimizer=optax.adamw(0.01), workdir=tmp_path)
    before = contents(tmp_path)
    assert train(optimizer=optax.adamw(0.01), workdir=tmp_path).metrics() == run.metrics()
    for other in (optax.adamw(0.02), optax.adamw(0.01, b1=0.8), optax.lamb(0.01)):
        with pytest.raises(UserError, match="optimizer's code or settings"):
            train(optimizer=other, workdir=tmp_path)
    with pytest.raises(UserError, match="is not what"):
        train(optimizer=optax.adamw(0.01), workdir=tmp_path, data=(255 - ARRAYS[0], *ARRAYS[1:]))
    assert contents(tmp_path) == before
    with pytest.raises(UserError, match="trained on arrays"):
        co_jax.Run.open(tmp_path).dataset()
    reopened = co_jax.Run.open(tmp_path, model=Plain(), data=ARRAYS)
    assert reopened.dataset().digest == run.data.digest
    with pytest.raises(UserError, match="trained on arrays"):
        train(None, optimizer=optax.adamw(0.01), fork=f"{tmp_path}:1", data=None)
    fork = train(None, optimizer=optax.adamw(0.01), fork=f"{tmp_path}:1")
    assert fork.summary()["weights_sha256"] == run.summary()["weights_sha256"]


OPTIMISERS = [
    lambda x: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(x)),
    lambda x: optax.adamw(optax.cosine_decay_schedule(x, 100)),
    lambda x: optax.sgd(optax.warmup_cosine_decay_schedule(0, x, 10, 100), 0.9),
    lambda x: optax.adamw(np.float32(x)),
    lambda x: optax.adamw(jax.numpy.array(x)),
    lambda x: optax.adam(lambda step: x / (1 + step)),
    lambda x: optax.apply_if_finite(optax.adamw(x), 3),
    lambda x: optax.multi_transform({"a": optax.adam(x)}, lambda params: "a"),
    lambda x: optax.MultiSteps(optax.adam(x), 2),
    lambda x: optax.MultiSteps(optax.adam(x), 2).gradient_transformation(),
    lambda x: optax.inject_hyperparams(optax.adam)(x),
    lambda x: optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(factor=x)),
]


@pytest.mark.parametrize("make", OPTIMISERS)
def test_an_optimiser_is_known_by_every_number_in_it(make):
    first, again, other = (find_optimizer(make(x)).digest for x in (0.1, 0.1, 0.2))
    assert first == again != other


def test_a_measurement_and_a_file_are_read_anew_for_each_run(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    level = {}

    def inline(key, classifier, batch, epsilon):
        return {"inline": level["now"]}

    for level["now"] in (1.0, 5.0):
        (tmp_path / "m.py").write_text(f"def m(k, c, b, e): return {{'filed': {level['now']}}}")
        assert train(measurements=inline).metrics()[0]["inline"] == level["now"]
        assert train(measurements=f"{tmp_path}/m.py:m").metrics()[0]["filed"] == level["now"]


def test_an_nnx_modules_plain_arrays_and_listed_functions_count():
    class Scaled(nnx.Module):
        def __init__(self, activation):
            self.mean, self.std = jax.numpy.array(0.25), jax.numpy.array(4.0)
            self.net = nnx.Sequential(nnx.Linear(32, 3, rngs=nnx.Rngs(0)), activation)

        def __call__(self, images):
            return self.net((flat(images) - self.mean) / self.std)

    model, images = Scaled(nnx.relu), tiny.batch().images
    network = Network(find_model(model))
    classifier = network.classifier(network.init(jax.random.key(0), tiny.SHAPE))
    np.testing.assert_allclose(classifier(images), model(images), atol=1e-6)
    first, again, other = (
        fingerprint(find_model(Scaled(f))) for f in (nnx.relu, nnx.relu, nnx.tanh)
    )
    assert first == again != other


def nnx_net(seed=0, activation=jax.nn.relu, rate=0.0):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.hidden, self.head = nnx.Linear(32, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
            self.activation = activation

        def __call__(self, images):
            return self.head(self.drop(self.activation(self.norm(self.hidden(flat(images))))))

    return Net(nnx.Rngs(seed))


def test_an_nnx_module_trains_as_it_does_under_nnx_itself():
    """Two steps on the whole training set, which shuffling does not change."""
    model, settings = nnx_net(), {"batch_size": 50, "validation": 0, "standardize": False}
    run = train("standard", model=model, optimizer=optax.sgd(0.5), **settings)
    images, labels = ARRAYS[0] / np.float32(255), ARRAYS[1]
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)

    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    for _ in range(2):
        optimizer.update(model, nnx.grad(loss)(model))
    model.eval()
    classifier = run.classifier("final")
    for logits in (classifier(images), classifier.as_nnx()(images)):
        np.testing.assert_allclose(logits, model(images), atol=1e-4)
    seen = classifier.intermediates(images)
    np.testing.assert_allclose(seen["hidden"], model.hidden(flat(images)), atol=1e-4)
    both = (co_jax.evaluate(m, images, labels, 0.05, attacks=["fgsm"]) for m in (model, classifier))
    assert next(both).counts == next(both).counts


def test_an_nnx_run_knows_its_start_and_its_structure(tmp_path):
    run = train(model=nnx_net(rate=0.5), workdir=tmp_path)
    assert results(run) != results(train(model=nnx_net()))  # so dropout is on
    with pytest.raises(UserError, match=r"model\.start"):
        train(model=nnx_net(seed=1, rate=0.5), workdir=tmp_path)
    reopened = co_jax.Run.open(tmp_path, model=nnx_net(seed=1, rate=0.5)).classifier("final")
    images = tiny.batch().images
    np.testing.assert_allclose(reopened.as_nnx()(images), reopened(images), atol=1e-5)
    assert digest(reopened.variables) == run.summary()["weights_sha256"]
    for other in (nnx_net(activation=jax.nn.gelu, rate=0.5), nnx_net(rate=0.25)):
        with pytest.raises(UserError, match="model's code is not"):
            co_jax.Run.open(tmp_path, model=other).classifier()


SCRIPT = """
import json, sys
import numpy as np, optax, co_jax

if sys.argv[1] == "nnx":
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.hidden, self.head = nnx.Linear(32, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            return self.head(self.drop(nnx.relu(self.norm(self.hidden(x.reshape(len(x), -1))))))

    model = Net(nnx.Rngs(0))
else:
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(not train)(nn.Dense(8)(x.reshape(len(x), -1)))
            return nn.Dense(3)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))

    model = Net()
run = co_jax.train(
    "rs_fgsm", model=model, data=tuple(np.load(sys.argv[2]).values()), epsilon=0.05, epochs=400,
    optimizer=optax.adamw(optax.cosine_decay_schedule(0.01, 1600)), batch_size=12, measure=False,
    workdir=sys.argv[3],
)
result = co_jax.evaluate(run, attacks=["fgsm"])
print(json.dumps([run.summary()["weights_sha256"], result.accuracy["clean"]]))
"""


@pytest.mark.long
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_script_that_is_killed_resumes_to_the_same_weights(kind, tmp_path, tiny_npz):
    (tmp_path / "script.py").write_text(SCRIPT)

    def start(folder):
        return tiny.start("script.py", kind, tiny_npz, folder, cwd=tmp_path)

    process, metrics = start("killed"), tmp_path / "killed" / "metrics.jsonl"
    while process.poll() is None and not (metrics.exists() and metrics.read_text()):
        time.sleep(0.005)
    process.kill()
    tiny.finish(process, -signal.SIGKILL)
    (resumed, said), (unbroken, _) = (tiny.finish(start(name)) for name in ("killed", "unbroken"))
    assert "Resuming after" in said
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert json.loads(unbroken.splitlines()[-1])[1] > 0.8


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"method": RS_FGSM}, "wrap it in co_jax.methods.Adversarial"),
        ({"method": None}, "Give a `method`"),
        ({"model": flat}, "flax.linen.Module or a flax.nnx.Module"),
        ({"model": nn.Dense}, "Pass an instance"),
        ({"model": AlwaysNoisy()}, "a `train` argument"),
        ({"optimizer": optax.adam}, r"such as optax\.adamw\(1e-3\)"),
        ({"optimizer": "adam"}, r"such as optax\.adamw\(1e-3\)"),
        ({"data": ARRAYS[:2]}, "train_images, train_labels, test_images"),
        ({"data": (ARRAYS[0] - 0.5, *ARRAYS[1:])}, "Cannot use the data"),
        ({"epsilon": 8}, "epsilon=8/255"),
        ({"epochs": 2.5}, "whole number"),
        ({"learning_rate": 0.1}, "Unknown setting 'learning_rate'"),
        ({"measurements": [flat]}, "key, classifier, batch, epsilon"),
        ({"edited_code": "yes"}, "accept"),
    ],
)
def test_a_wrong_object_is_told_what_is_wanted(changes, wanted, tmp_path):
    with pytest.raises(UserError, match=wanted) as caught:
        train(workdir=tmp_path / "run", **changes)
    assert "--" not in str(caught.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("given", "wanted"), [(Plain(), "model.apply"), (3, "not a classifier")])
def test_so_is_a_wrong_classifier(given, wanted):
    with pytest.raises(UserError, match=wanted):
        co_jax.evaluate(given, ARRAYS[2] / 255, ARRAYS[3], 0.1)


def test_results_show_progress_and_display_in_a_notebook(capsys):
    run = train(progress=True)
    assert capsys.readouterr().out.count("PGD-10") == 2
    result = co_jax.evaluate(run, attacks=["fgsm"])
    assert f"{result.worst_case:.2%}" in result._repr_html_()
    assert run.summary()["verdict"] in run._repr_html_() and len(repr(run)) < 300
    for html in (run._repr_html_(), result._repr_html_()):
        assert "<table>" in html and "data:image/png" in html


def test_a_sweep_takes_objects_and_goes_on(tmp_path, capsys):
    idea = Adversarial(SignStep(UNIFORM, step=0.5))

    def sweep():
        return co_jax.sweep(
            methods={"<Ours>": idea, "Theirs": "fgsm"},
            model=Plain(),
            data=ARRAYS,
            optimizer=optax.adamw(0.05),
            epsilons=np.array([0.05]),
            epochs=2,
            examples=3,
            attacks=["pgd_50_10"],
            overrides=["batch_size=12", "measure=false"],
            workdir=tmp_path,
        )

    table = sweep()
    rows = table.rows()
    assert [row["method"] for row in rows] == ["<Ours>"] * 2 + ["Theirs"] * 2 and not table.failures
    assert co_jax.Run.open(tmp_path / rows[2]["run"]).settings["method_name"] == "fgsm"
    alone = train(idea, optimizer=optax.adamw(0.05)).summary()["weights_sha256"]
    assert co_jax.Run.open(tmp_path / rows[0]["run"]).summary()["weights_sha256"] == alone
    assert "<Ours>" in str(table) and "&lt;Ours&gt;" in table._repr_html_()
    capsys.readouterr()
    assert sweep().rows() == rows and "0 to do" in capsys.readouterr().err


def test_zoom_report_and_export_take_a_run_or_its_folder(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.path, tmp_path / "run")
    own = {"model": tiny.Tiny(), "progress": False}
    replay = co_jax.zoom(folder, 1, 2, every=2, examples=8, frames=2, data=tiny.dataset(), **own)
    assert replay.exact and [row["step"] for row in replay.rows] == [4, 6, 8]
    assert (replay.folder / "replay.json").exists()
    run = co_jax.Run.open(folder, model=tiny.Tiny(), data=tiny.dataset())
    page = co_jax.report(run, tmp_path / "page", resolution=4, progress=False)
    assert page.text == run.summary()["verdict"] and "replay" in Path(page).read_text()
    files = co_jax.export(folder, tmp_path / "out", "final", **own)
    assert {"model.py", "model.safetensors"} <= {file.name for file in files if file.exists()}
    for call, cause in [
        (lambda: co_jax.zoom(run, every=0), "`every` cannot be 0"),
        (lambda: co_jax.report(run, resolution=10**6), "from 2 to 1,024"),
        (lambda: co_jax.export(run, tmp_path, model=Plain()), "Pass that to Run.open"),
        (lambda: co_jax.zoom(folder, modle=1), "Unknown argument 'modle'"),
    ]:
        with pytest.raises(UserError, match=cause):
            call()


IN_A_NOTEBOOK = """
import os, signal, sys, warnings
import jax, co_jax
from co_jax.models import cpu
from tests import tiny
co_jax.train, co_jax.evaluate
def process():
    handlers = [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))]
    flags = os.environ.get("XLA_FLAGS"), dict(jax.config.values)
    return flags, warnings.showwarning, [*warnings.filters], handlers
if sys.argv[1] == "configured":
    co_jax.devices.configure()
before, cpu.ctypes = process(), None  # so malloc cannot be tuned
run = co_jax.train("fgsm", "demo", epochs=1, measure=False, audit=False, progress=False)
co_jax.evaluate(run, examples=2, attacks=["fgsm"], progress=False)
assert process() == before
cached = os.listdir(os.environ["XDG_CACHE_HOME"] + "/co_jax/compiled")
print(run.summary()["weights_sha256"], len(cached))
"""


def test_a_call_leaves_its_process_alone_and_computes_as_a_command_does(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    environment = {"XLA_FLAGS": "", "XDG_CACHE_HOME": str(tmp_path)}
    plain, configured = (
        tiny.finish(tiny.start("-c", IN_A_NOTEBOOK, mode, env=environment))[0].split()
        for mode in ("plain", "configured")
    )
    assert plain[0] == configured[0] and int(plain[1]) > 0
