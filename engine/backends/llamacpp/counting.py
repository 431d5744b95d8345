"""How many tokens a request will take of llama-server's pool."""

import contextlib
from typing import Any

from engine.backends.llamacpp import multimodal
from engine.backends.llamacpp.prompts import render, tokenize
from engine.calls.client import Client
from engine.calls.request import Request
from utils import jsonio
from utils.errors import StokerError

_TEMPLATE_TOKENS = 1024  # that a chat template may add: a default system prompt, and how to call tools
_MEDIA_TOKENS = 4096  # for an image or a piece of audio, until the server has begun on it and says
_IN_A_CHAT = ("messages", "tools", "chat_template_kwargs", "documents")
_IN_AN_INFILL = ("input_prefix", "input_suffix", "input_extra")


def upper_bound(body: dict[str, Any]) -> int:
    """A token is at least a byte long."""
    text = multimodal.without_media(body)
    template_tokens = 0 if "prompt" in body else _TEMPLATE_TOKENS
    return len(_as_json(text)) + template_tokens + _MEDIA_TOKENS * multimodal.media_count(body)


def with_answer(body: dict[str, Any], context: int) -> int:
    """An upper bound for a call to one of the server's own routes, with all the answers that it asks for."""
    limit = body.get("n_predict", body.get("max_tokens"))
    prompts = body.get("prompt")
    choices = body.get("n_cmpl", body.get("n"))
    answers = len(prompts) if isinstance(prompts, list) and not _is_token_ids(prompts) else 1
    answers *= choices if isinstance(choices, int) and choices > 0 else 1
    if not isinstance(limit, int) or limit < 0 or multimodal.media_count({"prompt": prompts}):
        return answers * context
    return answers * min(len(_as_json(body)) + limit, context)


def _is_token_ids(prompt: list[Any]) -> bool:
    return any(isinstance(part, int) for part in prompt)


async def close_bound(client: Client, request: Request, context: int | None) -> int:
    """Exact for text alone. 0 for a prompt that the server will refuse as too long."""
    body = request.fields
    try:
        tokens = await _text_tokens(client, multimodal.without_media(body))
    except StokerError:  # the request itself will meet that error, and report it
        return upper_bound(body)
    tokens = min(tokens, body.get("truncate_prompt_tokens") or tokens)
    if context and tokens > context:
        return 0
    return tokens + _MEDIA_TOKENS * multimodal.media_count(body)


async def prompt_tokens(client: Client, body: dict[str, Any]) -> int:
    """Of a chat. There is no prefill, so one past the context is counted too."""
    return await _tokens_in(client, await render(client, body))


async def _text_tokens(client: Client, body: dict[str, Any]) -> int:
    if "prompt" in body:
        return await _tokens_in(client, body["prompt"])
    with contextlib.suppress(StokerError):
        return await prompt_tokens(client, body)
    # The template refuses these messages, so they will be restated. Their JSON has the same words, and more.
    return await _tokens_in(client, _as_json(body).decode())


async def _tokens_in(client: Client, prompt: Any) -> int:
    return len(await tokenize(client, prompt, add_special=True))


def _as_json(body: dict[str, Any]) -> bytes:
    try:
        return jsonio.dumps([body[name] for name in ("prompt", *_IN_A_CHAT, *_IN_AN_INFILL) if name in body])
    except TypeError:  # it is not JSON, so the client refuses it
        return b""
