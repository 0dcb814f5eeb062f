"""explain: pages, and the first cause in a log however it was saved."""

import gzip
import io
import json
import random
import tracemalloc

import pytest

from ddpdoctor.diagnosis import load_checks
from ddpdoctor.explain import answer, reading
from ddpdoctor.explain.story import Story
from ddpdoctor.knowledge import Knowledge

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


def explained(data):
    story = Story(Knowledge({check.name: check.page for check in CHECKS}))
    log = io.BytesIO(data.encode() if isinstance(data, str) else data)
    story.read(reading.blocks(io.BufferedReader(log)))
    return answer.report(story, CHECKS, "job.log")


def first_cause(data):
    (finding,) = explained(data).findings
    return finding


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
    assert (cause.check, cause.evidence["ranks"]) == ("device-in-worker", [culprit])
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
    assert first_cause(f"step 1\n{line}\n".encode()).check == check


def test_an_ignored_exception_and_a_warning_do_not_hide_the_cause():
    noise = "libpng warning: iCCP\nException ignored in: <function close>\n" + CONSEQUENCE.replace(
        "Connection closed by peer", "oops"
    )
    assert first_cause((noise + CAUSE).encode()).check == "device-in-worker"


def test_a_long_log_takes_constant_memory(tmp_path):
    log = tmp_path / "long.log"
    with log.open("wb") as file:
        for _ in range(32):
            file.write(b"step 1 loss 0.5 " * 65536)  # one endless line
        file.write(b"\n" + CAUSE.encode())
    story = Story(Knowledge({check.name: check.page for check in CHECKS}))
    tracemalloc.start()
    with log.open("rb") as file:
        story.read(reading.blocks(file))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answer.report(story, CHECKS, "").findings[0].check == "device-in-worker"
    assert peak < 16 << 20


def test_a_real_torchrun_log_on_stdin():
    told = doctor("explain", "-", stdin=(DATA / "torchrun.log").read_bytes())
    assert told.status == 1
    for part in (
        "[sample-error]: KeyError: 1",
        "return {0: 1}[",
        "from rank 1",
        "ddpdoctor scan-dataset",
    ):
        assert part in told.words


def test_it_says_when_it_recognises_nothing(tmp_path):
    (tmp_path / "fine.log").write_text("epoch 1 done\n")
    told = doctor("explain", tmp_path / "fine.log")
    assert (told.status, "nothing in the log was recognised" in told.words) == (3, True)
    assert "1 line read" in told.words


def test_a_page_and_a_misspelt_name():
    assert "**Wrong advice.** num_workers=0" in doctor("explain", "unpicklable-object").stdout
    misspelt = doctor("explain", "unpickleable-object")
    assert (misspelt.status, "Did you mean unpicklable-object?" in misspelt.stderr) == (2, True)


@pytest.mark.parametrize("stray", [b"caf\xe9 ", b"\xff\x80", "█".encode()[:2], b"\0" * 500])
def test_a_few_stray_bytes_in_utf_8(stray):
    cause = first_cause(b"step 1\n" + stray + b"\n" + CAUSE.encode())
    assert (cause.check, cause.place.file) == ("device-in-worker", "/job/数据.py")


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


def each_line(form):
    return lambda text: "".join(form(n, line) + "\n" for n, line in enumerate(text.splitlines(), 8))


