"""Where each route's body keeps its system prompt and the user's text.

These functions replace values at the top of a body, and change nothing below it, which is the caller's.
"""

import base64
import codecs
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from utils.errors import Unsupported
from utils.routes import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    EMBEDDINGS,
    MESSAGES,
    RERANK,
    RESPONSES,
    TGI_ROUTES,
    TOKENIZE,
)

_NOT_THE_USER = ("system", "developer", "assistant", "tool", "function")
_HOLDS_TEXT = ("text", "prompt_string", "title", "context", "source", "content", "file", "filename")
_TEXT_FILE = re.compile(
    r"data:(?P<type>text/[\w.+-]+|application/(?:(?:[\w.-]+\+)?(?:json|xml)|x?-?yaml))"
    r"(?P<parameters>;[^,]*)?;base64,(?P<data>.*)",
    re.DOTALL | re.IGNORECASE,
)
_CHARSET = re.compile(r'charset="?([\w-]+)', re.IGNORECASE)

_TURNS = {CHAT: "messages", MESSAGES: "messages", COUNT_TOKENS: "messages", RESPONSES: "input"}
_PROMPTS = {
    COMPLETIONS: "prompt",
    EMBEDDINGS: "input",
    TOKENIZE: "prompt",
    **dict.fromkeys(RERANK, "query"),
    **dict.fromkeys(TGI_ROUTES, "inputs"),
}


class _Item(dict[str, Any]):
    """An item of Responses that is no message, such as a tool call. It reads as an empty turn."""

    def __missing__(self, key: str) -> str:
        return {"role": "tool" if "output" in self else "assistant", "content": ""}[key]


def turns(route: str, body: dict[str, Any]) -> Any:
    """The body's own list of turns, if the route has one."""
    given = body.get(_TURNS.get(route, ""))
    if route == RESPONSES and isinstance(given, str):
        body["input"] = [{"role": "user", "content": given}]
    elif route == RESPONSES and isinstance(given, list) and any(map(_lacks_role, given)):
        body["input"] = [_Item(item) if _lacks_role(item) else item for item in given]
    return body.get(_TURNS.get(route, ""))


def _lacks_role(item: Any) -> bool:
    return type(item) is dict and "role" not in item


def hoist_system(body: dict[str, Any]) -> None:
    """Messages has no system role, so leading system turns go in front of `system`."""
    given, hoisted = body.get("messages"), []
    while (
        isinstance(given, list)
        and given[1:]
        and isinstance(given[0], dict)
        and given[0].get("role") == "system"
    ):
        hoisted += _blocks(given[0].get("content"))
        given = given[1:]
    if hoisted:
        body.update(messages=given, system=hoisted + _blocks(body.get("system")))


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def role_of(turn: Any) -> str:
    return str(turn.get("role") or "").lower() if isinstance(turn, dict) else ""


def add_system(route: str, body: dict[str, Any], text: str) -> None:
    """In front of the caller's own, as one turn, since some templates take only one."""
    if route in (MESSAGES, COUNT_TOKENS, RESPONSES):
        name = "instructions" if route == RESPONSES else "system"
        body[name] = _before_content(text, body.get(name))
    elif route == CHAT and isinstance(given := body.get("messages"), list) and given:
        if role_of(given[0]) not in ("system", "developer"):
            given = [{"role": "system"}, *given]
        content = _before_content(text, given[0].get("content"))
        body["messages"] = [{**given[0], "role": role_of(given[0]), "content": content}, *given[1:]]
    elif route == COMPLETIONS or route in TGI_ROUTES:
        name = _PROMPTS[route]
        if body.get("prompt_embeds"):
            message = "`prompt_embeds` is not accepted: this worker adds to prompts."
            raise Unsupported(message, param="prompt_embeds")
        if body.get(name) is not None:
            body[name] = _before_prompt(text, body[name], name)


def _before_content(text: str, content: Any) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": f"{text}\n\n"}, *content]
    return f"{text}\n\n{content}" if content else text


def _before_prompt(text: str, prompt: Any, name: str) -> Any:
    if isinstance(prompt, str):
        return _before_content(text, prompt)
    if isinstance(prompt, list):
        return [_before_prompt(text, one, name) for one in prompt]
    if isinstance(prompt, dict) and "prompt_string" in prompt:  # llama.cpp's prompt with pictures
        return {**prompt, "prompt_string": _before_prompt(text, prompt["prompt_string"], name)}
    raise Unsupported(f"`{name}` must be text, not token ids: this worker reads it.", param=name)


def text_file(url: str) -> str | None:
    """The text in a data: URL, if it holds one."""
    found = _TEXT_FILE.fullmatch(url)
    if not found:
        return None
    try:
        raw = base64.b64decode(found["data"])
    except ValueError:
        return None
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    charset = _CHARSET.search(found["parameters"] or "")
    if charset and not raw.startswith(codecs.BOM_UTF8):
        with contextlib.suppress(LookupError, UnicodeError):
            if codecs.lookup(charset[1]).name not in ("punycode", "idna"):  # which take quadratic time
                return raw.decode(charset[1])
    return raw.decode("utf-8-sig", errors="replace")


def source_url(source: dict[str, Any]) -> str:
    """A `source` of Messages as a data: URL."""
    return f"data:{source.get('media_type')};base64,{source.get('data')}"


def last_user_text(route: str, body: dict[str, Any]) -> str:
    """Of the last user's turn that has any; else the prompt, the input or the query."""
    given = body.get(_TURNS.get(route) or _PROMPTS.get(route, ""))
    if route not in _TURNS or not isinstance(given, list):
        return "\n".join(_texts_in(given))
    for turn in reversed(given):
        is_users = role_of(turn) not in ("", *_NOT_THE_USER)
        if is_users and (texts := list(_texts_in(turn.get("content")))):
            return "\n".join(texts)
    return ""


def _texts_in(value: Any) -> Iterator[str]:
    """Of text, a document, a search result or a text file. A tool's result is not the user's."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict) and value.get("type") != "tool_result":
        yield from _texts_in([value[name] for name in value if name in _HOLDS_TEXT])
        if value.get("type") == "text":
            yield from _texts_in(value.get("data"))
        else:
            yield from _texts_in(text_file(str(value.get("file_data") or source_url(value))))
