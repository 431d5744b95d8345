"""The model sees each picture as a viewer shows it, and the engine is never given a link to fetch."""

import contextlib
from collections.abc import AsyncIterator

from engine.backends.base import Backend
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.pipeline.pictures import places
from engine.pipeline.pictures.memory import Lease
from utils import aio
from utils.errors import Overloaded
from utils.prompts import MARKDOWN_PICTURES

TIMEOUT_S = 120


@contextlib.asynccontextmanager
async def prepared(request: Request, backend: Backend, profile: Profile) -> AsyncIterator[None]:
    """Replace the request's body by one that holds its pictures as the engine should get them."""
    with contextlib.closing(Lease()) as lease:
        await _prepare(request, backend, profile, lease)
        yield


async def _prepare(request: Request, backend: Backend, profile: Profile, lease: Lease) -> None:
    if not request.body or not backend.needs_pictures:
        return
    is_tgis_prompt = bool(request.body.pop(MARKDOWN_PICTURES, False))
    has_markdown = is_tgis_prompt or (backend.reads_markdown_pictures and profile.reads != frozenset())
    if not (has_markdown or any(places.find(request.path, request.body))):
        return
    from engine.pipeline.pictures.preparing import Preparation

    preparation = Preparation(request, backend, profile, lease)
    request.body = await aio.within(
        TIMEOUT_S, preparation.body("inputs" if is_tgis_prompt else None), _too_slow
    )


def _too_slow() -> Overloaded:
    return Overloaded(f"The job's pictures were not ready after {TIMEOUT_S} s. Send fewer, or try again.")
