"""The package's architecture."""

import ast
import graphlib
import pkgutil

import pytest

from tests.tiny import ROOT

# A module may import only from its own layer and those before it.
LAYERS = [
    "errors types progress",
    "ops storage norms radii settings signals terminal hardware host compilation_cache metrics",
    "collapse models traces freezing optimizers network learner costs devices",
    "attacks data methods geometry guard",
    "plots guard.chart interop diagnosis",
    "evaluation",
    "options",
    "runs",
    "plots.report training guard.audit guard.training guard.passes diagnosis.checkpoints",
    "studies",
    "api",
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("co_jax/**/*.py")
}


def statements(node):
    """Those inside functions too, but not those that only a type checker reads."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from statements(child)


def imports(module):
    for node in statements(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in named)


def layer(module):
    places = {f"co_jax.{n}.": index for index, names in enumerate(LAYERS) for n in names.split()}
    found = [name for name in places if f"{module}.".startswith(name)]
    assert found, f"Give {module} a place in LAYERS."
    return places[max(found, key=len)]


def test_imports_run_one_way_with_no_cycle():
    graph = {module: set(imports(module)) for module in FILES if module != "co_jax"}
    assert not [
        module for module in graph if any(n.startswith("experiments") for n in graph[module])
    ]
    ours = {module: names & graph.keys() for module, names in graph.items()}
    assert [(a, b) for a, names in ours.items() for b in names if layer(b) > layer(a)] == []
    graphlib.TopologicalSorter(ours).prepare()


@pytest.mark.parametrize(
    "name",
    """evaluate devices.configure collapse geometry.measure geometry.cross_section
    geometry.choose_window geometry.sample_size options.make_config training.train learner.Learner
    network.Network types.Batch types.as_pytree types.Task attacks.FGSM attacks.SignStep
    attacks.deepfool.DeepFool methods.Adversarial methods.Stateless data.load_dataset interop.export
    interop.load_weights models.MODELS models.PreActResNet18 models.layers.ReLU runs.run.Run
    runs.evaluations.evaluate_checkpoint runs.evaluations.load_evaluations
    plots.curves.accuracy_chart plots.style.paper_style plots.style.save_chart
    plots.report.write_report""".split(),  # noqa: SIM905
)
def test_what_the_first_releases_manual_showed_is_still_there(name):
    assert pkgutil.resolve_name(f"co_jax.{name}")
