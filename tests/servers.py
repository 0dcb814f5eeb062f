"""HTTP servers on loopback that note every byte which reaches them."""

import contextlib
import http.server
import io
import select
import socket
import ssl
import subprocess
import threading
from urllib.parse import urlsplit


def say_hello(method, path):
    return 200, {}, b"hello"


class Server(http.server.ThreadingHTTPServer):
    """It is also a proxy, for loopback only. `answer` gives the status, headers and body."""

    # Closing it waits for every connection, so what it has heard is then complete.
    daemon_threads = False

    def __init__(self, answer, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.tls = answer, tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self.heard = [], bytearray()

    def finish_request(self, request, address):
        with contextlib.suppress(OSError):  # clients hang up without ceremony
            channel = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            with channel:
                super().finish_request(channel, address)

    def methods(self):
        return {method for method, _ in self.requests}


class _Listener(io.RawIOBase):
    def __init__(self, channel, heard):
        self.channel, self.heard = channel, heard

    def readable(self):
        return True

    def readinto(self, buffer):
        count = self.channel.recv_into(buffer)
        self.heard += buffer[:count]
        return count


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.rfile.close()
        self.rfile = io.BufferedReader(_Listener(self.connection, self.server.heard))

    def respond(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.answer(self.command, path)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def do_CONNECT(self):
        self.server.requests.append((self.command, self.path))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(answer=say_hello, tls=None):
    with Server(answer, tls) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def without_proxies(job):
    for name in [name for name in job.environment if name.lower().endswith("_proxy")]:
        del job.environment[name]


@contextlib.contextmanager
def serving_to(job):
    """A plain server, one with TLS and a proxy, which the job finds in variables."""
    key, certificate = job.root / "key.pem", job.root / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    make += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    make += " -addext keyUsage=digitalSignature,keyCertSign"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    tls.set_alpn_protocols(["h2", "http/1.1"])
    without_proxies(job)
    with serving() as plain, serving(tls=tls) as secure, serving() as proxy:
        job.environment.update(
            PLAIN=plain.url, SECURE=secure.url, VIA=proxy.url, CERTIFICATE=str(certificate)
        )
        yield plain, secure, proxy


def refused_in(result):
    return {refusal["what"] for refusal in result.report["guard"]["refused"]}
