import pytest

from ddpdoctor.probe.shortening.policy import Decision, Jump, LoopPolicy, Readings

POLICY = LoopPolicy(steps=12, epochs=2)
JUMP = Jump("test", "loop", 4988)
TRAINED = {"backwards": 12, "steps": 12}


@pytest.mark.parametrize(
    ("readings", "action", "reason"),
    [
        (Readings(11), "go", "too-few"),
        (Readings(12), "cut", "enough"),
        (Readings(12, **TRAINED), "cut", "enough"),
        (Readings(1, is_over_epochs=True), "go", "too-few"),
        (Readings(2, is_over_epochs=True), "cut", "enough"),
        (Readings(2, seconds=60), "go", "too-few"),
        (Readings(3, seconds=60), "cut", "slow"),
        (Readings(4, turns_when_slow=5), "go", "too-few"),
        (Readings(5, turns_when_slow=5), "cut", "slow"),
        (Readings(12, **TRAINED, has_unapplied_gradients=True), "go", "accumulating"),
        (Readings(16, backwards=16, steps=1), "go", "accumulating"),
        (Readings(268, backwards=268), "cut", "enough"),
        (Readings(20, seconds=120, backwards=20), "cut", "enough"),
        (Readings(2, is_over_epochs=True, backwards=9), "cut", "enough"),
        (Readings(12, is_growing=True, next_jump=JUMP), "go", "growing"),
        (Readings(2, is_over_epochs=True, is_growing=True), "cut", "enough"),
        (Readings(12, **TRAINED, owes_steps=True, next_jump=JUMP), "go", "following-up"),
        (Readings(12, owes_steps=True), "cut", "enough"),
        (Readings(2, is_over_epochs=True, has_saved=True), "go", "following-up"),
        (Readings(3, is_over_epochs=True, has_saved=True), "cut", "enough"),
        (Readings(2, seconds=60, is_over_epochs=True, has_saved=True), "cut", "enough"),
        (Readings(12, next_jump=JUMP), "jump", "late-branch"),
        (Readings(13, seconds=60, turns_after_jump=14, next_jump=JUMP), "go", "after-jump"),
        (Readings(24, is_over_epochs=True, may_stop_early=True), "go", "may-stop-early"),
        (Readings(25, is_over_epochs=True, may_stop_early=True), "cut", "enough"),
        (Readings(3, seconds=60, is_over_epochs=True, may_stop_early=True), "cut", "enough"),
    ],
)
def test_decision(readings, action, reason):
    decision = POLICY.decide(readings)
    assert decision == (action, reason, JUMP if action == "jump" else None)
    assert Decision.decode(decision.encode()) == decision


def test_turns_that_the_user_asked_for_are_all_given_and_no_more():
    patient = LoopPolicy(12, 2, is_patient=True)
    assert patient.decide(Readings(3, seconds=60)).action == "go"
    assert patient.decide(Readings(2, is_over_epochs=True, may_stop_early=True)).action == "cut"


@pytest.mark.parametrize(
    ("turns", "turns_left", "listed", "expected"),
    [
        (1, None, None, True),
        (2, None, None, False),
        (20, 0, None, True),
        (5, 3, 8, True),
        (5, 4, 9, False),
    ],
)
def test_loops_that_need_no_decision(turns, turns_left, listed, expected):
    assert POLICY.is_left_alone(turns, turns_left, listed) is expected
