"""Whether one more sequence fits in a pool, beside those that are in it."""

from collections.abc import Iterable

from engine.scheduler.entries import Entry, Pool

HEADROOM = 32  # tokens that a sequence may write between a decision to stop it and the engine's noticing

_LEAST_RESERVE = 64  # so that a sequence which starts is not pre-empted at once
_ENDING_RESERVE = 4096  # for a sequence that may not be able to pause
_CHEAP_SEQUENCES = 4  # so many are always worth running together
_BATCH = 1536  # prompt tokens that the engine is sure to begin on in one pass


def held(entry: Entry) -> int:
    """What must be free for the sequence at the least."""
    return entry.tokens + _at_most(HEADROOM, entry.room_left)


def wanted(entry: Entry, pool: Pool) -> int:
    """What is set aside for the sequence.

    Half of a usual answer is enough: answers end at different times, and pre-emption is cheap.
    """
    reserve = max((pool.usual_answer - entry.generated) // 2, _LEAST_RESERVE)
    if entry.may_be_cut_short:
        reserve = max(min(_ENDING_RESERVE, pool.tokens // 4) - entry.generated, pool.usual_answer)
    # One that had to begin again asks for twice the room each time, so at worst it comes to run alone.
    reserve = max(reserve, 2 * entry.dropped - entry.generated)
    return entry.tokens + _at_most(HEADROOM + reserve, entry.room_left)


def _at_most(tokens: int, limit: int | None) -> int:
    return tokens if limit is None else min(tokens, limit)


class Budget:
    """The sums over the sequences in a pool. One with no pool admits everything."""

    def __init__(self, pool: Pool | None, running: Iterable[Entry]) -> None:
        self._pool = pool
        self._sequences = 0
        self._wanted = 0
        self._to_prefill = 0
        self._leftovers = 0
        for entry in running if pool else ():
            self.add(entry)

    def add(self, entry: Entry) -> None:
        if self._pool and entry.needs_slot:
            self._sequences += 1
            self._wanted += wanted(entry, self._pool)
            self._to_prefill += entry.tokens if entry.to_prefill is None else entry.to_prefill
            self._leftovers += self._leftover_beside(entry)

    @property
    def free(self) -> int:
        assert self._pool
        return self._pool.tokens - self._wanted

    def has_room_for(self, entry: Entry) -> bool:
        """A sequence that would run alone always has room: the engine itself ends it at the pool's size."""
        if self._pool is None or not self._sequences:
            return True
        is_cheap = self._sequences < _CHEAP_SEQUENCES
        limit = self._pool.tokens if is_cheap else self._pool.cheap_tokens
        return self._wanted + wanted(entry, self._pool) <= limit

    def is_safe_now(self, entry: Entry) -> bool:
        """False while the pool may hold tokens of sequences that are gone, and needs that room.

        The engine drops what an idle slot holds when it needs the room. But a slot that has been given a
        prompt keeps its old tokens until the engine begins on that prompt, which may wait behind others.
        """
        if self._pool is None:
            return True
        spare = max(self.free - wanted(entry, self._pool), 0) - self._pool.leaving
        if spare < 0:
            return False
        all_begin_at_once = not self._to_prefill or self._to_prefill + entry.tokens <= _BATCH
        return all_begin_at_once or self._leftovers + self._leftover_beside(entry) <= spare

    def _leftover_beside(self, entry: Entry) -> int:
        assert self._pool
        return max(self._pool.largest_leftover - entry.tokens, 0) if entry.to_prefill is None else 0
