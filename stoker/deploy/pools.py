"""Chooses GPU pools from RunPod's catalogue. A worker may be given any card of its pools."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from stoker.check.findings import Plan
from stoker.deploy.api import Json
from stoker.deploy.sizing import Sizer
from utils.errors import ConfigError

_COUNTS = (1, 2, 4, 8)
_MOST_POOLS = 3  # as in RunPod's console
_DEAREST_FALLBACK = 1.25  # times the price of the cheapest pool


@dataclass
class Pool:
    id: str
    cards: list[Json]
    count: int  # of GPUs in a worker
    excluded: Sequence[str] = ()  # the pool's other cards, where the user has named some

    @property
    def price(self) -> float:
        """Dollars an hour for one worker."""
        return self.count * max(float(card["price"].get("serverless") or 0) for card in self.cards)

    def plan(self, sizer: Sizer) -> Plan:
        """The start on a card that is too small, else on the smallest."""
        plans = [sizer.on(size, self.count) for size in sorted({card["memory"] for card in self.cards})]
        return next((plan for plan in plans if not plan.fits), plans[0])

    def obstacle(self, cuda: str) -> str:
        """Why no worker could ever start here, whatever its model."""
        if any(card["manufacturer"] != "NVIDIA" for card in self.cards):
            return "has cards that are not NVIDIA's"
        if not self.price:
            return "has no serverless price for this account"
        if all(card["maxCount"]["secure"] < self.count for card in self.cards):
            return f"has no machine with {self.count} GPUs"
        if not any(_hosts(card, cuda) for card in self.cards):
            return f"has no machine with CUDA {cuda} or newer"
        return ""

    def in_stock(self, cuda: str) -> bool:
        free = [card for card in self.cards if card.get("availability") != "NONE"]
        return any(host["available"] for card in free for host in _hosts(card, cuda))


def cheapest(
    catalogue: Callable[[int], list[Json]],
    sizer: Sizer,
    cuda: str,
    count: int | None,
    in_use: Collection[str],
) -> list[Pool]:
    """With as few GPUs as will do. Pools `in_use` count as in stock, or each run would follow the stock."""
    refusal = f"No NVIDIA pool with CUDA {cuda} or newer is in stock."
    for gpus in [count] if count else _COUNTS:
        pools = [pool for pool in _pools(catalogue(gpus), gpus) if not pool.obstacle(cuda)]
        if any(pool.plan(sizer).fits is None for pool in pools) or sizer.unread:
            cause = sizer.unread or f"Stoker cannot size this model on {sizer.settings.engine}."
            raise ConfigError(f"{cause} To deploy it without a fit, name a pool with --gpu.")
        fitting = [pool for pool in pools if pool.plan(sizer).fits]
        if stocked := [pool for pool in fitting if pool.in_stock(cuda) or pool.id in in_use]:
            dearest = stocked[0].price * _DEAREST_FALLBACK
            return [pool for pool in stocked[:_MOST_POOLS] if pool.price <= dearest]
        if fitting:
            raise ConfigError(
                f"The pools that fit are out of stock: {', '.join(pool.id for pool in fitting)}. "
                "Try later, name one with --gpu to wait for it, or raise --gpu-count."
            )
        if pools:
            largest = max(pools, key=lambda pool: min(card["memory"] for card in pool.cards))
            refusal = f"It fits no pool. On {gpus} x {largest.id}: {largest.plan(sizer).refusal}"
    raise ConfigError(refusal)


def named(names: Sequence[str], cards: list[Json], sizer: Sizer, cuda: str, count: int) -> list[Pool]:
    """The pools that `--gpu` names, in its order. A card's name leaves out the rest of its pool."""
    pools = {pool.id: pool for pool in _pools(cards, count)}
    wanted: list[Json] = []
    for name in names:
        matches = [
            c for c in cards if c["pool"] and _folded(name) in map(_folded, (c["pool"], c["id"], c["name"]))
        ]
        if not matches:
            known = (
                f"{pool.id} ({', '.join(card['name'] for card in pool.cards)})" for pool in pools.values()
            )
            raise ConfigError(f"--gpu {name} is no serverless pool or card. There are {', '.join(known)}.")
        wanted += matches
    chosen = []
    for whole in map(pools.__getitem__, dict.fromkeys(card["pool"] for card in wanted)):
        others = sorted(card["id"] for card in whole.cards if card not in wanted)
        pool = Pool(whole.id, [card for card in whole.cards if card in wanted], count, others)
        if obstacle := pool.obstacle(cuda):
            raise ConfigError(f"{pool.id} (--gpu) {obstacle}.")
        if refusal := pool.plan(sizer).refusal:
            raise ConfigError(f"It does not fit {count} x {pool.id} (--gpu, --gpu-count). {refusal}")
        chosen.append(pool)
    return chosen


def _pools(cards: list[Json], count: int) -> list[Pool]:
    """Cheapest first."""
    ids = sorted({card["pool"] for card in cards if card["pool"]})
    pools = [Pool(id, [card for card in cards if card["pool"] == id], count) for id in ids]
    return sorted(pools, key=lambda pool: pool.price)


def _hosts(card: Json, cuda: str) -> list[Json]:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in version.split(".")]

    return [host for host in card.get("cudaVersions") or () if numbers(host["version"]) >= numbers(cuda)]


def _folded(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
