"""fix prints patches that were tried, and writes only those."""

import socket
import subprocess

from ..support import FORK_AND_SERVER, FORK_ONLY, HEADER, PATIENCE, text_of

MANY = """
    import ctypes

    class Angles(Numbers):
        def __init__(self, library):
            super().__init__()
            self.lib = ctypes.CDLL(library)  # the C library
            self.lib.cos.restype = ctypes.c_double
            self.rng = np.random.default_rng(0)

        def __getitem__(self, i):
            return torch.tensor([self.lib.cos(ctypes.c_double(i)), self.rng.random()])

    def to_gpu(rows):
        return {"x": torch.stack(rows).to("cuda", non_blocking=True)}

    def main():
        scale = 3

        def scaled(rows):
            return torch.stack(rows) * scale

        model = torch.nn.Linear(2, 1).cuda()
        angles = DataLoader(Angles("libm.so.6"), 4, num_workers=2, collate_fn=scaled)
        shifted = DataLoader(
            Numbers(),
            collate_fn=lambda rows: rows[0] + scale,  # one at a time
        )
        moved = DataLoader(Numbers(), 4, num_workers=2, collate_fn=to_gpu)
        for step, batch in enumerate(moved):
            model(batch["x"])

    if __name__ == "__main__":
        main()
"""


def test_several_faults_are_cured_at_once_and_a_second_run_changes_nothing(job):
    path = job.script(MANY).folder / "train.py"
    path.write_bytes(b"# coding: latin-1\n# caf\xe9\n" + path.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    path.chmod(0o750)
    options = (*FORK_AND_SERVER, "--workers", "0,2", "--apply", "train.py")
    first = job.run("fix", *options, may_write=True)
    alarms = [finding for finding in first.findings() if finding["severity"] != "note"]
    assert [f["fix"]["verified"] for f in alarms] == [True] * 5, first
    assert first.status == 0
    repaired = path.read_bytes()
    assert repaired.count(b"\n") == repaired.count(b"\r\n")
    assert all(part in repaired for part in (b"caf\xe9", b"# the C library", b"# one at a time"))
    assert b'batch = to_device(batch, "cuda")' in repaired
    assert path.stat().st_mode & 0o777 == 0o750
    job.run("fix", *options).assert_passes()


def test_without_apply_it_prints_a_patch_that_git_takes(job):
    job.script(
        "loader = DataLoader(Numbers(), num_workers=1)\n# go\nfor batch in loader:\n    pass"
    )
    result = job.run("fix", "--start-methods", "fork,spawn", "--workers", "1", "train.py")
    assert result.finding("missing-main-guard")["fix"]["verified"] is True
    subprocess.run(["git", "apply"], input=result.stdout.encode(), cwd=job.folder, check=True)
    ending = 'if __name__ == "__main__":\n    # go\n    for batch in loader:\n        pass'
    assert (job.folder / "train.py").read_text().endswith(ending)


def test_a_patch_that_changes_the_batches_is_not_written(job):
    job.write("numbers.txt", "0123456789abcdef")
    job.script("""
        class Rest(Numbers):
            def __init__(self):
                super().__init__(8)
                self.file = open("numbers.txt", "rb", buffering=0)
                self.skip_header()
            def skip_header(self):
                self.file.read(4)
            def __getitem__(self, i):
                return os.pread(self.file.fileno(), 1, self.file.tell() + i)

        if __name__ == "__main__":
            loader = DataLoader(Rest(), 4, num_workers=1)
    """)
    result = job.run("fix", *FORK_AND_SERVER, "--workers", "1", "--apply", "train.py")
    finding = result.finding("unpicklable-object")
    assert finding["fix"]["verified"] is False
    assert "were then different" in text_of(finding)
    assert result.stdout == ""


def test_a_file_that_changed_meanwhile_is_refused(job):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        job.script(f"""
            import socket
            class Noisy(Numbers):
                def __init__(self):
                    super().__init__()
                    self.rng = np.random.default_rng()
                def __getitem__(self, i):
                    return self.rng.random()

            loader = DataLoader(Noisy(), 4, num_workers=2)
            if loader.worker_init_fn:
                socket.create_connection(("127.0.0.1", {listener.getsockname()[1]})).recv(1)
        """)
        with job.start("fix", *FORK_ONLY, "--apply", "train.py") as doctor:
            with listener.accept()[0]:
                job.write("train.py", "edited = True", HEADER)
            stderr = doctor.communicate(timeout=PATIENCE)[1]
    assert (doctor.returncode, "changed meanwhile" in stderr) == (2, True), stderr
    assert (job.folder / "train.py").read_text().endswith("edited = True")
