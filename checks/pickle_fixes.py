"""How to repair each kind of object that cannot be pickled, in the user's own names."""

from __future__ import annotations

import textwrap

from ddpdoctor.evidence.job import Culprit
from ddpdoctor.finding import Fix

_HANDLES = {
    "ctypes-library": "A loaded library belongs to one process. Load it in each, on first use.",
    "ctypes-pointer": "A C pointer means nothing in another process. Get it in each, on first use.",
    "hdf5": "An HDF5 handle belongs to one process. Keep the path, and open the file on first use.",
    "lmdb": "An LMDB environment belongs to one process. Keep the path, and open it on first use, "
    "with readonly=True and lock=False.",
    "database": "A connection belongs to one process. Connect in each, on first use.",
    "file": "An open file belongs to one process. Keep the path, and open it on first use.",
    "socket": "A socket belongs to one process. Connect in each, on first use.",
    "lock": "A thread's lock or queue does not reach across processes. Make one in each process; "
    "if workers must exclude each other, use a lock from multiprocessing.get_context('spawn').",
    "pool": "Threads and pools stay with the process that made them. Make it on first use.",
    "other": "Leave it out of the pickle, and build it in each process on first use.",
}


def fix_for(culprit: Culprit) -> Fix:
    target = f"self.{culprit.attribute}" if culprit.attribute else culprit.path
    name = culprit.type.rpartition(" ")[2]
    match culprit.kind:
        case "lambda" | "local-function":
            return _lift_function(culprit, name)
        case "local-class" | "under-guard":
            where = "a function" if culprit.kind == "local-class" else "the __main__ block"
            return Fix(
                f"Pickle sends a class or function by name, and a worker cannot find one that is "
                f"defined inside {where}. Move {name} to the top level of the module."
            )
        case "dict-view" | "generator":
            made = (
                culprit.expression
                if culprit.expression.startswith("(")
                else f"({culprit.expression})"
            )
            what = "view of a dict" if culprit.kind == "dict-view" else "generator"
            code = f"{target} = list{made}" if culprit.expression else ""
            return Fix(f"A {what} cannot be pickled. Store list(...) of it instead.", code)
        case "module":
            return Fix("Do not store the module. Import it in the method that uses it.")
        case "graph-tensor":
            code = f"{target} = ({culprit.expression}).detach()" if culprit.expression else ""
            return Fix(
                "It is part of an autograd graph. Detach it, or compute it under no_grad.", code
            )
        case "torch-generator":
            return Fix(
                "Store a seed instead of the generator, or draw from torch's global generator, "
                "which the DataLoader seeds differently in each worker."
            )
        case "process-lock":
            return Fix(
                "Make it from the context that starts the workers.",
                f"{target} = multiprocessing.get_context('spawn').{name.rpartition('.')[2]}()",
            )
    if culprit.expression in ("sys.stdout", "sys.stderr"):
        return Fix(f"Do not store the stream. Write {culprit.expression} where it is used.")
    return Fix(
        _HANDLES[culprit.kind],
        lazy_property(culprit.owner, culprit.attribute, culprit.expression, culprit.setup),
    )


def lazy_property(owner: str, attribute: str, expression: str, setup: list[str]) -> str:
    """Opens a handle in each process that uses it, and keeps it out of pickles."""
    if not expression or expression.isidentifier():
        return ""
    lines = [f"self.{attribute} = {expression}", *setup]
    opening = "\n".join(line.replace(f"self.{attribute}", "handle", 1) for line in lines)
    hidden = f"_{attribute}_open"
    return (
        f"# In {owner}, in place of that assignment. Keep its arguments on self.\n"
        f"{hidden} = (None, None)\n\n"
        f"@property\n"
        f"def {attribute}(self):\n"
        f"    if self.{hidden}[0] != os.getpid():\n"
        f"{textwrap.indent(opening, ' ' * 8)}\n"
        f"        self.{hidden} = (os.getpid(), handle)\n"
        f"    return self.{hidden}[1]\n\n"
        f"def __getstate__(self):\n"
        f'    return {{**self.__dict__, "{hidden}": (None, None)}}'
    )


def _lift_function(culprit: Culprit, name: str) -> Fix:
    captured = culprit.setup
    summary = "Pickle sends a function by name. Define it at the top level of the module"
    summary += f", and bind {', '.join(captured)} with functools.partial." if captured else "."
    parameters, separator, body = culprit.expression.removeprefix("lambda").partition(": ")
    if culprit.kind != "lambda" or not separator:
        return Fix(summary, f"functools.partial({name}, {', '.join(captured)})" if captured else "")
    root = culprit.path.partition(".")[0].removesuffix("_fn")
    name = {"collate": "collate", "worker_init": "init_worker"}.get(root, "transform")
    signature = ", ".join(filter(None, [*captured, parameters.strip()]))
    use = f"functools.partial({name}, {', '.join(captured)})" if captured else name
    return Fix(summary, f"def {name}({signature}):\n    return {body}\n\n# then pass {use}")
