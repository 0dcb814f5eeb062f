"""Counting device memory, and telling growth from noise."""

import random

import pytest

from ddpdoctor.probe.memory.keeping import rise
from ddpdoctor.probe.memory.ledger import Ledger


def test_sizes_are_rounded_as_the_allocator_does():
    ledger = Ledger()
    ledger.add(1, "other")
    ledger.add(513, "other")
    assert ledger.total == 512 + 1024


def test_a_block_counts_for_the_part_that_it_turns_out_to_be():
    ledger = Ledger()
    late, passing = ledger.add(1024, "activations"), ledger.add(512, "activations")
    ledger.remove(passing)
    late.part = "gradients"
    assert max(ledger.course(), key=sum) == [0, 1024, 0, 512, 0]


@pytest.mark.parametrize("seed", range(5))
def test_the_course_keeps_the_peak_however_it_is_thinned_out(seed):
    chance, ledger, live, totals = random.Random(seed), Ledger(), [], []
    for turn in range(3000):
        if turn == 1000:
            ledger.begin_window()
            totals = totals[-1:]
        if live and chance.random() < 0.5:
            ledger.remove(live.pop(chance.randrange(len(live))))
        else:
            live.append(ledger.add(512 * chance.randint(1, 99), "other"))
        totals.append(sum(block.size for block in live))
    course = ledger.course()
    assert max(map(sum, course)) == ledger.peak == max(totals)
    assert len(course) <= 120


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        ([10, 20, 30], 10),
        ([0, *range(100, 400, 10)], 10),
        ([10, 90, 90], 0),  # the optimizer's state comes once
        ([min(turn, 8) for turn in range(30)], 0),  # a window of recent values
        ([turn % 5 for turn in range(30)], 0),  # it is let go now and then
    ],
)
def test_growth(held, expected):
    assert rise(held) == expected


def test_one_large_rise_among_small_ones_is_not_taken_for_the_rate(probe):
    """A trainer fetches eight batches, and then its optimizer makes its state."""
    rise = probe["memory.keeping"].rise
    assert rise([1000 * n + (n >= 8) * 10**9 for n in range(13)]) == 1000
    assert rise([10**9 * n for n in range(13)]) == 10**9
