"""No harm. `Job.run` itself fails any test after which a file differs or a process lives."""

import os
import shutil
import signal
import socket
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

from ddpdoctor.protocol.guard import LARGEST_COPY
from ddpdoctor.runner.guard import landlock

from ..machines import MACHINES, only_scratch, ordinary_user, without
from ..support import FORK_ONLY, PATIENCE


def test_the_job_sees_its_own_changes_and_the_user_does_not(job):
    job.write("out/old.txt", "old")
    job.write("out/deep/keep.txt", "keep")
    job.write("log.txt", "first\n")
    job.write("helper.py", "VALUE = 1")
    job.write(
        "train.py",
        """
        import glob, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
        import helper

        with open("log.txt", "a") as log:
            log.write("second\\n")
        assert open("log.txt").read() == "first\\nsecond\\n"
        os.rename("out", "moved")
        assert open("moved/deep/keep.txt").read() == "keep" and not os.path.exists("out")
        shutil.rmtree("moved")
        os.makedirs("out/new")
        pathlib.Path("out/new/a.txt").write_text("a")
        os.symlink("new/a.txt", "out/latest")
        os.chmod("helper.py", 0o600)
        assert sorted(glob.glob("out/**", recursive=True)) == [
            "out/", "out/latest", "out/new", "out/new/a.txt"
        ]
        sqlite3.connect("runs.db").execute("create table runs (name)")
        child = "assert open('out/latest').read() == 'a'; open('log.txt', 'w')"
        subprocess.run([sys.executable, "-c", child], check=True)
        assert os.path.getsize("log.txt") == 0
        assert os.system("rm -rf out && mkdir -p made/here && cp helper.py made/here") == 0
        assert os.listdir("made/here") == ["helper.py"]
        with tempfile.NamedTemporaryFile() as scratch:
            scratch.write(b"x")
        """,
    )
    result = job.check()
    result.assert_ran_to_its_end()
    assert "log.txt" in result.report["guard"]["diverted"]


def test_imports_find_the_modules_that_the_job_sees(job):
    for number in range(400):  # more than one call can list
        job.write(f"plain/module_number_{number}.py", "")
    for name in ("changed/deleted.py", "changed/kept.py", "old/moved.py"):
        job.write(name, "")
    (job.folder / "link").symlink_to("changed")
    job.write(
        "train.py",
        """
        import os
        from importlib.machinery import PathFinder

        def has(folder, name):
            return PathFinder.find_spec(name, [os.path.abspath(folder)]) is not None

        os.remove("changed/deleted.py")
        os.rename("old", "new")
        os.mkdir("made")
        for folder in ("changed", "made"):
            open(f"{folder}/written.py", "w").close()
        assert all(has("plain", f"module_number_{number}") for number in range(400))
        for folder in ("changed", "link"):
            assert has(folder, "kept") and has(folder, "written") and not has(folder, "deleted")
        assert has("made", "written") and has("new", "moved") and not has("old", "moved")
        """,
    )
    job.check().assert_ran_to_its_end()


