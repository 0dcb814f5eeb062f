"""When a stream that never ends has delivered all that it has."""

import itertools
import random

import pytest

SHARDS = [["a", "b", "c"], ["d", "e"]]


def reshuffled():
    order, rows = random.Random(0), [*SHARDS[0], *SHARDS[1]]
    while True:
        order.shuffle(rows)
        yield from rows


def by_epoch():
    for _ in itertools.count():
        for shard in SHARDS:
            yield from shard


def one_shard_a_turn():
    shards = itertools.cycle(SHARDS)
    while True:
        yield from next(shards)


def harder_later():
    epoch = 0
    while True:
        yield from SHARDS[0] if epoch < 20 else SHARDS[1]
        epoch += 1


def picked_at_random():
    chance = random.Random(1)  # it picks the first shard twice
    while True:
        yield from chance.choice(SHARDS)


def with_an_exit():
    shards = [SHARDS[1], *[SHARDS[0]] * 50]
    while True:
        yield from shards.pop()
        if not shards:
            break


def ended_by_an_error():
    shards = iter([SHARDS[0]] * 50 + [SHARDS[1]])
    try:
        while True:
            yield from next(shards)
    except StopIteration:
        return


def constant():
    while True:
        yield from "aaa"


def augmented():
    for epoch in itertools.count():
        yield from (f"{row}{epoch}" for row in SHARDS[0])


def length_of_round(probe, stream, least_seconds=0, file_at=lambda position: "rows.txt"):
    rounds = probe["scan.rounds"].Rounds(stream, least_seconds)
    for position in range(100):
        rounds.take()
        rounds.note_file(file_at(position))
        if rounds.length:
            return rounds.length, position
    return None


@pytest.mark.parametrize("stream", [reshuffled, by_epoch])
def test_a_round_is_known_once_all_of_it_has_come_again(probe, stream):
    assert length_of_round(probe, stream()) == (5, 10)


@pytest.mark.parametrize(
    "stream",
    [
        one_shard_a_turn,
        harder_later,
        picked_at_random,
        with_an_exit,
        ended_by_an_error,
        constant,
        augmented,
        lambda: itertools.cycle("abc"),
    ],
)
def test_a_stream_that_may_have_more_is_never_taken_as_done(probe, stream):
    assert length_of_round(probe, stream()) is None


def test_only_samples_that_have_come_before_are_held_back(probe):
    module = probe["scan.rounds"]
    taken = [
        "".join("." if (row := rounds.take()) is module.REPEAT else row for _ in range(10))
        for rounds in (module.Rounds(by_epoch()), module.Rounds(one_shard_a_turn()))
    ]
    assert taken == ["abcde.....", "abcdeabcde"]


def test_equal_samples_from_another_file_are_no_repeat(probe):
    assert length_of_round(probe, by_epoch(), file_at=lambda n: f"{n // 5}.txt") is None


def test_short_rounds_go_on_for_the_least_time(probe):
    assert length_of_round(probe, by_epoch(), least_seconds=3600) is None
