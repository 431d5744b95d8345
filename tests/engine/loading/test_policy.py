"""What is loaded and what gives way, in a seeded simulation of jobs that take a second each."""

import random
from dataclasses import dataclass, field
from fractions import Fraction

import pytest

from engine.loading import policy
from engine.loading.loadable import Loadable, Need
from engine.scheduler.scheduler import Scheduler

TURN_S = 60


@dataclass(eq=False)
class Entry:
    size: Fraction = Fraction(1)
    is_loaded: bool = False
    jobs: list = field(default_factory=list)  # when each arrived
    changed_at: float = -1000
    last_used: float = -1000
    load_s: float = 5

    @property
    def wanted_since(self):
        return self.jobs[0] if self.jobs else None


def simulate(entries, arrivals, seconds):
    """Returns the number of swaps, and for each entry the longest time for which it was wanted in vain."""
    swaps, now = 0, 0
    waited, longest = dict.fromkeys(entries, 0), dict.fromkeys(entries, 0)
    while now < seconds:
        for entry in arrivals(now):
            entry.jobs.append(now)
        swap = policy.decide(entries, now, TURN_S)
        swaps += bool(swap.unload)
        step_s = 1 + sum(entry.load_s for entry in swap.load)
        for entry in swap.unload:
            entry.is_loaded, entry.changed_at = False, now
        now += step_s
        for entry in swap.load:
            entry.is_loaded, entry.changed_at = True, now
        assert sum(entry.size for entry in entries if entry.is_loaded) <= 1
        for entry in entries:
            waited[entry] = waited[entry] + step_s if entry.jobs and not entry.is_loaded else 0
            longest[entry] = max(longest[entry], waited[entry])
            if entry.is_loaded and entry.jobs:
                entry.jobs.pop(0)
                entry.last_used = now
    return swaps, longest


def test_jobs_that_alternate_between_two_models_are_grouped():
    both = [Entry(is_loaded=True), Entry()]
    swaps, _ = simulate(both, lambda now: both * 30 if now == 0 else [], 100)
    assert swaps == 1 and not any(entry.jobs for entry in both)


@pytest.mark.parametrize("seed", range(10))
def test_under_a_flood_nothing_is_overfilled_and_nothing_waits_longer_than_a_turn_of_each_other(seed):
    rng = random.Random(seed)
    entries = [Entry(Fraction(rng.randint(1, 4), 4)) for _ in range(rng.randint(2, 5))]
    flooded = entries[: rng.randint(1, len(entries))]
    _, longest = simulate(entries, lambda now: [*flooded, *flooded, rng.choice(entries)], 2000)
    assert max(longest.values()) <= len(entries) * (TURN_S + 25)


def test_the_least_recently_used_gives_way_and_one_in_use_stays():
    third = Fraction(1, 3)
    busy = Entry(third, True, jobs=[0], last_used=-90)
    recent, old = Entry(third, True, last_used=-10), Entry(third, True, last_used=-50)
    new = Entry(third, jobs=[0])
    swap = policy.decide([busy, recent, old, new], 1, TURN_S)
    assert (swap.load, swap.unload) == ([new], [old])


def test_a_small_model_stays_if_a_large_one_must_go_anyway():
    small, large = Entry(Fraction(1, 4), True, last_used=-50), Entry(Fraction(3, 4), True, last_used=-10)
    assert policy.decide([small, large, Entry(Fraction(1, 2), jobs=[0])], 1, TURN_S).unload == [large]


def test_a_model_whose_last_job_has_just_ended_waits_a_moment_for_the_next():
    entries = [Entry(is_loaded=True, last_used=10), Entry(jobs=[5])]
    assert not policy.decide(entries, 10.1, TURN_S).load
    assert policy.decide(entries, 11, TURN_S).load == entries[1:]


def test_with_no_wait_allowed_a_model_still_works_as_long_as_its_load_took():
    entries = [Entry(is_loaded=True, jobs=[0], changed_at=10), Entry(jobs=[0])]
    assert not policy.decide(entries, 14, 0).load and policy.decide(entries, 15, 0).load


def test_a_caller_who_gives_up_and_asks_again_keeps_its_place():
    model = Loadable(Fraction(1), Scheduler())
    first, second, late = Need(), Need(), Need()
    model.add(first, TURN_S)
    asked = model.wanted_since
    model.remove(first)
    assert model.wanted_since is None
    model.add(second, TURN_S)
    assert model.wanted_since == asked
    model.remove(second)
    model.add(late, turn_s=0)
    assert model.wanted_since > asked
