"""The body that asks llama-server to go on from a prompt and what the model has written after it."""

from collections.abc import Sequence
from typing import Any

from engine.backends.common import tools
from engine.backends.common.continuing import cannot_continue
from engine.backends.llamacpp import multimodal
from engine.calls.client import Client
from utils.routes import TOKENIZE

MARK = " x \n"  # stands for an answer, with whitespace that a template would trim

_OF_A_CHAT = ("messages", "tools", "tool_choice", "chat_template_kwargs", "continue_final_message")


async def render(client: Client, body: dict[str, Any]) -> str:
    return str((await client.json("/apply-template", body))["prompt"])


async def tokenize(client: Client, content: Any, **options: bool) -> list[int]:
    return list((await client.json(TOKENIZE, {"content": content, **options}))["tokens"])


def begun_turn(body: dict[str, Any]) -> dict[str, Any] | None:
    """The assistant turn with which the caller has begun the answer."""
    turns = body.get("messages")
    return turns[-1] if turns and turns[-1]["role"] == "assistant" else None


def begun_with(body: dict[str, Any], parts: dict[str, str]) -> dict[str, Any]:
    """The chat, with these parts as its answer's beginning. The last of them is left open."""
    turns = body["messages"][:-1] if begun_turn(body) else body["messages"]
    return {
        **body,
        "messages": [*turns, {"role": "assistant", "content": "", **parts}],
        "continue_final_message": list(parts)[-1],
        "add_generation_prompt": False,
    }


async def continued_chat(
    client: Client, body: dict[str, Any], pieces: Sequence[str], first_part: str, *, is_in_content: bool
) -> dict[str, Any]:
    """`first_part` is the first that the template renders: the reasoning, or else the content.

    The server appends a begun part to the prompt as it is, and parses it as the model's own. So all that
    follows the opening tag goes into the reasoning, with the closing tag and the content.

    Content needs no parser. It goes on as a completion where a chat would have other tokens: the server adds
    an opening tag that the model left out, and may cut a text differently than the model did.
    """
    prompt = await render(client, body)
    stem = (await render(client, begun_with(body, {first_part: MARK}))).removesuffix(MARK)
    whole = prompt + "".join(pieces)
    is_renderable = whole.startswith(stem)
    if is_in_content and can_be_a_completion(body) and (is_renderable or stem.startswith(prompt)):
        tokens = await _tokens(client, prompt, pieces)
        if not is_renderable or tokens != await tokenize(client, whole, add_special=True):
            sampling = {name: value for name, value in body.items() if name not in _OF_A_CHAT}
            return {**sampling, "prompt": tokens}
    if not is_renderable:
        raise cannot_continue()
    return begun_with(body, {first_part: whole.removeprefix(stem)})


def can_be_a_completion(chat: dict[str, Any]) -> bool:
    return not (tools.are_offered(chat) or multimodal.media_count(chat))


async def continued_completion(client: Client, body: dict[str, Any], pieces: Sequence[str]) -> dict[str, Any]:
    if not multimodal.media_count(body):
        return {**body, "prompt": await _tokens(client, body["prompt"], pieces)}
    prompt = body["prompt"]  # an image has no token ids
    if isinstance(prompt, dict):
        return {**body, "prompt": {**prompt, "prompt_string": prompt["prompt_string"] + "".join(pieces)}}
    return {**body, "prompt": prompt + "".join(pieces)}


async def _tokens(client: Client, prompt: Any, pieces: Sequence[str]) -> list[int]:
    """The server tokenizes each string of a list by itself, which gives the tokens that the model chose."""
    text = "".join(pieces)
    written = await tokenize(client, pieces)
    if (await client.json("/detokenize", {"tokens": written}))["content"] != text:
        # SentencePiece puts a space before each string. It merges nothing with a newline.
        newline = await tokenize(client, "\n")
        written = (await tokenize(client, "\n" + text))[len(newline) :]
    return await tokenize(client, prompt, add_special=True) + written
