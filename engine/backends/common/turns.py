"""A chat's messages, in the form that engines parse and chat templates take.

A turn is rewritten only by what stands before it and next to it, so a conversation that grows keeps its
beginning, and with it the engine's prompt cache. The caller's own objects are never changed.
"""

import collections
import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from engine.backends.common import fields
from utils import jsonio, prompts
from utils.errors import Unsupported

Turn = dict[str, Any]

_SYSTEM = ("system", "developer")
_ID_CHARS = 9  # of a call's id, as Mistral's templates require
_KINDS = {
    "image_url": "picture",
    "input_audio": "piece of audio",
    "input_video": "video",
    "file": "file that is not text",
}


def tidied(messages: list[Turn], reads: Collection[str] | None, translated_from: str = "") -> list[Turn]:
    """Each turn as an engine can parse it. What it could parse already stays as it is.

    A part that the model cannot read is refused in the user's latest turn. Elsewhere a note takes its place,
    since a client sends its history again with every request, and could never get past it. An error names
    the turn, or only the field that the turns were `translated_from`, whose items have other places.
    """
    spoken = [index for index, turn in enumerate(messages) if turn["role"] not in _SYSTEM]
    latest = spoken[-1] if spoken and messages[spoken[-1]]["role"] == "user" else None
    turns = []
    for index, turn in enumerate(messages):
        name = translated_from or f"messages[{index}]"
        with fields.reading(name):
            turns.append(_tidy(turn, reads, name if index == latest else None))
    return turns


def _tidy(given: Turn, reads: Collection[str] | None, refused_as: str | None) -> Turn:
    """With `refused_as`, the name of the turn in an error, a part that cannot be read is refused."""
    content = given.get("content")
    if isinstance(content, str) and len(given) == 2:
        return given
    turn = {name: value for name, value in given.items() if value is not None}
    if isinstance(content, list):
        turn["content"] = [_part(part, reads, refused_as) for part in content]
    elif content is None and given["role"] == "user":
        raise KeyError("content")
    elif content is None:
        turn["content"] = turn.get("refusal", "")
    elif not isinstance(content, str):
        raise TypeError
    if "reasoning" in turn and isinstance(turn["reasoning"], str):
        turn.setdefault("reasoning_content", turn["reasoning"])
    legacy = turn.pop("function_call", None)
    if legacy:
        turn["tool_calls"] = [{"id": legacy["name"], "function": legacy}]
    if turn["role"] == "function":
        turn |= {"role": "tool", "tool_call_id": turn["name"]}
    calls = turn.pop("tool_calls", None)
    if calls:
        turn["tool_calls"] = list(map(_call, calls))
    return turn


def _part(part: Any, reads: Collection[str] | None, refused_as: str | None) -> Any:
    kind = "text" if isinstance(part, str) else part["type"]
    if kind in ("text", "refusal"):
        return text_part(part if isinstance(part, str) else part[kind])
    file_name = None
    if kind == "file":
        file_name = part["file"].get("filename")
        text = prompts.text_file(part["file"].get("file_data") or "")
        if text is not None:
            return text_part(f"{file_name}:\n{text}" if file_name else text)
    elif reads is None or kind in reads:
        is_bare_url = kind == "image_url" and isinstance(part[kind], str)
        return {**part, kind: {"url": part[kind]}} if is_bare_url else part

    what = _KINDS.get(kind, "part of an unknown type")
    if refused_as:
        message = f"`{refused_as}` holds a {what}, which this model cannot read."
        raise Unsupported(message, param=refused_as.partition("[")[0])
    if file_name:
        what += f" ({file_name})"
    return text_part(f"[A {what} was here, which you cannot read.]")


