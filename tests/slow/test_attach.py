"""attach: the other ways in which ranks hang, and a job that does not."""

from ..processes.test_attach import attach, running


def test_ranks_in_different_collectives(job):
    with running(job, "ready(); dist.recv(torch.ones(1), 0)") as launcher:
        assert (
            "rank 2 waits in recv"
            in attach(job, launcher.pid).finding("collective-mismatch")["title"]
        )


def test_a_rank_that_is_stuck_in_its_own_code(job):
    with running(job, "ready(); threading.Event().wait()") as launcher:
        assert "Event().wait()" in attach(job, launcher.pid).finding("rank-hang")["source"]


def test_a_busy_job_is_no_finding(job):
    with running(job, "ready(); any(n < 0 for n in range(10**15))") as launcher:
        result = job.run("attach", "--seconds", "2", str(launcher.pid))
    result.assert_passes()
    assert "is busy, not hanging" in result.report["run"]["job"]
