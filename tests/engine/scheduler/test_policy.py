"""The policy, in a seeded simulation of an engine that writes one token of each sequence in a pass."""

import random
from dataclasses import dataclass

import pytest

from engine.scheduler import policy
from engine.scheduler.entries import Capacity, Pool, Preemption, Priority

LAG = 8  # passes from a token to the decision that knows of it
BATCH = 2048


@dataclass(eq=False)
class Entry:
    number: int
    prompt: int
    length: int  # of its answer, which the policy does not know
    preemption: Preemption = Preemption.CONTINUES
    adapter: str | None = None
    on_demand: str | None = None
    priority: Priority = Priority.ORDINARY
    needs_slot: bool = True
    room_left: int | None = None
    generated: int = 0
    generated_this_turn: int = 0
    dropped: int = 0
    to_prefill: int | None = None
    arrived: int = 0
    ended: int | None = None

    @property
    def tokens(self):
        return self.prompt + self.generated

    @property
    def may_be_cut_short(self):
        return self.preemption is Preemption.ENDS


class Simulation:
    def __init__(self, slots, pool=None):
        self.capacity = Capacity(slots, pool and Pool(pool, pool))
        self.waiting, self.running, self.all, self.cut = [], [], [], []
        self.now = self.numbers = self.preemptions = self.may_join = 0

    def add(self, prompt, length, **traits):
        self.numbers += 1
        entry = Entry(self.numbers, prompt, length, arrived=self.now, **traits)
        self.waiting.append(entry)
        self.all.append(entry)
        return entry

    def decide(self):
        self.waiting.sort(key=policy.order)
        before = list(self.waiting), list(self.running)
        if not self.running:
            self.may_join = policy.TURN_WAVES * self.capacity.slots
        decision = policy.decide(self.waiting, self.running, self.capacity._replace(may_join=self.may_join))
        self.may_join = 0 if decision.rotate else max(self.may_join - len(decision.start), 0)
        assert (self.waiting, self.running) == before
        for entry in decision.start:
            self.waiting.remove(entry)
            self.running.append(entry)
        for entry in (*decision.preempt, *decision.rotate):
            self.preemptions += 1
            self.running.remove(entry)
            if entry.preemption is Preemption.ENDS:
                assert all(other.preemption is Preemption.ENDS for other in self.running)
                self.cut.append(entry)
                continue
            self.numbers += 1
            entry.number = self.numbers if entry in decision.rotate else entry.number
            if entry.preemption is Preemption.RESTARTS:
                entry.dropped, entry.generated = max(entry.dropped, entry.generated), 0
            entry.generated_this_turn, entry.to_prefill = 0, None
            self.waiting.append(entry)

    def step(self):
        if self.now % LAG == 0:
            self.decide()
        self.now += 1
        assert self.now < 50_000, "somebody starves"
        in_slots = [entry for entry in self.running if entry.needs_slot]
        assert len(in_slots) <= self.capacity.slots and len({entry.adapter for entry in in_slots}) <= 1
        batch = BATCH
        for entry in list(self.running):
            if entry.to_prefill == 0:
                entry.generated += 1
                entry.generated_this_turn += 1
            elif batch:
                left = entry.tokens if entry.to_prefill is None else entry.to_prefill
                entry.to_prefill = left - min(left, batch)
                batch -= min(left, batch)
            if entry.generated >= entry.length:
                entry.ended = self.now
                self.running.remove(entry)
        if self.capacity.pool:
            assert sum(entry.tokens for entry in in_slots) <= self.capacity.pool.tokens

    def finish(self):
        while self.waiting or self.running:
            self.step()


