"""No check goes without a faulty and a healthy example."""

import importlib
import pkgutil

import pytest

from .building import installed_checks
from .expecting import CheckExamples

NAMES = [check.name for check in installed_checks()]


@pytest.fixture(scope="module")
def examples():
    for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        importlib.import_module(f"{__package__}.{module.name}")
    return CheckExamples.__subclasses__()


@pytest.mark.parametrize("prefix", ["test_finds_", "test_passes_"])
def test_every_check_has_an_example(examples, prefix):
    covered = {kind.check for kind in examples if any(n.startswith(prefix) for n in vars(kind))}
    missing = [name for name in NAMES if name not in covered]
    assert not missing, f"{missing} need a subclass of CheckExamples with a {prefix}... method"


def test_all_examples_are_of_installed_checks_and_are_collected(examples):
    assert [kind for kind in examples if kind.check not in NAMES] == []
    assert [kind for kind in examples if not kind.__name__.startswith("Test")] == []
