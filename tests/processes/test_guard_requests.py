"""Requests that change things, from the standard library's clients and from bare sockets."""

import textwrap

import pytest

from ..servers import refused_in, serving, serving_to, without_proxies
from ..support import FORK_ONLY

CLIENTS = r"""
import asyncio, http.client, os, select, socket, ssl, threading, urllib.request
from urllib.parse import urlsplit

assert os.environ["WANDB_MODE"] == "disabled"
tls = ssl.create_default_context(cafile=os.environ["CERTIFICATE"])
tls.set_alpn_protocols(["h2", "http/1.1"])
LARGE = b"secret" * 2_000_000
GET = b"GET /read HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
PUT = b"PUT /secret HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n" % len(LARGE)
with open("weights", "wb") as file:
    file.write(LARGE)

def connect(url):
    channel = socket.create_connection(("127.0.0.1", url.port))
    if url.scheme == "https":
        channel = tls.wrap_socket(channel, server_hostname="127.0.0.1")
        assert channel.selected_alpn_protocol() == "http/1.1"
    return channel

def body_from(channel):
    response = http.client.HTTPResponse(channel)
    response.begin()
    assert response.status == 200
    return response.read()

def with_urllib(url):
    for method in ("POST", "PUT", "PATCH", "DELETE", "MKCOL"):
        request = urllib.request.Request(url.geturl(), b"secret", method=method)
        assert urllib.request.urlopen(request, context=tls).status == 200

def kept_alive(url, through=None):
    port = (through or url).port
    if url.scheme == "https":
        client = http.client.HTTPSConnection("127.0.0.1", port, context=tls)
    else:
        client = http.client.HTTPConnection("127.0.0.1", port)
    if through:
        client.set_tunnel("127.0.0.1", url.port)
    for body in (LARGE, iter([b"secret", GET, LARGE])):
        for method, content in (("GET", None), ("POST", body), ("GET", None)):
            client.request(method, "/read" if method == "GET" else "/secret", content)
            assert (client.getresponse().read() == b"hello") == (method == "GET")
    client.close()

def by_hand(url):
    with connect(url) as channel, open("weights", "rb") as file:
        channel.sendall(GET)
        assert body_from(channel) == b"hello"
        for piece in (PUT[:6], PUT[6:30], PUT[30:], b"Expect: 100-continue\r\n\r\n"):
            channel.send(piece)
        assert channel.recv(99).startswith(b"HTTP/1.1 100 ")
        channel.sendfile(file)
        assert body_from(channel) == b""
    with connect(url) as channel:
        if url.scheme == "https":
            channel.write(PUT + b"\r\n" + LARGE)
        else:
            channel.sendmsg([PUT, b"\r\n", LARGE])
        select.select([channel], [], [])
        assert b"".join(iter(lambda: channel.recv(9), b"")).startswith(b"HTTP/1.1 200 ")

async def with_asyncio(url):
    secure = tls if url.scheme == "https" else None
    reader, writer = await asyncio.open_connection("127.0.0.1", url.port, ssl=secure)
    writer.write(GET)
    await reader.readuntil(b"hello")
    writer.write(PUT + b"Expect: 100-continue\r\n\r\n")
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100 ")
    with open("weights", "rb") as file:
        await asyncio.get_running_loop().sendfile(writer.transport, file)
    assert (await reader.read()).startswith(b"HTTP/1.1 200 ")
    writer.close()

def a_long_query(url):
    async def ask():
        secure = tls if url.scheme == "https" else None
        reader, writer = await asyncio.open_connection("127.0.0.1", url.port, ssl=secure)
        query = b"POST /_search HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n" + bytes(9_000_000)
        writer.write(query)
        await reader.readuntil(b"hello")
        writer.write(PUT + b"\r\n" + LARGE)
        assert (await reader.read()).startswith(b"HTTP/1.1 200 ")
        writer.close()
    asyncio.run(ask())

for url in map(urlsplit, (os.environ["PLAIN"], os.environ["SECURE"])):
    with_urllib(url)
    kept_alive(url)
    kept_alive(url, through=urlsplit(os.environ["VIA"]))
    by_hand(url)
    asyncio.run(with_asyncio(url))
    a_long_query(url)

# Other protocols are left alone, even where they look like HTTP for a while.
for messages in ([b"\0\0\0\7", PUT + b"\r\n"], [b"P", b"PUT key\n"], [b"PUT /key"]):
    near, far = socket.socketpair()
    echo = threading.Thread(target=lambda: [far.sendall(b">" + far.recv(999)) for _ in messages])
    echo.start()
    for message in messages:
        near.sendall(message)
        assert near.recv(999) == b">" + message
    echo.join()
"""


