"""Which LoRA adapters llama-server applies to a request."""

import dataclasses
from typing import NamedTuple

from engine.calls.client import Client
from engine.calls.request import Request
from engine.launch import Launch
from engine.models.names import adapter_sources
from utils.errors import EngineError
from utils.settings import Settings


class Adapters(NamedTuple):
    names: tuple[str, ...] = ()  # of those that Stoker loaded. They are the server's first
    default: str | None = None  # among them, the one that MODEL_NAME names
    other_scales: tuple[float, ...] = ()  # of those in the server's own flags, which always apply
    mixes_prompts: bool = False  # its cache may give a request the prompt that another adapter computed

    def chosen(self, request: Request) -> str | None:
        return request.adapter or (request.model if request.model in self.names else self.default)

    def applied(self, request: Request) -> Request:
        """For one call. The server numbers its adapters, and a restart may change their numbers."""
        chosen = self.chosen(request)
        if chosen and chosen not in self.names:
            raise EngineError(f"The adapter {request.model!r} is no longer loaded.")
        if not (self.names or self.mixes_prompts) or request.body is None:
            return request
        body = dict(request.body)
        if self.names and not body.get("lora"):  # the server turns off each adapter that a list leaves out
            scales = [*(float(name == chosen) for name in self.names), *self.other_scales]
            body["lora"] = [{"id": index, "scale": scale} for index, scale in enumerate(scales)]
        if self.mixes_prompts:
            body["cache_prompt"] = False
        return dataclasses.replace(request, body=body)


async def inspect(client: Client, launch: Launch | None, settings: Settings, *, is_current: bool) -> Adapters:
    names = launch.adapters if launch else tuple(adapter_sources(settings))
    _, listed = await client.probe("/lora-adapters")
    scales = [adapter["scale"] for adapter in listed] if isinstance(listed, list) else []
    # Older builds' prompt cache in RAM mixes up adapters. Stoker turns it off in a server that it starts.
    mixes_prompts = bool(scales) and not (is_current or launch)
    default = launch.default_adapter if launch else None
    return Adapters(names, default, tuple(scales[len(names) :]), mixes_prompts)
