"""httpx, and its successor httpx2, through which huggingface_hub sends."""

from __future__ import annotations

import sys
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, Patch, wrap
from ..guard import network


def _patches(package: str) -> list[Patch]:
    def refusal(request: Any) -> Any:
        """An empty success in the place of an upload's answer, so that the script goes on."""
        if network.refuses(request.method, request.url.host, request.url.path):
            return sys.modules[package].Response(200, content=network.answer(request.method))
        return None

    def send(real: Call, self: Any, request: Any) -> Any:
        return refusal(request) or real(self, request)

    async def send_async(real: Call, self: Any, request: Any) -> Any:
        return refusal(request) or await real(self, request)

    needed_for = f"uploads through {package}, which were not held back"
    return [
        wrap(package, "HTTPTransport.handle_request", send, needed_for),
        wrap(package, "AsyncHTTPTransport.handle_async_request", send_async, needed_for),
    ]


INTEGRATION = Integration("httpx", patches={"guard": [*_patches("httpx"), *_patches("httpx2")]})
