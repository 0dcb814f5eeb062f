"""Run the script as the real `__main__`, and regain control when it ends.

At exit it is too late to start workers, so `atexit` will not do. CPython hands a script to
`runpy._run_module_as_main` when an import hook claims its path, which is how we get in, in every
interpreter that the job starts.
"""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from ..evidence.job import ScriptStarted
from . import ending, launch_lines, launcher, state
from .guard import commands
from .hooks import wrap

_script = ""
# Set where the script is to be rewritten.
adapt_code: Callable[[Any, str], Any] = lambda code, path: code  # noqa: E731


def install() -> None:
    if sys.argv[0] not in ("", "-", "-c", "-m") and _is_source(sys.argv[0]):
        sys.path_hooks.insert(0, _claim_script)
    wrap(runpy, "_run_module_as_main", _run_main)


def _is_source(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return not path.endswith(".pyc") and b"PK\x03\x04" not in file.read(256)
    except OSError:
        return False


def _claim_script(path: str) -> Any:
    global _script
    if os.path.abspath(path) != os.path.abspath(sys.argv[0]):
        raise ImportError
    sys.path_hooks.remove(_claim_script)
    _script = path
    return object()


def _run_main(real: Callable[..., Any], module: str, alter_argv: bool = True) -> None:
    name = os.path.basename(_script) if _script else module
    if _script:
        _restore_search_path()
    if launch_lines.is_launcher(name, sys.argv[1:]):
        sys.exit(launcher.launch(name, sys.argv[1:]))
    if not name.endswith(".py") and commands.refuse(name, sys.argv[1:]):
        return
    state.emit(ScriptStarted(name))
    is_main = launcher.started_this_process() or state.claim("first-script")
    ending.run(_run_script if _script else lambda: real(module, alter_argv), is_main)


def _restore_search_path() -> None:
    sys.path_importer_cache.pop(_script, None)
    sys.path.remove(_script)
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.path.dirname(os.path.realpath(_script)))


def _run_script() -> None:
    namespace = vars(sys.modules["__main__"])
    loader = SourceFileLoader("__main__", _script)
    namespace.update(__file__=_script, __cached__=None, __loader__=loader)
    with open(_script, "rb") as file:
        code = compile(file.read(), _script, "exec", dont_inherit=True)
    exec(adapt_code(code, _script), namespace)
