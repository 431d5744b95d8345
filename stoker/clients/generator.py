"""A callable that turns a prompt into text, in the shape that research scripts already use."""

from collections.abc import Iterable, Mapping
from typing import Any

from stoker.clients.client import Client, log
from stoker.clients.errors import EMPTY_ANSWER, ClientError, RequestFailed
from stoker.clients.reply import is_empty
from stoker.clients.running import block_on
from stoker.clients.target import Target

Prompt = str | Iterable[Mapping[str, Any]]


class VLLMRequestGenerator:
    """`VLLMRequestGenerator(url)(prompt_or_messages)` gives a string, or a list of them when `n` > 1.

    The URL picks the dialect, and `extra` goes into the request body. A failure raises RequestFailed.
    It holds no connection, so threads may share one and it can be pickled for a process pool.
    """

    def __init__(
        self,
        api_url: str,
        n: int = 1,
        max_tokens: int = 1024,
        use_beam_search: bool = False,
        stream: bool = False,
        temperature: float = 0.0,
        stop: str | Iterable[str] | None = ("</s>",),
        api_key: str | None = None,
        **extra: Any,
    ) -> None:
        Target.parse(api_url)
        together_key = extra.pop("TOGETHER_API_KEY", None)
        self.api_url = api_url
        self.n = n
        self.max_tokens = max_tokens
        self.use_beam_search = use_beam_search
        self.stream = stream
        self.temperature = temperature
        self.stop = [stop] if isinstance(stop, str) else list(stop or ())
        self.api_key = together_key if api_key is None else api_key
        self.extra = extra
        self._models: dict[str, str | None] = {}

    def __call__(self, prompt: Prompt) -> str | list[str]:
        return block_on(self.acall(prompt))

    async def acall(self, prompt: Prompt) -> str | list[str]:
        async with Client(self.api_url, api_key=self.api_key) as client:
            body = self._body(prompt, client.target.chat)
            if client.takes_chat and "model" not in body:
                if self.api_url not in self._models:
                    self._models[self.api_url] = await client.find_model()
                client.model = self._models[self.api_url]
            reply = await client.complete(body)
            # Legacy vLLM always echoes, and its reader has removed the prompt. The others echo if asked.
            echoed = client.dialect != "vllm" and (body.get("echo") or body.get("return_full_text"))
        if reply.lowered_max_tokens:
            log.warning("The context overflowed, so max_tokens was lowered to %d.", reply.lowered_max_tokens)
        texts = reply.answers
        if echoed:
            texts = [text.removeprefix(body.get("prompt", "")) for text in texts]
        if any(map(is_empty, texts)):
            raise RequestFailed("The answer is empty: the server only echoed the prompt.", EMPTY_ANSWER)
        return texts if self.n > 1 else texts[0]

    def _body(self, prompt: Prompt, chat: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"n": self.n, "temperature": self.temperature, "stream": self.stream}
        if isinstance(prompt, str) and chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        elif isinstance(prompt, str):
            body["prompt"] = prompt
        else:
            messages = list(prompt)
            rule = "The prompt must be a string or a list of messages"
            if not messages:
                raise ClientError(f"{rule}.")
            for number, message in enumerate(messages, 1):
                if not isinstance(message, Mapping):
                    raise ClientError(f"{rule}, and item {number} is not a dict.")
            body["messages"] = [dict(message) for message in messages]
        if "max_completion_tokens" not in self.extra:
            body["max_tokens"] = self.max_tokens
        if self.stop:
            body["stop"] = self.stop
        if self.use_beam_search:  # vLLM 0.6.3 dropped the key, and later servers fail on it even when false
            body["use_beam_search"] = True
        return {**body, **self.extra}