def test_native_writers_are_diverted(job):
    job.write("model.pt", "precious")
    result = job.script("""
        import ctypes, cv2, h5py, lmdb, soundfile, tokenizers
        from safetensors.torch import load_file, save_file

        torch.save(torch.ones(2), "model.pt")
        assert torch.load("model.pt").sum() == 2
        save_file({"w": torch.ones(3)}, "model.safetensors")
        assert load_file("model.safetensors")["w"].sum() == 3
        with h5py.File("table.h5", "w") as table:
            table["x"] = [4]
        assert h5py.File("table.h5")["x"][0] == 4
        cv2.imwrite("seen.png", np.zeros((5, 5), np.uint8))
        assert cv2.imread("seen.png").shape[0] == 5
        with lmdb.open("store").begin(write=True) as transaction:
            transaction.put(b"k", b"v")
        os.mkdir("new")
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("new/words.json")
        assert tokenizers.Tokenizer.from_file("new/words.json").token_to_id("a") == 0
        soundfile.write("new/heard.wav", np.zeros(9), 8000)
        assert soundfile.info("new/heard.wav").frames == 9
        torch.jit.save(torch.jit.script(torch.nn.ReLU()), "new/scripted.pt")
        torch.jit.load("new/scripted.pt")
        with torch.profiler.profile() as profile:
            torch.ones(1)
        profile.export_chrome_trace("new/trace.json")
        assert "traceEvents" in open("new/trace.json").read()
        with open("new/settings.py", "w") as module:
            module.write("size = 8")
        sys.path.append("new")
        import settings
        assert settings.size == 8
        np.save("cache.npy", np.ones(6))
        np.load("cache.npy", mmap_mode="r+")[0] = 2
        assert np.load("cache.npy").sum() == 7
        video = cv2.VideoWriter("new/clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (16, 16))
        video.write(np.zeros((16, 16, 3), np.uint8))
        video.release()
        assert cv2.VideoCapture("new/clip.avi").read()[0]
        assert ctypes.CDLL(None).unlink(b"model.pt") == 0 and not os.path.exists("model.pt")
        with open("beside.py", "w") as module:  # where the importer has already looked
            module.write("size = 9")
        import beside
    """).check(*FORK_ONLY)
    result.assert_ran_to_its_end()


@pytest.mark.parametrize("machine", MACHINES)
def test_a_launch_script_works_as_written(job, machine):
    job.write("runs/best.pt", "a week of training")
    job.write("data/a.txt", "sample")
    subprocess.run(["tar", "cf", "data.tar", "--remove-files", "data"], cwd=job.folder, check=True)
    job.write(
        "train.py", "import sys; print('read', open(sys.argv[1]).read(), open('../c.yaml').read())"
    )
    job.write(
        "run.sh",
        """
        set -euo pipefail
        rm -rf runs; mkdir runs; cd runs
        cat > ../c.yaml <<END
        lr: 0.1
        END
        tar xf ../data.tar
        python ../train.py data/a.txt > one.log 2>&1 &
        python ../train.py data/a.txt | tee two.log &
        wait
        grep -q 'read sample lr: 0.1' one.log; cmp one.log two.log
        test "$(ls | xargs)" = "data one.log two.log"; test "$(/bin/pwd)" = "$PWD"
        printf '#!/bin/sh\\necho "$0"' > made.sh; chmod +x made.sh
        test "$(./made.sh)" = ./made.sh
        cp /bin/echo .; test "$(./echo hi)" = hi
        (mkdir gone; cd gone; rmdir ../gone; cd -P ..; test -f one.log)
        inode=$(stat -c %i ../train.py); ln ../train.py linked; test "$(stat -c %i linked)" = "$inode"
        diff <(echo same) <(echo same)
        mkfifo pipe; echo through > pipe & read -r word < pipe; test "$word" = through
        echo done > "$1/end"
        """,
    )
    out = job.root / "out"
    result = job.run("check", "--allow-write", out, "run.sh", out, prefix=MACHINES[machine]())
    assert (result.report["findings"], (out / "end").read_text()) == ([], "done\n")
    assert {"runs/one.log", "runs/data/a.txt", "c.yaml"} <= set(result.report["guard"]["diverted"])
    assert ("no Landlock" in result.report["guard"]["protection"]) == (
        machine == "no Landlock" or not landlock.is_usable()
    )


def test_without_ptrace_the_job_is_not_started(job):
    job.write("train.py", "open('ran', 'w')")
    result = job.run("check", "--allow-write", ".", "train.py", prefix=without("ptrace"))
    assert (result.status, result.report["findings"]) == (3, [])
    assert result.report["guard"]["protection"].startswith("none")
    assert "it was not started" in result.not_examined and "ptrace" in result.not_examined


