"""How a job is told to resume, and from which files."""

import os
from pathlib import Path

import pytest

from ddpdoctor.evidence import Frame
from ddpdoctor.evidence.rehearsal import FileUse
from ddpdoctor.evidence.resuming import Contents, ResumeOption
from ddpdoctor.probe.training.resume_options import Option, ways_among
from ddpdoctor.protocol.journal import entry
from ddpdoctor.protocol.plan import RunFolder
from ddpdoctor.runner.kept_files import KeptFiles
from ddpdoctor.runner.resuming import Way, paths_to_try, ways_to_try, with_optimizer


def option(name, value=None, **fields):
    return Option(name, f"--{name}", value, **fields)


SWITCH = option("resume", False, takes_value=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([option("resume_from_checkpoint")], ["--resume_from_checkpoint={checkpoint}"]),
        ([SWITCH], ["--resume"]),
        ([SWITCH, option("ckpt_path")], ["--resume", "--resume --ckpt_path={checkpoint}"]),
        ([option("auto_resume", True, takes_value=False)], []),
        ([option("from_resume", 0)], ["--from_resume=1"]),
        ([option("continue_train", False)], ["--continue_train=True"]),
        ([option("init", "new", choices=["new", "resume"])], ["--init=resume"]),
        ([option("load", help="Resume from this"), option("ckpt")], ["--load={checkpoint}"]),
        ([option("resume_epoch", 0), option("no_resume_opt"), option("wandb_resume")], []),
    ],
)
def test_the_scripts_own_options(options, expected):
    ways = list(ways_among(options))
    assert [" ".join(way.words) for way in ways] == expected
    assert not any(way.is_guess for way in ways)


def test_an_option_that_only_loads_is_a_guess_and_comes_last():
    (guess,) = ways_among([option("checkpoint"), option("pretrained")])
    assert ways_to_try([guess, guess]) == [Way([]), Way([], guess)] and guess.is_guess


def test_the_launch_line_comes_first_if_it_sets_the_option():
    (own,), call = ways_among([option("resume", "auto")]), ResumeOption(call="fit({checkpoint})")
    assert ways_to_try([call, own]) == [Way([]), Way([], own), Way([], call)]


def saves_of(*paths):
    """One a second."""
    saves = [FileUse(path, True, True, 0, None) for path in paths]
    for second, save in enumerate(saves, 1):
        save.time = second
    return saves


@pytest.mark.parametrize(
    ("sizes", "step_times", "expected"),
    [
        ({"/o/1.pt": 100, "/o/2.pt": 99, "/o/copy.pt": 100}, [1.5], ["/o/2.pt", "/o"]),
        ({"/o/last.pt": 100, "/o/weights.pt": 30}, [1.5], ["/o/last.pt", "/o"]),
        ({"/o/8/net": 50, "/o/8/adam": 100, "/o/8/rng": 1}, [0.5], ["/o/8", "/o/8/adam"]),
    ],
)
def test_the_latest_whole_checkpoint_is_chosen(sizes, step_times, expected):
    assert paths_to_try(saves_of(*sizes), [], sizes, step_times) == expected


def test_a_file_with_an_optimizers_state_is_chosen_over_a_larger_one():
    sizes = {"/o/last.pt": 10, "/o/embeddings.pt": 900}
    saves = saves_of(*sizes)
    contents = [Contents("/o/last.tmp", [], {}, True), Contents("/o/embeddings.pt", [], {})]
    contents[0].time, contents[1].time, saves[1].place = 0.5, 1.5, Frame("train.py", 9, "", True)
    assert paths_to_try(saves, with_optimizer(saves, contents), sizes, []) == ["/o/last.pt", "/o"]
    assert paths_to_try(saves, [], sizes, []) == ["/o/embeddings.pt", "/o", "/o/last.pt"]


def test_kept_files_do_not_change_with_the_jobs(tmp_path):
    folder = RunFolder(str(tmp_path))
    layer, size = Path(folder.layer), 1 << 30
    layer.mkdir()
    Path(folder.journal).write_bytes(entry("own", "/last.pt") + entry("deny", "it", 1, 2.0))
    with open(layer / "last.pt", "wb") as file:
        file.write(b"head")
        file.seek(size // 2)
        file.write(b"middle")
        file.truncate(size)
    (layer / "latest").symlink_to("last.pt")
    kept = KeptFiles.left_in(folder, saves_of("/last.pt", "/deleted.pt")).as_of(3.0)
    (layer / "last.pt").write_bytes(b"slimmed")
    copy = Path(kept.folder.layer, "last.pt")
    with open(copy, "rb") as file:
        parts = os.pread(file.fileno(), 4, 0), os.pread(file.fileno(), 7, size // 2)
    assert parts == (b"head", b"middle\0") and [use.path for use in kept.saves] == ["/last.pt"]
    assert kept.size_of("/last.pt") == size and copy.stat().st_blocks * 512 < size // 100
    assert os.readlink(copy.with_name("latest")) == "last.pt"
    assert Path(kept.folder.journal).read_bytes() == entry("own", "/last.pt")
