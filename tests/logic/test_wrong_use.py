"""Wrong use that is plain from the command line gets one clear message and exit status 2."""

import pytest

from .command_line import doctor


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check trian.py", "Did you mean train.py?"),
        ("check .", "is a folder"),
        ("check", "no target"),
        ("check train.py --epochs 3", "go after --"),
        ("check --workers two train.py", "--workers takes counts"),
        ("check --start-methods clone train.py", "not 'clone'"),
        ("check --timeout 0 train.py", "must be more than 0"),
        ("check --ignore worker-hung train.py", "Did you mean worker-hang?"),
        ("check --python /no/python train.py", "no such interpreter"),
        ("check --json train.py train.py", "would overwrite train.py"),
        (f"attach {2**22 + 1}", "no such process"),
    ],
)
def test_wrong_use(job, monkeypatch, line, message):
    job.write("train.py", "print('training')")
    before = job.contents()
    monkeypatch.chdir(job.folder)
    monkeypatch.setenv("COLUMNS", "200")
    answer = doctor(*line.split())
    assert (answer.status, answer.stdout) == (2, "")
    assert message in answer.stderr
    assert "Traceback" not in answer.stderr
    assert job.contents() == before
