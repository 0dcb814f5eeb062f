"""Programs that reach outward, and Pythons that would escape the probe. Each program is a mock."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from ..machines import MACHINES, only_scratch, tried

PROBED = "import sys; assert 'ddpdoctor.probe.boot' in sys.modules"


@pytest.fixture
def calls(job):
    """Makes the mocks. Those that really ran are in this file, whose folder must be allowed."""
    log = job.root / "calls" / "log"
    log.parent.mkdir()
    log.touch()
    for name in ("sbatch", "pip", "git", "aws", "uv", "ssh"):
        job.write(f"bin/{name}", f'#!/bin/sh\necho "{name} $1" >> {log}\n').chmod(0o755)
    job.environment["PATH"] = f"{job.folder}/bin:{job.environment['PATH']}"
    return log


def kinds(result):
    return [refusal["kind"] for refusal in result.report["guard"]["refused"]]


@pytest.mark.parametrize("machine", [*MACHINES, "noexec"])
def test_a_command_is_refused_however_it_is_called(job, calls, machine):
    (job.folder / "bin/submit").symlink_to("sbatch")
    job.write("pip.py", f"open('{calls}', 'a').write('python -m pip')")
    job.write(
        "train.py",
        """
        import ctypes, os, subprocess
        subprocess.run([os.path.abspath("bin/sbatch"), "7"], check=True)
        assert os.waitpid(os.posix_spawn("bin/sbatch", ["other", "8"], {}), 0)[1] == 0
        assert ctypes.CDLL(None).system(b"sbatch 9") == 0
        """,
    )
    job.write(
        "run.sh",
        """
        set -e
        sbatch 1; "$PWD/bin/sbatch" 2; (PATH=$PWD/bin; sbatch 3); env -i bin/submit 4
        sh bin/sbatch 5; echo 6 | xargs nohup sbatch
        python train.py
        python -m pip install thing; git -C . push; aws s3 cp model.pt s3://b/ --region far
        git rev-parse HEAD
        """,
    )
    prefix = only_scratch("noexec") if machine == "noexec" else MACHINES[machine]()
    result = job.run("check", "--allow-write", calls.parent, "run.sh", prefix=prefix)
    assert calls.read_text() == "git rev-parse\n"
    assert kinds(result) == [*["scheduler"] * 9, "installer", "git write", "upload"]


def test_what_a_reading_command_starts_is_not_refused(job, calls):
    job.write("bin/git", "#!/bin/sh\nssh host\n")
    job.write("run.sh", "git clone host:repo")
    assert kinds(job.run("check", "--allow-write", calls.parent, "run.sh")) == []
    assert calls.read_text() == "ssh host\n"


@pytest.mark.parametrize("line", ["conda run", "poetry run", "pixi run", "uv run --with thing -q"])
def test_an_environments_command_is_run_and_nothing_is_installed(job, calls, line):
    installs = f'[ "$PIXI_NO_INSTALL" ] || echo installed >> {calls}'
    for name in ("conda", "poetry", "pixi"):
        job.write(f"bin/{name}", f'#!/bin/sh\n{installs}\nshift; exec "$@"\n').chmod(0o755)
    job.write("train.py", f"{PROBED}; import os; os.system('sbatch job.sh')")
    result = job.run(
        "check", "--allow-write", calls.parent, "--", *line.split(), "python", "train.py"
    )
    result.assert_ran_to_its_end()
    assert (calls.read_text(), kinds(result)[-1]) == ("", "scheduler")


@pytest.mark.parametrize(
    ("script", "alarms"),
    [
        ("number = subprocess.check_output(['sbatch', 'job.sh']).split()[-1]", []),
        ("os.system('pip install thing')\n\n\n\n\nimport thing", []),
        (
            "os.system('sbatch job.sh; pip install thing; git push')\nopen('absent.txt')",
            ["script-crash"],
        ),
        ("os.system('pip install thing')\n{}['label']", ["script-crash"]),
    ],
)
def test_only_a_failure_for_want_of_a_refused_command_is_excused(job, calls, script, alarms):
    job.write("train.py", f"import os, subprocess\n{script}")
    result = job.check()
    assert (result.status, result.alarms()) == (1 if alarms else 3, alarms)


def test_a_process_outside_the_job_gets_no_signal(job):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as earlier_run:
        job.write("run.sh", f"set -e; kill {earlier_run.pid}; sleep 300 & kill $!; ! wait $!")
        result = job.run("check", "run.sh")
        assert (earlier_run.poll(), result.report["findings"]) == (None, [])
    assert [r["what"] for r in result.report["guard"]["refused"]] == [
        f"signal {signal.SIGTERM:d} to a process outside the job"
    ]


def test_a_group_without_its_leader_is_outside_the_job_too(job):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=os.setpgrp) as leader,
        subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: os.setpgid(0, leader.pid)
        ) as member,
    ):
        leader.communicate()
        job.write("run.sh", f"kill -- -{leader.pid}")
        result = job.run("check", "run.sh")
        assert (member.poll(), result.report["findings"]) == (None, [])


def test_a_refused_server_can_be_ended(job, calls):
    job.write("run.sh", "set -e; ssh -N host & tunnel=$!; wait; kill $tunnel")
    result = job.run("check", "run.sh")
    assert "never started a Python script" in result.not_examined


def test_a_refusal_does_not_excuse_a_script_whose_whole_output_is_piped(job, calls):
    job.write("run.sh", "set -e; exec > >(tee log); git tag run1; cat missing.yaml")
    assert job.run("check", "run.sh").alarms() == ["script-crash"]


def test_the_probe_reaches_every_python(job):
    job.write("probed.py", PROBED)
    job.write("own/sitecustomize.py", "")
    job.write("own/beside.py", "import probed  # by the empty entry of PYTHONPATH")
    job.write("isolated", f"#!{sys.executable} -I\n{PROBED}; assert sys.flags.no_user_site").chmod(
        0o755
    )
    job.write(
        "run.sh",
        f"""
        set -e
        (unset PYTHONPATH; bash -c 'PYTHONPATH=$PYTHONPATH:src python own/beside.py')
        python -m venv --without-pip venv; source venv/bin/activate
        export PYTHONPATH=$PWD/own; python probed.py
        python -c 'import sys; assert sys.prefix.endswith("/job/venv")'
        unset PYTHONPATH DDPDOCTOR_RUN; {sys.executable} probed.py
        env -i {sys.executable} probed.py
        for option in -I -E -uS; do python $option probed.py; done
        ./isolated
        echo done > "$1/end"
        """,
    )
    out = job.root / "out"
    job.run("check", "--allow-write", out, "run.sh", out)
    assert os.listdir(out) == ["end"]


@pytest.mark.parametrize(
    "statement", ["import torch", "socket.create_connection(('127.0.0.1', 0))"]
)
def test_a_python_that_it_cannot_reach_is_stopped(job, statement):
    # Under another name, its options are not known to be Python's.
    shutil.copy(os.path.realpath(sys.executable), job.folder / "trainer")
    job.write("torch/__init__.py", "")
    job.write(
        "train.py",
        f"""
        import contextlib, socket, sys
        sys.path.insert(0, ".")
        with contextlib.suppress(OSError):
            {statement}
        open(sys.argv[1] + "/trained", "w")
        """,
    )
    job.write("run.sh", f'PYTHONHOME={sys.base_prefix} ./trainer -S train.py "$1"')
    out = job.root / "out"
    result = job.run("check", "--allow-write", out, "run.sh", out)
    assert (result.status, result.report["findings"], os.listdir(out)) == (3, [], [])
    assert "trainer was stopped" in result.not_examined


def test_offline_refuses_other_hosts(job):
    # The audit event alone: no packet is sent even if the guard fails.
    job.write("train.py", "import sys; sys.audit('socket.connect', None, ('example.invalid', 80))")
    result = job.check("--offline")
    assert (result.status, result.report["findings"]) == (3, [])
    assert "--offline refused" in result.not_examined


def test_offline_refuses_them_to_other_programs_too(job):
    # With no network at all, so that no packet is sent even if the guard fails.
    job.write("run.sh", "echo > /dev/tcp/192.0.2.1/80")
    result = job.run("check", "--offline", "run.sh", prefix=tried("unshare", "-rn"))
    assert (result.status, result.report["findings"]) == (3, [])
    assert "--offline refused a connection to 192.0.2.1" in result.not_examined