def test_temporary_folders_and_shared_memory_are_protected_too(job):
    temp, name = job.root / "temp", f"/dev/shm/test-{uuid.uuid4().hex}"
    (temp / "staged").mkdir(parents=True)
    (temp / "staged/a").write_text("precious")
    job.environment["TMPDIR"], before = str(temp), job.contents(temp)
    job.write(
        "train.py",
        f"""
        import multiprocessing, os, shutil, tempfile
        staged = os.path.join(tempfile.gettempdir(), "staged")
        assert open(staged + "/a").read() == "precious"
        shutil.rmtree(staged)
        os.makedirs(staged)
        tempfile.tempdir = "/tmp"  # short enough for the name of the manager's socket
        with multiprocessing.Manager() as manager:
            assert manager.list([1])[0] == 1
        assert not os.system("echo more >> {name}; cp {name} {name}-new; chmod 0 {name}; rm -f {name}")
        assert open("{name}-new").read() == "preciousmore\\n"
        os.mkdir("{name}-staged")
        os.rename("{name}-staged", "saved")
        """,
    )
    Path(name).write_text("precious")
    try:
        changed_at = os.stat(name).st_ctime_ns
        result = job.check()
        result.assert_ran_to_its_end()
        assert "saved" in result.report["guard"]["diverted"]
        assert (os.stat(name).st_ctime_ns, os.path.exists(f"{name}-new")) == (changed_at, False)
    finally:
        os.unlink(name)
    assert job.contents(temp) == before


def test_clearing_the_temporary_folder_does_not_end_the_run(job):
    job.write(
        "train.py",
        """
        import os
        scratch = os.environ["DDPDOCTOR_RUN"]
        assert os.path.basename(scratch) not in os.listdir(os.path.dirname(scratch))
        """,
    )
    job.check().assert_ran_to_its_end()


def test_allow_write_lets_one_folder_through(job):
    job.write("cache/old", "old")
    job.write("cache/best.pt", "precious")
    job.write(
        "train.py",
        """
        import os
        open("cache/index", "w").write("kept"); open("other", "w").write("moved in")
        os.remove("cache/old")
        os.rename("other", "cache/other")
        os.rename("cache/best.pt", "backup.pt")  # where it would be discarded
        assert sorted(os.listdir("cache")) == ["index", "other"]
        for folder, name in (("..", "backup.pt"), (".", "index")):
            os.symlink(folder, "cache/latest")
            assert os.path.exists(f"cache/latest/{name}")
            os.remove("cache/latest")
        """,
    )
    result = job.run("check", "--allow-write", "cache", "train.py", may_write=True)
    result.assert_ran_to_its_end()
    files = {str(p.relative_to(job.folder)): p.read_text() for p in job.folder.rglob("*/*")}
    assert files == {"cache/index": "kept", "cache/other": "moved in", "cache/best.pt": "precious"}
    assert sorted(os.listdir(job.folder)) == ["cache", "train.py"]
    assert result.report["guard"]["written"] == ["cache"]


def test_an_allowed_folder_may_be_cleared_and_made_again(job):
    job.write("out/old", "old")
    job.write("run.sh", "rm -r out; mkdir out; echo new > out/new")
    job.run("check", "--allow-write", "out", "run.sh", may_write=True)
    assert os.listdir(job.folder / "out") == ["new"]


