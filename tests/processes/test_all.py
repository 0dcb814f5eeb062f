"""`all`: one report of what check, rehearse and scan-dataset find."""

import json

import pytest

from ..support import FORK_AND_SERVER, FORK_ONLY, indexes_of

JOB = """
    class Rows(Numbers):
        def __getitem__(self, i):
            {sample}
            return super().__getitem__(i % 7) / 7

    def validate():
        for batch in DataLoader({validation}, 4):
            model(batch)

    if __name__ == "__main__":
        train = DataLoader(Rows(20_000), 4, num_workers=1, {options})
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step, batch in enumerate(train):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            {in_loop}
        with torch.no_grad():
            validate()
"""
PADDING = "loader = DataLoader(data, 4, num_workers=1, collate_fn=torch.nn.utils.rnn.pad_sequence)"


def run_all(job, *flags, sample="", options="", in_loop="", validation="Numbers(8)"):
    job.script(JOB.format(sample=sample, options=options, in_loop=in_loop, validation=validation))
    return job.run("all", *flags, "train.py")


def test_a_healthy_job_passes_with_every_sample_of_even_a_late_loader_scanned(job):
    result = run_all(job, *FORK_ONLY, "--ignore", "split-overlap")
    result.assert_passes()
    assert result.report["command"] == "all"
    assert [each["scan"]["scanned"] for each in result.report["loaders"]] == [20_000, 8]
    assert result.matrix("train") == {("fork", 1): "ok", ("fork", 2): "ok", (None, 0): "ok"}
    assert "loading all 20,008 samples" in result.stdout
    assert "scan-dataset: starting train.py" in result.stderr


@pytest.mark.parametrize("size", ["2", "2 + i % 2"])
def test_the_scan_tries_a_worker_again_only_to_mix_two_sizes(job, size):
    saved = job.root / "evidence.json"
    job.script(f"data = [torch.ones({size}) * i for i in range(8)]\n{PADDING}")
    job.run("all", *FORK_ONLY, "--evidence", saved, "train.py:loader").assert_passes()
    scan = next(r for r in json.loads(saved.read_text())["records"][::-1] if r["@type"] == "Part")
    assert scan["command"] == "scan-dataset"
    assert any(record["@type"] == "TrialEnded" for record in scan["records"]) == (size != "2")


def test_each_commands_fault_is_found_once_and_its_evidence_says_the_same(job):
    saved = job.root / "evidence.json"
    result = run_all(
        job,
        *(*FORK_AND_SERVER, "--evidence", saved),
        sample="assert i != 17_001",
        options="collate_fn=lambda rows: torch.stack(rows)",
        in_loop="if (step + 1) % 3000 == 0: {}['late']",
    )
    assert result.status == 1
    assert result.alarms() == ["sample-error", "late-crash", "unpicklable-object"]
    assert indexes_of(result.finding("sample-error")) == [17_001]
    assert job.run("report", saved).alarms() == result.alarms()


def test_a_run_that_is_interrupted_says_that_the_scan_had_not_begun(job):
    job.script(
        JOB.format(sample="", options="", validation="[]", in_loop="print('at a step'); os.wait()")
    )
    with job.start("all", "-v", *FORK_ONLY, "train.py") as doctor:
        assert "at a step\n" in doctor.stderr
        doctor.terminate()
        report = " ".join(doctor.communicate()[0].split())
    assert doctor.returncode == 130
    assert "every sample: it was interrupted before the scan began" in report


def test_a_dataset_is_checked_and_scanned(job):
    job.script("data = Numbers()")
    result = job.run("all", *FORK_ONLY, "train.py:data")
    result.assert_passes()
    result.assert_healthy("data")
    assert result.report["loaders"][0]["scan"]["scanned"] == 16
