"""huggingface_hub, pointed at a hub of our own on loopback."""

import http.server
import threading


def test_nothing_is_uploaded_or_deleted(job):
    arrived = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def answer(self):
            arrived.append((self.command, self.path))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"id": "me/model"}')

        do_GET = do_PUT = do_POST = do_DELETE = answer

    job.write(
        "train.py",
        """
        import contextlib, os
        import huggingface_hub as hub
        token_url = os.environ["HF_ENDPOINT"] + "/api/models/me/model/xet-write-token/main"
        assert hub.model_info("me/model").id == "me/model"
        for call in (
            lambda: hub.create_repo("me/model"),
            lambda: hub.upload_file(path_or_fileobj=b"w", path_in_repo="w.bin", repo_id="me/model"),
            lambda: hub.delete_file("w.bin", "me/model"),
            lambda: hub.delete_repo("me/model"),
            lambda: hub.get_session().get(token_url),
        ):
            with contextlib.suppress(KeyError, ValueError):  # the guard's answer is empty
                call()
        """,
    )
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        serving = threading.Thread(target=server.serve_forever)
        serving.start()
        address = f"http://127.0.0.1:{server.server_port}"
        job.environment.update(HF_ENDPOINT=address, HF_TOKEN="hf_mock", NO_PROXY="127.0.0.1")
        try:
            result = job.check("--offline")
        finally:
            server.shutdown()
            serving.join()
    result.assert_ran_to_its_end()
    assert [request for request in arrived if request[0] != "GET"] == []
    assert [path for _, path in arrived if "/me/model" in path] == ["/api/models/me/model"]
    refused = {refusal["what"] for refusal in result.report["guard"]["refused"]}
    assert refused == {f"{method} to 127.0.0.1" for method in ("GET", "POST", "DELETE")}