WRAPPINGS = {
    "containerd": each_line(lambda n, x: f"2026-01-03T10:00:{n:02}.{n}5Z stderr F {x}"),
    "journald": each_line(lambda n, x: f"Jan  3 10:00:{n:02} gpu01 python[123]: {x}"),
    "kubectl": each_line(lambda n, x: f"[pod/train-x7k2p/main] {x}"),
    "logging": each_line(lambda n, x: f"2026-01-03 10:00:01,{n:03} - root - ERROR - {x}"),
    "a name nobody has used": each_line(lambda n, x: f"«lab/ü» ~~ {n * 0.37:.2f} :: {x}"),
    "line numbers": each_line(lambda n, x: f"{n:>6}\t{x}"),
    "an id on each line": each_line(lambda n, x: f"req={n * 7919:x}0 {x}"),
    "quoted twice": each_line(lambda n, x: f"> > {x}"),
    "indented": each_line(lambda n, x: f"\t  {x}"),
    "indentation lost": each_line(lambda n, x: x.strip()),
    "blank lines": each_line(lambda n, x: f"{x}\n"),
    "docker's JSON": each_line(lambda n, x: json.dumps({"log": f"{x}\n", "stream": "stderr"})),
    "one JSON record": lambda text: json.dumps({"level": "error", "error": {"stack": text}}),
    "a repr": lambda text: f"ERROR task failed: {text!r}",
    "syslog's escapes": lambda text: "Jan 3 host job: " + text.replace("\n", "#012"),
    "one line": lambda text: " ".join(text.split()),
    "after a progress bar": lambda text: " 45%|████ | 9/20 [00:01<00:01, 8.1it/s]" + text,
    "only its first line prefixed": lambda text: "10:00:01 ERROR crashed: " + text,
    "no headings": lambda text: "".join(x for x in text.splitlines(True) if "Traceback" not in x),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("error", ["RuntimeError: Cannot re-", "Unheard: of re-"])
def test_a_traceback_is_found_by_its_shape(wrapping, error):
    is_known = "Cannot" in error
    error = (
        error if is_known or wrapping not in ("indentation lost", "one line") else "KeyError: re-"
    )
    cause = first_cause(WRAPPINGS[wrapping](CAUSE.replace("RuntimeError: Cannot re-", error)))
    assert cause.check == ("device-in-worker" if is_known else "sample-error")
    assert (cause.place.file, cause.place.line) == ("/job/数据.py", 12)
    assert cause.source.startswith("return torch.stack(rows).cuda()") and cause.title.startswith(
        error
    )


def test_a_traceback_in_richs_box():
    cause = first_cause(
        "╭───── Traceback (most recent call last) ─────╮\n"
        "│ /job/train.py:9 in <module>                 │\n"
        "│                                             │\n"
        "│    8 │   rows = {}                          │\n"
        "│ ❱  9 │   rows['a']                          │\n"
        "╰─────────────────────────────────────────────╯\n"
        "KeyError: 'a'\n"
    )
    assert (cause.title, cause.place.line, cause.source) == ("KeyError: 'a'", 9, "rows['a']")


def raised(message, line=20, function="<module>", code="main()"):
    frame = f'  File "/job/run.py", line {line}, in {function}\n    {code}\n'
    return f"Traceback (most recent call last):\n{frame}{message}\n"


def steps(first, last):
    return "".join(f"step {n} loss 0.5\n" for n in range(first, last))


HANDLED = raised("ConnectionError: timed out", 8, "download")
FIRST, SECOND = raised("KeyError: 'a'"), raised("ValueError: b", 30)
TIMEOUT = "[E ProcessGroupNCCL.cpp:616] [Rank 2] Watchdog caught collective operation timeout\n"
STORIES = {
    "caught, and a crash later": (HANDLED + steps(0, 9) + SECOND, ["ValueError"]),
    "caught, and a crash at once": (HANDLED + SECOND, ["ValueError"]),
    "caught, and no crash": (HANDLED + steps(0, 9), []),
    "caught at the top level": (steps(0, 9) + FIRST + steps(9, 20) + SECOND, ["ValueError"]),
    "caught, and it finished": (FIRST + steps(0, 9) + "Training finished\n", []),
    "a lone line": ("OSError: Too many open files, retrying\n" + steps(0, 9) + FIRST, ["KeyError"]),
    "logged, and nothing follows": (HANDLED, ["ConnectionError"]),
    "buffered output follows": (FIRST + steps(0, 90), ["KeyError"]),
    "two runs": (steps(0, 9) + FIRST + steps(0, 9) + SECOND, ["KeyError", "ValueError"]),
    "two runs that fail at once": (FIRST + "again\n" + SECOND, ["KeyError", "ValueError"]),
    "a resumed run": (
        "Loading data\n" + steps(0, 9) + FIRST + "Loading data\n" + steps(9, 20) + SECOND,
        ["KeyError", "ValueError"],
    ),
    "the same crash twice": ((steps(0, 9) + FIRST) * 2, ["KeyError"]),
    "the others time out": (steps(0, 9) + FIRST + steps(9, 20) + TIMEOUT, ["KeyError"]),
    "the next run times out": (
        steps(0, 9) + FIRST + steps(0, 9) + TIMEOUT,
        ["KeyError", "Watchdog"],
    ),
    "far apart": (steps(0, 9) + FIRST + steps(0, 200_000) + SECOND, ["KeyError", "ValueError"]),
}


@pytest.mark.parametrize("name", STORIES)
def test_only_what_ended_a_run_is_a_finding(name):
    log, errors = STORIES[name]
    report = explained(log)
    assert [f.title.split()[0].rstrip(":") for f in report.findings] == errors
    assert {finding.severity for finding in report.findings} <= {"error"}
    assert report.exit_status == (1 if errors else 3)


ASSERT = "Loss.cu:250: nll_loss: block: [0,0,0], thread: [3,0,0] Assertion `{}` failed.\n"
TRIGGERED = raised("RuntimeError: CUDA error: device-side assert triggered", code="loss.backward()")


@pytest.mark.parametrize(
    ("log", "check", "cause", "command"),
    [
        (raised("RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"), "device-mismatch", "on the CPU", "rehearse"),
        (raised("RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cuda:1!"), "device-mismatch", "Two GPUs", "rehearse"),
        (raised("RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same"), "device-mismatch", "left on the CPU", "rehearse"),
        (raised("RuntimeError: Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be the same"), "script-crash", "dtypes", "rehearse"),
        (raised("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"), "device-memory", "memory is full", "rehearse"),
        (TIMEOUT + raised("RuntimeError: NCCL communicator was aborted on rank 1"), "collective-mismatch", "never came", "rehearse"),
        (raised("RuntimeError: ProcessGroupNCCL's watchdog got stuck for 480 seconds"), "collective-mismatch", "never came", "rehearse"),
        (ASSERT.format("t >= 0 && t < n_classes") * 32 + TRIGGERED, "sample-invalid", "A label", "scan-dataset"),
        (ASSERT.format("srcIndex < srcSelectDimSize") + TRIGGERED, "sample-invalid", "token id", "scan-dataset"),
        (raised("IndexError: index out of range in self", code="self.wpe(positions)"), "sample-invalid", "longer than", "scan-dataset"),
        (raised("RuntimeError: Expected to mark a variable ready only once."), "script-crash", "checkpointing", "rehearse"),
        (raised("ValueError: Attempting to unscale FP16 gradients."), "script-crash", "float16", "rehearse"),
        (raised("lmdb.Error: The environment 'db' is already open in this process."), "shared-handle", "opened twice", "check"),
        (raised('RuntimeError: Error(s) in loading state_dict for Net:\n\tUnexpected key(s) in state_dict: "module.w"'), "resume-failure", "prefix", "rehearse"),
    ],
)  # fmt: skip
def test_common_errors_come_with_their_cause(log, check, cause, command):
    finding = first_cause(log)
    assert (finding.check, finding.severity, finding.place.line) == (check, "error", 20)
    assert cause in dict(finding.details)["cause"]
    assert finding.evidence["confirm"] == f"ddpdoctor {command} /job/run.py"


def test_no_script_name_is_invented():
    finding = first_cause("ValueError: Attempting to unscale FP16 gradients.")
    assert finding.evidence["confirm"] == "ddpdoctor rehearse <your script>"


@pytest.mark.parametrize("log", ["[main] ValueError: nobody knows", CONSEQUENCE])
def test_repeating_an_error_is_not_finding_a_cause(log):
    report = explained(log)
    assert (report.exit_status, [f.severity for f in report.findings]) == (3, ["warning"])


def test_alone_it_lists_the_checks():
    told = doctor("explain")
    assert told.status == 0 and all(f"\n{check.name} " in f"\n{told.stdout}" for check in CHECKS)


def test_a_traceback_that_is_cut_off_still_gives_its_place():
    cut = first_cause(FIRST.rpartition("KeyError")[0])
    assert (cut.severity, cut.place.line) == ("warning", 20)
    told_before = first_cause("ERROR: Unexpected bus error encountered in worker\n" + FIRST[:-14])
    assert (told_before.check, told_before.place.line) == ("shm-too-small", 20)


def test_one_cause_in_two_wordings_is_one_finding():
    inner = raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.")
    log = "ERROR: Unexpected bus error encountered in worker.\n"
    log += inner.replace("/job/run.py", "/env/site-packages/torch/signal_handling.py")
    log += "\nThe above exception was the direct cause of the following exception:\n\n"
    finding = first_cause(
        log + raised("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly")
    )
    assert (finding.check, finding.place.file) == ("shm-too-small", "/job/run.py")


def test_the_standard_library_on_windows_is_not_the_users():
    frame = '  File "D:\\Anaconda\\envs\\a\\lib\\multiprocessing\\reduction.py", line 60, in dump\n'
    finding = first_cause(FIRST.replace("KeyError", f"{frame}KeyError"))
    assert finding.place.file == "/job/run.py"
