"""rehearse: healthy jobs that work in other threads too."""

import pytest

from ..rehearsals import rehearse_forked_ranks


@pytest.mark.parametrize("each_epoch", ["sampler.set_epoch(epoch)", "pass"])
def test_set_epoch_behind_a_thread_that_fetches_ahead(job, each_epoch):
    body = f"""
        import queue, threading
        def ahead(batches):
            ready, is_full = queue.Queue(5), threading.Event()
            def fill():
                for batch in batches:
                    ready.put(batch)
                    if ready.full():
                        is_full.set()
                ready.put(None)
            threading.Thread(target=fill, daemon=True).start()
            is_full.wait()
            while (batch := ready.get()) is not None:
                yield batch
        optimizer = sgd(model := DDP(nn.Linear(2, 1)))
        for epoch in range(50):
            {each_epoch}
            for batch in ahead(loader):
                step(model, optimizer, batch)
    """
    result = rehearse_forked_ranks(job, body)
    assert result.alarms() == ["missing-set-epoch"] * (each_epoch == "pass")
    assert result.report["run"]["trained"] == "24 steps in 2 epochs"
