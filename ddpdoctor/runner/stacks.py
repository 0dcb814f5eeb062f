"""The stack of a process of the job: by py-spy with native frames, or else by faulthandler."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sysconfig
from typing import Any

from ..evidence.base import Frame
from ..protocol.plan import RunFolder
from ..protocol.stacks import ask_for_stack
from .job import Job

_SECONDS = 15


class NoStack(Exception):
    """Says why, and what would help."""


def py_spy() -> str | None:
    beside_us = sysconfig.get_path("scripts")
    return shutil.which("py-spy", path=os.pathsep.join([beside_us, *os.get_exec_path()]))


def take(pid: int, job: Job, folder: RunFolder, user_package: str) -> tuple[list[Frame], str]:
    """The frames from the outermost inwards, and the tool that gave them."""
    frames = ask_for_stack(pid, folder.stack(pid), user_package)
    with job.lent(pid):
        native = _native_tail(pid)
    if frames and native is not None:
        return frames + native, "py-spy"
    return frames, "faulthandler"


def dump(pid: int, *options: str) -> list[dict[str, Any]]:
    """The threads of any Python process, each with its frames from the innermost outwards."""
    program = py_spy()
    if program is None:
        raise NoStack("py-spy is not installed; pip install py-spy")
    command = [program, "dump", "--json", *options, "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS)
        if done.returncode == 0:
            return list(json.loads(done.stdout))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise NoStack(f"py-spy failed: {error}") from error
    complaint = done.stderr.decode(errors="replace").strip()
    if re.search("permission denied|not permitted", complaint, re.I):
        raise NoStack(_remedy())
    raise NoStack(f"py-spy failed: {complaint.partition(chr(10))[0]}")


def _remedy() -> str:
    scope = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        scope = file.read().strip()
    remedy = (
        "permission denied. Run as the job's user or as root; start a container with "
        "--cap-add SYS_PTRACE (Kubernetes: securityContext.capabilities.add: [SYS_PTRACE])"
    )
    return remedy + ("; or sysctl kernel.yama.ptrace_scope=0" if scope in ("1", "2") else "")


def _native_tail(pid: int) -> list[Frame] | None:
    """The native frames inside the innermost Python one."""
    try:
        threads = dump(pid, "--native")
    except NoStack:
        return None
    main = next((thread for thread in threads if thread.get("os_thread_id") == pid), None)
    if main is None:
        return None
    tail = []
    for frame in main["frames"]:
        if frame["filename"].endswith(".py"):
            break
        tail.append(Frame(frame["module"] or frame["filename"], 0, _plain_name(frame["name"])))
    return tail[::-1]


def _plain_name(name: str) -> str:
    """With its template arguments, a C++ name can fill a screen."""
    start, bracket, _ = name.partition("<")
    return f"{start}<...>" if start and bracket else name