def text_part(text: Any) -> dict[str, str]:
    if not isinstance(text, str):
        raise TypeError
    return {"type": "text", "text": text}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates need arguments that are an object. Those of a call that was cut short are none."""
    function = call.get("function") or {
        "name": call["custom"]["name"],
        "arguments": {"input": call["custom"]["input"]},
    }
    arguments = function.get("arguments") or "{}"
    try:
        parsed = jsonio.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        arguments = jsonio.for_engine({"unparsed": arguments}).decode()
    elif not isinstance(arguments, str) or "\\ud" in arguments.lower():  # which may be half a surrogate pair
        arguments = jsonio.for_engine(parsed).decode()
    if not isinstance(function["name"], str):
        raise TypeError
    return fields.tool_call(call.get("id") or "call", function["name"], arguments)


# Ways to restate a conversation, each for stricter templates than the last.


def merged(messages: list[Turn]) -> list[Turn]:
    """One leading system turn. A later one stays in its place as the user's, and no role speaks twice."""
    runs: list[list[Turn]] = []  # of turns that become one
    for given in messages:
        role = given["role"]
        role_before = runs[-1][0]["role"] if runs else None
        if role in _SYSTEM:
            role = "system" if role_before in (None, "system") else "user"
        turn = {**given, "role": role, "content": _plain(given.get("content"))}
        if role == role_before and role != "tool":
            runs[-1].append(turn)
        elif role != "system" or turn["content"]:
            runs.append([turn])
    turns = [_joined(*run) for run in runs]
    if len(turns) > 1 and _is_empty_answer(turns[-1]):
        turns.pop()  # the model would have nothing to continue
    return turns or [{"role": "user", "content": ""}]


def _is_empty_answer(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn


def alternating(messages: list[Turn]) -> list[Turn]:
    """Like `merged`, and the user begins. Each call has a turn of its own, a short id and a result."""
    turns: list[Turn] = []
    for turn in merged(list(_paired(messages))):
        if turn["role"] == "assistant" and all(earlier["role"] == "system" for earlier in turns[:2]):
            turns.append({"role": "user", "content": "Begin."})
        if turn["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1] = _joined(turns[-1], {"content": turn["content"]})
        else:
            turns.append(turn)
    return turns if turns[-1]["role"] != "system" else [*turns, {"role": "user", "content": "Begin."}]


def _paired(messages: list[Turn]) -> Iterator[Turn]:
    """Each call, and then its result. A result that answers no call before it becomes the user's text."""
    groups: list[tuple[Turn, list[Turn]]] = []
    for turn in merged(messages):
        if turn["role"] != "tool":
            groups.append((turn, []))
        elif groups:
            groups[-1][1].append(turn)
        else:
            groups.append((_as_text(turn), []))
    for turn, results in groups:
        if "tool_calls" in turn:
            yield from _call_by_call(turn, results)
        else:
            yield turn
            yield from map(_as_text, results)


def _call_by_call(turn: Turn, results: list[Turn]) -> Iterator[Turn]:
    unclaimed = dict(enumerate(results))
    places_by_id: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
    for place, result in unclaimed.items():
        places_by_id[str(result.get("tool_call_id"))].append(place)
    for index, call in enumerate(turn["tool_calls"]):
        places = places_by_id[str(call["id"])]
        result = unclaimed.pop(places.popleft()) if places else {"content": "No result."}
        short_id = hashlib.sha256(str(call["id"]).encode(errors="replace")).hexdigest()[:_ID_CHARS]
        caller = turn if index == 0 else {"role": "assistant", "content": ""}  # the text is said once
        yield {**caller, "tool_calls": [{**call, "id": short_id}]}
        yield {**result, "role": "tool", "tool_call_id": short_id, "name": call["function"]["name"]}
    yield from map(_as_text, unclaimed.values())


def plainest(messages: list[Turn]) -> list[Turn]:
    """Only the user and the model, in turn, with everything as their text."""
    return alternating(list(map(_as_text, messages)))


RESTATEMENTS: tuple[Callable[[list[Turn]], list[Turn]], ...] = (merged, alternating, plainest)


def _as_text(turn: Turn) -> Turn:
    plain = {
        "role": "assistant" if turn["role"] == "assistant" else "user",
        "content": _plain(turn.get("content")),
    }
    if turn["role"] == "tool":
        return _joined({**plain, "content": "The tool's result:"}, plain)
    calls = (call["function"] for call in turn.get("tool_calls", ()))
    return _joined(plain, *({"content": "Calling {name} with {arguments}".format(**call)} for call in calls))


def _plain(content: Any) -> Any:
    """Text alone becomes a string, which every template can read."""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return "\n".join(part["text"] for part in content)
    return content or ""


def _joined(*turns: Turn) -> Turn:
    joined = {name: value for turn in turns for name, value in turn.items()}
    for name in ("content", "reasoning_content", "tool_calls"):
        values = [turn[name] for turn in turns if turn.get(name)]
        if values and all(isinstance(value, str) for value in values):
            joined[name] = "\n\n".join(values)
        elif values:
            lists = ([text_part(value)] if isinstance(value, str) else value for value in values)
            joined[name] = [item for items in lists for item in items]
    return joined
