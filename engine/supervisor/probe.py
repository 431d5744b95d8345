"""A short request of the supervisor's own. A stuck engine still passes its health check, but not this."""

import contextlib
from typing import Any

from engine.calls.request import Request
from engine.link import Link
from engine.scheduler.losses import Hang
from utils import aio
from utils.errors import EngineTimeout, EngineUnavailable, StokerError
from utils.routes import COMPLETIONS, EMBEDDINGS, RERANK

DYING_S = 1  # from an engine's closing its connections to the news of its exit

_BODIES: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"prompt": "1, 2, 3,", "max_tokens": 4},
    EMBEDDINGS: {"input": "Hi"},
    RERANK[0]: {"query": "Hi", "documents": ["Hi"]},
}


async def prove_working(link: Link, timeout_s: float) -> None:
    """Raise unless the engine answers, or works on another request meanwhile. The probe takes no slot."""
    reads_before = link.client.reads
    try:
        await aio.within(timeout_s, _send(link))
    except (TimeoutError, EngineTimeout):
        if link.client.reads == reads_before:
            raise Hang("The engine hangs: it passes its health check but generates nothing.") from None
    except EngineUnavailable:
        raise
    except (StokerError, LookupError, TypeError, AttributeError, ValueError):
        pass  # a refusal is an answer too, and so is one of the wrong form


async def _send(link: Link) -> None:
    profile = link.profile
    assert profile
    path = next(filter(link.has_model_for, _BODIES), COMPLETIONS)
    model = next(iter(profile.models.values()), None)
    request = Request(path, {"model": model, **_BODIES[path]}, model=profile.served)
    link.backend.translate(request, profile)
    try:
        if not link.backend.prefers_stream(request):
            await link.backend.send(link.client, request, profile)
            return
        async with contextlib.aclosing(link.backend.stream(link.client, request, profile)) as events:
            async for _ in events:
                pass
    except StokerError as error:
        raise await link.explain(error, request) from None