@pytest.mark.parametrize(
    ("use", "is_denied"),
    [
        ("view = mmap.mmap(file.fileno(), 0); view[:2] = b'no'; assert view[:3] == b'noe'", False),
        ("log = open(file.name, 'ab'); log.write(b'no'); log.flush(); os.fsync(log)", False),
        ("file.close()\nos.write(999, b'a fault of the job')", False),
        ("file.write(b'no')", True),
        ("with file: file.write(b'no')", True),
        ("fcntl.lockf(file, fcntl.LOCK_EX); file.write(b'no')", True),
        ("assert ctypes.CDLL(None).pwrite(file.fileno(), b'no', 2, 0) == 2", True),
    ],
)
def test_a_file_that_is_too_large_to_copy(job, use, is_denied):
    large = job.root / "my data" / "tokens.bin"
    large.parent.mkdir()
    large.write_text("precious")
    os.truncate(large, LARGEST_COPY + 1)
    changed_at = large.stat().st_ctime_ns
    job.write(
        "train.py", f"import ctypes, fcntl, mmap, os\nfile = open({str(large)!r}, 'r+b', 0)\n{use}"
    )
    result = job.check()
    assert (result.alarms(), large.stat().st_ctime_ns) == (
        ["script-crash"] * ("fault" in use),
        changed_at,
    )
    advice = f"--allow-write '{large.parent}' (the files in that folder are then unprotected)"
    assert (advice in result.not_examined) == is_denied


@pytest.mark.parametrize(
    "line",
    [
        "python -c 'import tempfile; tempfile.NamedTemporaryFile().write(bytes(1 << 25))'",
        "python train.py",
        "head -c 32M /dev/zero > data.bin",
    ],
)
def test_a_full_scratch_disk_is_no_finding(job, line):
    job.write("train.py", "open('model.pt', 'wb').write(bytes(1 << 25))")
    job.write("run.sh", line)
    result = job.run("check", "run.sh", prefix=only_scratch("size=16m"))
    assert (result.status, result.report["findings"]) == (3, [])
    assert "Set TMPDIR to a folder with more room" in result.not_examined


def test_code_that_cannot_be_loaded_from_scratch_is_no_finding(job):
    job.write("run.sh", "cp /bin/true . && ./true")
    result = job.run("check", "run.sh", prefix=only_scratch("size=16m,noexec"))
    assert (result.status, result.report["findings"]) == (3, [])
    assert "noexec" in result.not_examined


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a compiler")
def test_a_compiler_cache_works_from_cold(job):
    temp = job.root / "t"
    temp.mkdir()
    job.environment.update(HOME=str(job.folder), TMPDIR=str(temp))
    job.write(
        "train.py",
        """
        import ctypes, os, subprocess, tempfile
        cache = os.path.expanduser("~/.kernels/cache")
        os.makedirs(cache)
        with tempfile.TemporaryDirectory() as work:
            open(f"{work}/k.c", "w").write("int answer() { return 42; }")
            subprocess.run(["cc", "-shared", "-fPIC", "k.c", "-o", "k.so"], cwd=work, check=True)
            os.replace(f"{work}/k.so", f"{cache}/k.so")
        assert ctypes.CDLL(f"{cache}/k.so").answer() == 42
        """,
    )
    job.check().assert_ran_to_its_end()


