import pytest

from engine.scheduler.turnover import Turnover


@pytest.mark.parametrize(
    ("freed", "job_s", "now", "due"),
    [
        ([], 0, 10, False),
        ([10], 0.1, 10, False),
        ([9.6, 9.8, 10], 0.2, 10, True),
        ([9.6, 9.8, 10], 0.2, 10.3, False),
        ([9.2, 9.6, 10], 0.4, 10, False),
        ([9.4, 9.6, 9.8, 10], 30, 10, True),
        ([9.98, 9.99, 10, 10], 30, 10, False),
    ],
    ids=["idle", "one", "steady", "gone-quiet", "too-slow", "long-but-staggered", "long-and-together"],
)
def test_jobs_are_taken_ahead_only_while_slots_free_up_every_250_ms(freed, job_s, now, due):
    turnover = Turnover()
    for moment in freed:
        turnover.job_ended(moment, job_s)
    assert turnover.is_brisk(now) is due


@pytest.mark.parametrize(
    ("per_s", "delay_s", "count"), [(4, 0, 1), (12, 0.04, 2), (50, 0.04, 5), (50, 0.125, 12)]
)
def test_as_many_are_taken_ahead_as_slots_free_up_in_a_round_trip(per_s, delay_s, count):
    turnover = Turnover()
    for step in range(3 * per_s):
        turnover.job_ended(step / per_s, 0.5)
    assert turnover.endings_within(delay_s) == count
