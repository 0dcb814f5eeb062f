"""Command prefixes that make this machine look like others that users have."""

import errno
import os
import subprocess
import sys

import pytest

from ddpdoctor.runner.guard import seccomp
from ddpdoctor.runner.guard.abi import ABI

_IS_X86 = "open" in ABI.calls
_NUMBERS = {
    **ABI.calls,
    "landlock": 444,
    "ptrace": 101 if _IS_X86 else 117,
    "unshare": 272 if _IS_X86 else 97,
    "setns": 308 if _IS_X86 else 268,
}


def without(*calls):
    return (sys.executable, __file__, ",".join(calls))


def tried(*prefix):
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip(f"cannot run {prefix[0]} here")
    return prefix


def ordinary_user():
    """Root's files are then this user's own, and it has none of root's powers."""
    return tried("unshare", "-U", "--map-user=1000", "--map-group=1000") if not os.geteuid() else ()


def default_container():
    return without("mount", "unshare", "setns")


def only_scratch(options):
    """/var/tmp has these mount options, and the other places for scratch files are read-only.

    Folders below /tmp, where tests keep their jobs and reports, stay as they are.
    """
    script = (
        f"mount -t tmpfs -o {options} x /var/tmp && mount -t tmpfs -o ro x /dev/shm && "
        "top=/tmp/$(pwd | cut -d/ -f3) && mount --rbind /tmp /tmp && "
        '{ [ ! -d "$top" ] || mount --bind "$top" "$top"; } && mount -o remount,bind,ro /tmp && '
        'cd "$PWD" && TMPDIR=/var/tmp exec "$@"'
    )
    return tried("unshare", "-rm", "sh", "-c", script, "sh")


MACHINES = {
    "as it is": lambda: (),
    "an ordinary user in a default container": lambda: (*ordinary_user(), *default_container()),
    "no Landlock": lambda: without("landlock", "mount", "unshare", "setns"),
}

if __name__ == "__main__":
    steps = [(0x20, 0, 0, 0)]
    for name in sys.argv[1].split(","):
        steps += [(0x15, 0, 1, _NUMBERS[name]), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    seccomp.load([*steps, (0x06, 0, 0, 0x7FFF0000)])
    os.execvp(sys.argv[2], sys.argv[2:])
