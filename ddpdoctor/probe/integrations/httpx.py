"""httpx and httpx2, whose refused requests are answered before they connect."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, Patch, wrap
from ..guard import answers
from ..guard.request_policy import Request, is_refused


def _patches(package: str) -> list[Patch]:
    def refusal(sent: Any) -> Any:
        library, request = sys.modules[package], Request(sent.method, sent.url.host, sent.url.path)
        if not is_refused(request):
            return None
        with contextlib.suppress(library.RequestNotRead):  # a stream, which no answer depends on
            request = request._replace(body=sent.content)
        answers.record(request)
        headers, body = answers.made_up(request)
        return library.Response(200, headers=headers, content=body)

    def send(real: Call, self: Any, request: Any) -> Any:
        return refusal(request) or real(self, request)

    async def send_async(real: Call, self: Any, request: Any) -> Any:
        return refusal(request) or await real(self, request)

    return [
        wrap(package, "HTTPTransport.handle_request", send),
        wrap(package, "AsyncHTTPTransport.handle_async_request", send_async),
    ]


INTEGRATION = Integration("httpx", patches={"guard": [*_patches("httpx"), *_patches("httpx2")]})
