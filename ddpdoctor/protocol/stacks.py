"""Tell the user's frames from a library's, and read the stacks that faulthandler writes."""

from __future__ import annotations

import os
import re
import signal
import time

from ..evidence.base import Attribution, Failure, Frame
from .installed import within_packages
from .plan import STACK_SIGNAL

OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python\d[\d.]*t?/")
_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_DUMP_WAIT = 2.0
# Others, such as SIGSEGV, come from what the process itself does.
ENDING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FROM_THE_JOB = "The job sends it a signal\n"


def is_library_file(path: str, user_package: str = "") -> bool:
    if installed := within_packages(path):
        return not (user_package and installed.startswith(f"{user_package}/"))
    is_cython = path.endswith((".pyx", ".pxi"))  # it gives the path that it was built under
    return is_cython or path.startswith(("<", OWN_FOLDER)) or bool(_STANDARD_LIBRARY.search(path))


def make_frame(file: str, line: int, function: str, user_package: str = "") -> Frame:
    is_ours = file.endswith("/boot/sitecustomize.py")
    return Frame(file, line, function, not is_ours and not is_library_file(file, user_package))


def without_own_frames(frames: list[Frame]) -> list[Frame]:
    return [frame for frame in frames if not frame.file.startswith((OWN_FOLDER, "<frozen "))]


def parse_dump(text: str, user_package: str = "") -> list[Frame]:
    """The stack of the thread that took the signal, or else of the main thread."""
    threads = re.split(r"^(?=Thread 0x|Current thread 0x|Stack \()", text, flags=re.M)
    chosen = next((part for part in threads if part.startswith("Current")), threads[-1])
    frames = [
        make_frame(_unescape(found[1]), int(found[2]), _unescape(found[3]), user_package)
        for found in map(_FRAME.fullmatch, chosen.splitlines())
        if found
    ]
    return without_own_frames(frames[::-1])


def read_dump(path: str, offset: int = 0) -> str:
    try:
        with open(path, "rb") as dump:
            dump.seek(offset)
            return dump.read().decode("ascii", "replace")
    except OSError:
        return ""


def ask_for_stack(pid: int, path: str, user_package: str = "") -> list[Frame]:
    """Have a live process of the job write its stack. Works while C code holds the GIL."""
    try:
        offset = os.path.getsize(path)
        os.kill(pid, STACK_SIGNAL)
    except OSError:
        return []
    deadline, text = time.monotonic() + _DUMP_WAIT, ""
    while time.monotonic() < deadline:
        time.sleep(0.03)
        text, earlier = read_dump(path, offset), text
        if text and text == earlier:
            break
    return parse_dump(text, user_package)


def death(status: int, dump_path: str, user_package: str = "") -> Failure:
    """Describe a process that ended without an exception; a negative status is a signal."""
    text = read_dump(dump_path)
    last_words = text[text.rfind("Fatal Python error") :] if "Fatal Python error" in text else ""
    frames = parse_dump(last_words, user_package)
    if status >= 0:
        return Failure(f"exit status {status}", "", frames)
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    failure = Failure(name, signal.strsignal(-status) or "", frames)
    if why := why_ended_from_outside(-status, dump_path):
        failure.attribution = Attribution("machine", "seen", why)
    return failure


def note_signal_from_job(dump_path: str) -> None:
    with open(dump_path, "a") as dump:
        dump.write(_FROM_THE_JOB)


def why_ended_from_outside(number: int, dump_path: str) -> str:
    """Empty unless this is a signal that ends a process, and none of the job's has sent it."""
    if number not in ENDING_SIGNALS or _FROM_THE_JOB in read_dump(dump_path):
        return ""
    why = f"a process got {signal.Signals(number).name} from outside the job"
    return why + ("; the kernel sends it when memory runs out" if number == signal.SIGKILL else "")


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1] or found[2] or found[3], 16)), text)
