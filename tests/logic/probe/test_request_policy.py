"""Which requests are refused, and how they are taken out of what a connection sends."""

import multiprocessing

import pytest

from ddpdoctor.evidence.job import Refusal


def is_refused(probe, method, path):
    policy = probe["guard.request_policy"]
    return policy.is_refused(policy.Request(method, "hub", path))


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/me/model/resolve/main/config.json", False),
        ("POST", "/api/models/me/model/paths-info/main", False),
        ("POST", "/oauth/token", False),
        ("PUT", "/latest/api/token", False),
        ("PUT", "/bucket/oauth/token", True),
        ("POST", "/api/models/me/model/commit/main", True),
        ("POST", "/api/models/me/token/commit/main", True),
        ("DELETE", "/api/repos/delete", True),
        ("MOVE", "/file", True),
        ("GET", "/api/models/me/model/xet-write-token/main", True),
        ("GET", "/api/models/me/model/xet-read-token/main", False),
    ],
)
def test_a_request(probe, method, path, expected):
    assert is_refused(probe.with_integrations(), method, path) is expected


def test_a_worker_may_post_for_data_but_not_upload(probe):
    probe.with_integrations().process.become_worker()
    assert not is_refused(probe, "POST", "/sample")
    assert is_refused(probe, "PUT", "/sample")
    assert is_refused(probe, "POST", "/api/repos/create")


def test_a_worker_that_is_importing_the_script_may_not_post(probe, monkeypatch):
    probe.process.become_worker()
    monkeypatch.setattr(multiprocessing.current_process(), "_inheriting", True, raising=False)
    assert is_refused(probe, "POST", "/runs")


GET = b"GET /a HTTP/1.1\r\nHost: hub\r\n\r\n"
POST = b"POST /a?then=/token HTTP/1.1\r\nHost: hub:80\r\nContent-Length: 4\r\n\r\nbody"
CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n%x;a=b\r\n%b\r\n0\r\nSum: 1\r\n\r\n"
CHUNKED = b"PUT /a HTTP/1.1\r\nHost: hub\r\n" + CHUNKS % (len(GET), GET)
QUERY = b"POST /_search HTTP/1.1\r\nHost: hub\r\n" + CHUNKS % (len(POST), POST)


def follow(probe, writes):
    stream = probe["guard.http_stream"].Stream(lambda: "peer")
    sent = b"".join(piece for data in writes for piece in stream.take(memoryview(data)))
    return sent, stream.answer.count(b"HTTP/1.1 200 OK")


@pytest.mark.parametrize("refused", [POST, CHUNKED])
def test_a_refused_request_is_taken_out_wherever_the_writes_divide_it(probe, refused):
    whole = GET + refused + QUERY + GET
    for cut in range(len(whole)):
        # The letters of a method that come alone are not yet known to be one.
        early = (
            whole[len(GET) : cut] if refused.split()[0].startswith(whole[len(GET) : cut]) else b""
        )
        assert follow(probe, [whole[:cut], whole[cut:]]) == (GET + early + QUERY + GET, 1), cut


@pytest.mark.parametrize(
    ("request_", "what"),
    [
        (POST, "POST to hub"),
        (b"delete /a HTTP/1.0\n\n", "DELETE to peer"),
        (b"PUT http://me:word@[::1]:80/a b HTTP/1.1\r\nHost: proxy\r\n\r\n", "PUT to ::1"),
    ],
)
def test_a_refusal_names_the_method_and_the_host(probe, request_, what):
    assert follow(probe, [request_]) == (b"", 1)
    assert [refusal.what for refusal in probe.records(Refusal)] == [what]


@pytest.mark.parametrize(
    "opening",
    [[b"CONNECT hub:80 HTTP/1.1\r\n\r\n"], [b"\5\1\0", b"\5\1\0\3\3hub\0\x50"]],
    ids=["CONNECT", "SOCKS"],
)
def test_a_request_in_a_tunnel_is_refused(probe, opening):
    assert follow(probe, [*opening, POST]) == (b"".join(opening), 1)


@pytest.mark.parametrize("opening", [b"\0\0\0\x40", b"GET key\r\n", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_another_protocol_may_carry_what_looks_like_a_request(probe, opening):
    assert follow(probe, [opening, POST]) == (opening + POST, 0)