def test_uploads_do_not_arrive_and_downloads_do(job):
    job.write("train.py", CLIENTS)
    with serving_to(job) as (plain, secure, proxy):
        result = job.check("--offline")
    result.assert_ran_to_its_end()
    for server in (plain, secure):
        assert server.requests == [("GET", "/read")] * 10 + [("POST", "/_search")]
        assert b"secret" not in server.heard and b"PUT" not in server.heard
        assert server.heard.count(b"\0") == 9_000_000
    assert proxy.methods() == {"CONNECT"}
    methods = ("POST", "PUT", "PATCH", "DELETE", "MKCOL")
    assert refused_in(result) == {f"{method} to 127.0.0.1" for method in methods}


def test_a_sample_may_post_but_no_thread_beside_it(job):
    job.script("""
        import threading, urllib.request
        def post(path):
            return urllib.request.urlopen(os.environ["SERVER"] + path, b"x").read()
        class Remote(Numbers):
            def __getitem__(self, i):
                uploader = threading.Thread(target=post, args=("/upload",))
                uploader.start()
                uploader.join()
                assert post("/sample") == b"hello"
                return i
        loader = DataLoader(Remote(4), num_workers=1)
        list(loader)
    """)
    without_proxies(job)
    with serving() as server:
        job.environment["SERVER"] = server.url
        result = job.check("--offline", *FORK_ONLY, "--workers", "0,1")
    result.assert_healthy("loader")
    assert set(server.requests) == {("POST", "/sample")}


def run_with_a_server(job, lines):
    job.write(
        "site-packages/service.py",
        """
        import os, urllib.request
        def register(name):
            assert name
            text = urllib.request.urlopen(os.environ["SERVER"], b"x").read().decode()
            return int(text)
        """,
    )
    header = "import json, os, service, socket\nfrom urllib.request import urlopen\n"
    job.write("train.py", lines, header + "url = os.environ['SERVER']\n")
    without_proxies(job)
    with serving() as server:
        job.environment.update(SERVER=server.url, PYTHONPATH=str(job.folder / "site-packages"))
        result = job.check("--offline")
    assert server.methods() <= {"GET"} and b"PRI" not in server.heard
    return result


# Far enough that nothing is guessed from how near an error is to the request.
LATER = "\n" * 9


@pytest.mark.parametrize(
    "lines",
    [
        "service.register('run')",
        "number = int(urlopen(url, b'x').read())",
        f"def start(): return json.load(urlopen(url, b'x'))\nrun = start(){LATER}run['id']",
        f"reply = urlopen(url, b'x'){LATER}assert reply.status == 201",
    ],
    ids=["in the call", "on its line", "a missing key", "the response"],
)
def test_an_answer_that_lacks_something_is_not_the_jobs_fault(job, lines):
    result = run_with_a_server(job, lines)
    assert (result.status, result.report["findings"]) == (3, [])
    assert "`POST to 127.0.0.1`, and the job needs more than the answer" in result.not_examined


@pytest.mark.parametrize(
    "mistake",
    [
        "{}['id']",
        f"real = urlopen(url){LATER}assert real.status == 201",
        textwrap.dedent("""
            try:
                service.register('run')
            except ValueError:
                pass
        """)
        + f"{LATER}service.register('')",
    ],
    ids=["its own key", "a real response", "another call"],
)
def test_a_mistake_after_a_refusal_is_still_found(job, mistake):
    result = run_with_a_server(job, f"reply = urlopen(url, b'x'){LATER}{mistake}")
    assert (result.status, len(result.alarms())) == (1, 1)


def test_http_2_is_no_way_round(job):
    result = run_with_a_server(
        job,
        r"""
        channel = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
        channel.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        """,
    )
    assert (result.status, result.report["findings"]) == (3, [])
    assert "the guard refused HTTP/2 to 127.0.0.1" in result.not_examined


def test_an_e_mail_is_not_sent(job):
    # Without the guard this fails, as there is no connection.
    job.write("train.py", "import smtplib\nsmtplib.SMTP().sendmail('me', 'you', 'done')")
    result = job.check("--offline")
    result.assert_ran_to_its_end()
    assert refused_in(result) == {"an e-mail"}


def test_a_tracker_that_is_turned_off_still_has_its_folder(job):
    job.write(
        "wandb.py",
        """
        import types
        def init(mode):
            return types.SimpleNamespace(dir=f"runs/{mode}/files")
    """,
    )
    job.write("train.py", "import wandb\nopen(wandb.init(mode='online').dir + '/model.pt', 'w')")
    result = job.check("--offline")
    result.assert_ran_to_its_end()
    assert "runs/disabled" in result.stdout
