"""Keep uploads and trackers from reaching anyone. Reading from the network stays allowed."""

from __future__ import annotations

import contextlib
import re
import threading
from typing import Any

from ...evidence.job import Refusal
from ..core import frames, patching
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.registry import Registry

# Services that are read by POST.
_READING_POST = re.compile(r"oauth|/token\b|/_search\b|/objects/batch|upload-pack")
# Parts of URLs whose method misleads: a POST that only reads, and a GET that leads to an upload.
READING_POSTS: Registry[str] = Registry()
UPLOADING_GETS: Registry[str] = Registry()
_INSTANCE_TOKEN = "/latest/api/token"


def refuses(method: str, host: str, target: str) -> bool:
    """Whether a request must not be sent. If so, the refusal is recorded."""
    method = method.upper()
    is_write = method in ("PUT", "POST", "PATCH", "DELETE") or any(
        part in target for part in UPLOADING_GETS
    )
    if not is_write or target.endswith(_INSTANCE_TOKEN):
        return False
    # A dataset that posts while it loads a sample is asking for data.
    is_query = _READING_POST.search(target) or any(part in target for part in READING_POSTS)
    if method == "POST" and (process.is_loading() or is_query):
        return False
    process.emit(Refusal("upload", f"{method} to {host}", frames.caller()))
    return True


def answer(method: str) -> bytes:
    return b"{}" if method.upper() == "POST" else b""


def _sink(method: str) -> Any:
    """A socket that swallows a request and answers 200, so that the script goes on."""
    import socket

    near, far = socket.socketpair()
    body = answer(method)
    far.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body))
    far.sendall(body)

    def swallow() -> None:
        with far, contextlib.suppress(OSError):
            while far.recv(1 << 16):
                pass

    threading.Thread(target=swallow, daemon=True).start()
    return near


def _http_request(real: Call, self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    if refuses(method, self.host, url):
        if self.sock is not None:
            self.sock.close()
        self.sock = _sink(method)
    return real(self, method, url, *args, **kwargs)


def _send_mail(real: Call, *args: Any, **kwargs: Any) -> dict[str, Any]:
    process.emit(Refusal("upload", "an e-mail", frames.caller()))
    return {}


def turning_off(tracker: str, **settings: Any) -> Call:
    """A wrapper for the call that starts a tracker, which gets these settings."""

    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        process.emit(Refusal("tracker", f"{tracker} (turned off)", frames.caller(), tracker))
        return real(*args, **{**kwargs, **settings})

    return call


def install() -> None:
    patching.install(
        wrap("http.client", "HTTPConnection.putrequest", _http_request),
        wrap("smtplib", "SMTP.sendmail", _send_mail),
    )
