"""rehearse: further shapes of loop, what loops keep, and the options."""

import pytest

from ..processes.test_rehearse_loops import KEPT_LOSSES
from ..rehearsals import rehearse_bare_loop, rehearse_loop
from ..support import FORK_ONLY, text_of


def test_steps_epochs_and_the_batch_size_can_be_set(job):
    result = rehearse_loop(
        job,
        """
        for epoch in range(100):
            for batch in DataLoader(Numbers(4000), 64):
                assert len(batch) == 2
                train()
        """,
        *("--steps", "5", "--epochs", "3", "--max-batch-size", "2"),
    )
    result.assert_passes()
    assert result.report["run"]["trained"] == "15 steps in 3 epochs"


def test_a_loader_that_appears_late_is_checked(job):
    result = rehearse_bare_loop(
        job,
        """
        for step in range(1, 10**6):
            train()
            if step % 900 == 0:
                for batch in DataLoader([torch.ones(1), torch.ones(2)], 2, num_workers=2):
                    pass
        """,
    )
    assert result.alarms() == ["collate-error"]


def test_stale_state_and_what_loops_keep(job):
    result = rehearse_loop(
        job,
        """
        import collections, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))

        class Staged(Numbers):
            def __init__(self, stage):
                super().__init__()
                self.stage, self.note = stage, ""
            def __getitem__(self, i):
                return i + self.stage

        stale = DataLoader(Staged(0), 4, num_workers=2, persistent_workers=True)
        shared = DataLoader(Staged(torch.zeros(()).share_memory_()), 4, num_workers=2, persistent_workers=True)
        for epoch in range(5):
            stale.dataset.stage, shared.dataset.note = epoch, str(epoch)
            shared.dataset.stage.fill_(epoch)
            for first, second in zip(stale, shared):
                train()

        window, kept, hoard = collections.deque(maxlen=40), [], []
        for batch in DataLoader(Numbers(10**5), 4, num_workers=2):
            window.append(batch)
        for batch in DataLoader(Numbers(10**5), 4, num_workers=2):
            kept.append(batch)
        for step in range(10**9):
            train()
            hoard.append(torch.ones(1 << 18))
        """,
    )
    assert sorted(result.alarms()) == [
        "fd-exhaustion",
        "stale-worker-state",
        "worker-memory-growth",
    ], result
    assert "dataset.stage" in result.finding("stale-worker-state", "stale")["title"]
    assert {"label": "fills", "text": "kept"} in result.finding("fd-exhaustion")["details"]
    assert "hoard" in text_of(result.finding("worker-memory-growth"))


def test_resuming_with_a_flag(job):
    body = """
        if "--resume" in sys.argv:
            model.load_state_dict(torch.load(sys.argv[-1]))
        for step in range(100):
            train()
        torch.save(torch.compile(model, backend="eager").state_dict(), "last.pt")
    """
    without = rehearse_loop(job, body)
    without.assert_passes()
    assert "--resume-args" in without.not_examined
    finding = rehearse_loop(job, body, "--resume-args", "--resume last.pt").finding(
        "resume-failure"
    )
    assert "_orig_mod" in text_of(finding)


def test_a_model_that_does_not_fit_is_incomplete(job):
    result = job.script("torch.empty(1 << 50)").run("rehearse", *FORK_ONLY, "train.py")
    assert (result.status, result.findings()) == (3, [])
    assert "more memory than this machine has" in result.not_examined


@pytest.mark.parametrize("module", ["trainer", "chores"])
def test_a_loop_in_an_installed_library(job, module):
    library = """
        import torch
        def fit(train, validate):
            for epoch in range(1, 100):
                for step in range(10**6):
                    train()
                if epoch % 20 == 0:
                    validate()
    """
    job.write(f"site-packages/zoo/{module}.py", library)
    job.environment["PYTHONPATH"] = str(job.folder / "site-packages")
    result = rehearse_bare_loop(
        job, f"from zoo.{module} import fit\nfit(train, lambda: {{}}['test'])"
    )
    if module == "trainer":
        finding = result.finding("late-crash")
        assert "when epoch is 20" in finding["title"] and finding["location"]["file"] == "train.py"
        assert result.report["run"]["reached"].startswith("zoo/trainer.py:")
    else:
        assert "in a library that ddpdoctor cannot shorten" in result.not_examined


@pytest.mark.parametrize(
    "ending",
    [
        "guesses = torch.cat([model(batch) for batch in loader])\nguesses.topk(200, 0)",
        "def predict():\n    kept = {}\n    for n, batch in enumerate(loader):\n"
        "        kept |= {n: model(batch)}\n    return torch.cat([*kept.values()])\n"
        "predict() + torch.ones(400, 1)",
    ],
    ids=["comprehension", "result"],
)
def test_a_shortened_evaluation_is_not_the_users_fault(job, ending):
    start = "train()\nloader = DataLoader(Numbers(400), 4)\n"
    rehearse_bare_loop(job, start + ending).assert_passes()


def test_what_more_turns_do_not_mend_is_no_finding(job):
    result = rehearse_bare_loop(job, KEPT_LOSSES + "assert len(losses) == 10**6, len(losses)")
    assert (result.status, result.alarms()) == (3, []), result
    assert "had shortened its loops" in result.not_examined