@pytest.mark.parametrize("seed", range(12))
def test_no_pool_overflows_and_every_answer_ends(seed):
    rng = random.Random(seed)
    pool = rng.choice([2048, 16384])
    simulation = Simulation(rng.choice([2, 16, 64]), pool)
    kinds = rng.choice([[Preemption.CONTINUES], list(Preemption)])
    adapters = rng.choice([[None], [None, "a", "b"]])
    for _ in range(50):
        prompt = rng.choice([20, 200, pool // 2])
        length = min(1 + int(rng.expovariate(1 / 300)), pool - prompt)
        simulation.add(prompt, length, preemption=rng.choice(kinds), adapter=rng.choice(adapters))
        for _ in range(rng.choice([0, 0, 30])):
            simulation.step()
    simulation.finish()
    assert all(entry.ended or entry in simulation.cut for entry in simulation.all)
    assert len(simulation.cut) <= 2


def test_answers_that_outgrow_the_pool_pause_and_the_oldest_never_does():
    simulation = Simulation(64, pool=4096)
    oldest, *_ = (simulation.add(50, 1000) for _ in range(16))
    simulation.finish()
    assert oldest.ended <= 1001 and 0 < simulation.preemptions < 40


@pytest.mark.parametrize("seed", range(5))
def test_with_fixed_slots_nothing_pauses_no_slot_idles_and_arrivals_start_in_order(seed):
    rng = random.Random(seed)
    simulation = Simulation(rng.randint(1, 6))
    for _ in range(100):
        simulation.add(100, rng.randint(1, 40), preemption=rng.choice(list(Preemption)))
    counting = simulation.add(100, 1, needs_slot=False, priority=Priority.NO_SLOT)
    while simulation.waiting:
        simulation.decide()
        assert counting not in simulation.waiting
        in_slots = [entry for entry in simulation.running if entry.needs_slot]
        assert len(in_slots) == simulation.capacity.slots or not simulation.waiting
        assert all(entry.number < other.number for entry in in_slots for other in simulation.waiting)
        simulation.step()
    assert not simulation.preemptions


def test_on_hold_only_trials_start_and_one_at_a_time():
    first, second = (Entry(number, 9, 9, priority=Priority.TRIAL) for number in (2, 3))
    others = [Entry(0, 9, 9, needs_slot=False, priority=Priority.NO_SLOT), Entry(1, 9, 9)]
    assert policy.decide([first, second, *others], [], Capacity(8).on_hold()).start == [first]
    assert policy.decide([second, *others], [first], Capacity(8).on_hold()).start == []
    assert policy.decide(others, [], Capacity(8).on_hold()).start == []


def test_a_long_prompt_neither_starves_nor_holds_short_ones_up():
    simulation = Simulation(16, pool=8192)
    older = simulation.add(1000, 2000)
    long = simulation.add(7800, 20)
    shorts = []
    while not long.ended:
        if simulation.now % 20 == 0:
            shorts.append(simulation.add(50, 100))
        simulation.step()
    simulation.finish()
    assert long.ended - older.ended < 60
    assert max(entry.ended - entry.arrived for entry in shorts) < 200


def test_no_adapter_starves_another():
    simulation = Simulation(4)
    simulation.add(50, 5000, adapter="long")
    simulation.step()
    base = simulation.add(50, 4)
    while not base.ended:
        if simulation.now % 10 == 0:
            simulation.add(50, 30, adapter="long")
        simulation.step()
    assert base.ended < policy.TURN_TOKENS + 30 + 4 * LAG  # the last to join the turn may end


def test_short_jobs_that_keep_joining_a_turn_do_not_starve_another_adapter():
    simulation = Simulation(4)
    simulation.add(50, 30, adapter="busy")
    simulation.step()
    base = simulation.add(50, 4)
    while not base.ended:
        simulation.add(50, 30, adapter="busy")
        simulation.step()
    assert base.ended < (policy.TURN_WAVES + 2) * (30 + LAG)


def test_jobs_spread_over_adapters_take_little_longer_than_sorted_ones():
    def passes(order):
        rng = random.Random(0)
        jobs = [(f"adapter {index % 8}", rng.randint(10, 100)) for index in range(128)]
        simulation = Simulation(4)
        for adapter, length in order(jobs):
            simulation.add(50, length, adapter=adapter)
        simulation.finish()
        return simulation.now

    assert passes(list) < 1.1 * passes(lambda jobs: sorted(jobs, key=lambda job: job[0]))


def test_what_is_not_loaded_does_not_start_and_pauses_once_it_has_made_headway():
    capacity = Capacity(8, loaded=(None, "kept"))
    waiting = [
        Entry(5, 9, 9, adapter="gone", on_demand="gone"),
        Entry(6, 9, 9, adapter="kept", on_demand="kept"),
    ]
    assert policy.decide(waiting, [], capacity).start == waiting[1:]

    fresh = Entry(0, 9, 999)
    advanced = Entry(1, 9, 999, generated_this_turn=policy.TURN_TOKENS)
    unpausable = Entry(2, 9, 999, Preemption.ENDS, generated_this_turn=policy.TURN_TOKENS)
    decision = policy.decide([Entry(7, 9, 9)], [fresh, advanced, unpausable], Capacity(8, loaded=()))
    assert (decision.start, decision.preempt) == ([], [advanced])


def test_where_each_token_attends_over_the_pool_long_prompts_run_four_at_a_time():
    capacity = Capacity(64, Pool(131072, cheap_tokens=32768))
    assert len(policy.decide([Entry(i, 12_000, 1) for i in range(20)], [], capacity).start) == 4
    assert len(policy.decide([Entry(i, 200, 1) for i in range(99)], [], capacity).start) == 64


@pytest.mark.parametrize(
    ("pool", "to_prefill", "starts"),
    [
        (Pool(10_000, 10_000), 4000, True),
        (Pool(10_000, 10_000, leaving=5500), 0, False),
        (Pool(10_000, 10_000, largest_leftover=6000), 4000, False),
        (Pool(10_000, 10_000, largest_leftover=6000), 0, True),
    ],
    ids=["room", "a-hang-up-not-yet-noticed", "a-leftover-behind-a-prefill", "a-leftover-dropped-at-once"],
)
def test_tokens_of_sequences_that_are_gone_count_while_the_engine_may_hold_them(pool, to_prefill, starts):
    running = [Entry(0, 4500, 9, to_prefill=to_prefill)]
    assert bool(policy.decide([Entry(1, 100, 9)], running, Capacity(8, pool)).start) is starts
