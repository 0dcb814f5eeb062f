"""Run the script as the real `__main__`, and regain control when it ends.

At exit it is too late to start workers, so `atexit` will not do. CPython hands a script to
`runpy._run_module_as_main` when an import hook claims its path, which is how we get in, in every
interpreter that the job starts.
"""

from __future__ import annotations

import os
import runpy  # noqa: F401  (it must be patched before CPython calls it)
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from ...evidence.job import ScriptStarted
from ..core import events, patching, rewriting
from ..core.patching import Call, wrap
from ..core.process import process
from ..launch import launcher, lines
from . import stopping


def _is_source(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return not path.endswith(".pyc") and b"PK\x03\x04" not in file.read(256)
    except OSError:
        return False


class _MainScript:
    def __init__(self) -> None:
        # Empty under `python -m`.
        self._path = ""

    def claim(self, path: str) -> Any:
        """A hook for `sys.path_hooks`."""
        if os.path.abspath(path) != os.path.abspath(sys.argv[0]):
            raise ImportError
        sys.path_hooks.remove(self.claim)
        self._path = path
        return object()

    def run(self, real: Call, module: str, alter_argv: bool = True) -> None:
        name = os.path.basename(self._path) if self._path else module
        if self._path:
            self._restore_search_path()
        if lines.is_launcher(name, sys.argv[1:]):
            sys.exit(launcher.launch(name, sys.argv[1:]))
        process.emit(ScriptStarted(name))
        events.script_starting.emit(name, self._path)
        is_main = launcher.started_this_process() or process.claim("first-script")
        stopping.run(self._run_file if self._path else lambda: real(module, alter_argv), is_main)

    def _restore_search_path(self) -> None:
        sys.path_importer_cache.pop(self._path, None)
        sys.path.remove(self._path)
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))

    def _run_file(self) -> None:
        namespace = vars(sys.modules["__main__"])
        loader = SourceFileLoader("__main__", self._path)
        namespace.update(__file__=self._path, __cached__=None, __loader__=loader)
        with open(self._path, "rb") as file:
            code = compile(file.read(), self._path, "exec", dont_inherit=True)
        exec(rewriting.adapt(code, self._path), namespace)


def install() -> None:
    script = _MainScript()
    if sys.argv[0] not in ("", "-", "-c", "-m") and _is_source(sys.argv[0]):
        sys.path_hooks.insert(0, script.claim)
    patching.install(wrap("runpy", "_run_module_as_main", script.run, "the script"))
