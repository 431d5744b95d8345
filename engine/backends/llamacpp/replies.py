"""Joins the events of llama-server's /v1/messages into the reply that it gives when not streaming."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from engine.calls.client import END
from utils import jsonio
from utils.errors import IncompleteStream
from utils.sse import Event


async def assemble(events: AsyncGenerator[Event, None]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    async with contextlib.aclosing(events):
        async for event in events:
            data = {} if event is END else event.data
            match data.get("type"):
                case "message_start":
                    message = data["message"]
                case "content_block_start":
                    blocks[data["index"]] = data["content_block"]
                case "content_block_delta":
                    block = blocks[data["index"]]
                    for key in data["delta"].keys() - {"type"}:
                        block[key] = block.get(key, "") + data["delta"][key]
                case "message_delta":
                    message |= data["delta"]
                    message["usage"] |= data["usage"]
    if not message.get("stop_reason"):
        raise IncompleteStream("The engine's stream ended early, with no stop reason.")
    return {**message, "content": [_finished(block) for block in blocks.values()]}


def _finished(block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] == "tool_use":
        try:
            block["input"] = jsonio.loads(block.pop("partial_json", "{}"))
        except ValueError:  # cut short, for which the server too gives an empty object
            block["input"] = {}
    return block
