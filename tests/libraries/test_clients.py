"""Every HTTP client reads through the guard, and none gets a change past it."""

from ..servers import refused_in, serving_to
from ..support import free_port

CLIENTS = """
import asyncio, os, ssl
import aiohttp, httpx, httpx2, requests, uvloop

certificate = os.environ["CERTIFICATE"]
LARGE = b"secret" * 1_000_000

def tls():
    return ssl.create_default_context(cafile=certificate)

async def chunks():
    for chunk in (b"secret", LARGE):
        await asyncio.sleep(0)
        yield chunk

def with_requests(url, proxy):
    options = {"verify": certificate, "proxies": {"all": proxy} if proxy else None}
    with requests.Session() as client:
        for body in (LARGE, iter([b"secret", LARGE])):
            assert client.get(url, **options).text == "hello"
            assert client.post(url, body, **options).json() == {}
        assert client.get(url, **options).text == "hello"

def with_httpx(library, url, proxy):
    with library.Client(verify=tls(), proxy=proxy, http2=True, timeout=None) as client:
        for body in (LARGE, iter([b"secret", LARGE])):
            assert client.get(url).text == "hello"
            assert client.post(url, content=body).json() == {}
        assert client.get(url).text == "hello"

async def with_async_httpx(library, url, proxy):
    async with library.AsyncClient(verify=tls(), proxy=proxy, http2=True, timeout=None) as client:
        for body in (LARGE, chunks()):
            assert (await client.get(url)).text == "hello"
            assert (await client.post(url, content=body)).json() == {}
        assert (await client.get(url)).text == "hello"

async def with_aiohttp(url, proxy):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls()), proxy=proxy) as client:
        for options in ({"data": chunks()}, {"data": LARGE, "expect100": True}):
            assert await (await client.get(url)).text() == "hello"
            assert await (await client.post(url, **options)).json() == {}
        assert await (await client.get(url)).text() == "hello"

for url in (os.environ["PLAIN"], os.environ["SECURE"]):
    for proxy in (None, os.environ["VIA"]):
        with_requests(url, proxy)
        for library in (httpx, httpx2):
            with_httpx(library, url, proxy)
            asyncio.run(with_async_httpx(library, url, proxy))
        asyncio.run(with_aiohttp(url, proxy))
        uvloop.run(with_aiohttp(url, proxy))
"""
READS = [("GET", "/")] * 3 * 7


def test_reads_arrive_and_changes_do_not(job):
    job.write("train.py", CLIENTS)
    with serving_to(job) as (plain, secure, proxy):
        result = job.check("--offline")
    result.assert_ran_to_its_end()
    # The proxy answers plain requests itself, and passes on those with TLS.
    assert (plain.requests, secure.requests) == (READS, READS * 2)
    assert proxy.methods() == {"GET", "CONNECT"}
    for server in (plain, secure, proxy):
        assert b"secret" not in server.heard and b"POST" not in server.heard
    assert refused_in(result) == {"POST to 127.0.0.1"}


def test_a_refused_request_needs_no_server(job):
    job.write(
        "train.py",
        f"""
        import urllib.request, httpx, httpx2, requests
        for url in ("http://127.0.0.1:{free_port()}/", "https://127.0.0.1:{free_port()}/"):
            assert urllib.request.urlopen(url, b"secret").status == 200
            for client in (requests, httpx, httpx2):
                assert client.post(url, json="secret").json() == {{}}
        """,
    )
    job.environment["NO_PROXY"] = job.environment["no_proxy"] = "127.0.0.1"
    job.check("--offline").assert_ran_to_its_end()
