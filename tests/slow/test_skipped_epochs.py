"""rehearse: jobs that count on the work of epochs that were skipped."""

import pytest

from ..rehearsals import rehearse_bare_loop

EPOCHS = """
    for epoch in range(40):
        for step in range(8):
            train()
        {each_epoch}
    {afterwards}
"""
SAVE = "torch.save(model.state_dict(), f'e{epoch}.pt')"
SAVE_EVERY = "if (epoch + 1) % {} == 0: torch.save(model.state_dict(), f'e{{epoch + 1:03}}.pt')"


def test_a_skipped_epochs_checkpoint_is_there(job):
    body = """
        import shutil

        def one_epoch():
            for step in range(8):
                train()

        for epoch in range(40):
            one_epoch()
            torch.save(model.state_dict(), f"each{epoch}.pt")
        [torch.load(f"each{n}.pt") for n in range(35, 40)]

        for epoch in range(40):
            one_epoch()
            if (epoch + 1) % 10 == 0:
                torch.save(model.state_dict(), f"tenth{epoch + 1:03}.pt")
        model.load_state_dict(torch.load("tenth040.pt"))

        for epoch in range(40):
            one_epoch()
            torch.save(model.state_dict(), f"latest{epoch}.pt")
            epoch and os.remove(f"latest{epoch - 1}.pt")
            if epoch == 20:
                pass

        for epoch in range(40):
            one_epoch()
            os.makedirs(f"two/e{epoch}")
            torch.save(model.state_dict(), f"two/e{epoch}/m.pt")
            epoch > 1 and shutil.rmtree(f"two/e{epoch - 2}")
            if epoch == 20:
                pass

        for epoch in range(40):
            one_epoch()
            os.makedirs(f"all/e{epoch}")
            torch.save(model.state_dict(), f"all/e{epoch}/m.pt")
        assert os.path.isdir("all/e39") and os.listdir("all/e39") == ["m.pt"]
    """
    result = rehearse_bare_loop(job, body)
    result.assert_passes()
    assert result.report["run"]["reached"].count("(epoch = 20)") == 2


@pytest.mark.parametrize(
    ("each_epoch", "name"), [(SAVE, "e40.pt"), (SAVE_EVERY.format(15), "e040.pt")]
)
def test_a_checkpoint_that_no_epoch_writes_is_missing(job, each_epoch, name):
    result = rehearse_bare_loop(
        job, EPOCHS.format(each_epoch=each_epoch, afterwards=f"torch.load('{name}')")
    )
    assert name in result.finding("late-crash")["source"]


def test_a_skipped_epochs_checkpoint_stays_removed(job):
    afterwards = "os.remove('e30.pt'); torch.load('e30.pt')"
    result = rehearse_bare_loop(job, EPOCHS.format(each_epoch=SAVE, afterwards=afterwards))
    assert result.finding("late-crash")["evidence"]["type"] == "FileNotFoundError"


@pytest.mark.parametrize(
    ("afterwards", "warnings"),
    [
        ("assert error < 0.01, 'did not converge'", ["late-crash"]),
        # This message changes when the loop is given more turns, which shows that it is our doing.
        ("if error > 0.01: raise SystemExit(f'still at {error}')", []),
        (
            "with open('log.txt') as log: rows = log.readlines()\n    print(rows[39])",
            ["late-crash"],
        ),
    ],
)
def test_a_result_that_needs_every_epoch_is_no_error(job, afterwards, warnings):
    each_epoch = "error = 0.8 ** epoch; print(error, file=open('log.txt', 'a'), flush=True)"
    result = rehearse_bare_loop(job, EPOCHS.format(each_epoch=each_epoch, afterwards=afterwards))
    assert (result.status, result.alarms()) == (3, warnings), result
    assert result.report["run"]["trained"] == "96 steps in 12 epochs"
    assert "error" not in [finding["severity"] for finding in result.findings()]


def test_an_assertion_about_anything_else_is_an_error(job):
    afterwards = "classes = 3; assert classes > 5"
    result = rehearse_bare_loop(job, EPOCHS.format(each_epoch="pass", afterwards=afterwards))
    assert result.finding("late-crash")["severity"] == "error"


def test_the_number_of_a_fold_is_not_that_of_an_epoch(job):
    body = """
        for fold in [0, 1, 2]:
            assert not os.path.exists(f"fold{fold}")
            os.makedirs(f"fold{fold}")
            for epoch in range(40):
                for step in range(8):
                    train()
                open(f"fold{fold}/e{epoch}.txt", "w").close()
        [open(f"fold{fold}/e39.txt").close() for fold in range(3)]
    """
    result = rehearse_bare_loop(job, body)
    result.assert_passes()
