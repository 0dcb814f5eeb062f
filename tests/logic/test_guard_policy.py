"""Which commands the guard holds back, and how it reads command lines. Nothing here is run."""

import re
from pathlib import Path

import pytest

from ddpdoctor.protocol.plan import RunFolder
from ddpdoctor.runner import caches
from ddpdoctor.runner.guard import interpreters, policy, wrappers
from ddpdoctor.runner.guard.abi import ABIS


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("sbatch job.sh", "refuse"),
        ("scontrol show hostnames", "reads"),
        ("pip3.11 install thing", "refuse"),
        ("pip freeze", "reads"),
        ("uv pip install thing", "refuse"),
        ("uv pip list", "reads"),
        ("conda shell.posix activate base", "reads"),
        ("conda env create", "refuse"),
        ("conda run -n base python train.py", "wraps"),
        ("poetry -C project run python train.py", "wraps"),
        ("git -C repo push", "refuse"),
        ("git-lfs push", "refuse"),
        ("git branch -D old", "refuse"),
        ("git tag -a v1", "refuse"),
        ("git -C repo rev-parse HEAD", "reads"),
        ("git config user.name", "reads"),
        ("aws s3 cp model.pt s3://bucket/", "refuse"),
        ("aws s3 cp model.pt s3://bucket/ --region far", "refuse"),
        ("aws s3 sync s3://one s3://two", "refuse"),
        ("aws s3 sync s3://bucket/data data --region far", "reads"),
        ("gsutil -m cp gs://bucket/a.tar -", "reads"),
        ("rsync -a data/ /scratch/data", "reads"),
        ("rsync -a runs/ me@host:runs", "refuse"),
        ("curl -T model.pt http://127.0.0.1/", "refuse"),
        ("curl -sXDELETE http://127.0.0.1/", "refuse"),
        ("curl -fsSLO http://127.0.0.1/data.tar", "reads"),
        ("hf download me/model", "reads"),
        ("hf upload me/model", "refuse"),
        ("git branch -a -D old", "refuse"),
        ("git stash list", "reads"),
        ("curl -X MKCOL http://127.0.0.1/", "refuse"),
        ("curl -X GET http://127.0.0.1/", "reads"),
        ("aws --endpoint-url http://127.0.0.1 s3 cp s3://bucket/data --recursive data", "reads"),
        ("pkill -f train.py", "refuse"),
        ("pkill -P 7", "wraps"),
        ("git-info.sh", None),
        ("nvidia-smi", None),
    ],
)
def test_a_command(command, verdict):
    name, *arguments = command.split()
    known = policy.known_as(name, arguments)
    assert (known and policy.verdict(*known)) == verdict


@pytest.mark.parametrize(
    ("command", "withheld"),
    [
        ("pip install thing", "packages"),
        ("git lfs pull", "files"),
        ("scp host:data.tar .", "files"),
        ("rclone copy store:data data", "files"),
        ("scp model.pt host:", ""),
        ("aws s3 cp model.pt s3://bucket --region far", ""),
        ("git commit -m all", ""),
        ("sbatch job.sh", ""),
    ],
)
def test_what_a_refused_command_might_have_brought(command, withheld):
    name, *arguments = command.split()
    assert policy.withheld(name, arguments) == withheld


def test_a_refused_command_is_recorded_without_its_secret():
    command = "git push https://me:hunter2@example.invalid/repo"
    assert policy.without_secrets(command) == "git push https://example.invalid/..."


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("python3.12 -u -W ignore -mpip install", ("pip", ["install"])),
        ("python /venv/bin/pip install", ("pip", ["install"])),
        ("bash -e /opt/sbatch job.sh", ("sbatch", ["job.sh"])),
        ("bash --norc -euo pipefail sbatch", ("sbatch", [])),
        ("bash -ec sbatch", None),
        ("cat /opt/sbatch", None),
    ],
)
def test_the_program_behind_an_interpreter(command, program):
    name, *arguments = command.split()
    assert interpreters.what_it_runs(name, arguments) == program


@pytest.mark.parametrize(
    ("given", "expected", "variables"),
    [
        ("-u train.py -I", "-u train.py -I", ["PYTHONPATH"]),
        ("-c -I", "-c -I", ["PYTHONPATH"]),
        ("-uSWignore train.py -S", "-u -W ignore train.py -S", ["PYTHONPATH"]),
        ("-Em train", "-m train", []),
        ("-X dev -I train.py", "-s -X dev train.py", ["PYTHONSAFEPATH"]),
    ],
)
def test_options_that_would_keep_the_probe_out(given, expected, variables):
    words, environment = interpreters.without_isolation(given.split(), {"PYTHONPATH": "own"})
    assert words == expected.split()
    assert [name for name in environment if name.startswith("PYTHON")] == variables
    folder = RunFolder("/scratch")
    inherited = interpreters.with_probe(environment, folder)
    assert interpreters.as_the_job_set_it(inherited, folder)["PYTHONPATH"] == "own"
    assert "PYTHONSAFEPATH" not in interpreters.as_the_job_set_it(inherited, folder)


@pytest.mark.parametrize(
    ("line", "command", "venv"),
    [
        ("run train.py --lr 1", "python train.py --lr 1", "/job/.venv"),
        ("-q run --extra gpu --no-sync -- torchrun -m a", "torchrun -m a", "/job/.venv"),
        ("run -p 3.12 -m train", "python -m train", "/job/.venv"),
        ("--project=../../other run python a.py", "python a.py", None),
        ("run --active python a.py", "python a.py", None),
        ("sync", None, None),
    ],
)
def test_the_command_in_uv_run(line, command, venv):
    found = wrappers.from_uv(line.split(), "/job/src", {}, "/job/.venv/bin/python".__eq__)
    assert (found and " ".join(found.words)) == command
    assert (found and found.variables.get("VIRTUAL_ENV")) == venv


def test_a_cache_that_holds_the_job_is_protected_like_any_folder(tmp_path):
    (tmp_path / "hub").mkdir()
    environment = {"TORCH_HOME": str(tmp_path), "HF_HOME": str(tmp_path / "absent")}
    assert caches.prefixes(environment, [tmp_path]) == [f"{tmp_path.resolve()}/hub/checkpoints"]
    assert caches.prefixes(environment, [tmp_path / "hub/job"]) == []


@pytest.mark.parametrize(
    ("machine", "header"),
    [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")],
)
def test_the_numbers_of_system_calls_are_the_kernels(machine, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip("the kernel's headers are not installed")
    defined = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text()))
    defined.setdefault("newfstatat", defined.get("fstatat"))
    ours = {name: str(number) for name, number in ABIS[machine].calls.items()}
    ours.pop("fchmodat2")  # older headers lack it
    assert ours == {name: defined.get(name) for name in ours}
    assert ABIS["x86_64"].calls.keys() & defined.keys() <= ABIS[machine].calls.keys() | {
        "stat",
        "lstat",
    }
