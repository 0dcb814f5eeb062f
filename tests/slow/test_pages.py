"""The examples on the checks' pages do what the pages say."""

import pytest

from ddpdoctor.diagnosis import load_checks
from ddpdoctor.explain.pages import PREAMBLE

from ..support import FORK_AND_SERVER, FORK_ONLY

CHECKS = [check for check in load_checks() if check.page.example]


@pytest.mark.parametrize("left_out", "+-", ids=["faulty", "repaired"])
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_example(job, check, left_out):
    lines = [line[1:] for line in check.page.example.splitlines() if line[:1] != left_out]
    job.write("train.py", "\n".join(lines), PREAMBLE)
    command, *options = check.page.command.split()
    if command != "scan-dataset":
        options += FORK_AND_SERVER if "__main__" in check.page.example else FORK_ONLY
    result = job.run(command, *options, "train.py")
    if left_out == "+":
        assert result.findings()[0]["check"] == check.name, result
    else:
        assert (result.findings(check.name), result.alarms()) == ([], []), result
