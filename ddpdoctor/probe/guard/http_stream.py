"""Follow the plaintext that one connection sends, and take the refused requests out of it."""

from __future__ import annotations

import re
from collections.abc import Callable

from . import answers, request_policy
from .request_policy import Request

_METHODS = b"GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT".split()
_REQUEST_LINE = re.compile(rb"[\r\n]*([A-Za-z-]{3,20}) (\S[^\r\n]*) HTTP/(\d)\.\d\r?\n")
_UNFINISHED_LINE = re.compile(rb"(%b) ((/|http)\S*( [HTP/\d.]*\r?)?)?" % b"|".join(_METHODS))
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_TARGET = re.compile(r"(?:\w+://(?:[^/@]*@)?([^/?]*))?([^?]*)")
_SOCKS_GREETING = re.compile(rb"\x05(\x01.|\x02..|\x03...)|\x04\x01.{6,}\0", re.S)
# After its greeting, a SOCKS client may send a password, and then names the server.
_SOCKS_MESSAGES = 2
_LONGEST_HEAD = 1 << 20
_KEPT_OF_A_BODY = 1 << 22
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class Body:
    """Finds the end of a request's body, and keeps its start if asked to."""

    def __init__(self, headers: dict[str, str], keep: bool) -> None:
        self._is_chunked = "chunked" in headers.get("transfer-encoding", "").lower()
        length = headers.get("content-length", "")
        self._left = int(length) if length.isdecimal() and not self._is_chunked else 0
        self._room = _KEPT_OF_A_BODY if keep else 0
        self._line = b""
        self._is_in_trailer = False
        self.start = bytearray()

    @property
    def is_complete(self) -> bool:
        return not self._left and not self._is_chunked

    def take(self, data: memoryview) -> int:
        """How many of these bytes belong to it."""
        taken = 0
        while taken < len(data) and not self.is_complete:
            taken += self._content(data[taken:]) if self._left else self._framing(data[taken:])
        return taken

    def _content(self, data: memoryview) -> int:
        count = min(self._left, len(data))
        self._left -= count
        self.start += data[: min(count, self._room - len(self.start))]
        return count

    def _framing(self, data: memoryview) -> int:
        part, newline, _ = bytes(data[:256]).partition(b"\n")
        self._line = (self._line + part)[:256]
        if newline:
            line, self._line = self._line.strip(), b""
            size = re.match(rb"[0-9a-fA-F]+", line)
            if self._is_in_trailer:
                self._is_chunked = bool(line)
            elif size:
                self._left = int(size[0], 16)
                self._is_in_trailer = not self._left
        return len(part + newline)


class Stream:
    """`peer` names the other end, for a request that does not."""

    def __init__(self, peer: Callable[[], str]) -> None:
        self._peer = peer
        # Once it has shown itself to be something other than HTTP, it is left alone.
        self.is_foreign = False
        # What the client is to read in the place of the server's bytes.
        self.answer = bytearray()
        # Whether the latest request was refused, so that nothing will come from the server.
        self.is_answered_here = False
        self._head = b""
        self._sent_of_head = 0
        self._request = Request("", "", "")
        self._body: Body | None = None
        self._is_new = True
        self._socks_messages = 0

    @property
    def is_inside_a_request(self) -> bool:
        return self._body is not None

    def take(self, data: memoryview) -> list[bytes | memoryview]:
        """The pieces to send in the place of these bytes."""
        pieces: list[bytes | memoryview] = []
        while data and not self.is_foreign:
            if self._body is None:
                count = self._take_head(data, pieces)
            else:
                count = self._body.take(data)
                if not self.is_answered_here:
                    pieces.append(data[:count])
            data = data[count:]
            if self._body is not None and self._body.is_complete:
                if self.is_answered_here:
                    self.answer += answers.to(self._request._replace(body=bytes(self._body.start)))
                self._body = None
        return [piece for piece in (*pieces, data) if piece]

    def give_up_waiting(self) -> bytes:
        """The client wants a reply to less than a request line, so that was no request."""
        if len(self._head) == self._sent_of_head or _REQUEST_LINE.match(self._head):
            return b""
        self.is_foreign = True
        return self._release(len(self._head))

    def _take_head(self, data: memoryview, pieces: list[bytes | memoryview]) -> int:
        earlier = len(self._head)
        self._head += data[:_LONGEST_HEAD]
        taken = len(self._head) - earlier
        line = _REQUEST_LINE.match(self._head)
        if line is None:
            pieces.append(self._without_a_request_line())
            return taken
        if line[3] != b"1":
            # Its requests are compressed and interleaved, and cannot be taken out one by one.
            self._head = b""
            raise answers.refuse(f"HTTP/2 to {self._peer()}")
        end = _END_OF_HEAD.search(self._head, line.end() - 1)
        if end is None:
            return taken
        self._begin(line, self._head[line.end() : end.end()].decode("latin-1"))
        head = self._release(end.end())
        if not self.is_answered_here:
            pieces.append(head)
        return end.end() - earlier

    def _without_a_request_line(self) -> bytes:
        start = self._head.lstrip(b"\r\n")
        if len(start) < _LONGEST_HEAD and _UNFINISHED_LINE.fullmatch(start):
            return b""
        if any(method.startswith(start) for method in _METHODS):
            # A few letters do no harm, and may be another protocol's whole message.
            unsent = self._head[self._sent_of_head :]
            self._head, self._sent_of_head = start, len(start)
            return b"" if self.is_answered_here and not start else unsent
        if self._is_new and _SOCKS_GREETING.fullmatch(self._head):
            self._socks_messages = _SOCKS_MESSAGES
        elif self._socks_messages:
            self._socks_messages -= 1
        elif self.is_answered_here:
            # The rest of a refused request that did not say how long it is.
            self._release(0)
            return b""
        else:
            self.is_foreign = True
        self._is_new = False
        return self._release(len(self._head))

    def _release(self, end: int) -> bytes:
        unsent = self._head[self._sent_of_head : end]
        self._head, self._sent_of_head = b"", 0
        return unsent

    def _begin(self, line: re.Match[bytes], fields: str) -> None:
        pairs = (field.partition(":") for field in fields.split("\n"))
        headers = {name.strip().lower(): value.strip() for name, _, value in pairs}
        # A request to a proxy has the whole URL.
        authority, path = _TARGET.findall(line[2].decode("latin-1"))[0]
        host = re.sub(r":\d*$", "", authority or headers.get("host", "")).strip("[]")
        self._request = Request(line[1].decode().upper(), host or self._peer(), path)
        self._is_new, self._socks_messages = False, 0
        self.is_answered_here = request_policy.is_refused(self._request)
        self._body = Body(headers, keep=self.is_answered_here)
        if self.is_answered_here:
            answers.record(self._request)
            if headers.get("expect", "").lower() == "100-continue":
                self.answer += _CONTINUE
