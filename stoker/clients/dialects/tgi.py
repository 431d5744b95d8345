"""TGI's `/generate` and `/generate_stream`."""

from typing import Any

from stoker.clients.reply import Reader, Reply, text_of
from stoker.clients.transport import Body, Transport

_RENAMED = {"max_tokens": "max_new_tokens", "logprobs": "top_n_tokens"}
_NOT_PARAMETERS = ("prompt", "model", "n", "stream", "stream_options", "parameters")


class _TGIReader(Reader):
    def __init__(self, reply: Reply, index: int, stop: list[str]) -> None:
        super().__init__(reply)
        self._index = index
        self._stop = stop
        self._ended = False
        self.details: dict[str, Any] = {}

    def _read(self, event: Any, now: float) -> None:
        choice = self.reply.choice(self._index)
        token = event.get("token") or {}
        if token.get("text") and not token.get("special"):
            choice.parts.append(text_of(token["text"]))
            self.reply.record_tokens(choice, now)
        if token and event.get("generated_text") is None:
            return
        text = text_of(event["generated_text"])
        self._ended = True
        self.details = {**(event.get("details") or {})}
        reason = self.details.get("finish_reason")
        if reason == "stop_sequence":  # TGI leaves the stop string in; the other dialects take it out
            matched = next((stop for stop in self._stop if text.endswith(stop)), "")
            text = text.removesuffix(matched)
        choice.parts = [text]
        choice.finish_reason = "stop" if reason in ("eos_token", "stop_sequence") else reason

    def _complete(self) -> bool:
        return self._ended


def _parameters(body: Body) -> Body:
    found = {
        _RENAMED.get(name, name): value
        for name, value in body.items()
        if name not in _NOT_PARAMETERS and value is not None
    }
    # TGI refuses the values that mean "off" elsewhere.
    for name, off in (("temperature", (0,)), ("top_p", (1,)), ("top_k", (0, -1))):
        if found.get(name) in off:
            del found[name]
    if body.get("temperature") == 0:  # either of these would turn sampling back on
        found.pop("top_p", None)
        found.pop("top_k", None)
    if isinstance(found.get("stop"), str):
        found["stop"] = [found["stop"]]
    defaults = {"details": True, "return_full_text": False, "do_sample": "temperature" in found}
    if isinstance(body.get("parameters"), dict):
        found.update(body["parameters"])
    return {**defaults, **found}


async def send_tgi(transport: Transport, body: Body, reply: Reply) -> None:
    """TGI has no `n`, so each choice is a request of its own, and `response` lists their replies."""
    route = "/generate_stream" if body.get("stream") else "/generate"
    parameters = _parameters(body)
    responses = []
    counts: list[Any] = []
    for index in range(body.get("n") or 1):
        reader = _TGIReader(reply, index, parameters.get("stop") or [])
        headers = await transport.request(
            route, {"inputs": body["prompt"], "parameters": parameters}, reader.feed
        )
        reader.close()
        responses.append(reply.response)
        counts.append(reader.details.get("generated_tokens"))
        if isinstance(parameters.get("seed"), int):
            parameters = {**parameters, "seed": parameters["seed"] + 1}
    reply.response = responses if len(responses) > 1 else responses[0]
    if all(isinstance(count, int) for count in counts):
        prompt_tokens = reader.details.get("input_length", headers.get("x-prompt-tokens"))
        reply.usage = _usage(str(prompt_tokens), sum(counts))


def _usage(prompt_tokens: str, completion_tokens: int) -> Body:
    usage = {"completion_tokens": completion_tokens}
    if prompt_tokens.isdecimal():
        usage["prompt_tokens"] = int(prompt_tokens)
        usage["total_tokens"] = int(prompt_tokens) + completion_tokens
    return usage
