"""rehearse: further ways in which healthy jobs use threads."""

from ..rehearsals import rehearse_forked_ranks, rehearse_ranks


def test_collectives_in_a_thread_and_at_exit(job):
    """Rank 0 trains while its thread is inside a barrier, which rank 1 joins only at exit."""
    body = """
        import atexit, threading, time
        side = dist.new_group()
        if rank == 0:
            saver = threading.Thread(target=dist.barrier, args=(side,))
            saver.start()
            inside = lambda: sys._current_frames()[saver.ident].f_code
            while not (inside().co_name == "barrier" and "c10d.py" in inside().co_filename):
                time.sleep(0.01)
        else:
            atexit.register(dist.barrier, side)
        optimizer = sgd(model := DDP(nn.Linear(2, 1)))
        for batch in loader:
            step(model, optimizer, batch)
    """
    result = rehearse_ranks(job, body)
    result.assert_passes()


def test_a_thread_that_fills_a_queue_from_the_loader(job):
    body = """
        import queue, threading
        optimizer = sgd(model := DDP(nn.Linear(2, 1)))
        def fill(batches):
            for batch in loader:
                batches.put(batch)
        for is_joined in (True, False):
            for epoch in range(50):
                sampler.set_epoch(epoch + 50 * is_joined)
                batches = queue.Queue(2)
                producer = threading.Thread(target=fill, args=(batches,))
                producer.start()
                for _ in range(len(loader)):
                    step(model, optimizer, batches.get())
                if is_joined:
                    producer.join()
    """
    result = rehearse_forked_ranks(job, body)
    result.assert_passes()


def test_a_loop_that_begins_while_a_thread_is_loading_is_shortened_too(job):
    body = """
        import threading
        loading, begun, pid = threading.Event(), threading.Event(), os.getpid()
        class Waits(Numbers):
            def __getitem__(self, i):
                if os.getpid() == pid and rank == 0:
                    loading.set()
                    begun.wait()
                return super().__getitem__(i)
        waits = Waits(8)
        beside = DataLoader(waits, 4, sampler=DistributedSampler(waits))
        optimizer = sgd(model := DDP(nn.Linear(2, 1)))
        reader = threading.Thread(target=list, args=(beside,))
        reader.start()
        loading.wait() if rank == 0 else reader.join()
        for _ in range(100):
            begun.set()
            step(model, optimizer, torch.ones(4, 2))
        reader.join()
    """
    result = rehearse_forked_ranks(job, body)
    result.assert_passes()


def test_what_another_thread_draws_is_not_the_datasets(job):
    body = """
        import queue, threading
        asked, answered = queue.Queue(), queue.Queue()
        def draw():
            while asked.get():
                answered.put(torch.rand(1))
        class Beside(Numbers):
            def __getitem__(self, i):
                if os.getpid() == pid:
                    asked.put(True)
                    answered.get()
                return super().__getitem__(i)
        torch.manual_seed(0)
        pid, beside = os.getpid(), Beside(400)
        threading.Thread(target=draw, daemon=True).start()
        optimizer = sgd(model := DDP(nn.Linear(2, 1)))
        for batch in DataLoader(beside, 4, sampler=DistributedSampler(beside)):
            step(model, optimizer, batch)
    """
    result = rehearse_forked_ranks(job, body)
    result.assert_passes()
    result.assert_examined("DataLoader(Beside)")
    assert result.findings("duplicate-randomness") == [], result
