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
_TOO_FEW_JOBS = "The cache cannot hold MAX_CONCURRENCY jobs at once. Lower it, or name a pool with --gpu."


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
        """The plan for this pool's worst card: one that the model does not fit, or else the smallest."""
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

    def jobs_at_once(self, sizer: Sizer) -> int:
        launch = self.plan(sizer).launch
        if launch and launch.fit and launch.fit.pool:
            return sizer.jobs_at_once(launch.fit)
        if launch and launch.slots:
            return launch.slots
        return sizer.settings.max_concurrency or 1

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
    """The cheapest pools that fit, with as few GPUs as will do.

    Pools `in_use` count as in stock, so that a passing shortage does not move an endpoint at each run.
    """
    refusal = f"No NVIDIA pool with CUDA {cuda} or newer is in stock."
    for gpus in [count] if count else _COUNTS:
        pools = [pool for pool in _pools(catalogue(gpus), gpus) if not pool.obstacle(cuda)]
        if any(pool.plan(sizer).fits is None for pool in pools) or sizer.unread:
            cause = sizer.unread or f"Stoker cannot size this model on {sizer.settings.engine}."
            raise ConfigError(f"{cause} To deploy it without a fit, name a pool with --gpu.")
        fitting = [pool for pool in pools if sizer.is_large_enough(pool.plan(sizer), gpus)]
        if fitting:
            return _cheapest_in_stock(fitting, cuda, in_use)
        if pools:
            largest = max(pools, key=lambda pool: min(card["memory"] for card in pool.cards))
            cause = largest.plan(sizer).refusal or _TOO_FEW_JOBS
            refusal = f"It fits no pool. On {gpus} x {largest.id}: {cause}"
    raise ConfigError(refusal)


def _cheapest_in_stock(pools: list[Pool], cuda: str, in_use: Collection[str]) -> list[Pool]:
    stocked = [pool for pool in pools if pool.in_stock(cuda) or pool.id in in_use]
    if not stocked:
        raise ConfigError(
            f"The pools that fit are out of stock: {', '.join(pool.id for pool in pools)}. "
            "Try later, name one with --gpu to wait for it, or raise --gpu-count."
        )
    dearest = stocked[0].price * _DEAREST_FALLBACK
    return [pool for pool in stocked[:_MOST_POOLS] if pool.price <= dearest]


def named(names: Sequence[str], cards: list[Json], sizer: Sizer, cuda: str, count: int) -> list[Pool]:
    """The pools that `--gpu` names, in its order. A card's name leaves out the rest of its pool."""
    wanted = [card for name in names for card in _cards_named(name, cards)]
    chosen = []
    for pool_id in dict.fromkeys(card["pool"] for card in wanted):
        members = [card for card in cards if card["pool"] == pool_id]
        excluded = sorted(card["id"] for card in members if card not in wanted)
        pool = Pool(pool_id, [card for card in members if card in wanted], count, excluded)
        obstacle = pool.obstacle(cuda)
        if obstacle:
            raise ConfigError(f"{pool.id} (--gpu) {obstacle}.")
        refusal = pool.plan(sizer).refusal
        if refusal:
            raise ConfigError(f"It does not fit {count} x {pool.id} (--gpu, --gpu-count). {refusal}")
        chosen.append(pool)
    return chosen


def placed(gpu: Json, count: int, cards: list[Json], sizer: Sizer) -> list[Pool]:
    """The pools of an endpoint's `gpu`. An earlier deploy may have chosen them, for a smaller model."""
    usable = [card for card in cards if card["id"] not in gpu["excludedTypes"]]
    pools = [Pool(id, [card for card in usable if card["pool"] == id], count) for id in gpu["pools"]]
    pools = [pool for pool in pools if pool.cards]
    way_out = "Name another with --gpu, or let Stoker choose with --unset gpu."
    if not pools:
        raise ConfigError(f"RunPod no longer offers the endpoint's GPUs. {way_out}")
    for pool in pools:
        refusal = pool.plan(sizer).refusal
        if refusal:
            raise ConfigError(f"It does not fit the endpoint's {pool.count} x {pool.id}. {refusal} {way_out}")
    return pools


def within(cards: list[Json], data_centers: Collection[str]) -> list[Json]:
    """The catalogue, with only what these data centres have counted as in stock. None means all."""

    def is_there(card: Json) -> bool:
        places = card.get("dataCenters") or ()
        return any(place["id"] in data_centers and place["availability"] != "NONE" for place in places)

    return [card if not data_centers or is_there(card) else card | {"availability": "NONE"} for card in cards]


def _cards_named(name: str, cards: list[Json]) -> list[Json]:
    """By their pool's id, or by their own id or name."""
    matches = []
    for card in cards:
        if card["pool"] and _folded(name) in map(_folded, (card["pool"], card["id"], card["name"])):
            matches.append(card)
    if not matches:
        known = [f"{pool.id} ({', '.join(card['name'] for card in pool.cards)})" for pool in _pools(cards, 1)]
        raise ConfigError(f"--gpu {name} is no serverless pool or card. There are {', '.join(known)}.")
    return matches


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
