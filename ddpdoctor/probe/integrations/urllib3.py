"""urllib3, below requests, which connects before it tells its connection of the request."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import network


def _request(real: Call, pool: Any, conn: Any, method: str, url: str, *args: Any, **kw: Any) -> Any:
    if network.spare_connecting(conn, method, url):
        conn.is_verified = True  # or it warns of a certificate that it has not seen
    return real(pool, conn, method, url, *args, **kw)


INTEGRATION = Integration(
    "urllib3",
    patches={
        "guard": [wrap("urllib3.connectionpool", "HTTPConnectionPool._make_request", _request)]
    },
)
