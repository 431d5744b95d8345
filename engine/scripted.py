"""An engine with no model, whose answers take the same path, and so the same forms, as real ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from engine.backends.base import Backend
from engine.calls.client import Client
from engine.calls.profile import Profile
from engine.calls.request import MAX_CHOICES, Request
from engine.link import Link
from engine.models import public_name
from utils import deltas
from utils.errors import InvalidRequest
from utils.routes import AS_CHAT, CHAT, COUNT_TOKENS, ENGINE_ROUTES, OTHER, ROOT, TGI_ROUTES, Task
from utils.settings import Settings
from utils.sse import Event, Events


class Scripted(Backend):
    """`script` gives the pieces of the answer to a chat or completions request."""

    name = "the scripted engine"
    normalised = True
    fans_out = True
    needs_pictures = False

    def __init__(self, settings: Settings, script: Callable[[Request], Sequence[str]]) -> None:
        super().__init__(settings)
        self._script = script

    def usage(self, request: Request, pieces: Sequence[str]) -> dict[str, int]:
        return deltas.usage(0, 0)

    def runs_as_chat(self, request: Request, profile: Profile) -> bool:
        return request.path in AS_CHAT

    def prefers_stream(self, request: Request) -> bool:
        return request.generates

    async def send(self, client: Client, request: Request, profile: Profile) -> Any:
        """For TGI's routes, which a handler sees where TGI is the engine."""
        reply = {"generated_text": "".join(self._script(request))}
        return [reply] if request.path == ROOT else reply

    async def stream(self, client: Client, request: Request, profile: Profile) -> Events:
        pieces = self._script(request)
        is_chat = request.path == CHAT
        if request.path in TGI_ROUTES:
            token = {"id": 0, "text": "".join(pieces), "logprob": None, "special": False}
            yield Event(None, {"index": 1, "token": token, "generated_text": token["text"], "details": None})
            return
        head = deltas.new_head(request.fields.get("model"), is_chat=is_chat)
        for place, piece in enumerate([*pieces, ""]):
            delta = {"content": piece} if place else {"role": "assistant", "content": piece}
            said: dict[str, Any] = {"delta": delta} if is_chat else {"text": piece}
            ending = {"usage": self.usage(request, pieces)} if place == len(pieces) else {}
            choice = {"index": 0, **said, "logprobs": None, "finish_reason": "stop" if ending else None}
            yield Event(None, {**head, "choices": [choice], **ending})


def linked(backend: Scripted, model: str) -> Link:
    link = Link(backend.settings)
    link.use(backend, Profile({model: model}, MAX_CHOICES))
    link.slicer.slice_chars = math.inf  # a test sees each request whole
    return link


def canned(text: str, real: Link, request: Request) -> Link:
    """A link that answers `request` with `text`, in the name of the real link's model."""
    writes = ENGINE_ROUTES.get(request.path, OTHER).task is Task.GENERATION and request.path != COUNT_TOKENS
    if not (writes or (request.path in TGI_ROUTES and request.body)):
        raise InvalidRequest(text)
    settings = real.settings
    model = (real.profile and real.profile.served) or settings.served_model_name
    return linked(Scripted(settings, lambda _: [text]), model or public_name(settings.model_name or "stoker"))
