"""Matching the ranks' collectives against each other."""

import copy

import pytest

from ddpdoctor.evidence import Finished
from ddpdoctor.evidence.collective_matcher import CollectiveMatcher
from ddpdoctor.evidence.rehearsal import ReceivesFromAnyone

from .records import collective

REDUCE, BARRIER = collective(), collective("barrier")
SEND, RECEIVE = collective("send"), collective("recv")
END = Finished("end", is_rank=True)


def matched(*events):
    """Each event is a rank and its record. The first comes at time 0, the next at 1."""
    records = [copy.copy(record) for _, record in events]
    for time, (record, (rank, _)) in enumerate(zip(records, events, strict=True)):
        record.rank, record.time = rank, time
    return CollectiveMatcher(records)


def kinds(calls):
    return {rank: call and call.kind for rank, call in calls.items()}


def assert_in_step(matcher, calls):
    assert (matcher.divergence, matcher.waiting()) == (None, {})
    assert len(matcher.last_calls(100)) == calls


def test_equal_calls_agree_however_far_one_rank_is_ahead():
    matcher = matched((0, REDUCE), (0, BARRIER), (1, REDUCE), (1, BARRIER), (0, END), (1, END))
    assert_in_step(matcher, calls=2)


def test_a_rank_that_is_ahead_waits_in_its_first_unanswered_call():
    matcher = matched((0, REDUCE), (1, REDUCE), (0, BARRIER), (0, REDUCE))
    assert (matcher.divergence, kinds(matcher.waiting())) == (None, {0: "barrier"})


def test_calls_of_different_kinds_diverge():
    divergence = matched((0, REDUCE), (1, REDUCE), (0, BARRIER), (1, REDUCE)).divergence
    assert kinds(divergence.calls) == {0: "barrier", 1: "all_reduce"}
    assert (divergence.agreed, divergence.before.kind, divergence.time) == (1, "all_reduce", 3)
    assert not divergence.comes_from_shortening


def test_calls_of_different_sizes_diverge():
    divergence = matched((0, collective(size=4)), (1, collective(size=5))).divergence
    assert [call.elements for call in divergence.calls.values()] == [4, 5]
    assert (divergence.agreed, divergence.before) == (0, None)


def test_only_the_first_divergence_counts():
    matcher = matched((0, REDUCE), (1, BARRIER), (0, BARRIER), (1, REDUCE))
    assert matcher.divergence.time == 1
    assert [(n, kinds(calls)) for n, calls in matcher.last_calls(8)] == [
        (1, {0: "all_reduce", 1: "barrier"})
    ]


@pytest.mark.parametrize("events", [[(0, REDUCE), (1, END)], [(1, END), (0, REDUCE)]])
def test_a_rank_that_ended_never_answers(events):
    assert kinds(matched(*events).divergence.calls) == {0: "all_reduce", 1: None}


@pytest.mark.parametrize("finish", [Finished("step", is_rank=True), Finished("end")])
def test_a_rank_that_we_stopped_or_a_helper_that_ended_proves_nothing(finish):
    matcher = matched((0, REDUCE), (1, finish))
    assert (matcher.divergence, kinds(matcher.waiting())) == (None, {0: "all_reduce"})


def test_an_exit_handler_may_answer_after_the_end():
    late = collective("barrier", may_follow_the_end=True)
    assert_in_step(matched((0, END), (1, END), (0, late), (1, late)), calls=1)


def test_a_receive_answers_a_send():
    assert_in_step(matched((1, RECEIVE), (0, REDUCE), (0, SEND), (1, REDUCE)), calls=1)


def test_a_receive_of_another_size_diverges():
    divergence = matched((0, SEND), (1, collective("recv", size=2))).divergence
    assert kinds(divergence.calls) == {0: "send", 1: "recv"}


def test_ranks_that_both_receive_first_wait_for_each_other():
    matcher = matched((0, collective("recv", members=(1, 0))), (1, RECEIVE))
    assert (matcher.divergence, kinds(matcher.waiting())) == (None, {0: "recv", 1: "recv"})


def test_sends_to_a_rank_that_receives_from_anyone_are_not_matched():
    events = [(0, SEND), (1, ReceivesFromAnyone()), (0, SEND), (0, REDUCE), (1, REDUCE)]
    assert_in_step(matched(*events, (0, END), (1, END)), calls=1)


def test_sends_from_that_rank_are_still_matched():
    matcher = matched((0, ReceivesFromAnyone()), (0, SEND), (1, END))
    assert kinds(matcher.divergence.calls) == {0: "send", 1: None}


def test_each_subgroup_is_matched_by_itself():
    other = collective("barrier", members=(2, 3), group="2")
    assert_in_step(matched((2, other), (3, other), (3, END), (0, REDUCE), (1, REDUCE)), calls=1)


def test_a_divergence_names_only_the_members_of_its_subgroup():
    everyone, pair = collective(members=range(3)), {"members": (1, 2), "group": "1"}
    agreed = [(rank, everyone) for rank in range(3)] * 2
    matcher = matched(*agreed, (1, collective(**pair)), (2, collective("barrier", **pair)))
    assert kinds(matcher.divergence.calls) == {1: "all_reduce", 2: "barrier"}
    assert [sorted(calls) for _, calls in matcher.last_calls(8)] == [[1, 2]]


@pytest.mark.parametrize(
    ("other", "is_ours"),
    [
        pytest.param({"loops": ["batches"]}, True, id="still in the loop that was cut"),
        pytest.param({"loops": ["epochs"]}, False, id="in another loop"),
        pytest.param({"loops": ["batches"], "cut_loops": ["batches"]}, False, id="cut alike"),
    ],
)
def test_a_divergence_is_ours_if_a_loop_was_cut_on_one_rank_only(other, is_ours):
    matcher = matched((0, collective("barrier", cut_loops=["batches"])), (1, collective(**other)))
    assert matcher.divergence.comes_from_shortening is is_ours


def test_the_last_calls_keep_their_numbers():
    assert [n for n, _ in matched(*[(0, REDUCE), (1, REDUCE)] * 5).last_calls(2)] == [4, 5]
    assert matched().last_calls(2) == []
