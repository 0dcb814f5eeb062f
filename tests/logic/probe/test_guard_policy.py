"""Which commands and requests the guard holds back. Nothing here is run or sent."""

import pytest

from ddpdoctor.evidence import Refusal


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("sbatch job.sh", "scheduler"),
        ("scontrol show hostnames", None),
        ("pip3.11 install thing", "installer"),
        ("pip freeze", None),
        ("git -C repo push", "git write"),
        ("git branch -D old", "git write"),
        ("git -C repo rev-parse HEAD", None),
        ("git config user.name", None),
        ("aws s3 cp model.pt s3://bucket/", "upload"),
        ("aws s3 cp s3://bucket/data.tar .", None),
        ("curl -T model.pt http://127.0.0.1/", "upload"),
        ("curl -O http://127.0.0.1/data.tar", None),
        ("nvidia-smi", None),
    ],
)
def test_a_command(probe, command, kind):
    name, *arguments = command.split()
    assert probe["guard.commands"].refuse(name, arguments) is (kind is not None)
    assert [refusal.kind for refusal in probe.records(Refusal)] == ([kind] if kind else [])


def test_a_refused_command_is_recorded_without_its_secret(probe):
    probe["guard.commands"].refuse("git", ["push", "https://me:hunter2@example.invalid/repo"])
    assert [r.what for r in probe.records(Refusal)] == ["git push https://example.invalid/..."]


@pytest.mark.parametrize(
    ("method", "path", "is_refused"),
    [
        ("GET", "/me/model/resolve/main/config.json", False),
        ("POST", "/api/models/me/model/paths-info/main", False),
        ("POST", "/oauth/token", False),
        ("POST", "/api/models/me/model/commit/main", True),
        ("delete", "/api/repos/delete", True),
        ("GET", "/api/models/me/model/xet-write-token/main", True),
    ],
)
def test_a_request(probe, method, path, is_refused):
    assert probe.with_integrations()["guard.network"].refuses(method, "hub", path) is is_refused
