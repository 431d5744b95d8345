"""The two dialects of `/generate`: TGI's and legacy vLLM's."""

from typing import Any

from stoker.clients.dialects.tgi import send_tgi
from stoker.clients.errors import RequestFailed
from stoker.clients.reply import Reader, Reply, text_of
from stoker.clients.transport import Body, Transport

NO_CHAT = "A /generate endpoint takes text, not chat messages: use the server's /v1 URL."

# The legacy server answers a bare 500 to any key that it does not know.
_NOT_FOR_VLLM = ("model", "stream_options")


class _VLLMReader(Reader):
    """Each event repeats the prompt and all the text so far."""

    def __init__(self, reply: Reply, prompt: str) -> None:
        super().__init__(reply)
        self._prompt = prompt

    def _read(self, event: Any, now: float) -> None:
        texts = event["text"]
        if isinstance(texts, str):
            texts = [texts]
        if event.get("usage"):
            self.reply.usage = {**event["usage"]}
        for index, whole in enumerate(texts):
            choice = self.reply.choice(index)
            text = text_of(whole).removeprefix(self._prompt)
            if text and [text] != choice.parts:
                self.reply.record_tokens(choice, now)
            choice.parts = [text]

    def _complete(self) -> bool:
        return True  # the dialect has no end marker: only a broken event or connection shows a cut


class Generate:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.tgi = transport.target.dialect == "tgi"

    async def models(self) -> list[str]:
        """Only TGI has `/info`, so this also settles which dialect an unnamed `/generate` speaks."""
        if not self.tgi and not self._transport.target.guessed:
            return []
        model = (await self._transport.json("/info")).get("model_id")
        self.tgi = self.tgi or bool(model)
        return [str(model)] if model else []

    async def send(self, body: Body, reply: Reply) -> None:
        if not isinstance(body.get("prompt"), str):
            raise RequestFailed(NO_CHAT, "unsupported")
        if not self.tgi:
            try:
                return await self._send_vllm(body, reply)
            except RequestFailed as failure:
                wants_inputs = failure.status in (400, 422) and "inputs" in failure.message
                if not (wants_inputs and self._transport.target.guessed):
                    raise
                self.tgi = True
        return await send_tgi(self._transport, body, reply)

    async def _send_vllm(self, body: Body, reply: Reply) -> None:
        reader = _VLLMReader(reply, body["prompt"])
        sent = {key: value for key, value in body.items() if key not in _NOT_FOR_VLLM}
        await self._transport.request("/generate", sent, reader.feed)
        reader.close()
