"""rehearse: shortened loops, late crashes, growth and resuming."""

import textwrap

import pytest

from .support import FORK_ONLY, text_of

TRAINER = """
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(batch=torch.ones(2)):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def rehearse(job, body, *options):
    return job.script(TRAINER + textwrap.dedent(body)).rehearse("--workers", "2", *options)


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
    result = rehearse(job, body)
    finding = result.finding("late-crash")
    assert (finding["severity"], finding["source"]) == ("error", '{}["test"]')
    assert when in finding["title"]


def test_a_branch_that_the_real_job_never_reaches_is_left_alone(job):
    result = rehearse(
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
    result.assert_ran_to_its_end()


@pytest.mark.parametrize(
    ("ending", "status"),
    [("print(losses[-100])", 0), ("assert len(losses) == 10**6, len(losses)", 3)],
)
def test_what_shortening_breaks_is_no_finding(job, ending, status):
    body = f"losses = []\nfor step in range(10**6):\n    losses.append(train())\n{ending}"
    result = rehearse(job, body)
    assert (result.status, result.alarms()) == (status, []), result


def test_thresholds_are_passed_in_their_order_and_with_what_they_need(job):
    result = rehearse(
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


def test_steps_epochs_and_the_batch_size_can_be_set(job):
    result = rehearse(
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
    result = rehearse(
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
    result = rehearse(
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


def test_stale_settings_in_a_dict_or_namespace(job):
    result = rehearse(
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


def test_resuming_with_a_flag(job):
    body = """
        if "--resume" in sys.argv:
            model.load_state_dict(torch.load(sys.argv[-1]))
        for step in range(100):
            train()
        torch.save(torch.compile(model).state_dict(), "last.pt")
    """
    without = rehearse(job, body)
    without.assert_passes()
    assert "--resume-args" in without.not_examined
    finding = rehearse(job, body, "--resume-args", "--resume last.pt").finding("resume-failure")
    assert "_orig_mod" in text_of(finding)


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
    assert rehearse(job, body).report["run"]["resumed"] == "from last.pt"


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
    result = rehearse(job, f"from zoo.{module} import fit\nfit(train, lambda: {{}}['test'])")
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
    rehearse(job, start + ending).assert_passes()
