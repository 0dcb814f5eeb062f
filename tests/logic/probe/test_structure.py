"""The inside of the probe keeps to docs/architecture.md."""

import ast
import graphlib
import importlib
import re
import typing

import pytest

from ..test_project import ROOT, imports
from .conftest import probe_forgotten

PROBE = ROOT / "ddpdoctor/probe"
FEATURES = ["guard", "devices", "launch", "lifecycle", "loaders", "scan", "training", "shortening"]
# Each may import itself and those before it.
ORDER = ["core", "introspect", "memory", *FEATURES, "integrations", "entry", "features", "boot"]


def name_of(path):
    return ".".join(path.relative_to(PROBE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in sorted(PROBE.rglob("*.py"))}
del MODULES["__init__"], MODULES["sitecustomize"]
# These import torch as they load. tests/processes imports each of them alone.
NEED_TORCH = [
    name
    for name, path in MODULES.items()
    if re.search(r"^import torch|^from [\w.]+operators import", path.read_text(), re.M)
]


def imported_by(name):
    """The probe's modules, wherever in the file they are imported."""
    found = set()
    for dotted in imports(MODULES[name]):
        inner = dotted.removeprefix("ddpdoctor.probe.")
        if inner != dotted:
            found.add(inner if inner in MODULES else inner.rpartition(".")[0])
    return found


def test_imports_run_one_way():
    def place(name):
        return ORDER.index(name.partition(".")[0])

    upward = [(a, b) for a in MODULES for b in imported_by(a) if place(b) > place(a)]
    assert upward == []


def test_imports_form_no_circle():
    graph = {name: imported_by(name) for name in MODULES}
    assert sum(map(len, graph.values())) > len(graph)
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def foreign_assignments(source):
    """To an attribute of anything imported from the probe, be it a module or one of its objects."""
    nodes = list(ast.walk(ast.parse(source)))
    theirs = {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("ddpdoctor"))
        for alias in node.names
    }
    targets = [
        node.value
        for node in nodes
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load)
    ]
    targets += [
        n.args[0] for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "setattr"
    ]
    return [text for text in map(ast.unparse, targets) if re.match(r"\w*", text)[0] in theirs]


@pytest.mark.parametrize(
    "statement",
    [
        "other.a = 1",
        "other.a.b += 1",
        "x, other.a = y",
        "other.a[:] = []",
        "setattr(other, 'a', 1)",
    ],
)
def test_an_assignment_to_another_module_is_noticed(statement):
    assert foreign_assignments(f"from . import other\n{statement}")
    assert not foreign_assignments(f"other = object()\n{statement}")


def test_no_module_assigns_to_another():
    found = {name: foreign_assignments(path.read_text()) for name, path in MODULES.items()}
    assert {name: targets for name, targets in found.items() if targets} == {}


def test_only_integrations_name_a_library(probe):
    libraries = {integration.library for integration in probe["integrations"].load()}
    libraries |= {name.split(".")[1] for name in MODULES if name.startswith("integrations.")}
    pattern = re.compile(rf"(?<![a-z])({'|'.join(libraries)}|huggingface)", re.I)
    found = {
        name: pattern.findall(path.read_text())
        for name, path in MODULES.items()
        if name.partition(".")[0] not in ("integrations", "entry")
    }
    assert {"torch", "paddle", "numpy", "lightning"} <= libraries
    assert {name: words for name, words in found.items() if words} == {}


def test_each_module_can_be_imported_alone(monkeypatch):
    monkeypatch.delenv("DDPDOCTOR_RUN", raising=False)
    assert all(
        re.match(r"integrations\.torch\.(stand_in|dispatch|shape_only)\.", n) for n in NEED_TORCH
    )
    for name in MODULES.keys() - set(NEED_TORCH):
        with probe_forgotten():
            importlib.import_module(f"ddpdoctor.probe.{name}")


def test_there_is_a_row_for_every_feature_that_can_be_patched_for(probe):
    rows = [row.feature for row in probe["features"].FEATURES]
    assert sorted(rows) == sorted(typing.get_args(probe["core.integration"].Feature))


def test_a_new_file_is_a_new_integration(probe, tmp_path, monkeypatch):
    (tmp_path / "newcomer.py").write_text(
        "from ..core.integration import Integration\n"
        "from ..shortening.loops import PROGRESS_BARS\n"
        "INTEGRATION = Integration('newcomer', tells={PROGRESS_BARS: ['Bar']})\n"
    )
    monkeypatch.setattr(probe["integrations"], "__path__", [str(tmp_path)])
    assert list(probe.with_integrations()["shortening.loops"].PROGRESS_BARS) == ["Bar"]
