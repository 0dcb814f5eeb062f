"""Which HTTP requests change something, and so must not be sent."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.process import process
from ..core.registry import Registry


class Request(NamedTuple):
    method: str
    host: str
    path: str
    # Only the start of a long one.
    body: bytes = b""

    def __str__(self) -> str:
        return f"{self.method} to {self.host}"


class Upload(NamedTuple):
    """A request that is known to change something, or to lead to that, whatever it looks like."""

    method: str
    # A pattern for the end of the path.
    path: str
    # From the pattern's match and the request's body, what the server would answer, as JSON.
    answer: Callable[[re.Match[str], bytes], Any] | None = None

    def match(self, request: Request) -> re.Match[str] | None:
        return re.search(f"{self.path}$", request.path) if request.method == self.method else None


UPLOADS: Registry[Upload] = Registry()
# Parts of the paths of services that are read by POST.
READING_POSTS: Registry[str] = Registry()
_READING_POST = re.compile(r"oauth|/token\b|/_search\b|/objects/batch|upload-pack")
_READS = ("GET", "HEAD", "OPTIONS", "TRACE", "CONNECT", "PROPFIND", "REPORT", "SEARCH", "QUERY")
_INSTANCE_TOKEN = "/latest/api/token"


def is_refused(request: Request) -> bool:
    if any(upload.match(request) for upload in UPLOADS):
        return True
    if request.method in _READS or request.path.endswith(_INSTANCE_TOKEN):
        return False
    is_query = _READING_POST.search(request.path) or any(p in request.path for p in READING_POSTS)
    return not (request.method == "POST" and (is_query or _is_loading_a_sample()))


def _is_loading_a_sample() -> bool:
    """A dataset that posts is asking for data. Another thread that posts meanwhile is not."""
    if process.is_worker and (process.is_in_background() or process.is_reimporting()):
        return False
    return process.is_loading_in_this_thread()
