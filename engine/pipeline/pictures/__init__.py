"""The model sees each picture as a viewer shows it, and the engine is never given a link to fetch."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls.request import Request
from engine.link import Link
from engine.pipeline.pictures import places
from engine.pipeline.pictures.memory import Lease
from utils import aio
from utils.errors import Overloaded
from utils.prompts import MARKDOWN_PICTURES

TIMEOUT_S = 120


async def prepared(
    link: Link, request: Request, outputs: AsyncGenerator[Any, None]
) -> AsyncGenerator[Any, None]:
    """Replace the request's body, and then run `outputs`, which has not begun and will send it."""
    with contextlib.closing(Lease()) as lease:
        async with contextlib.aclosing(outputs):
            await _prepare(link, request, lease)
            async for output in outputs:
                yield output


async def _prepare(link: Link, request: Request, lease: Lease) -> None:
    profile = await link.ready()
    if not request.body or not link.has_model_for(request.path):
        return
    is_tgis_prompt = bool(request.body.pop(MARKDOWN_PICTURES, False))
    has_markdown = is_tgis_prompt or (link.backend.reads_markdown_pictures and profile.reads != frozenset())
    if not (has_markdown or any(places.find(request.path, request.body))):
        return
    from engine.pipeline.pictures.preparing import Preparation

    preparation = Preparation(request, link.backend, profile, lease)
    request.body = await aio.within(
        TIMEOUT_S, preparation.body("inputs" if is_tgis_prompt else None), _too_slow
    )


def _too_slow() -> Overloaded:
    return Overloaded(f"The job's pictures were not ready after {TIMEOUT_S} s. Send fewer, or try again.")
