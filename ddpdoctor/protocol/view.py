"""The file system as the job sees it: the real one, with the scratch layer over it.

New and changed files lie in the layer at their absolute path. Deleting or renaming a real file is
an entry in the journal, so nothing real is touched and nothing large is copied. A path is as the
job sees it unless it is called `real`.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import re
import stat
from typing import TYPE_CHECKING, NamedTuple

from .guard import UNTRAPPED
from .journal import Journal

if TYPE_CHECKING:
    from .plan import RunFolder

# In the place of a process id, for a denial that concerns the whole job.
EVERYONE = 0
# A process that goes on for longer than this after a denial has got over it.
_FAILING_SECONDS = 2.0
_MAX_LINKS = 40
_MAX_REMEMBERED = 100_000
_HANDLE = re.compile(r"/proc/\d+(/task/\d+)?/(cwd|root|exe|fd/\d+|ns/\w+)")


class Denial(NamedTuple):
    text: str
    time: float


class Node:
    """A path at or below which something has changed. It has neither content if it was deleted."""

    __slots__ = ("children", "is_own", "is_touched", "mode", "name", "origin", "parent")

    def __init__(self, parent: Node | None, name: str, origin: str | None, is_own: bool) -> None:
        self.parent, self.name = parent, name
        # The real file, or the real folder whose entries show through; else the layer has it all.
        self.origin, self.is_own = origin, is_own
        self.children: dict[str, Node] = {}
        self.is_touched = False
        self.mode: int | None = None

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else ""


def error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parent_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def mode_of(real: str | None) -> int:
    """The type and permissions of a real, absolute path, or 0 if nothing is there."""
    try:
        return posix.lstat(real, dir_fd=UNTRAPPED).st_mode if real else 0
    except (FileNotFoundError, NotADirectoryError):
        return 0


class View:
    def __init__(self, folder: RunFolder) -> None:
        self.layer = folder.layer
        self.journal = Journal(folder.journal)
        self.root = Node(None, "", "", False)
        self.added: set[str] = set()
        self.written: set[str] = set()
        self.folders_made_at: dict[str, float] = {}
        self.unwritable: set[str] = set()
        self.read_only: list[str] = []
        self.denials: dict[int, Denial] = {}
        self._moved: dict[str, Node] = {}
        self._links: dict[str, list[Node]] = {}
        self._plain_folders: dict[str, str] = {}
        # As they were spelt: those in which, and on the way to which, the job has changed nothing.
        self.untouched_folders: set[str] = set()

    @classmethod
    def as_it_is_now(cls, folder: RunFolder) -> View:
        """It does not follow later changes."""
        view = cls(folder)
        with contextlib.closing(view.journal):
            view.refresh()
        return view

    def refresh(self) -> None:
        if self.journal.has_news():
            for fields in self.journal.read_new():
                self._apply(*fields)
            self.untouched_folders = set()  # last, and a new one: another thread may be adding

    def node(self, path: str) -> Node | None:
        node, rest = self._nearest(path)
        return None if rest else node

    def locate(self, path: str) -> str | None:
        """The real path that has its content, if it exists; None where the job has deleted it."""
        node, rest = self._nearest(path)
        if node.is_own:
            return self.layer + path
        return None if node.origin is None else "/".join([node.origin, *rest]) or "/"

    def exists(self, path: str) -> bool:
        return bool(mode_of(self.locate(path)))

    def was_added(self, path: str) -> bool:
        while self.added and path:
            if path in self.added:
                return True
            path = path.rpartition("/")[0]
        return False

    def seen_of(self, real: str) -> str:
        """The job's name for a file or folder that it holds open."""
        if is_within(real, self.layer):
            return real[len(self.layer) :] or "/"
        if real in self._links and (names := self.names_of(real)):
            return names[0]
        ancestor = real
        while self._moved and ancestor:
            if ancestor in self._moved:
                return self._moved[ancestor].path + real[len(ancestor) :]
            ancestor = ancestor.rpartition("/")[0]
        return real

    def names_of(self, real: str) -> list[str]:
        """Of a real file to which the job has made hard links."""
        return [node.path for node in self._links.get(real, ()) if self.node(node.path) is node]

    def resolve(self, path: str, follow: bool, pid: int, links: int = 0) -> tuple[str, bool]:
        """An absolute path without its symbolic links, and whether no change lies on the way there.

        It raises what the kernel would for the folders on the way. The last name need not exist.
        """
        if path.startswith(self.layer) and is_within(path, self.layer):
            return self.resolve(self.seen_of(path), follow, pid, links)[0], False
        parent, _, name = path.rpartition("/")
        folder, is_plain = self._folder(parent, pid, links)
        if name in ("", ".", ".."):
            seen = parent_of(folder) if name == ".." else folder or "/"
            return seen, is_plain
        seen = f"{folder}/{name}"
        if folder == "/proc" and name in ("self", "thread-self"):
            return f"/proc/{pid}", is_plain
        real = self.locate(seen)
        is_plain = is_plain and real == seen
        if not (follow and real and stat.S_ISLNK(mode_of(real))):
            return seen, is_plain
        if links >= _MAX_LINKS:
            raise error(errno.ELOOP)
        target = posix.readlink(real, dir_fd=UNTRAPPED)
        if _HANDLE.fullmatch(seen):
            if not target.startswith("/") or not mode_of(target):
                return seen, is_plain  # a pipe, or a file that has no name any more
            found = self.seen_of(target)
            return found, is_plain and self.locate(found) == target == found
        target = target if target.startswith("/") else f"{folder}/{target}"
        found, is_rest_plain = self.resolve(target, True, pid, links + 1)
        return found, is_plain and is_rest_plain

    def _folder(self, path: str, pid: int, links: int) -> tuple[str, bool]:
        """The root is the empty string here."""
        known = self._plain_folders.get(path) if path else ""
        if known is not None:
            return known, True
        seen, is_plain = self.resolve(path, True, pid, links)
        mode = mode_of(self.locate(seen))
        if not stat.S_ISDIR(mode):
            raise error(errno.ENOTDIR if mode else errno.ENOENT)
        seen = seen.rstrip("/")
        # What lies behind /proc and /dev/fd differs from process to process.
        if is_plain and not path.startswith(("/proc/", "/dev/fd")):
            if len(self._plain_folders) > _MAX_REMEMBERED:
                self.forget_folders()
            self._plain_folders[path] = seen
        return seen, is_plain

    def forget_folders(self) -> None:
        self._plain_folders, self.untouched_folders = {}, set()

    def note_if_untouched(self, spelt: str) -> None:
        """Of a folder that has just been resolved."""
        untouched, folder = self.untouched_folders, self._plain_folders.get(spelt)
        if folder and folder != "/proc" and self.node(folder) is None:
            untouched.add(spelt)

    def is_new_in(self, folder: str, path: str) -> bool:
        """Whether the path is, or is within, an entry that the job has added to the folder."""
        name = path[len(folder) + 1 :].partition("/")[0]
        return is_within(path, folder) and not mode_of(f"{folder}/{name}")

    def denial_before(self, pid: int, when: float, within: float = _FAILING_SECONDS) -> str:
        """The denial that a failure of this process at this time is put down to, if any."""
        # A full disk is only noticed once something has failed.
        common, own = self.denials.get(EVERYONE), self.denials.get(pid)
        if common and when > common.time - _FAILING_SECONDS:
            return common.text
        return own.text if own and 0 <= when - own.time < within else ""

    def _nearest(self, path: str) -> tuple[Node, list[str]]:
        node, names = self.root, path.split("/")[1:] if path != "/" else []
        for depth, name in enumerate(names):
            child = node.children.get(name)
            if child is None:
                return node, names[depth:]
            node = child
        return node, []

    def _made(self, path: str) -> Node:
        node, rest = self._nearest(path)
        for name in rest:
            origin = None if node.origin is None else f"{node.origin}/{name}"
            child = node.children[name] = Node(node, name, origin, node.is_own)
            node = child
        return node

    def _put(self, path: str, node: Node) -> None:
        node.parent, node.name = self._made(parent_of(path)), path.rpartition("/")[2]
        node.parent.children[node.name] = node
        node.parent.is_touched = True

    def _apply(self, action: str, subject: str, *details: str) -> None:
        if action == "add":
            self.added.add(subject)
        elif action == "forget":
            self.added.discard(subject)
            self.forget_folders()
        elif action == "write":
            self.written.add(subject)
        elif action == "folder":
            self.folders_made_at[subject] = float(details[0])
        elif action == "unwritable":
            self.unwritable.add(subject)
        elif action == "read-only":
            self.read_only.append(subject)
        elif action == "deny":
            self.denials[int(details[0])] = Denial(subject, float(details[1]))
        elif action in ("touch", "mode"):
            node = self._made(subject)
            node.is_touched, node.mode = True, int(details[0]) if details else node.mode
        else:
            self._rearrange(action, subject, *details)
            self.forget_folders()

    def _rearrange(self, action: str, path: str, other: str | None = None) -> None:
        if action == "restore":
            del self._made(parent_of(path)).children[self._made(path).name]
        elif action == "link" and other:
            source = self._made(other)
            self._put(path, Node(None, "", source.origin, False))
            self._links.setdefault(source.origin or "", [source]).append(self._made(path))
        elif action == "move" and other:
            node = self._made(other)
            self._put(other, Node(None, "", None, False))
            self._put(path, node)
            if node.origin:
                self._moved[node.origin] = node
        else:
            self._put(path, Node(None, "", other, action == "own"))
