"""aiohttp, whose uploads are refused with an error."""

from __future__ import annotations

import errno
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import network
from ..guard.denials import Denied


def _request(real: Call, self: Any, method: str, url: Any, **kwargs: Any) -> Any:
    from urllib.parse import urlsplit

    parts = urlsplit(str(url))
    if network.refuses(method, parts.hostname or "a server", parts.path):
        raise Denied(errno.EACCES, f"ddpdoctor's guard refused a {method} request")
    return real(self, method, url, **kwargs)


_NEEDED_FOR = "uploads through aiohttp, which were not held back"


INTEGRATION = Integration(
    "aiohttp", patches={"guard": [wrap("aiohttp", "ClientSession._request", _request, _NEEDED_FOR)]}
)
