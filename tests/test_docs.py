"""The manual: its snippets run, its links lead somewhere, and its reference is current."""

import inspect
import json
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import co_jax
from co_jax.interop import export
from co_jax.models import PreActResNet18
from co_jax.network import Network
from tests import tiny

PAGES = [tiny.ROOT / "README.md", *sorted(tiny.ROOT.glob("docs/*.md"))]
REFERENCE = runpy.run_path(str(tiny.ROOT / "docs" / "make_reference.py"))


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def a_model_and_images():
    model, batch = tiny.Tiny(), tiny.batch(4)
    network = Network(model)
    variables = network.init(jax.random.key(0), tiny.SHAPE)
    return {
        "classifier": network.classifier(variables),
        "model": model,
        "variables": variables,
        "images": batch.images,
        "labels": batch.labels,
    }


def a_run(data):
    small = {"epochs": 2, "batch_size": 12, "measure": False, "progress": False}
    return co_jax.train("fgsm", "demo", data=data, workdir="runs/fgsm", **small)


def weight_files(torch):
    """A narrow network, exported and as a PyTorch checkpoint."""
    from safetensors.torch import load_file

    mean, deviation = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    network = Network(PreActResNet18(width=2), mean, deviation)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), (32, 32, 3)))
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.1, leaf.dtype), shapes)
    export(network, variables, (32, 32, 3), "exported")
    torch.save(load_file("exported/model.safetensors"), "checkpoint.pth")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [
        # The README trains a convolutional network, which is slow without XLA's optimiser.
        pytest.param(page, marks=[pytest.mark.optimised] * (page.stem == "README"), id=page.stem)
        for page in PAGES
        if snippets(page)
    ],
)
def test_the_snippets_run(page, tmp_path, monkeypatch, request, tiny_npz):
    """Each page's run in order. They are given only what the page's words say the reader has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "exported", raising=False)
    names = {"__name__": "__main__"}
    if page.stem in ("evaluation", "measurements"):
        names |= a_model_and_images()
    if page.stem == "collapse":
        a_run(tiny_npz)
    if page.stem == "pytorch":
        weight_files(request.getfixturevalue("torch"))
    for number, snippet in enumerate(snippets(page)):
        file = tmp_path / f"snippet{number}.py"
        file.write_text(snippet, "utf-8")
        exec(compile(snippet, file, "exec"), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_reference_is_current():
    assert Path(REFERENCE["PAGE"]).read_text("utf-8") == REFERENCE["page"](), "run make reference"


@pytest.mark.parametrize("module", REFERENCE["PUBLIC"])
def test_public_functions_document_their_arguments(module):
    for name, value in REFERENCE["entries"](module):
        text = inspect.getdoc(value)
        assert text and not text.startswith(f"{name}("), name
        for each in REFERENCE["parameters"](value) if inspect.isroutine(value) else ():
            assert re.search(rf"^ +\**{each.name}: ", text, re.MULTILINE), f"{name}: {each.name}"


@pytest.mark.parametrize("method", ["fgsm", "rs_fgsm_wo_proj"])
def test_the_figures_on_cifar_10_are_those_of_the_records(method):
    record = tiny.ROOT / "results" / "cifar10" / f"sprint_small_16_{method}" / "evaluation.jsonl"
    found = {
        line["examples"]: line["accuracy"]
        for line in map(json.loads, record.read_text().splitlines())
    }
    cells = found[10_000]["clean"], found[10_000]["fgsm"], found[1000]["pgd_50_10"]
    for page in ("README.md", "docs/results.md"):
        text = re.sub("[*%]", "", (tiny.ROOT / page).read_text("utf-8"))
        assert " | ".join(f"{100 * cell:.1f}" for cell in cells) in text, page
