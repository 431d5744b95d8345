"""Where each route's body keeps its system prompt and the user's text.

These functions replace values at the top of a body, and change nothing below it, which is the caller's.
"""

import base64
import codecs
import contextlib
import itertools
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

# Content parts of Responses, which some clients put straight into `input`. They are the user's.
BARE_PARTS = ("input_text", "input_image", "input_file", "input_audio")
# This field is set on a completion whose prompt came as TGI's `inputs`, where `![](URL)` is a picture.
MARKDOWN_PICTURES = "markdown_pictures"

_SYSTEM = ("system", "developer")
_NOT_THE_USER = (*_SYSTEM, "assistant", "tool", "function")
_HOLDS_TEXT = ("text", "prompt_string", "title", "context", "source", "content", "file", "filename")
_TEXT_FILE = re.compile(
    r"data:(?P<type>text/[\w.+-]+|application/(?:(?:[\w.-]+\+)?(?:json|xml)|x?-?yaml))"
    r"(?P<parameters>;[^,]*)?;base64,(?P<data>.*)",
    re.DOTALL | re.IGNORECASE,
)
# A picture with no closing bracket matches too. Otherwise a text with many would take quadratic time.
_MARKDOWN = re.compile(r"!\[\]\(((?:https?://|data:)[^)]*)(\))?", re.IGNORECASE)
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
        if key == "content":
            return ""
        if key == "role":
            return role_of(self) or ("tool" if "output" in self else "assistant")
        raise KeyError(key)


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
    given = body.get("messages")
    if not isinstance(given, list):
        return
    leading = list(itertools.takewhile(lambda turn: role_of(turn) == "system", given[:-1]))
    hoisted = [block for turn in leading for block in _blocks(turn.get("content"))]
    if hoisted:
        body["messages"] = given[len(leading) :]
        body["system"] = hoisted + _blocks(body.get("system"))


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def role_of(turn: Any) -> str:
    """In lower case; empty if it has none."""
    if _is_bare_part(turn):
        return "user"
    return str(turn.get("role") or "").lower() if isinstance(turn, dict) else ""


def type_of(part: Any) -> str:
    """In lower case; empty if it has none."""
    return str(part.get("type") or "").lower() if isinstance(part, dict) else ""


def _is_bare_part(item: Any) -> bool:
    return type_of(item) in BARE_PARTS and "role" not in item


def latest_user_turn(turns: list[Any]) -> range:
    """The indexes of what the user has just said: one turn, or bare parts in a row.

    It is empty if the conversation ends otherwise, as with a tool's result. All other turns are history.
    """
    spoken = [index for index, turn in enumerate(turns) if role_of(turn) not in _SYSTEM]
    if spoken and role_of(turns[spoken[-1]]) == "assistant":
        spoken.pop()  # the beginning of the answer, which the model is to continue
    if not spoken or role_of(turns[spoken[-1]]) != "user":
        return range(0)
    first = last = spoken[-1]
    while first > 0 and _is_bare_part(turns[first]) and _is_bare_part(turns[first - 1]):
        first -= 1
    return range(first, last + 1)


def add_system(route: str, body: dict[str, Any], text: str) -> None:
    """In front of the caller's own, as one turn, since some templates take only one."""
    if route == RESPONSES:
        body["instructions"] = _before_content(text, body.get("instructions"))
    elif route in (MESSAGES, COUNT_TOKENS):
        body["system"] = _before_content(text, body.get("system"))
    elif route == CHAT:
        _add_to_chat(body, text)
    elif route == COMPLETIONS or route in TGI_ROUTES:
        _add_to_prompt(body, _PROMPTS[route], text)


def _add_to_chat(body: dict[str, Any], text: str) -> None:
    given = body.get("messages")
    if not isinstance(given, list) or not given:
        return
    if role_of(given[0]) not in _SYSTEM:
        given = [{"role": "system"}, *given]
    first, *rest = given
    content = _before_content(text, first.get("content"))
    body["messages"] = [{**first, "role": role_of(first), "content": content}, *rest]


def _add_to_prompt(body: dict[str, Any], name: str, text: str) -> None:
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
            if codecs.lookup(charset[1]).name not in ("punycode", "idna"):  # these take quadratic time
                return raw.decode(charset[1])
    return raw.decode("utf-8-sig", errors="replace")


def split_markdown(text: str) -> tuple[list[str], list[str]]:
    """The texts around the pictures, and the pictures' sources. There is one more text than sources."""
    texts: list[str] = []
    sources: list[str] = []
    start = 0
    for found in _MARKDOWN.finditer(text):
        if found[2]:
            texts.append(text[start : found.start()])
            sources.append(found[1])
            start = found.end()
    return [*texts, text[start:]], sources


def source_url(source: dict[str, Any]) -> str:
    """A `source` of Messages as a data: URL."""
    return f"data:{source.get('media_type')};base64,{source.get('data')}"


def last_user_text(route: str, body: dict[str, Any]) -> str:
    """Of the last user's turn that has any; else the prompt, the input or the query."""
    given = body.get(_TURNS.get(route) or _PROMPTS.get(route, ""))
    if route not in _TURNS or not isinstance(given, list):
        return "\n".join(_texts_in(given))
    for turn in reversed(given):
        if role_of(turn) in ("", *_NOT_THE_USER):
            continue
        texts = list(_texts_in(turn if _is_bare_part(turn) else turn.get("content")))
        if texts:
            return "\n".join(texts)
    return ""


def _texts_in(value: Any) -> Iterator[str]:
    """Of text, a document, a search result or a text file. A tool's result is not the user's."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict) and type_of(value) != "tool_result":
        yield from _texts_in([value[name] for name in value if name in _HOLDS_TEXT])
        if type_of(value) == "text":
            yield from _texts_in(value.get("data"))
        else:
            yield from _texts_in(text_file(str(value.get("file_data") or source_url(value))))
