"""Where each route's body keeps its system prompt and the user's text.

These functions replace values at the top of a body, and change nothing below it, which is the caller's.
"""

import base64
import re
from collections.abc import Callable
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
_HOLDS_TEXT = frozenset(
    {"text", "prompt_string", "title", "context", "source", "content", "file", "filename"}
)
_TEXT_FILE = re.compile(
    r"(data:(?:text/[\w.+-]+|application/(?:json|xml|x?-?yaml))(?:;[^,]*)?;base64,)(.*)", re.S
)

Change = Callable[[str], str]

_TURNS = {CHAT: "messages", MESSAGES: "messages", COUNT_TOKENS: "messages", RESPONSES: "input"}
_PLAIN = {
    COMPLETIONS: ("prompt", "suffix"),
    EMBEDDINGS: ("input", "content"),
    TOKENIZE: ("prompt", "content", "inputs"),
    **dict.fromkeys(RERANK, ("query", "documents", "texts")),
    **dict.fromkeys(TGI_ROUTES, ("inputs",)),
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


def add_system(route: str, body: dict[str, Any], text: str) -> None:
    """In front of the caller's own, as one turn, since some templates take only one."""

    def before(content: Any) -> Any:
        if isinstance(content, list):
            return [{"type": "text", "text": f"{text}\n\n"}, *content]
        return f"{text}\n\n{content}" if content else text

    if route in (MESSAGES, COUNT_TOKENS, RESPONSES):
        name = "instructions" if route == RESPONSES else "system"
        body[name] = before(body.get(name))
    elif route == CHAT and isinstance(given := body.get("messages"), list) and given:
        has_one = isinstance(given[0], dict) and given[0].get("role") in ("system", "developer")
        first = given[0] if has_one else {"role": "system"}
        body["messages"] = [{**first, "content": before(first.get("content"))}, *given[has_one:]]
    elif route == COMPLETIONS or route in TGI_ROUTES:
        name = _PLAIN[route][0]
        body.update({name: _changed(body[name], before, name)} if name in body else {})


def change_user_text(route: str, body: dict[str, Any], change: Change, *, strict: bool = True) -> None:
    """With `strict`, what would reach the model unchanged is refused."""
    if route not in _TURNS and route not in _PLAIN and body and strict:
        raise Unsupported(f"This worker's handler cannot read requests to {route}.", param="route")
    if "prompt_embeds" in body and strict:
        raise Unsupported(
            "`prompt_embeds` is not accepted: this worker reads prompts.", param="prompt_embeds"
        )
    for name in _PLAIN.get(route, ()):
        if name in body:
            body[name] = _changed(body[name], change, name if strict else None)
    if isinstance(given := body.get(name := _TURNS.get(route, "messages")), list):
        body[name] = [_changed_turn(turn, change) for turn in given]
    elif isinstance(given, str):
        body[name] = change(given)


def _changed_turn(turn: Any, change: Change) -> Any:
    is_users = isinstance(turn, dict) and turn.get("role", "tool") not in _NOT_THE_USER and "content" in turn
    return {**turn, "content": _changed(turn["content"], change, None)} if is_users else turn


def _changed(value: Any, change: Change, field: str | None) -> Any:
    """Text, a list of texts, or parts with a `text`. Token ids in a named `field` are refused."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_changed(item, change, field) for item in value]
    if isinstance(value, dict):
        return _changed_part(value, change, field)
    if field and value is not None:
        raise Unsupported(f"`{field}` must be text, not token ids: this worker reads it.", param=field)
    return value


def _changed_part(part: dict[str, Any], change: Change, field: str | None) -> dict[str, Any]:
    """Text, a document, a search result or a text file. A tool's result is not the user's."""
    if part.get("type") == "tool_result":
        return part
    names = [name for name in part if name in _HOLDS_TEXT or (name == "data" and part.get("type") == "text")]
    changed = {**part, **{name: _changed(part[name], change, field) for name in names}}
    for name, head in (("file_data", ""), ("data", f"data:{part.get('media_type')};base64,")):
        if name not in names and (text := text_file(f"{head}{part.get(name)}")) is not None and name in part:
            start = part[name].partition(",")[0] + "," if name == "file_data" else ""
            changed[name] = start + base64.b64encode(change(text).encode(errors="replace")).decode()
    return changed


def text_file(url: str) -> str | None:
    """The text in a data: URL, if it holds one."""
    found = _TEXT_FILE.fullmatch(url)
    try:
        return base64.b64decode(found[2]).decode(errors="replace") if found else None
    except ValueError:
        return None


def last_user_text(route: str, body: dict[str, Any]) -> str:
    """Of the last user's turn that has any; else the prompt, the input or the query."""
    found: list[str] = []

    def keep(text: str) -> str:
        found.append(text)
        return text

    given = body.get(name := _TURNS.get(route) or next(iter(_PLAIN.get(route, ())), ""))
    for part in (
        ([turn] for turn in reversed(given)) if route in _TURNS and isinstance(given, list) else [given]
    ):
        change_user_text(route, {name: part}, keep, strict=False)
        if found:
            break
    return "\n".join(found)
