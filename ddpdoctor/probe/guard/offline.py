"""With --offline, refuse other hosts while their names are still known."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any

from ...evidence.job import Refusal
from ..core import frames
from ..core.process import process
from .denials import Denied


def is_loopback(host: Any) -> bool:
    import ipaddress
    import socket

    name = os.fsdecode(host or "localhost")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def _refuse_connection(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not is_loopback(host):
        process.emit(Refusal("connection", os.fsdecode(host), frames.caller()))
        raise Denied(errno.ENETUNREACH, f"--offline refused a connection to {host}")


def install() -> None:
    if process.plan.offline:
        sys.addaudithook(_refuse_connection)
