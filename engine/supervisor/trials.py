"""Requests that the supervisor sends itself, to learn whether the engine works."""

import contextlib
from typing import Any

from engine.calls.request import Request
from engine.link import Link
from utils import aio
from utils.errors import EngineTimeout, EngineUnavailable, StokerError
from utils.routes import COMPLETIONS, EMBEDDINGS, RERANK

DYING_S = 1  # from an engine's closing its connections to the news of its exit


_EXTRA_EVENTS = 64  # a suspect runs this far past twice the point at which the engine was lost
_TRIALS: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"prompt": "1, 2, 3,", "max_tokens": 4},
    EMBEDDINGS: {"input": "Hi"},
    RERANK[0]: {"query": "Hi", "documents": ["Hi"]},
}


class Hang(EngineUnavailable):
    """The engine runs, and does no work."""


async def prove_working(link: Link, timeout_s: float) -> None:
    """A stuck engine leaves its HTTP threads alive, so only an answer counts. Raises if none comes."""
    assert link.profile
    path = next(filter(link.has_model_for, _TRIALS), COMPLETIONS)
    model, reads = next(iter(link.profile.models.values()), None), link.client.reads
    trial = Request(path, {"model": model, **_TRIALS[path]}, model=link.profile.served)
    try:
        link.backend.translate(trial, link.profile)
        await aio.within(timeout_s, send(link, trial, link.backend.prefers_stream(trial), None))
    except (TimeoutError, EngineTimeout):
        if link.client.reads == reads:
            raise Hang("The engine hangs: it passes its health check but generates nothing.") from None
    except EngineUnavailable:
        raise
    except StokerError:
        pass  # a refusal is an answer too


async def send(link: Link, request: Request, streamed: bool, reached: int | None) -> None:
    """Outside the slots, and with the answer thrown away. It stops well past `reached` events."""
    assert link.profile
    try:
        if not streamed:
            await link.backend.send(link.client, request, link.profile)
            return
        async with contextlib.aclosing(link.answer(request, link.profile)) as events:
            count = 0
            async for _ in events:
                count += 1
                if reached is not None and count > 2 * reached + _EXTRA_EVENTS:
                    return
    except StokerError as error:
        raise link.as_loss(error) or error from None
    except (LookupError, TypeError, AttributeError, ValueError):
        return  # an answer of the wrong form, which is the job's own to report
