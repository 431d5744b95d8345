"""OpenAI's completions, chat and embeddings routes."""

from typing import Any

from stoker.clients.reply import Reader, Reply, text_of
from stoker.clients.transport import Body, Transport

# Generated tokens that are not part of the answer's text.
_OTHER_OUTPUT = ("reasoning_content", "reasoning", "tool_calls", "refusal")


def route_of(body: Body) -> str:
    if "input" in body and not {"prompt", "messages"} & body.keys():
        return "/embeddings"
    return "/chat/completions" if "messages" in body else "/completions"


def model_names(listing: Any) -> list[str]:
    try:
        return [str(model["id"]) for model in listing["data"]]
    except (LookupError, TypeError):
        return []


class OpenAIReader(Reader):
    def __init__(self, reply: Reply, streamed: bool) -> None:
        super().__init__(reply)
        self._streamed = streamed

    def _read(self, event: Any, now: float) -> None:
        if event.get("usage"):
            self.reply.usage = {**event["usage"]}
        if event.get("choices"):
            for position, item in enumerate(event["choices"]):
                self._read_choice(item, position, now)
        elif isinstance(event.get("data"), list):
            in_order = sorted(event["data"], key=lambda item: item.get("index", 0))
            self.reply.embeddings = [item["embedding"] for item in in_order]

    def _read_choice(self, item: Any, position: int, now: float) -> None:
        index = item.get("index")
        choice = self.reply.choice(index if isinstance(index, int) else position)
        message = item.get("delta") or item.get("message") or {}
        text = text_of(message.get("content") or item.get("text"))
        if text:
            choice.parts.append(text)
        if text or any(map(message.get, _OTHER_OUTPUT)):
            self.reply.record_tokens(choice, now)
        if message.get("reasoning_content") or message.get("reasoning"):
            choice.has_reasoning = True
        choice.refusal += text_of(message.get("refusal"))
        choice.tool_calls += message.get("tool_calls") or ()
        choice.finish_reason = item.get("finish_reason") or choice.finish_reason

    def _complete(self) -> bool:
        reasons = self.reply.finish_reasons
        usage = self.reply.usage
        if "error" in reasons or "abort" in reasons:
            return False
        has_ended = self.decoder.done or not self._streamed
        if all(reasons):
            return has_ended or usage is not None
        # Some servers name no reason. Ollama does so when it gives up, and then counts zero tokens.
        gave_up = usage is not None and usage.get("completion_tokens") == 0
        return has_ended and all(self.reply.texts) and not gave_up


class OpenAIStyle:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def models(self) -> list[str]:
        return model_names(await self._transport.json("/models"))

    async def send(self, body: Body, reply: Reply) -> None:
        reader = OpenAIReader(reply, bool(body.get("stream")))
        await self._transport.request(route_of(body), body, reader.feed)
        reader.close()
