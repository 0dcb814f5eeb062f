"""The file in which a scan's progress is kept. docs/scanning.md has its format."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from ..errors import WrongUse
from ..evidence.scan import ScanSnapshot
from ..protocol.plan import Plan
from ..writing import write_atomically
from .target import Target

FORMAT = 1
_KIND = "ddpdoctor scan state"
_KEPT_SECONDS = 30 * 24 * 3600
_PARTS = {"dataset", "began", "folders", "done", "unlisted", "forms", "faults"}


def prepare(given: str | None, target: Target, plan: Plan) -> str:
    """The path of a state that this scan can add to; empty if there is nowhere to keep one."""
    options = {
        "shard": plan.shard,
        "sample": plan.sample,
        "num_classes": plan.num_classes,
        "ignore_labels": plan.ignore_labels,
    }
    path = Path(given).absolute() if given is not None else _in_cache(target, options)
    stored = None
    if os.path.exists(path) and (given is not None or plan.resume):
        stored = _read(path)
    if plan.resume and stored is not None:
        if stored["options"] != options:
            raise WrongUse(
                f"{path} was saved with other options, and cannot be resumed with these",
                f"It had: {json.dumps(stored['options'])}",
            )
        return str(path)
    try:
        if given is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        fresh = {"kind": _KIND, "format": FORMAT, "options": options, "scans": {}}
        write_atomically(path, json.dumps(fresh).encode())
    except OSError as error:
        if given is not None:
            raise WrongUse(f"--state {given} cannot be written: {error.strerror}") from error
        return ""  # a read-only home is no reason not to scan
    return str(path)


def _in_cache(target: Target, options: dict[str, Any]) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "ddpdoctor", "scans").absolute()
    for old in glob.glob(f"{glob.escape(str(folder))}/*.json"):
        with contextlib.suppress(OSError):
            if time.time() - os.stat(old).st_mtime > _KEPT_SECONDS:
                os.unlink(old)
    identity = ascii([os.getcwd(), target.arguments, options])
    return folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:20]}.json"


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise WrongUse(f"{path} cannot be read: {error.strerror}") from error
    except ValueError:
        stored = None
    hint = "It was left as it is. Name another file with --state"
    if not isinstance(stored, dict) or stored.get("kind") != _KIND:
        raise WrongUse(f"{path} is not the state of a scan, or is damaged", hint)
    if stored.get("format") != FORMAT:
        raise WrongUse(f"{path} has format {stored.get('format')}, from a later ddpdoctor", hint)
    scans = stored.get("scans")
    if (
        not isinstance(scans, dict)
        or "options" not in stored
        or any(not set(s) >= _PARTS for s in scans.values())
    ):
        raise WrongUse(f"{path} is damaged", hint)
    return stored


def update(path: str, snapshot: ScanSnapshot) -> None:
    stored = json.loads(Path(path).read_bytes())
    stored["scans"][snapshot.name] = json.loads(Path(snapshot.path).read_bytes())
    write_atomically(Path(path), json.dumps(stored).encode())
