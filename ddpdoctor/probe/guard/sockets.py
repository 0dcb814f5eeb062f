"""Put the guard below every HTTP client: where plaintext is written to a socket, or to TLS."""

from __future__ import annotations

import contextlib
import errno
import sys
import threading
import traceback
import weakref
from typing import Any

from ..core.patching import Call, Patch, wrap
from .http_stream import Stream

_NEEDED_FOR = "requests that change things, which were not held back"
# How long an answer may lie unread before the client is taken to be waiting in select().
_UNREAD_SECONDS = 1.0
_SHUT_RD = 0
_SOCK_STREAM = 1


class Connection:
    """A socket, a TLS socket, or a TLS object, which leaves the sending to its owner."""

    def __init__(self, channel: Any) -> None:
        # The channel is the key to this, and would never be closed if this kept it alive.
        self._channel = weakref.ref(channel)
        self._is_socket = hasattr(channel, "fileno")
        self.stream = Stream(self._peer)
        self.stream.is_foreign = self._is_socket and channel.type != _SOCK_STREAM
        # Bytes that were judged, but that the system did not take. The client offers them again.
        self._cleared = 0
        self._waker: threading.Timer | None = None

    def send(self, data: Any, send: Call) -> Any:
        """Answers as `send` does: with a count, or with None if that sends everything."""
        view = _as_bytes(data)
        cleared, new = view[: self._cleared], view[self._cleared :]
        pieces = self.stream.take(new)
        if _are_all_of(pieces, new):
            self._cleared += len(new)
            count = send(data)
            self._cleared -= len(view) if count is None else count
            return count
        self._cleared = 0
        self._send_whole(b"".join([cleared, *pieces]), send)
        if self.stream.answer:
            self._wake_reader()
        return len(view)

    def _send_whole(self, data: bytes, send: Call) -> None:
        """The client counts these bytes as sent, and will not offer them again."""
        rest = memoryview(data)
        while rest:
            try:
                count = send(rest)
            except OSError as error:
                is_full = type(error).__name__ in ("BlockingIOError", "SSLWantWriteError")
                if not (is_full and self._is_socket):
                    raise
                import select

                room = select.poll()
                room.register(self._socket(), select.POLLOUT)
                room.poll()
            else:
                rest = rest[len(rest) if count is None else count :]

    def before_reading(self) -> None:
        held = self.stream.give_up_waiting()
        if held:
            channel = self._socket()
            self._send_whole(held, channel.send if self._is_socket else channel.write)

    def read(self, size: int, peek: bool = False) -> bytes:
        """From the made-up answer. After that the connection seems closed, as the answer says."""
        if self._waker is not None:
            self._waker.cancel()
        answer = self.stream.answer
        if not answer and self.stream.is_inside_a_request and not self._blocks():
            if hasattr(self._socket(), "cipher"):
                raise sys.modules["ssl"].SSLWantReadError(2, "The operation did not complete")
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        data = bytes(answer[:size])
        if not peek:
            del answer[:size]
        return data

    def _socket(self) -> Any:
        return self._channel()

    def _blocks(self) -> bool:
        return self._is_socket and self._socket().gettimeout() != 0

    def _peer(self) -> str:
        name = getattr(self._socket(), "server_hostname", None)
        with contextlib.suppress(AttributeError, OSError):
            name = name or self._socket().getpeername()
        return str((name[0] if isinstance(name, tuple) else name) or "a server")

    def _wake_reader(self) -> None:
        """No byte will arrive to tell a client which waits for one that there is an answer."""
        if not self._is_socket:
            _wake_event_loop()
        elif not self._blocks():
            self._make_readable()
        elif self._waker is None or self._waker.finished.is_set():
            # Most such clients just read, and some then go on to use the connection.
            self._waker = threading.Timer(_UNREAD_SECONDS, self._make_readable)
            self._waker.daemon = True
            with contextlib.suppress(RuntimeError):  # no thread starts while Python shuts down
                self._waker.start()

    def _make_readable(self) -> None:
        channel = self._socket()
        if channel is not None:
            with contextlib.suppress(OSError):
                # A TLS socket's own method would also forget that it is one.
                sys.modules["socket"].socket.shutdown(channel, _SHUT_RD)


