"""Change the syntax tree of the user's modules as they are loaded.

Only the code in memory changes: no bytecode is cached, and every line keeps its number.
"""

from __future__ import annotations

import ast
import re
import runpy
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from . import frames, mainrun, state
from .hooks import wrap

_COMPILERS = re.compile(r"jit|vectorize|stencil|numba|compile")
rewritten: set[str] = set()


def is_interpreted(function: ast.FunctionDef) -> bool:
    """A compiler reads the function's bytecode, and would trip over our calls."""
    return not any(_COMPILERS.search(ast.unparse(d)) for d in function.decorator_list)


def install(
    rewrite: Callable[[ast.Module, str], ast.Module],
    is_wanted: Callable[[str], bool] = frames.is_user_file,
) -> None:
    def adapt(code: Any, path: Any) -> Any:
        if state.trial is not None or not (str(path).endswith(".py") and is_wanted(str(path))):
            return code
        rewritten.add(code.co_filename)
        try:
            with open(path, "rb") as file:
                tree = rewrite(ast.parse(file.read()), code.co_filename)
            ast.fix_missing_locations(tree)
            return compile(tree, code.co_filename, "exec", dont_inherit=True)
        except (OSError, SyntaxError, RecursionError):
            return code

    def get_main_code(real: Callable[..., Any], *args: Any) -> Any:
        """How a spawned process gets its main module. Older Pythons return the name as well."""
        found = real(*args)
        is_pair = isinstance(found, tuple)
        return (adapt(found[0], args[-1]), found[1]) if is_pair else adapt(found, args[-1])

    mainrun.adapt_code = adapt
    wrap(SourceFileLoader, "get_code", lambda real, self, name: adapt(real(self, name), self.path))
    wrap(runpy, "_get_code_from_file", get_main_code)
