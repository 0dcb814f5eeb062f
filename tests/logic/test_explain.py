"""explain: pages, and the first cause in a log however it was saved."""

import gzip
import io
import random
import tracemalloc

import pytest

from ddpdoctor.diagnosis import load_checks
from ddpdoctor.explain import reading
from ddpdoctor.explain.causes import LogReader

from .command_line import DATA, doctor

CHECKS = load_checks()
CAUSE = """\
Traceback (most recent call last):
  File "/job/train.py", line 40, in <module>
    main()
  File "/env/lib/python3.11/site-packages/torch/_utils.py", line 733, in reraise
    raise exception
RuntimeError: Caught RuntimeError in DataLoader worker process 0.
Original Traceback (most recent call last):
  File "/env/lib/python3.11/site-packages/torch/utils/data/_utils/fetch.py", line 55, in fetch
    return self.collate_fn(data)
  File "/job/数据.py", line 12, in collate
    return torch.stack(rows).cuda()
           ^^^^^^^^^^^^^^^^^^^^^^^^
  File "/env/lib/python3.11/site-packages/torch/cuda/__init__.py", line 305, in _lazy_init
    raise RuntimeError(
RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing
"""
CONSEQUENCE = """\
Traceback (most recent call last):
  File "/job/train.py", line 31, in main
    loss.backward()
RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4040
"""


def first_cause(data):
    reader = LogReader(CHECKS)
    reader.read(reading.blocks(io.BufferedReader(io.BytesIO(data))))
    return reader.first_cause()


@pytest.mark.parametrize("seed", range(60))
def test_the_cause_is_found_however_the_log_is_interleaved_and_saved(seed):
    chance = random.Random(seed)
    prefix = chance.choice(
        ["[rank{}]: ", "[default{}]:", " {}: ", "[1,{}]<stderr>:", "node-{0}: [rank{0}]: "]
    )
    stamp = chance.choice(["", "2026-01-02T03:04:05.678Z "])
    culprit = chance.randrange(4)
    waiting = {
        rank: [stamp + prefix.format(rank) + line for line in (CAUSE if rank == culprit else CONSEQUENCE).splitlines()]
        for rank in range(4)
    }  # fmt: skip
    lines = ["第 1 轮: 10%|█ | 1/10\r第 1 轮: 20%|██| 2/10"] * chance.choice([1, 30_000])
    while waiting:
        rank = chance.choice(list(waiting))
        lines.append(chance.choice(["{}", "\x1b[31m{}\x1b[0m"]).format(waiting[rank].pop(0)))
        waiting = {rank: rest for rank, rest in waiting.items() if rest}
    encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gb18030"])
    data = chance.choice(["\n", "\r\n"]).join(lines).encode(encoding)
    cause = first_cause(gzip.compress(data) if seed % 7 == 0 else data)
    assert (cause.check.name, cause.ranks) == ("device-in-worker", {culprit})
    assert (cause.place.file, cause.place.line) == ("/job/数据.py", 12)


@pytest.mark.parametrize(
    ("line", "check"),
    [
        ("TypeError: cannot pickle 'Environment' object", "unpicklable-object"),
        ("RuntimeError: _share_filename_: only available on CPU", "device-in-subprocess"),
        ("AttributeError: 'NpuStorage' object has no attribute 'is_cuda'", "device-in-subprocess"),
        ("RuntimeError: call failed, error code is 107002", "device-in-thread"),
        ("ERROR: Unexpected BUS error encountered in DataLoader worker.", "shm-too-small"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "worker-memory-growth"),
        ("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly", "worker-crash"),
        ("[E] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL", "collective-mismatch"),
        ("misc/init.cc NCCL WARN Duplicate GPU detected : rank 0 and rank 1", "device-binding"),
    ],
)  # fmt: skip
def test_known_texts(line, check):
    assert first_cause(f"step 1\n{line}\n".encode()).check.name == check


def test_an_ignored_exception_and_a_warning_do_not_hide_the_cause():
    noise = "libpng warning: iCCP\nException ignored in: <function close>\n" + CONSEQUENCE.replace(
        "Connection closed by peer", "oops"
    )
    assert first_cause((noise + CAUSE).encode()).check.name == "device-in-worker"


def test_a_long_log_takes_constant_memory(tmp_path):
    log = tmp_path / "long.log"
    with log.open("wb") as file:
        for _ in range(32):
            file.write(b"step 1 loss 0.5 " * 65536)  # one endless line
        file.write(b"\n" + CAUSE.encode())
    reader = LogReader(CHECKS)
    tracemalloc.start()
    with log.open("rb") as file:
        reader.read(reading.blocks(file))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reader.first_cause().check.name == "device-in-worker"
    assert peak < 16 << 20


def test_a_real_torchrun_log_on_stdin():
    answer = doctor("explain", "-", stdin=(DATA / "torchrun.log").read_bytes())
    assert answer.status == 1
    for part in (
        "[sample-error]: KeyError: 1",
        "return {0: 1}[",
        "from rank 1",
        "ddpdoctor scan-dataset",
    ):
        assert part in answer.words


def test_it_says_when_it_recognises_nothing(tmp_path):
    (tmp_path / "fine.log").write_text("epoch 1 done\n")
    answer = doctor("explain", tmp_path / "fine.log")
    assert (answer.status, "nothing in the log was recognised" in answer.words) == (3, True)
    assert "1 line read" in answer.words


def test_a_page_and_a_misspelt_name():
    assert "**Wrong advice.** num_workers=0" in doctor("explain", "unpicklable-object").stdout
    misspelt = doctor("explain", "unpickleable-object")
    assert (misspelt.status, "Did you mean unpicklable-object?" in misspelt.stderr) == (2, True)


@pytest.mark.parametrize("stray", [b"caf\xe9 ", b"\xff\x80", "█".encode()[:2], b"\0" * 500])
def test_a_few_stray_bytes_in_utf_8(stray):
    cause = first_cause(b"step 1\n" + stray + b"\n" + CAUSE.encode())
    assert (cause.check.name, cause.place.file) == ("device-in-worker", "/job/数据.py")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "gb18030"])
def test_a_traceback_that_lies_across_two_blocks(monkeypatch, encoding):
    text = "step 1 loss 0.5\n" * 100 + CAUSE
    data, expected = text.encode(encoding), first_cause(text.encode())
    assert expected.place.file == "/job/数据.py"
    for size in range(len(data) - len(CAUSE), len(data), 7):
        monkeypatch.setattr(reading, "_BLOCK", size)
        assert first_cause(data) == expected, size


def test_a_log_that_mixes_utf_8_and_gb18030():
    cause = first_cause("第 1 轮: 10%|█ |\n".encode() + CAUSE.encode("gb18030"))
    assert cause.place.file == "/job/数据.py"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_that_is_cut_off_within_a_character(encoding):
    assert first_cause((CAUSE + "step").encode(encoding)[:-1]).place.file == "/job/数据.py"


def test_a_log_that_was_pasted_from_a_web_page():
    pasted = CAUSE.replace(" ", "\xa0").rstrip()
    assert first_cause(pasted.encode()) == first_cause(CAUSE.encode()) is not None
