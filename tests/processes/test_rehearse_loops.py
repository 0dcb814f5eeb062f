"""rehearse: shortened loops, late crashes, stale workers and resuming."""

import pytest

from ..rehearsals import rehearse_bare_loop, rehearse_loop


@pytest.mark.parametrize(
    ("body", "when"),
    [
        (
            """
            for step in range(10**9):
                train()
                if step % 5000 == 0 and step:
                    {}["test"]
            """,
            "when step is 5000",
        ),
        (
            """
            done = 0
            while done < 10**9:
                train()
                done += 1
                if not done % 7000:
                    {}["test"]
            """,
            "when done is 7000",
        ),
        (
            """
            for epoch in range(300):
                for batch in DataLoader(Numbers(4000)):
                    train()
            {}["test"]
            """,
            "after its last epoch",
        ),
        (
            """
            def callback(step, start=3000):
                if step < start:
                    return
                {}["test"]
            for number in range(10**9):
                train()
                callback(number)
            """,
            "when step is 3000",
        ),
        (
            """
            for epoch in range(300):
                if epoch == 50:
                    {}["test"]
                for batch in DataLoader(Numbers(4000)):
                    train()
            """,
            "when epoch is 50",
        ),
        (
            """
            for step in range(10**9):
                train()
                if step > 2500 and step % 1000 == 0:
                    {}["test"]
            """,
            "when step is 3000",
        ),
    ],
    ids=["range", "counter", "end", "threshold", "one-epoch", "after-warm-up"],
)
def test_late_crash(job, body, when):
    result = rehearse_bare_loop(job, body)
    finding = result.finding("late-crash")
    assert (finding["severity"], finding["source"]) == ("error", '{}["test"]')
    assert when in finding["title"]


def test_a_branch_that_the_real_job_never_reaches_is_left_alone(job):
    result = rehearse_loop(
        job,
        """
        for step in range(4000):
            train()
            if (step + 1) % 5000 == 0:
                raise ValueError
            if step > 3999:
                {}["never"]
        for step in range(10**9):
            train()
            if (step + 1) % 5000 == 0:
                raise ValueError
            if step == 2000:
                {}["never"]
            if step >= 1000:
                break
        phases = []
        for phase in ("train", "validate", "test"):
            phases.append(phase)
            for _ in range(1000):
                train()
        assert len(phases) == 3
        """,
    )
    result.assert_passes()


def test_thresholds_are_passed_in_their_order_and_with_what_they_need(job):
    result = rehearse_bare_loop(
        job,
        """
        import random
        memory, teacher = [], None
        for step in range(10**6):
            memory.append(train())
            if step >= 9000:
                teacher.eval()
                random.sample(memory, 100)
            if step == 4000:
                teacher = model
        """,
    )
    result.assert_passes()
    assert "(step = 9000)" in result.report["run"]["reached"]


def test_stale_settings_in_a_dict_or_namespace(job):
    result = rehearse_bare_loop(
        job,
        """
        import argparse

        class Configured(Numbers):
            def __init__(self):
                super().__init__()
                self.config, self.args = {"size": 1, "step": 0}, argparse.Namespace(noise=0, step=0)
                self.counts = {"loaded": 0}
            def __getitem__(self, i):
                self.counts["loaded"] = self.counts["loaded"] + 1
                return i * self.config["size"] + self.args.noise

        by_key = DataLoader(Configured(), 4, num_workers=2, persistent_workers=True)
        by_name = DataLoader(Configured(), 4, num_workers=2, persistent_workers=True)
        unread = DataLoader(Configured(), 4, num_workers=2, persistent_workers=True)
        for epoch in range(5):
            by_key.dataset.config["size"] = epoch
            by_name.dataset.args.noise = epoch
            unread.dataset.config["step"] = unread.dataset.args.step = epoch
            print(unread.dataset[0])
            for batches in zip(by_key, by_name, unread):
                train()
        """,
    )
    lines = (job.folder / "train.py").read_text().splitlines()
    for loader, path in (("by_key", "dataset.config['size']"), ("by_name", "dataset.args.noise")):
        finding = result.finding("stale-worker-state", loader)
        assert finding["evidence"]["path"] == path
        assert lines[finding["location"]["line"] - 1].startswith(f"    {loader}.dataset"), result
    assert result.alarms("unread") == [], result


def test_a_checkpoint_that_is_renamed_into_place_is_resumed_from(job):
    body = """
        import tempfile
        if os.path.exists("last.pt"):
            model.load_state_dict(torch.load("last.pt"))
        for step in range(100):
            train()
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as draft:
            torch.save(model.state_dict(), draft)
        os.replace(draft.name, "last.pt")
    """
    assert rehearse_bare_loop(job, body).report["run"]["resumed"] == "from last.pt"


KEPT_LOSSES = "losses = []\nfor step in range(10**6):\n    losses.append(train())\n"


def test_what_shortening_breaks_is_given_more_turns(job):
    result = rehearse_bare_loop(job, KEPT_LOSSES + "print(losses[-100])")
    result.assert_passes()
    assert result.report["run"]["trained"] == "150 steps"
