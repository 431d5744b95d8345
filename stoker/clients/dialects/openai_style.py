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
        if usage := event.get("usage"):
            self.reply.usage = {**usage}
        if not event.get("choices") and isinstance(vectors := event.get("data"), list):
            self.reply.embeddings = [
                one["embedding"] for one in sorted(vectors, key=lambda one: one.get("index", 0))
            ]
        for position, item in enumerate(event.get("choices") or ()):
            index = item.get("index")
            choice = self.reply.choice(index if isinstance(index, int) else position)
            said = item.get("delta") or item.get("message") or {}
            text = text_of(said.get("content") or item.get("text"))
            if text:
                choice.parts.append(text)
            if text or any(map(said.get, _OTHER_OUTPUT)):
                self.reply.mark(choice, now)
            if said.get("reasoning_content") or said.get("reasoning"):
                choice.has_reasoning = True
            choice.refusal += text_of(said.get("refusal"))
            choice.tool_calls += said.get("tool_calls") or ()
            choice.finish_reason = item.get("finish_reason") or choice.finish_reason

    def _complete(self) -> bool:
        reasons, usage = self.reply.finish_reasons, self.reply.usage
        if "error" in reasons or "abort" in reasons:
            return False
        ended = self.decoder.done or not self._streamed
        if all(reasons):
            return ended or usage is not None
        # Some servers name no reason. Ollama does so when it gives up, and then counts zero tokens.
        return ended and all(self.reply.texts) and (usage or {}).get("completion_tokens") != 0


class OpenAIStyle:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def models(self) -> list[str]:
        return model_names(await self._transport.json("/models"))

    async def send(self, body: Body, reply: Reply) -> None:
        reader = OpenAIReader(reply, bool(body.get("stream")))
        await self._transport.request(route_of(body), body, reader.feed)
        reader.close()
