"""A job that changes the folders 0, 1, ... at random, and writes down all that it sees.

Usage: random_changes.py FIRST_SEED COUNT STEPS TRACE
"""

import ctypes
import errno
import os
import random
import shutil
import stat
import subprocess
import sys
from pathlib import Path

NAMES = ["a", "b", "dir", "new", "link", "up", "é x"]
libc = ctypes.CDLL(None, use_errno=True)


def grow(folder, depth=2):
    folder.mkdir()
    (folder / "a").write_text(f"a in {folder.name}")
    (folder / "b").write_text("b" * 100_000)
    (folder / "b").chmod(0o444 if depth == 1 else 0o640)
    (folder / "link").symlink_to("dir" if depth else "a")
    if depth:
        grow(folder / "dir", depth - 1)
    if depth < 2:
        (folder / "up").symlink_to("../a")


def write(path, mode):
    with open(path, mode) as file:
        file.write(f"<{mode}>")


def by_descriptor(path, change):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return change(descriptor)
    finally:
        os.close(descriptor)


def in_c(path):
    descriptor = libc.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "")
    os.write(descriptor, b"C")
    os.close(descriptor)


def inside(folder, action):
    back = os.open(".", os.O_RDONLY)
    try:
        os.chdir(folder)
        return action(), os.path.relpath(os.getcwd(), TOP)
    finally:
        os.fchdir(back)
        os.close(back)


def set_time(path):
    os.utime(path, (5, 7))
    return os.stat(path).st_mtime


def shell(line, *paths):
    done = subprocess.run(["sh", "-c", line, "sh", *paths], capture_output=True, text=True)
    return done.returncode, done.stdout


IN_PYTHON = [
    lambda p, q: write(p, "w"),
    lambda p, q: write(p, "a"),
    lambda p, q: write(p, "x"),
    lambda p, q: write(p, "r+"),
    lambda p, q: in_c(p),
    lambda p, q: Path(p).read_text()[-20:],
    lambda p, q: os.mkdir(p),
    lambda p, q: os.makedirs(p, exist_ok=True),
    lambda p, q: os.unlink(p),
    lambda p, q: os.rmdir(p),
    lambda p, q: os.rename(p, q),
    lambda p, q: os.replace(p, q),
    lambda p, q: os.symlink(q.rstrip("/"), p),
    lambda p, q: os.link(p, q, follow_symlinks=False),
    lambda p, q: os.readlink(p),
    lambda p, q: os.truncate(p, 3),
    lambda p, q: os.chmod(p, 0o750),
    lambda p, q: set_time(p),
    lambda p, q: by_descriptor(p, lambda d: os.fchmod(d, 0o711)),
    lambda p, q: by_descriptor(p, lambda d: os.utime(d, (1, 2))),
    lambda p, q: by_descriptor(p, lambda d: os.unlink("a", dir_fd=d)),
    lambda p, q: by_descriptor(p, lambda d: write(f"/proc/self/fd/{d}", "a")),
    lambda p, q: sorted(os.listdir(p)),
    lambda p, q: shutil.rmtree(p),
    lambda p, q: shutil.copy2(p, q),
    lambda p, q: inside(p, lambda: write("new", "w")),
    lambda p, q: inside(p, lambda: os.rename("a", "b")),
    lambda p, q: (os.path.exists(p), os.path.isdir(p), os.access(p, os.W_OK)),
]
IN_SHELL = [
    'echo one > "$1"',
    'echo two | tee -a "$1"',
    'cat > "$1" <<END\nthree\nEND',
    'tail -c 9 "$1"',
    'mkdir -p "$1" && cd "$1" && echo four > a && ls -A && basename "$(/bin/pwd)"',
    'rm -rf "$1"',
    'mv -T "$1" "$2"',
    'test ! -e "$2" -a ! -L "$2" -a -f "$1" && cp -a "$1" "$2"',
    'ln -sfn "${2%/}" "$1"',
    'sed -i s/a/A/ "$1"',
    'chmod -R u+w,o-r "$1"',
    'touch -d @9 "$1" && stat -L -c %Y "$1"',
    'find "$1" -name a -delete',
    # With modes of its own: fstat, which tar uses, shows a real folder's real mode.
    'tar cf ../all.tar --mode=755 "$1" && mkdir -p new && cat ../all.tar | tar xf - -C new',
    'dd if=/dev/zero of="$1" bs=2 count=1 conv=notrunc & wait $!',
]


def describe(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        mode = os.lstat(entry.path).st_mode
        assert (entry.is_symlink(), entry.is_dir(follow_symlinks=False)) == (
            stat.S_ISLNK(mode),
            stat.S_ISDIR(mode),
        )
        if stat.S_ISDIR(mode):
            content = list(describe(entry.path))
        elif stat.S_ISLNK(mode):
            content = os.readlink(entry.path)
        else:
            data = Path(entry.path).read_bytes()
            content = (len(data), data[:20], data[-20:])
        yield entry.name, stat.filemode(mode), content


def play(seed, steps, trace):
    choose = random.Random(seed)

    def path():
        names = [choose.choice(["dir", "dir", "link", "new"]) for _ in range(choose.randrange(3))]
        names += [names[-1], ".."] * (choose.random() < 0.1) if names else []
        return "/".join([*names, choose.choice(NAMES)]) + "/" * (choose.random() < 0.05)

    for _ in range(steps):
        paths, number = (path(), path()), choose.randrange(len(IN_PYTHON) + len(IN_SHELL))
        try:
            if number < len(IN_PYTHON):
                outcome = IN_PYTHON[number](*paths)
            else:
                outcome = shell(IN_SHELL[number - len(IN_PYTHON)], *paths)
        except OSError as error:
            # Which of two errors comes first differs between kernels.
            is_odd = any(each.endswith("/") for each in paths)
            outcome = "an error" if is_odd else errno.errorcode.get(error.errno, "an error")
        print(seed, number, paths, repr(outcome), list(describe(".")), file=trace)


if __name__ == "__main__":
    first, count, steps = map(int, sys.argv[1:4])
    TOP = os.getcwd()
    with open(sys.argv[4], "w") as trace:
        for seed in range(first, first + count):
            # A link that is moved upwards then still points into this seed's folder.
            os.chdir(f"{TOP}/{seed}/top")
            play(seed, steps, trace)