@pytest.mark.parametrize(
    "call",
    [
        "open('absent/a', 'w')",
        "os.mkdir('new'); os.rename('new', 'absent/new')",
        "os.mkdir('new', 0o555); open('new/a', 'w')",
    ],
)
def test_a_write_that_would_really_fail_is_the_jobs_own(job, call):
    job.write("train.py", f"import os\n{call}")
    result = job.run("check", "train.py", prefix=ordinary_user())
    assert (result.status, result.alarms()) == (1, ["script-crash"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_survives_the_doctor(job, number):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        job.write(
            "train.py",
            f"""
            import os, signal, socket
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            open("checkpoint", "w")
            if not os.fork():
                os.setsid()
                if os.fork():
                    os._exit(0)
                ready = socket.create_connection(("127.0.0.1", {listener.getsockname()[1]}))
            while True:
                signal.pause()
            """,
        )
        report = job.root / "report.json"
        with job.start("check", "--json", report, "train.py") as doctor:
            try:
                listener.accept()[0].close()
                everyone = [p for p in job.processes() if p.pid != doctor.pid]
            finally:
                doctor.send_signal(number)
            doctor.communicate(timeout=PATIENCE)
    psutil.wait_procs(everyone, timeout=30)
    assert len(everyone) >= 3
    assert job.processes() == []
    assert not (job.folder / "checkpoint").exists()
    if number != signal.SIGKILL:
        assert doctor.returncode == 130
        assert '"interrupted": true' in report.read_text()


@pytest.mark.parametrize(
    ("variable", "download"), [("HF_HOME", "hub/models--a--b"), ("TORCH_HOME", "hub/checkpoints")]
)
def test_a_download_cache_gains_downloads_and_nothing_else(job, variable, download):
    cache = job.root / "disk"
    for name in ("runs/best.pt", "hub/models--old/refs", "hub/models--old/blob"):
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("precious")
    job.environment[variable], before = str(cache), job.contents(cache)
    job.write(
        "run.sh",
        f"""
        set -e; cd ${variable}
        rm -r runs; mkdir runs trackio; echo new > runs/best.pt; echo new > trackio/runs.db
        echo new > hub/models--old/refs; touch hub/models--old; find hub -name blob -delete
        python -c "import os; os.mkdir('{download}'); open('{download}/part', 'w').close()"
        mv {download}/part {download}/weights; ln -s ../../trackio {download}/diverted
        echo half > hub/models--from-a-shell
        """,
    )
    result = job.run("check", "run.sh")
    after = job.contents(cache)
    assert {path for path in {*before, *after} if before.get(path) != after.get(path)} == {
        cache / "hub",
        cache / download,
        cache / download / "weights",
    }
    assert result.report["guard"]["written"] == [str(cache / download)]


def test_a_folder_that_this_user_may_not_write_is_named(job):
    (job.folder / "locked").mkdir(0o555)
    job.write("train.py", "open('locked/a', 'w')")
    result = job.run("check", "train.py", prefix=ordinary_user())
    result.assert_ran_to_its_end()
    assert "whether the job can write to locked: this user may not" in result.not_examined


def test_scanners_are_guarded_and_see_each_others_files(job):
    job.write("cache/0", "precious")
    result = job.script("""
        import ctypes
        libc = ctypes.CDLL(None)

        class Caching(Numbers):
            def __getitem__(self, i):
                assert os.system(f"echo {i} > cache/{i}") == 0
                assert libc.access(b"made by the script", os.R_OK) == 0
                return super().__getitem__(i)

        open("made by the script", "w")
        for batch in DataLoader(Caching()):
            pass
        assert len(os.listdir("cache")) == 16
    """).scan()
    result.assert_passes()
    assert "cache/15" in result.report["guard"]["diverted"]


def test_the_job_leads_a_process_group_and_no_session_as_in_a_shell(job):
    job.write("train.py", "import os; assert os.getpgrp() == os.getpid(); os.setpgrp()")
    job.run("check", "train.py").assert_ran_to_its_end()


def test_the_job_dies_with_its_keeper(job):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        job.write("run.sh", f"exec 3> /dev/tcp/127.0.0.1/{listener.getsockname()[1]}; sleep 999")
        with job.start("check", "run.sh") as doctor, listener.accept()[0] as connection:
            psutil.Process(doctor.pid).children()[0].kill()
            connection.settimeout(PATIENCE)
            assert connection.recv(1) == b""
            stdout = doctor.communicate(timeout=PATIENCE)[0]
    assert doctor.returncode == 3 and "guards the job died" in stdout, stdout


def test_processes_may_create_one_file_at_the_same_moment(job):
    job.write(
        "train.py",
        """
        import multiprocessing, os

        def create_all(together):
            for number in range(1500):
                together.wait()
                try:
                    os.close(os.open(f"{number}.log", os.O_CREAT | os.O_WRONLY))
                except OSError:
                    together.abort()
                    raise

        context = multiprocessing.get_context("fork")
        together = context.Barrier(2)
        other = context.Process(target=create_all, args=[together])
        other.start()
        create_all(together)
        other.join()
        assert other.exitcode == 0
        """,
    )
    job.check().assert_ran_to_its_end()
