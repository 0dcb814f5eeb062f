"""Workers that raise, die or hang, and batches that cannot be collated."""

import multiprocessing

import pytest

from ddpdoctor.protocol import heartbeat
from ddpdoctor.runner import environment

from ..support import FORK_ONLY, indexes_of, text_of


@pytest.fixture(scope="module")
def failing(new_job):
    job = new_job().script("""
        import ctypes, threading
        from torch.nn.utils.rnn import pad_sequence

        class Ragged(Numbers):
            def __getitem__(self, i):
                return {"label": i, "tokens": torch.full((3 + (i == 5),), i)}

        class Raises(Numbers):
            def __getitem__(self, i):
                return {n: n for n in range(16) if n != 6}[i]

        class Dies(Numbers):
            def __getitem__(self, i):
                return len(ctypes.string_at(0)) if i == 9 else i

        LOCK = threading.Lock()

        class Hangs(Numbers):
            def __getitem__(self, i):
                if get_worker_info():
                    with LOCK:
                        pass
                return i

        def pad(rows):
            return pad_sequence([row["tokens"] for row in rows])

        def bad_init(worker):
            raise OSError("no scratch disk")

        if __name__ == "__main__":
            LOCK.acquire()
            ragged = DataLoader(Ragged(), 4, num_workers=2)
            padded = DataLoader(Ragged(), 4, num_workers=2, collate_fn=pad)
            raises = DataLoader(Raises(), 4, num_workers=2)
            init = DataLoader(Numbers(), 4, num_workers=2, worker_init_fn=bad_init)
            dies = DataLoader(Dies(), 4, num_workers=2)
            hangs = DataLoader(Hangs(), 4, num_workers=2)
    """)
    return job.check(*FORK_ONLY, "--workers", "2", "--sample-timeout", "8")


def test_collate_error_names_the_field_the_samples_and_their_shapes(failing):
    finding = failing.finding("collate-error", "ragged")
    assert "sample['tokens']" in finding["title"]
    assert indexes_of(finding) == [5]
    assert "Tensor [4] int64 at index 5" in text_of(finding)


def test_a_collate_function_that_pads_is_healthy(failing):
    failing.assert_healthy("padded")


def test_worker_error_names_the_line_and_the_sample(failing):
    finding = failing.finding("worker-error", "raises")
    assert "KeyError" in finding["title"]
    assert finding["source"] == "return {n: n for n in range(16) if n != 6}[i]"
    assert indexes_of(finding) == [6]


def test_worker_error_in_the_init_function(failing):
    assert "no scratch disk" in text_of(failing.finding("worker-error", "init"))


def test_worker_crash(failing):
    finding = failing.finding("worker-crash", "dies")
    assert "SIGSEGV" in finding["title"]
    assert "string_at" in finding["source"]
    assert indexes_of(finding) == [9]


def test_worker_hang_shows_the_stuck_line(failing):
    finding = failing.finding("worker-hang", "hangs")
    assert finding["source"] == "with LOCK:"
    assert failing.matrix("hangs") == {("fork", 2): "hang"}


def test_the_guard_lets_py_spy_look_at_a_hung_worker(failing):
    if (verdict := environment._py_spy()) != "can attach":
        pytest.skip(f"py-spy {verdict}")
    assert "stack by py-spy" in text_of(failing.finding("worker-hang", "hangs"))


def test_named_causes_rank_before_symptoms(failing):
    assert failing.report["findings"][0]["check"] == "collate-error"
    assert (failing.status, failing.report["verdict"]) == (1, "fail")


def test_a_fatal_sample_without_workers_does_not_hide_other_loaders(job):
    result = job.script("""
        class Aborts(Numbers):
            def __getitem__(self, i):
                return os.abort() if i == 2 else i

        if __name__ == "__main__":
            first = DataLoader(Aborts(), 4)
            second = DataLoader(Numbers(), 4)
    """).check(*FORK_ONLY)
    assert result.matrix("first")[None, 0] == "crash"
    assert "SIGABRT" in result.finding("worker-crash", "first")["title"]
    result.assert_healthy("second")


def test_a_beat_is_never_read_half_written():
    shared = heartbeat.Heartbeat()
    shared.beat(heartbeat.SAMPLE, 0)

    def beat_away():
        for position in range(500_000):
            shared.beat(heartbeat.SAMPLE, position)

    writer = multiprocessing.get_context("fork").Process(target=beat_away)
    writer.start()
    readings = set()
    while writer.is_alive():
        readings.update((when > 0, stage) for when, stage, _ in (shared.read() for _ in range(999)))
    assert readings <= {(True, heartbeat.SAMPLE)}
    assert shared.read()[2] == 499_999


def test_a_job_under_the_profiler_stays_under_it(job):
    result = job.script("""
        import cProfile
        with cProfile.Profile() as profile:
            for batch in DataLoader(Numbers(), 4, num_workers=2):
                pass
            sorted([])
        assert any("sorted" in str(entry.code) for entry in profile.getstats())
    """).check("--start-methods", "fork")
    result.assert_passes()
    result.assert_ran_to_its_end()
