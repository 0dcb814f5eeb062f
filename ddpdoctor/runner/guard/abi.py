"""What differs between processors: the numbers of system calls, registers, and `struct stat`."""

from __future__ import annotations

import platform
import sys
from dataclasses import dataclass

# Calls that were added since Linux 5.1 have the same number everywhere.
_COMMON = (
    "pidfd_send_signal=424 io_uring_setup=425 open_tree=428 move_mount=429 fsopen=430 fspick=433 "
    "openat2=437 faccessat2=439 mount_setattr=442 fchmodat2=452"
)
LAST_KNOWN_CALL = 462


@dataclass(frozen=True)
class Abi:
    audit_number: int
    calls: dict[str, int]
    register_count: int
    # Positions in the kernel's set of registers.
    arguments: tuple[int, ...]
    number: int
    result: int
    instruction: int
    instruction_bytes: int
    # The offset of st_mode, and of st_uid, which st_gid follows.
    stat_mode: int
    stat_owner: int
    # The call's number is changed in a register set of its own, if it has one.
    number_set: int = 0


def _numbered(text: str) -> dict[str, int]:
    pairs = (pair.split("=") for pair in f"{text} {_COMMON}".split())
    return {name: int(number) for name, number in pairs}


ABIS = {
    "x86_64": Abi(
        0xC000003E,
        _numbered(
            "open=2 stat=4 lstat=6 lseek=8 mmap=9 ioctl=16 pwrite64=18 access=21 connect=42 "
            "sendto=44 bind=49 execve=59 kill=62 fcntl=72 truncate=76 ftruncate=77 getdents=78 "
            "getcwd=79 chdir=80 rename=82 mkdir=83 rmdir=84 creat=85 link=86 unlink=87 symlink=88 "
            "readlink=89 chmod=90 fchmod=91 chown=92 fchown=93 lchown=94 utime=132 mknod=133 "
            "statfs=137 pivot_root=155 prctl=157 chroot=161 mount=165 umount2=166 setxattr=188 "
            "lsetxattr=189 fsetxattr=190 getxattr=191 lgetxattr=192 listxattr=194 llistxattr=195 "
            "removexattr=197 lremovexattr=198 fremovexattr=199 getdents64=217 exit_group=231 "
            "utimes=235 inotify_add_watch=254 openat=257 mkdirat=258 mknodat=259 fchownat=260 "
            "futimesat=261 newfstatat=262 unlinkat=263 renameat=264 linkat=265 symlinkat=266 "
            "readlinkat=267 fchmodat=268 faccessat=269 utimensat=280 open_by_handle_at=304 "
            "renameat2=316 execveat=322 statx=332"
        ),
        register_count=27,
        arguments=(14, 13, 12, 7, 9, 8),
        number=15,
        result=10,
        instruction=16,
        instruction_bytes=2,
        stat_mode=24,
        stat_owner=28,
    ),
    "aarch64": Abi(
        0xC00000B7,
        _numbered(
            "setxattr=5 lsetxattr=6 fsetxattr=7 getxattr=8 lgetxattr=9 listxattr=11 llistxattr=12 "
            "removexattr=14 lremovexattr=15 fremovexattr=16 getcwd=17 fcntl=25 "
            "inotify_add_watch=27 ioctl=29 mknodat=33 mkdirat=34 unlinkat=35 symlinkat=36 "
            "linkat=37 renameat=38 umount2=39 mount=40 pivot_root=41 statfs=43 truncate=45 "
            "ftruncate=46 faccessat=48 chdir=49 chroot=51 fchmod=52 fchmodat=53 fchownat=54 "
            "fchown=55 openat=56 getdents64=61 lseek=62 pwrite64=68 readlinkat=78 newfstatat=79 "
            "utimensat=88 exit_group=94 kill=129 prctl=167 bind=200 connect=203 sendto=206 "
            "execve=221 mmap=222 open_by_handle_at=265 renameat2=276 execveat=281 statx=291"
        ),
        register_count=34,
        arguments=(0, 1, 2, 3, 4, 5),
        number=8,
        result=0,
        instruction=32,
        instruction_bytes=4,
        stat_mode=16,
        stat_owner=24,
        number_set=0x404,
    ),
}
IS_SUPPORTED = sys.platform == "linux" and platform.machine() in ABIS and sys.maxsize > 1 << 32
ABI = ABIS[platform.machine() if IS_SUPPORTED else "x86_64"]
