"""rehearse: jobs that count on the work of epochs that were skipped."""

import pytest

from ..test_rehearse_loops import rehearse

EPOCHS = """
    for epoch in range(40):
        for step in range(8):
            train()
        {each_epoch}
    {afterwards}
"""
SAVE = "torch.save(model.state_dict(), f'e{epoch}.pt')"
SAVE_EVERY = "if (epoch + 1) % {} == 0: torch.save(model.state_dict(), f'e{{epoch + 1:03}}.pt')"
SAVE_FOLDER = "os.makedirs(f'out/e{epoch}'); torch.save(model.state_dict(), f'out/e{epoch}/m.pt')"
REMOVE_FOLDER = "import shutil; epoch > 1 and shutil.rmtree(f'out/e{epoch - 2}')"


@pytest.mark.parametrize(
    ("each_epoch", "afterwards"),
    [
        (SAVE, "[torch.load(f'e{n}.pt') for n in range(35, 40)]"),
        (SAVE_EVERY.format(10), "model.load_state_dict(torch.load('e040.pt'))"),
        (f"{SAVE}; epoch and os.remove(f'e{{epoch - 1}}.pt')\n        if epoch == 20: pass", ""),
        (f"{SAVE_FOLDER}; {REMOVE_FOLDER}\n        if epoch == 20: pass", ""),
        (SAVE_FOLDER, "assert os.path.isdir('out/e39') and os.listdir('out/e39') == ['m.pt']"),
    ],
    ids=["last five", "every tenth", "keeps one", "keeps two folders", "last folder"],
)
def test_a_skipped_epochs_checkpoint_is_there(job, each_epoch, afterwards):
    result = rehearse(job, EPOCHS.format(each_epoch=each_epoch, afterwards=afterwards))
    result.assert_passes()
    result.assert_ran_to_its_end()


@pytest.mark.parametrize(
    ("each_epoch", "name"), [(SAVE, "e40.pt"), (SAVE_EVERY.format(15), "e040.pt")]
)
def test_a_checkpoint_that_no_epoch_writes_is_missing(job, each_epoch, name):
    result = rehearse(job, EPOCHS.format(each_epoch=each_epoch, afterwards=f"torch.load('{name}')"))
    assert name in result.finding("late-crash")["source"]


def test_a_skipped_epochs_checkpoint_stays_removed(job):
    afterwards = "os.remove('e30.pt'); torch.load('e30.pt')"
    result = rehearse(job, EPOCHS.format(each_epoch=SAVE, afterwards=afterwards))
    assert result.finding("late-crash")["evidence"]["type"] == "FileNotFoundError"


@pytest.mark.parametrize(
    "afterwards",
    [
        "assert error < 0.01, 'did not converge'",
        "if error > 0.01: raise SystemExit(f'still at {error}')",
        "with open('log.txt') as log: rows = log.readlines()\n    print(rows[39])",
    ],
)
def test_a_result_that_needs_every_epoch_is_no_error(job, afterwards):
    each_epoch = "error = 0.8 ** epoch; print(error, file=open('log.txt', 'a'), flush=True)"
    result = rehearse(job, EPOCHS.format(each_epoch=each_epoch, afterwards=afterwards))
    assert result.status in (0, 3), result
    assert "error" not in [finding["severity"] for finding in result.findings()]


def test_an_assertion_about_anything_else_is_an_error(job):
    afterwards = "classes = 3; assert classes > 5"
    result = rehearse(job, EPOCHS.format(each_epoch="pass", afterwards=afterwards))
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
    result = rehearse(job, body)
    result.assert_passes()
    result.assert_ran_to_its_end()