def _wake_event_loop() -> None:
    """asyncio reads from a TLS object only when it is told that bytes have come."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") != "asyncio.sslproto":
            continue
        protocol = frame.f_locals["self"]
        if hasattr(protocol, "buffer_updated"):
            protocol._loop.call_soon(protocol.buffer_updated, 0)
            return
        if hasattr(protocol, "data_received"):  # before Python 3.11
            protocol._loop.call_soon(_wake_unless_paused, protocol)
            return


def _wake_unless_paused(protocol: Any) -> None:
    transport = protocol._transport
    if transport is None or transport.is_closing():
        return
    if transport.is_reading():
        protocol.data_received(b"")
    else:
        protocol._loop.call_later(0.01, _wake_unless_paused, protocol)


def _as_bytes(data: Any) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")


def _are_all_of(pieces: list[bytes | memoryview], data: memoryview) -> bool:
    """Bytes that were held back earlier can only be at the front."""
    is_as_long = sum(map(len, pieces)) == len(data)
    return is_as_long and (
        not pieces or isinstance(pieces[0], memoryview) or _leads(pieces[0], data)
    )


def _leads(piece: bytes, data: memoryview) -> bool:
    return piece == bytes(data[: len(piece)])


_connections: weakref.WeakKeyDictionary[Any, Connection] = weakref.WeakKeyDictionary()


def _watched(channel: Any) -> Connection | None:
    """None if it is known not to speak HTTP."""
    connection = _connections.get(channel)
    if connection is None:
        connection = _connections[channel] = Connection(channel)
    return None if connection.stream.is_foreign else connection


def _answered_here(channel: Any) -> Connection | None:
    connection = _connections.get(channel)
    if connection is None or connection.stream.is_foreign:
        return None
    connection.before_reading()
    return connection if connection.stream.answer or connection.stream.is_answered_here else None


def _send(real: Call, channel: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    connection = _watched(channel)
    if connection is None:
        return real(channel, data, *args, **kwargs)
    return connection.send(data, lambda piece: real(channel, piece, *args, **kwargs))


def _send_all(real: Call, channel: Any, data: Any, *args: Any) -> None:
    _send(real, channel, data, *args)


def _send_encrypted(real: Call, channel: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    if channel._sslobj is None:  # it passes the call on to the plain socket
        return real(channel, data, *args, **kwargs)
    return _send(real, channel, data, *args, **kwargs)


def _send_buffers(real: Call, channel: Any, buffers: Any, *args: Any) -> Any:
    connection = _watched(channel)
    if connection is None:
        return real(channel, buffers, *args)
    return connection.send(b"".join(buffers), lambda piece: real(channel, [piece], *args))


def _send_file(real: Call, channel: Any, *args: Any, **kwargs: Any) -> Any:
    """The system call would take the file past the guard."""
    send = type(channel)._sendfile_use_send if _watched(channel) else real
    return send(channel, *args, **kwargs)


def _send_file_in_loop(real: Call, loop: Any, channel: Any, *args: Any) -> Any:
    if _watched(channel):
        # asyncio then reads the file and sends its bytes.
        raise sys.modules["asyncio"].SendfileNotAvailableError(
            "ddpdoctor's guard must see the file"
        )
    return real(loop, channel, *args)


def _receive(real: Call, channel: Any, size: int, flags: int = 0) -> Any:
    connection = _answered_here(channel)
    if connection is None:
        return real(channel, size, flags)
    return connection.read(size, peek=bool(flags & sys.modules["socket"].MSG_PEEK))


def _receive_into(real: Call, channel: Any, buffer: Any, nbytes: int = 0, flags: int = 0) -> Any:
    connection = _answered_here(channel)
    if connection is None:
        return real(channel, buffer, nbytes, flags)
    return _fill(buffer, nbytes, connection)


def _read_encrypted(real: Call, channel: Any, len: int = 1024, buffer: Any = None) -> Any:
    connection = _answered_here(channel)
    if connection is None:
        return real(channel, len, buffer)
    return connection.read(len) if buffer is None else _fill(buffer, len, connection)


def _fill(buffer: Any, size: int, connection: Connection) -> int:
    view = _as_bytes(buffer)
    data = connection.read(min(size, len(view)) if size > 0 else len(view))
    if data:
        view[: len(data)] = data
    return len(data)


def _offer_protocols(real: Call, context: Any, alpn_protocols: Any) -> Any:
    """Without the offer of HTTP/2, client and server agree on HTTP/1.1."""
    return real(context, [name for name in alpn_protocols if name != "h2"])


PATCHES: list[Patch] = [
    wrap("socket", "socket.send", _send, _NEEDED_FOR),
    wrap("socket", "socket.sendall", _send_all, _NEEDED_FOR),
    wrap("socket", "socket.sendmsg", _send_buffers, _NEEDED_FOR),
    wrap("socket", "socket.sendfile", _send_file, _NEEDED_FOR),
    wrap("socket", "socket.recv", _receive, _NEEDED_FOR),
    wrap("socket", "socket.recv_into", _receive_into, _NEEDED_FOR),
    # A TLS socket's other methods go through these three.
    wrap("ssl", "SSLSocket.send", _send_encrypted, _NEEDED_FOR),
    wrap("ssl", "SSLSocket.write", _send_encrypted, _NEEDED_FOR),
    wrap("ssl", "SSLSocket.read", _read_encrypted, _NEEDED_FOR),
    wrap("ssl", "SSLObject.write", _send, _NEEDED_FOR),
    wrap("ssl", "SSLObject.read", _read_encrypted, _NEEDED_FOR),
    wrap("ssl", "SSLContext.set_alpn_protocols", _offer_protocols),
    wrap("asyncio.unix_events", "SelectorEventLoop._sock_sendfile_native", _send_file_in_loop),
]
