"""No harm. `Job.run` itself fails any test after which a file differs or a process lives."""

import http.server
import signal
import socket
import threading

import psutil
import pytest

from ddpdoctor.runner import landlock

from ..support import FORK_ONLY, PATIENCE

needs_landlock = pytest.mark.skipif(not landlock.is_usable(), reason="no Landlock here")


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


def test_native_writers_are_diverted(job):
    job.write("model.pt", "precious")
    result = job.script("""
        import cv2, h5py, lmdb, soundfile, tokenizers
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
    """).check(*FORK_ONLY)
    result.assert_ran_to_its_end()


@needs_landlock
def test_a_write_that_escapes_the_layer_is_refused_and_is_no_finding(job):
    job.write("data.bin", "precious")
    job.write(
        "train.py",
        """
        import ctypes, os
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.unlink(b"data.bin"):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "./data.bin")
        """,
    )
    result = job.check()
    assert (result.status, result.report["findings"]) == (3, [])
    assert "--allow-write" in result.not_examined


def test_allow_write_lets_one_folder_through(job):
    job.write("train.py", "open('cache/index', 'w').write('kept'); open('other', 'w')")
    job.run("check", "--allow-write", "cache", "train.py", may_write=True)
    assert (job.folder / "cache/index").read_text() == "kept"
    assert not (job.folder / "other").exists()


def test_outward_commands_are_refused_and_reading_ones_run(job):
    calls = job.root / "calls"
    calls.mkdir()
    for name in ("sbatch", "pip", "git", "aws"):
        mock = job.write(f"bin/{name}", f'#!/bin/sh\necho "{name} $1" >> {calls}/log\n')
        mock.chmod(0o755)
    job.environment["PATH"] = f"{job.folder}/bin:{job.environment['PATH']}"
    job.write(
        "train.py",
        """
        import os, subprocess
        subprocess.run(["sbatch", "job.sh"], check=True)
        subprocess.run([os.path.abspath("bin/sbatch"), "other.sh"], check=True)
        os.system("bin/pip install thing && git push")
        subprocess.run("aws s3 cp model.pt s3://bucket/", shell=True, check=True)
        subprocess.run(["git", "rev-parse", "HEAD"], check=True)
        """,
    )
    result = job.check("--allow-write", str(calls))
    assert (calls / "log").read_text() == "git rev-parse\n"
    kinds = [refusal["kind"] for refusal in result.report["guard"]["refused"]]
    assert kinds == ["scheduler", "scheduler", "installer", "git write", "upload"]


def test_uploads_do_not_arrive_and_downloads_do(job):
    arrived = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            arrived.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_GET = do_PUT = do_POST = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        serving = threading.Thread(target=server.serve_forever)
        serving.start()
        job.write(
            "train.py",
            f"""
            import os
            from urllib.request import ProxyHandler, Request, build_opener
            assert os.environ["WANDB_MODE"] == "disabled"
            for method in ("GET", "PUT", "POST"):
                data = None if method == "GET" else b"weights"
                request = Request("http://127.0.0.1:{server.server_port}/", data, method=method)
                build_opener(ProxyHandler({{}})).open(request)
            """,
        )
        try:
            result = job.check()
        finally:
            server.shutdown()
            serving.join()
    result.assert_ran_to_its_end()
    assert arrived == ["GET"]


def test_offline_refuses_other_hosts(job):
    # The audit event alone: no packet is sent even if the guard fails.
    job.write("train.py", "import sys; sys.audit('socket.connect', None, ('example.invalid', 80))")
    result = job.check("--offline")
    assert (result.status, result.report["findings"]) == (3, [])
    assert "--offline refused" in result.not_examined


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
    ("call", "alarms"),
    [
        ("os.mkdir('new'); index.save('new/a.idx')", []),
        ("open('a.idx', 'w'); index.load('a.idx')", []),
        ("os.mkdir('new'); assert not os.system('echo > new/a.txt'), open('new/a.txt')", []),
        ("index.save('absent/a.idx')", ["script-crash"]),
        ("index.load('a.idx')", ["script-crash"]),
        ("os.mkdir('new'); name = 'new/a.pt'; torch.save(1, 'new/absent/a.pt')", ["script-crash"]),
    ],
)
def test_a_native_error_that_names_no_path_is_blamed_rightly(job, call, alarms):
    library = """
        import ctypes
        def call(path, mode):
            if not ctypes.CDLL(None).fopen(path.encode(), mode):
                raise RuntimeError("No such file or directory (os error 2)")
        def save(path):
            call(path, b"w")
        def load(path):
            call(path, b"r")
    """
    job.write("site-packages/index.py", library)
    job.environment["PYTHONPATH"] = str(job.folder / "site-packages")
    job.write("train.py", f"import index, os{', torch' * ('torch' in call)}\n{call}")
    result = job.check(*FORK_ONLY)
    assert (result.status, result.alarms()) == (1 if alarms else 3, alarms)
    assert ("--allow-write" in result.not_examined) == (not alarms)


def test_a_tracker_that_is_turned_off_still_has_its_folder(job):
    job.write(
        "wandb.py",
        """
        import types
        def init(mode):
            return types.SimpleNamespace(dir=f"runs/{mode}/files")
    """,
    )
    result = job.script("""
        import wandb
        torch.save(1, wandb.init(mode="online").dir + "/model.pt")
    """).check(*FORK_ONLY)
    result.assert_ran_to_its_end()
    assert "runs/disabled" in result.stdout


@pytest.mark.parametrize("variable", ["HF_HOME", "TORCH_HOME"])
def test_a_download_cache_gains_files_and_loses_none(job, variable):
    cache = job.root / "disk"
    for name in ("runs/best.pt", "logs/old.txt", "hub/refs", "hub/moved", "old/a"):
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("precious")
    job.environment[variable] = str(cache)
    job.write(
        "train.py",
        f"""
        import os, pathlib, shutil
        os.chdir(os.environ["{variable}"])
        shutil.rmtree("runs")
        os.makedirs("runs")
        pathlib.Path("runs/best.pt").write_text("new")
        assert os.system("rm -rf logs") == 0 and not os.path.exists("logs")
        pathlib.Path("hub/refs").write_text("new")
        os.rename("hub/moved", "runs/moved")
        os.rename("old", "older")
        assert pathlib.Path("older/a").read_text() == "precious"
        os.system("rm -rf --one-file-system hub; mv -T hub/refs hub/other")
        os.makedirs("hub/model")
        pathlib.Path("hub/part").write_text("downloaded")
        os.rename("hub/part", "hub/model/weights")
        """,
    )
    job.check().assert_ran_to_its_end()
    kept = {str(p.relative_to(cache)): p.read_text() for p in cache.rglob("*") if p.is_file()}
    assert kept == {
        **dict.fromkeys(
            ("runs/best.pt", "logs/old.txt", "hub/refs", "hub/moved", "old/a"), "precious"
        ),
        "hub/model/weights": "downloaded",
    }
