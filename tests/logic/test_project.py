"""The tree keeps to docs/architecture.md, and the generated docs are current."""

import ast
import sys
from pathlib import Path

import pytest

from ddpdoctor import evidence
from ddpdoctor.diagnosis import load_checks
from ddpdoctor.explain import pages
from ddpdoctor.toml import tomllib

ROOT = Path(__file__).parents[2]
_SHARED = {"evidence", "errors", "paths", "writing", "finding"}
MAY_IMPORT = {
    "ddpdoctor/evidence": {"evidence"},
    "ddpdoctor/protocol": {"protocol", "evidence"},
    "ddpdoctor/probe": {"probe", "protocol", "evidence"},
    "ddpdoctor/runner": {"runner", "protocol", *_SHARED} - {"finding"},
    "ddpdoctor/report": {"report", "__version__", "verdict", *_SHARED},
    "ddpdoctor/explain": {"explain", "protocol", "decoding", "knowledge", "verdict", *_SHARED},
    "ddpdoctor/summary": {"summary", *_SHARED},
    "ddpdoctor/repair": {"repair", *_SHARED},
    "checks": {"summary", "report", "toml", "knowledge", *_SHARED},
}
FRAMEWORKS = {"torch", "paddle", "numpy"}


def imports(path):
    """As absolute, dotted names."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join([*base, *filter(None, [node.module]), a.name]) for a in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_layers_import_only_what_they_may(folder):
    names = {name for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    ours = {name.split(".")[1] for name in names if name.startswith("ddpdoctor.")}
    assert ours <= MAY_IMPORT[folder]
    others = {name.split(".")[0] for name in names} - {
        "ddpdoctor",
        "checks",
        *sys.stdlib_module_names,
    }
    if folder in ("ddpdoctor/evidence", "ddpdoctor/protocol", "ddpdoctor/probe"):
        assert others <= (FRAMEWORKS if "probe" in folder else set())
    else:
        assert not others & FRAMEWORKS


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    there = {
        ".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("ddpdoctor/**/__init__.py")
    }
    assert set(listed) == {*there, "ddpdoctor_checks"}


def test_the_manual_lists_the_records_that_plug_ins_may_use():
    manual = (ROOT / "docs/plug-ins.md").read_text()
    assert [name for name in evidence.__all__ if f"`{name}`" not in manual] == []


def test_the_page_of_checks_is_current():
    assert (ROOT / "docs/checks.md").read_text() == pages.manual(load_checks()), "run scripts/docs"
