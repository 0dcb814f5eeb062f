"""scan-dataset names every bad sample in one pass."""

import json

import cv2
import numpy as np
import pytest

from ..support import FORK_ONLY, HEADER, indexes_of, text_of


@pytest.fixture(scope="module")
def scanned(new_job):
    job = new_job()
    picture = cv2.imencode(".png", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    for number in range(20):
        job.write(f"images/顔 {number}.png", b"not a picture" if number == 7 else picture)
    job.script("""
        import ctypes, threading
        import cv2
        from torch.nn.utils.rnn import pad_sequence

        class Fatal(Numbers):
            def __getitem__(self, i):
                if i in (3, 150):
                    ctypes.string_at(0)
                if i == 40:
                    os.abort()
                if i == 41:
                    os._exit(3)
                if i == 90:
                    threading.Event().wait()
                hoard = []
                while i == 120:
                    hoard.append(b"x" * (1 << 20))
                if i in (60, 61):
                    raise ValueError(f"row {i}")
                return i

        class Invalid(Numbers):
            def __getitem__(self, i):
                x = torch.ones(4 if i == 30 else 3) * (float("nan") if i == 10 else i)
                return None if i == 20 else {"x": x, "y": "seven" if i == 40 else i}

        class Pictures(Numbers):
            def __getitem__(self, i):
                return cv2.cvtColor(cv2.imread(f"images/顔 {i}.png"), cv2.COLOR_BGR2RGB)

        class Lengths(Numbers):
            def __getitem__(self, i):
                return torch.ones(1 + i % 9)

        class Stream(IterableDataset):
            def __iter__(self):
                for n in range(50):
                    yield 1 / (n - 33)

        if __name__ == "__main__":
            fatal = DataLoader(Fatal(200), 8)
            invalid = DataLoader(Invalid(100), 8)
            both = ConcatDataset([Subset(Pictures(20), [0, 1]), Subset(Pictures(20), range(5, 20))])
            pictures = DataLoader(both, 4)
            lengths = DataLoader(Lengths(100), 8, collate_fn=pad_sequence)
            stream = DataLoader(Stream(), 8)
            halves = DataLoader([torch.ones(1 + i // 301) for i in range(600)], 8)
    """)
    return job.scan("--sample-timeout", "5", "--max-memory", "200M")


@pytest.mark.parametrize(
    ("how", "indexes", "line"),
    [
        ("SIGSEGV", [3, 150], "ctypes.string_at(0)"),
        ("SIGABRT", [40], "os.abort()"),
        ("exit status 3", [41], "os._exit(3)"),
    ],
)
def test_samples_with_one_cause_of_death_are_one_finding(scanned, how, indexes, line):
    finding = scanned.finding("sample-crash", "fatal", about=how)
    assert (indexes_of(finding), finding["source"]) == (indexes, line)
    assert finding["evidence"]["repeats"] is True


@pytest.mark.parametrize(
    ("check", "indexes"),
    [("sample-hang", [90]), ("sample-memory", [120]), ("sample-error", [60, 61])],
)
def test_the_scan_goes_on_past_each_fault(scanned, check, indexes):
    assert indexes_of(scanned.finding(check, "fatal")) == indexes


@pytest.mark.parametrize(
    ("what", "index"), [("NaN", 10), ("is None", 20), ("odd shape", 30), ("odd type", 40)]
)
def test_invalid_values(scanned, what, index):
    assert indexes_of(scanned.finding("sample-invalid", "invalid", about=what)) == [index]


def test_files_that_native_code_opened_are_named_through_wrappers(scanned):
    (sample,) = scanned.finding("sample-error", "pictures")["samples"]
    assert (sample["index"], sample["inner_index"]) == (4, 7)
    assert sample["files"] == ["images/顔 7.png"]


def test_lengths_that_vary_by_design_are_healthy(scanned):
    assert scanned.findings(loader="lengths") == []
    assert "lengths at train.py" in scanned.stdout


def test_two_sizes_that_first_meet_in_a_late_batch(scanned):
    assert scanned.alarms("halves") == ["collate-error"]


def test_a_streams_fault_is_named_by_position(scanned):
    finding = scanned.finding("sample-error", "stream")
    assert indexes_of(finding) == [33]
    assert "ZeroDivisionError" in text_of(finding)


def test_a_dataset_that_gets_its_loader_after_training_is_scanned(job):
    job.script("""
        class Held(Numbers):
            def __getitem__(self, i):
                assert i != 30
                return torch.ones(3 if i == 7 else 2)

        whole = Held(40)
        parts = {"train": Subset(whole, range(5)), "valid": Subset(whole, range(5, 40))}
        for batch in DataLoader(parts["train"], 2):
            torch.nn.Linear(2, 1)(batch).sum().backward()
        list(DataLoader(parts["valid"], 1))
    """)
    result = job.run("scan-dataset", "train.py")
    assert [f["check"] for f in result.findings() if f["severity"] != "note"] == ["sample-error"]
    assert indexes_of(result.finding("sample-error")) == [25]
    assert len(result.report["loaders"]) == 2
    assert "dataset parts['valid']" in job.check(*FORK_ONLY).not_examined


def test_the_real_worker_is_tried_while_the_last_samples_load(job):
    job.script(
        """
        import itertools, os, time

        class Waiting(Dataset):
            def __len__(self):
                return 400
            def __getitem__(self, i):
                if i == 0:
                    os.mkdir("again" if os.path.exists("once") else "once")
                while i == 399 and not os.path.exists("again"):
                    time.sleep(0.02)
                return torch.zeros(3)

        for batch in DataLoader(Waiting(), 4, num_workers=2, multiprocessing_context="fork"):
            pass
        """
    ).scan().assert_passes()


UNCLOSED = """
import sys
log = open(sys.argv[1], "w")
log.write("the end")
for batch in DataLoader(range(8), 4):
    pass
"""


@pytest.mark.parametrize("command", [("scan-dataset",), ("check", "--workers", "0")])
def test_an_unclosed_file_is_whole_where_the_job_may_really_write(job, command):
    job.script(UNCLOSED)
    line = (*command, "--allow-write", "out", "train.py", "--", "out/log")
    job.run(*line, may_write=True).assert_passes()
    assert (job.folder / "out/log").read_text() == "the end"


def test_an_unclosed_file_is_whole_for_the_program_that_started_the_script(job):
    job.write("inner.py", UNCLOSED, HEADER)
    job.script(
        """
        import subprocess, sys
        subprocess.run([sys.executable, "inner.py", "log"], check=True)
        assert open("log").read() == "the end"
        """
    ).scan().assert_passes()


@pytest.mark.parametrize("instead", ['image = Image.new("L", (8, 8))', "return self[i + 1]"])
def test_a_handler_hides_a_damaged_image_but_not_a_missing_label(job, instead):
    image = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    for number in range(12):
        job.write(f"{number}.jpg", image[: 200 if number == 7 else None])
    job.write("0.txt", "3")
    result = job.script(
        f"""
        from pathlib import Path
        from PIL import Image

        class Forgiving(Numbers):
            def __getitem__(self, i):
                try:
                    image = Image.open(f"{{i}}.jpg").convert("L")
                except OSError:
                    {instead}
                try:
                    label = int(Path(f"{{i}}.txt").read_text())
                except OSError:
                    label = 0
                try:
                    turn = image.getexif()[274]
                except KeyError:
                    turn = 1
                return np.array(image), label, turn

        for batch in DataLoader(Forgiving(12), 4):
            pass
        """
    ).scan()
    (sample,) = result.finding("sample-warning")["samples"]
    assert (sample["index"], sample["files"]) == (7, ["7.jpg"])


@pytest.mark.parametrize("every", [97, 5], ids=["few", "many"])
def test_the_fix_cures_a_split_that_is_drawn_anew(job, every):
    script = f"""
        import json, os

        class Broken(Numbers):
            def __getitem__(self, i):
                assert i % {every} != 3
                return i

        split = random_split(Broken(300), [300, 0])[0]
        if os.path.exists("fix.py"):
            exec(open("fix.py").read())
        list(DataLoader(split, 4))
        """
    found = job.script(script).scan()
    job.write("scan.json", json.dumps(found.report))
    job.write("fix.py", found.finding("sample-error")["fix"]["code"])
    cured = job.scan()
    cured.assert_passes()
    assert cured.report["loaders"][0]["scan"]["scanned"] == 300 - len(range(3, 300, every))


def test_bad_samples_are_named_by_what_stays_the_same(job):
    result = job.script(
        """
        class Broken(Numbers):
            def __getitem__(self, i):
                assert i != self.count - 3
                return i

        loaders = []
        for size in (20, 30):
            loader = DataLoader(random_split(Broken(size), [size, 0])[0], 4)
            loaders.append(loader)
        for loader in loaders:
            list(loader)
        """
    ).scan()
    for name, index in (("loader", 17), ("loader #2", 27)):
        assert f"bad = {{{index}}}" in text_of(result.finding("sample-error", name))
