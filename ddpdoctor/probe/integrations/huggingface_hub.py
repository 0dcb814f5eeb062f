"""The Hugging Face hub, whose uploads get answers from which it can go on."""

from __future__ import annotations

import json
import os
import re
import zlib
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, replace, wrap
from ..core.process import process
from ..guard import answers, request_policy
from ..guard.request_policy import Upload

# The library puts its own endpoint in the place of this one.
_SITE = "https://huggingface.co"
# The owner of a repository whose name has none. Only the hub knows whose the token is.
_OWNER = "ddpdoctor-rehearsal"
_COMMIT = "0" * 40
_REPOSITORY = r"/api/(model|dataset|space)s/([^/]+(?:/[^/]+)?)"
_API_READ = re.compile(r"/api/(model|dataset|space)s/([^/]+/[^/]+)(?:/([\w-]+)(.*))?$")
_DOWNLOAD = re.compile(r"(?:/(dataset|space)s)?/([^/]+/[^/]+)/(resolve)/")


def _note(kind: str, name: str) -> str:
    return f"hub-{kind}-{zlib.crc32(name.encode())}"


def _changed(kind: str, name: str) -> str:
    """Remember, for all of the job's processes, that the hub lacks a change. Gives the URL."""
    process.claim(_note(kind, name))
    return f"{_SITE}/{name}" if kind == "model" else f"{_SITE}/{kind}s/{name}"


def _create(found: re.Match[str], body: bytes) -> Any:
    asked = json.loads(body)
    name = f"{asked.get('organization') or _OWNER}/{asked['name']}"
    return {"url": _changed(asked.get("type") or "model", name), "name": name}


def _plan_upload(found: re.Match[str], body: bytes) -> Any:
    """An ignored file is left out of the commit, so that no large file is read or sent."""
    paths = [file["path"] for file in json.loads(body)["files"]]
    return {"files": [{"path": path, "uploadMode": "lfs", "shouldIgnore": True} for path in paths]}


def _commit(found: re.Match[str], body: bytes) -> Any:
    url = _changed(found[1], found[2])
    return {
        "commitUrl": f"{url}/commit/{_COMMIT}",
        "commitOid": _COMMIT,
        "pullRequestUrl": f"{url}/discussions/1",
    }


def _add_reference(found: re.Match[str], body: bytes) -> Any:
    _changed(found[1], found[2])
    return {}


def _check_status(real: Call, response: Any, *args: Any, **kwargs: Any) -> Any:
    """A repository that only the guard has created reads as an empty one."""
    if response.status_code not in (401, 404):
        return real(response, *args, **kwargs)
    path = str(response.url).partition("?")[0]
    found = _API_READ.search(path) or _DOWNLOAD.search(path)
    if not found or not os.path.exists(process.folder.note(_note(found[1] or "model", found[2]))):
        return real(response, *args, **kwargs)
    name, part = found[2], found[3]
    info: dict[str, Any] = {"id": name, "sha": _COMMIT, "siblings": [], "private": True}
    references: dict[str, Any] = {"branches": [], "converts": [], "tags": [], "pullRequests": []}
    empty = {None: info, "revision": info, "refs": references, "tree": [], "paths-info": []}
    # What follows is a revision, and then perhaps a folder.
    is_in_the_tree = part == "resolve" or (part == "tree" and found[4].count("/") > 1)
    if is_in_the_tree:
        response.status_code, response.headers["X-Error-Code"] = 404, "EntryNotFound"
    elif part in empty:
        response.status_code, response._content = 200, json.dumps(empty[part]).encode()
    try:
        return real(response, *args, **kwargs)
    except Exception as error:
        answers.blame(error, f"the job reads from {name} on the hub, where the guard sent nothing")
        raise


INTEGRATION = Integration(
    "huggingface_hub",
    "2.8",
    patches={
        "guard": [
            # With Xet, a folder is uploaded from native code. Downloads ask elsewhere, and keep it.
            replace("huggingface_hub.hf_api", "is_xet_available", lambda real: lambda: False),
            wrap("huggingface_hub.utils._http", "hf_raise_for_status", _check_status),
        ]
    },
    tells={
        request_policy.READING_POSTS: ["/paths-info/"],
        request_policy.UPLOADS: [
            Upload("POST", "/api/repos/create", _create),
            Upload("POST", "/api/validate-yaml", lambda found, body: {}),
            Upload("POST", f"{_REPOSITORY}/preupload/[^/]+", _plan_upload),
            Upload("POST", f"{_REPOSITORY}/commit/[^/]+", _commit),
            Upload("POST", f"{_REPOSITORY}/(branch|tag)/[^/]+", _add_reference),
            # With this token, native code could upload.
            Upload("GET", "/xet-write-token(/.*)?"),
        ],
    },
)
