"""What the two translations share."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from engine.backends.common import turns
from engine.backends.common.fields import Mistake
from utils import jsonio
from utils.errors import Unsupported

_ROLES = ("user", "assistant", "system", "developer")
# Left out when an item is shown to the model as text: identifiers, and data for the API's own servers.
_UNREADABLE = ("type", "id", "call_id", "tool_use_id", "cache_control", "caller", "signature", "fingerprint")
_LONGEST_WORD = 2000  # a longer one is taken for base64

Turn = dict[str, Any]
Written = Iterator[dict[str, Any]]  # the data of the events that a writer makes


def refuse(body: dict[str, Any], reason: str, *names: str) -> None:
    for name in names:
        if body.get(name):
            raise Unsupported(f"`{name}` is not supported: {reason}.", param=name)


def role_of(message: dict[str, Any]) -> str:
    role = str(message["role"]).lower()
    if role not in _ROLES:
        raise Mistake(f"its role must be one of {', '.join(_ROLES)}")
    if message.get("tool_calls"):
        raise Mistake("`tool_calls` belongs to chat, and this API has a form of its own for a call")
    return role


def type_of(item: dict[str, Any]) -> str:
    """In lower case, or `Function` would pass for a type that Stoker does not know."""
    return str(item["type"]).lower()


def conversation(field: str, turns_by_item: list[list[Turn]]) -> list[Turn]:
    """All the turns that the items of this field became.

    A file in the user's latest turn that is not text is refused here, where its item can still be named.
    """
    spoken = [
        (index, turn)
        for index, item in enumerate(turns_by_item)
        for turn in item
        if turn["role"] not in ("system", "developer")
    ]
    if spoken:
        index, latest = spoken[-1]
        turns.tidied([latest], None, translated_from=f"{field}[{index}]")
    return [turn for item in turns_by_item for turn in item]


def hosted_tool_refusal() -> Unsupported:
    return Unsupported("`tool_choice` forces a hosted tool, and a worker runs none.", param="tool_choice")


def described(item: dict[str, Any]) -> str:
    """An item that chat has no form for, such as a hosted tool's work, as text that a model can read."""
    return f"[{item['type']}: {jsonio.dumps(_readable(item)).decode()}]"


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        names = (name for name in value if name not in _UNREADABLE and not name.startswith("encrypted"))
        return {name: _readable(value[name]) for name in names if value[name] is not None}
    if isinstance(value, list):
        return list(map(_readable, value))
    is_encoded = isinstance(value, str) and len(value) > _LONGEST_WORD and " " not in value[:_LONGEST_WORD]
    return "(binary data)" if is_encoded else value


def function(name: str, description: str | None, parameters: Any, strict: Any = None) -> dict[str, Any]:
    """A tool in chat's form."""
    optional = {"description": description, "parameters": parameters, "strict": strict}
    given = {key: value for key, value in optional.items() if value}
    return {"type": "function", "function": {"name": name, **given}}


def named_choice(name: str) -> dict[str, Any]:
    """Chat's `tool_choice` that forces a call of this function."""
    return {"type": "function", "function": {"name": name}}


def object_of(*required: str, **kinds: Any) -> dict[str, Any]:
    """A schema, from each property's type, or its schema."""
    properties = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in kinds.items()}
    return {"type": "object", "properties": properties, "required": list(required)}


class Piece(NamedTuple):
    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str  # for a call, its name
    call_id: str = ""


def pieces(choice: dict[str, Any]) -> Iterator[Piece]:
    """What one chat chunk adds to the answer."""
    delta = choice["delta"]
    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
    if reasoning:
        yield Piece("reasoning", reasoning)
    if delta.get("content"):
        yield Piece("text", delta["content"])
    for call in delta.get("tool_calls") or ():
        called = call.get("function") or {}
        if called.get("name"):
            yield Piece("call", called["name"], call.get("id") or "")
        if called.get("arguments"):
            yield Piece("arguments", called["arguments"])


def cached_tokens(usage: dict[str, Any]) -> int:
    return int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
