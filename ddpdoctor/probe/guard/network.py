"""Keep uploads and trackers from reaching anyone. Reading from the network stays allowed."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from ...evidence.job import Refusal
from .. import frames, state
from ..hooks import when_imported, wrap
from .layer import Denied

Call = Callable[..., Any]
# Services that are read by POST.
_READING_POST = re.compile(r"oauth|/token\b|/paths-info/|/_search\b|/objects/batch|upload-pack")
_INSTANCE_TOKEN = "/latest/api/token"


def is_loopback(host: Any) -> bool:
    import ipaddress
    import socket

    name = os.fsdecode(host or "localhost")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def _refuses(method: str, host: str, target: str) -> bool:
    method = method.upper()
    if method not in ("PUT", "POST", "PATCH", "DELETE") or target.endswith(_INSTANCE_TOKEN):
        return False
    # A dataset that posts while it loads a sample is asking for data.
    if method == "POST" and (state.is_loading() or _READING_POST.search(target)):
        return False
    state.emit(Refusal("upload", f"{method} to {host}", frames.caller()))
    return True


def _answer(method: str) -> bytes:
    return b"{}" if method.upper() == "POST" else b""


def _sink(method: str) -> Any:
    """A socket that swallows a request and answers 200, so that the script goes on."""
    import socket

    near, far = socket.socketpair()
    body = _answer(method)
    far.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body))
    far.sendall(body)

    def swallow() -> None:
        with far, contextlib.suppress(OSError):
            while far.recv(1 << 16):
                pass

    threading.Thread(target=swallow, daemon=True).start()
    return near


def _http_request(real: Call, self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    if _refuses(method, self.host, url):
        if self.sock is not None:
            self.sock.close()
        self.sock = _sink(method)
    return real(self, method, url, *args, **kwargs)


def _patch_httpx(httpx: Any) -> None:
    def stand_in(request: Any) -> Any:
        if _refuses(request.method, request.url.host, request.url.path):
            return httpx.Response(200, content=_answer(request.method))
        return None

    async def send_async(real: Call, self: Any, request: Any) -> Any:
        return stand_in(request) or await real(self, request)

    def send(real: Call, self: Any, request: Any) -> Any:
        return stand_in(request) or real(self, request)

    wrap(httpx.HTTPTransport, "handle_request", send)
    wrap(httpx.AsyncHTTPTransport, "handle_async_request", send_async)


def _aiohttp_request(real: Call, self: Any, method: str, url: Any, **kwargs: Any) -> Any:
    from urllib.parse import urlsplit

    parts = urlsplit(str(url))
    if _refuses(method, parts.hostname or "a server", parts.path):
        raise Denied(errno.EACCES, f"ddpdoctor's guard refused a {method} request")
    return real(self, method, url, **kwargs)


def _send_mail(real: Call, *args: Any, **kwargs: Any) -> dict[str, Any]:
    state.emit(Refusal("upload", "an e-mail", frames.caller()))
    return {}


def _turning_off(tracker: str, **settings: Any) -> Call:
    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        state.emit(Refusal("tracker", f"{tracker} (turned off)", frames.caller()))
        return real(*args, **{**kwargs, **settings})

    return call


def _patch_wandb(wandb: Any) -> None:
    def make_folder(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Jobs save checkpoints there, and a run that is turned off does not make it."""
        run = real(*args, **kwargs)
        with contextlib.suppress(AttributeError, OSError, TypeError):
            os.makedirs(run.dir, exist_ok=True)
        return run

    wrap(wandb, "init", _turning_off("wandb", mode="disabled"))
    wrap(wandb, "init", make_folder)
    wrap(wandb, "login", lambda real, *args, **kwargs: True)


def _patch_mlflow(mlflow: Any) -> None:
    def keep_local(real: Call, uri: Any) -> None:
        state.emit(Refusal("tracker", "mlflow (logs to scratch)", frames.caller()))

    wrap(mlflow, "set_tracking_uri", keep_local)


def _refuse_connection(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not is_loopback(host):
        state.emit(Refusal("connection", os.fsdecode(host), frames.caller()))
        raise Denied(errno.ENETUNREACH, f"--offline refused a connection to {host}")


def install() -> None:
    when_imported("http.client", lambda m: wrap(m.HTTPConnection, "putrequest", _http_request))
    when_imported("httpx", _patch_httpx)
    when_imported("aiohttp", lambda m: wrap(m.ClientSession, "_request", _aiohttp_request))
    when_imported("smtplib", lambda m: wrap(m.SMTP, "sendmail", _send_mail))
    when_imported("wandb", _patch_wandb)
    when_imported("swanlab", lambda m: wrap(m, "init", _turning_off("swanlab", mode="disabled")))
    when_imported("mlflow", _patch_mlflow)
    if state.plan.offline:
        sys.addaudithook(_refuse_connection)
