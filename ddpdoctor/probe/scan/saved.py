"""Save a scan's progress, and take it up again if the dataset is still the same."""

from __future__ import annotations

import contextlib
import json
import os
import posix
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from ...evidence.base import Failure
from ...evidence.job import Crash, NotExamined
from ...evidence.scan import ScanSnapshot
from ..core.process import process
from ..guard import files
from ..introspect import object_graph, source, values
from ..introspect.values import length_of
from ..loaders.datasets import leaf_datasets
from .assignment import Assignment

_SECONDS = 2.0
_WHOLE_LISTS_UP_TO = 2_000_000
_MAX_FOLDERS = 20_000
_CHECKING_SECONDS = 60.0


def fingerprint(dataset: Any, keys: Sequence[Any]) -> dict[str, int]:
    """Digests of a dataset's parts, under the names by which an error message calls them."""
    some_keys = [keys[n] for n in range(0, len(keys), len(keys) // 1000 + 1)]
    found = {
        "its length": length_of(dataset) or 0,
        "its keys": values.digest([len(keys), some_keys]),
    }
    for leaf in leaf_datasets(dataset)[:100]:
        found[f"the code of {type(leaf).__name__}"] = source.class_digest(type(leaf))
    for held in object_graph.walk({"dataset": dataset}):
        if held.parent is None or (held.attribute and held.path.count(".") <= 2):
            named = {f"{held.path}.{n}": v for n, v in values.attributes(held.value).items()}
            found.update(
                {path: _digest(value) for path, value in (named or {held.path: held.value}).items()}
            )
    return found


def _digest(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        step = len(value) // _WHOLE_LISTS_UP_TO + 1
        return hash(tuple(map(values.quick_digest, value[::step])))
    if isinstance(value, (str, os.PathLike)):
        with contextlib.suppress(OSError, ValueError):
            # A file that the job has just written is new in every run.
            if os.path.isfile(value) and files.is_unchanged(value):
                status = os.stat(value)
                return values.digest([value, status.st_size, status.st_mtime_ns])
    return values.digest(value) if not values.attributes(value) else 0


class Saver:
    def __init__(self, name: str, job: Assignment, progress: Callable[[], dict[str, Any]]) -> None:
        """With no name, nothing is saved or resumed."""
        self._name, self._job, self._progress = name, job, progress
        self.identity = fingerprint(job.loader.dataset, job.keys) if name else {}
        self._limits = sorted(limit.identity for limit in job.limits)
        self._began = time.time()
        self._folders: dict[str, set[str]] = {}
        self._due = time.monotonic() + _SECONDS

    def note_folders(self, places: set[tuple[str, str]]) -> None:
        """Where samples were read from, and the extensions of those files."""
        for folder, extension in places:
            if len(self._folders) < _MAX_FOLDERS:
                self._folders.setdefault(os.path.abspath(folder), set()).add(extension)

    def save(self, now: bool = False) -> None:
        started = time.monotonic()
        if not (self._name and process.plan.state_path) or not (now or started > self._due):
            return
        scan = {
            "dataset": self.identity,
            "limits": self._limits,
            "began": self._began,
            "folders": {folder: sorted(found) for folder, found in self._folders.items()},
            **self._progress(),
        }
        path = process.folder.note(f"snapshot-{zlib.crc32(ascii(self._name).encode())}")
        with open(f"{path}.draft", "w") as draft:
            draft.write(json.dumps(scan))
        os.replace(draft.name, path)
        process.emit(ScanSnapshot(self._name, path))
        self._due = time.monotonic() + max(_SECONDS, 10 * (time.monotonic() - started))

    def stored(self) -> dict[str, Any] | None:
        """The progress to resume from. Ends the job if that is of another dataset."""
        if not (self._name and process.plan.resume) or not os.path.exists(process.plan.state_path):
            return None
        with open(process.plan.state_path, "rb") as file:
            scan: dict[str, Any] | None = json.load(file)["scans"].get(self._name)
        if scan is None:
            return None
        changed = self._difference(scan["dataset"]) or _changed_file(scan["folders"], scan["began"])
        if changed and self._job.facts.stream:
            return None  # many a stream holds a seed or a time that is new in every run
        if changed:
            message = (
                f"the dataset of {self._name} has changed since its scan was saved ({changed} "
                "differs), so it cannot be resumed. Scan it again without --resume"
            )
            process.emit(Crash("target", Failure("", message)))
            os._exit(2)
        self._began = scan["began"]
        self._folders = {folder: set(found) for folder, found in scan["folders"].items()}
        self._compare_limits(scan.get("limits", []))
        return scan

    def _difference(self, then: dict[str, int]) -> str:
        """A folder is the same if its lists of files are. A state may have only the first."""
        parts = list({**then, **self.identity})
        if not self._job.facts.framework:
            parts = [part for part in then if part.endswith("paths")]
        return next((part for part in parts if then.get(part) != self.identity.get(part)), "")

    def _compare_limits(self, then: list[str]) -> None:
        if not set(self._limits) <= set(then):
            what = f"whether the samples of {self._name} from before the resume keep to the limits"
            why = "they were held to " + ("other limits" if then else "none")
            process.emit(NotExamined(what, f"{why}; scan without --resume", blocking=bool(then)))
            self._limits = then


def _changed_file(folders: dict[str, list[str]], since: float) -> str:
    deadline = time.monotonic() + _CHECKING_SECONDS
    for folder, extensions in folders.items():
        with contextlib.suppress(OSError), posix.scandir(folder) as entries:
            for entry in entries:
                is_ours = entry.path in (process.plan.state_path, *process.plan.outputs)
                if os.path.splitext(entry.name)[1] in extensions and not is_ours:
                    with contextlib.suppress(OSError):
                        is_new = entry.is_file() and os.stat(entry.path).st_ctime > since
                        if is_new and files.is_unchanged(entry.path):
                            return os.path.relpath(entry.path)
                if time.monotonic() > deadline:
                    return ""
    return ""
