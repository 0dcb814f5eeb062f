"""A trapped system call, the process that made it, and what may be done with it."""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from ...protocol.view import View, error, parent_of
from . import ptrace

if TYPE_CHECKING:  # the records take half the time of the guard's trial to import
    from ...evidence.base import Frame

CURRENT_FOLDER = -100
NO_FOLLOW = 0x100
_PAGE, _LONGEST_PATH = 4096, 4096


@dataclass
class Program:
    """What is known of the code that a process runs. A fork keeps it, and an exec replaces it."""

    name: str = ""
    # One that the guard knows and has let run, such as `conda run`. It needs no probe.
    is_tool: bool = False
    # It, or a program that started it, only reads: the ssh of `git clone` must not be refused.
    is_trusted: bool = False
    is_python: bool | None = None  # until it matters
    is_probed: bool = False


@dataclass(eq=False)
class Process:
    pid: int
    parent: int = 0
    # The job's first process.
    root: int = 0
    program: Program = field(default_factory=Program)
    # The user's line that last started a program, here or in a parent.
    place: Frame | None = None
    # Where the files that it opens are listed, if that was asked for.
    watch_list: str = ""
    has_own_tracer: bool = False
    _memory: int | None = None

    def forked(self, pid: int) -> Process:
        return Process(pid, self.pid, self.root or self.pid, replace(self.program), self.place)

    def memory(self, thread: int) -> int:
        if self._memory is None:
            self._memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
        return self._memory

    def release_memory(self) -> None:
        if self._memory is not None:
            os.close(self._memory)
        self._memory = None


@dataclass
class Rewrite:
    """Let the kernel go on, with other arguments. The thread gets its own back afterwards."""

    # By position. Bytes, or a list of strings, are put into the thread's memory.
    arguments: dict[int, int | bytes | list[bytes]] = field(default_factory=dict)
    name: str = ""  # of another call to make instead
    # Given the kernel's result; it may return another for the job.
    afterwards: Callable[[int], int | None] | None = None
    # It only prepares for the job's own call, which is then made again.
    then_repeat: bool = False


# None lets the call go on as it is. A number is its result, and the kernel skips it.
Outcome = Rewrite | int | None


@dataclass(eq=False)
class Thread:
    id: int
    process: Process
    # The address and size of memory that the guard has mapped there, for arguments.
    buffer: tuple[int, int] = (0, 0)
    # The registers from before a rewritten call, while the kernel works on it.
    pending: tuple[list[int], Rewrite] | None = None
    is_in_call: bool = False
    next_program: Program | None = None
    # Of a folder that is being listed; learnt by a call that is made first.
    position: int | None = None


class Place(NamedTuple):
    path: str  # absolute, without symbolic links, as the job sees it
    is_plain: bool  # the kernel would get there by itself
    spelling: str


class Call:
    __slots__ = ("arguments", "name", "process", "thread")

    def __init__(self, name: str, arguments: list[int], thread: Thread) -> None:
        self.name, self.arguments, self.thread = name, arguments, thread
        self.process = thread.process

    def integer(self, position: int) -> int:
        """An argument of C's type int, whose register may hold anything in its upper half."""
        return (self.arguments[position] + (1 << 31)) % (1 << 32) - (1 << 31)

    def read(self, address: int, size: int) -> bytes:
        memory = self.process.memory(self.thread.id)
        try:
            return os.pread(memory, size, address) if address else b""
        except OSError:
            return b""

    def write(self, address: int, data: bytes) -> None:
        """By ptrace, since gVisor's /proc does not let memory be written."""
        rest = self.read(address + len(data), -len(data) % 8)
        data = (data + rest).ljust(len(data) + -len(data) % 8, b"\0")
        for number, (word,) in enumerate(struct.iter_unpack("q", data)):
            ptrace.request(ptrace.WRITE_WORD, self.thread.id, word, address + 8 * number)

    def string(self, address: int) -> bytes:
        found, size = b"", 256
        while block := self.read(address + len(found), size):
            text, end, _ = block.partition(b"\0")
            found, size = found + text, _PAGE
            if end:
                return found
        raise error(errno.EFAULT)

    def text(self, position: int) -> str:
        return os.fsdecode(self.string(self.arguments[position]))

    def texts(self, position: int) -> list[str]:
        """An array of strings, such as a program's arguments."""
        found: list[str] = []
        while block := self.read(self.arguments[position] + 8 * len(found), _PAGE):
            for (address,) in struct.iter_unpack("Q", block):
                if not address:
                    return found
                found.append(os.fsdecode(self.string(address)))
        return found

    def handle(self, descriptor: int) -> str:
        """The real path of an open file, or of the current folder."""
        name = "cwd" if descriptor == CURRENT_FOLDER else f"fd/{descriptor}"
        try:
            return os.readlink(f"/proc/{self.thread.id}/{name}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def place(self, view: View, spelling: str, follow: bool, folder: int = CURRENT_FOLDER) -> Place:
        """The spelling's last slashes are left for the caller to judge."""
        if not spelling or len(spelling) >= _LONGEST_PATH:
            raise error(errno.ENAMETOOLONG if spelling else errno.ENOENT)
        path, is_base_plain = spelling.rstrip("/") or "/", True
        if path[0] != "/":
            real = self.handle(folder)
            if real[0] != "/":
                raise error(errno.ENOTDIR)
            base = view.seen_of(real)
            is_base_plain = base == real
            if f"{path}/".startswith("../") and not view.exists(base):  # a deleted folder
                base, path, is_base_plain = parent_of(base), path[1:], False
            path = f"{base}/{path}"
        found, is_plain = view.resolve(path, follow, self.thread.id)
        return Place(found, is_plain and is_base_plain, spelling)


class Operand(NamedTuple):
    """Which arguments of a call name a file."""

    path: int
    folder: int | None = None
    follows: bool = True
    flags: int | None = None

    def place(self, call: Call, view: View, follow: bool, spelling: str | None = None) -> Place:
        spelling = call.text(self.path) if spelling is None else spelling
        folder = CURRENT_FOLDER if self.folder is None else call.integer(self.folder)
        return call.place(view, spelling, follow, folder)

    def absolute(self, call: Call, spelling: str) -> str:
        """Unless it is relative to the current folder."""
        folder = CURRENT_FOLDER if self.folder is None else call.integer(self.folder)
        is_whole = folder == CURRENT_FOLDER or spelling.startswith("/")
        return spelling if is_whole else f"{call.handle(folder)}/{spelling}"

    def is_followed(self, call: Call, spelling: str) -> bool:
        is_flagged = self.flags is not None and call.arguments[self.flags] & NO_FOLLOW
        return (self.follows and not is_flagged) or spelling.endswith("/")

    def redirect(self, place: Place, real: str | None) -> Rewrite | None:
        if real is None:
            raise error(errno.ENOENT)
        if place.is_plain and real == place.path:
            return None
        ending = "/" if place.spelling.endswith(("/", "/.")) else ""
        return Rewrite({self.path: c_string(real + ending)})


def c_string(text: str) -> bytes:
    return os.fsencode(text) + b"\0"
