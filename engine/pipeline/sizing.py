"""How much of a pool each part of a request needs."""

from collections.abc import Sequence

from engine.calls.continuing import Demand
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.link import Link


async def demands(link: Link, parts: Sequence[Request], profile: Profile) -> list[Demand]:
    """Counting a prompt takes calls to the engine, so a quick bound is used while there is room to spare."""
    backend = link.backend
    bounds = [backend.demand(part) for part in parts]
    if not backend.needs_slot(parts[0]) or link.scheduler.starts_at_once(bounds):
        return bounds
    counted = []
    tokens = 0
    for part, bound in zip(parts, bounds, strict=True):
        if not part.repeats_prompt:
            tokens = await backend.count_prompt(link.client, part, profile)
        counted.append(bound._replace(prompt_tokens=tokens))
    return counted
