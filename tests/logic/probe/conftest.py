"""A probe of its own for each test, in a run that has no runner and patches nothing."""

import contextlib
import importlib
import os
import sys

import pytest

import ddpdoctor
from ddpdoctor.protocol.log import Reader, Writer
from ddpdoctor.protocol.plan import Plan, RunFolder


def _take_out_modules():
    names = [name for name in sys.modules if f"{name}.".startswith("ddpdoctor.probe.")]
    vars(ddpdoctor).pop("probe", None)
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def probe_forgotten():
    """Inside, the probe's modules are imported afresh."""
    earlier, finders = _take_out_modules(), sys.meta_path[:]
    try:
        yield
    finally:
        _take_out_modules()
        sys.modules.update(earlier)
        sys.meta_path[:] = finders
        if earlier:
            ddpdoctor.probe = earlier["ddpdoctor.probe"]


class Probe:
    def __init__(self, folder, write):
        self.plan, self.folder = Plan("rehearse", sys.executable, free_memory=1 << 32), folder
        self.process = self["core.process"].process
        self.process.join_run(self.plan, folder, write)

    def __getitem__(self, module):
        return importlib.import_module(f"ddpdoctor.probe.{module}")

    def with_integrations(self):
        for integration in self["integrations"].load():
            integration.register()
        return self

    def records(self, kind):
        with contextlib.closing(Reader(self.folder.evidence)) as reader:
            return [record for record in reader.read_new() if isinstance(record, kind)]


@pytest.fixture
def probe(tmp_path_factory):
    folder = RunFolder(str(tmp_path_factory.mktemp("run")))
    os.mkdir(folder.notes)
    os.mkdir(folder.layer)
    with probe_forgotten(), contextlib.closing(Writer(folder.evidence)) as writer:
        yield Probe(folder, writer.write)
