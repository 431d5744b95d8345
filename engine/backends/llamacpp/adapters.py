"""Which LoRA adapters llama-server applies to a request."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.calls.client import Client
from engine.calls.request import Request


class Adapters(NamedTuple):
    names: tuple[str, ...] = ()  # from LORA_ADAPTERS. They are the server's first, and `model` picks one
    other_scales: tuple[float, ...] = ()  # of those in the server's own flags, which always apply
    mixes_prompts: bool = False  # its cache may give a request the prompt that another adapter computed

    def select(self, request: Request) -> None:
        body = request.fields
        if self.names:  # the server turns off each adapter that the list leaves out
            scales = [*(float(name == request.model) for name in self.names), *self.other_scales]
            body.setdefault("lora", [{"id": index, "scale": scale} for index, scale in enumerate(scales)])
        if self.mixes_prompts:
            body["cache_prompt"] = False


async def inspect(client: Client, names: Sequence[str], *, has_safe_cache: bool) -> Adapters:
    _, listed = await client.probe("/lora-adapters")
    scales = [adapter["scale"] for adapter in listed] if isinstance(listed, list) else []
    return Adapters(tuple(names), tuple(scales[len(names) :]), bool(scales) and not has_safe_cache)
