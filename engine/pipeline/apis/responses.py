"""A request to OpenAI's Responses API as one to chat."""

from collections.abc import Iterator
from typing import Any

from engine.backends.common import fields
from engine.backends.common.turns import text_part
from engine.calls.request import require
from engine.pipeline.apis.common import described, refuse, role_of
from engine.pipeline.apis.responses_tools import Toolbox, flat_name
from utils import jsonio
from utils.errors import Unsupported

# These concern OpenAI's storage, billing, caching and hosted tools, or have its servers edit the history.
_SKIPPED = (
    *("store", "metadata", "client_metadata", "service_tier", "access_programs", "storage_routing", "image"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "user"),
    *("max_tool_calls", "truncation", "context_management", "background_options", "stream_options"),
)
_TRANSLATED = (
    "input",
    "instructions",
    "tools",
    "tool_choice",
    "text",
    "reasoning",
    "include",
    "top_logprobs",
)
_LOGPROBS = "message.output_text.logprobs"
# A call that the client ran -> its field that holds the arguments. Its result's type ends in `_output`.
_CALLS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
_RESULTS = (*(f"{kind}_output" for kind in _CALLS), "tool_search_output")


def as_chat(body: dict[str, Any], toolbox: Toolbox) -> dict[str, Any]:
    """Fills `toolbox` with the tools that the request and its history offer."""
    refuse(
        body,
        "a worker keeps nothing between jobs",
        "previous_response_id",
        "conversation",
        "background",
        "prompt",
    )
    refuse(body, "a worker has no moderation model", "moderation")
    given = body.get("input", "" if body.get("instructions") else None)
    require(
        "input",
        isinstance(given, str) or (isinstance(given, list) and bool(given)),
        "a text, or a list of items",
    )
    chat = {name: value for name, value in body.items() if name not in (*_SKIPPED, *_TRANSLATED)}
    fields.rename(chat, "max_output_tokens", "max_tokens")
    fields.each("tools", body.get("tools", ()), toolbox.add)
    settings = {name: body.get(name) or {} for name in ("reasoning", "text")}
    with fields.reading("instructions"):
        chat["messages"] = [{"role": "system", "content": _content(body.get("instructions", ""))}]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else list(given or ())
    for index, item in enumerate(items):
        with fields.reading(f"input[{index}]"):
            _configure(item, toolbox, settings)
            chat["messages"] += _turns(item)
    if _kind(items[-1]) in ("item_reference", "compaction_trigger"):
        message = f"`input` ends in an {_kind(items[-1])} item, but a worker keeps nothing between jobs."
        raise Unsupported(f'{message} Send "store": false, and whole items.', param="input")
    chat["tools"] = list(toolbox.functions.values())
    with fields.reading("tool_choice"):
        if "tool_choice" in body:
            chat["tool_choice"] = toolbox.choice(body["tool_choice"])
    with fields.reading("text", "reasoning", "include"):
        if settings["reasoning"]:
            chat["reasoning"] = dict(settings["reasoning"])
        if form := settings["text"].get("format"):
            spec = {name: form[name] for name in ("name", "schema") if name in form}
            is_schema = form["type"] == "json_schema"
            chat["response_format"] = {"type": form["type"]} | (
                {"json_schema": {"name": "answer", **spec}} if is_schema else {}
            )
        if body.get("top_logprobs") or _LOGPROBS in body.get("include", ()):
            chat |= {"logprobs": True, "top_logprobs": body.get("top_logprobs", 0)}
    return chat


def _kind(item: dict[str, Any]) -> str:
    return str(
        item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and item["id"] else "message")
    )


def _configure(item: dict[str, Any], toolbox: Toolbox, settings: dict[str, Any]) -> None:
    """Some items change what the request offers and asks for."""
    if _kind(item) in ("additional_tools", "tool_search_output"):
        for tool in item["tools"]:
            toolbox.add(tool)
    elif _kind(item) == "configuration_update":
        settings |= {name: item[name] for name in settings if item.get(name)}
        update = item.get("tools") or {}
        known = dict(toolbox.functions)
        for reference in [None] if "replace" in update else update.get("remove") or ():
            toolbox.remove(reference)
        for entry in (*(update.get("replace") or ()), *(update.get("add") or ())):
            if "definition" in entry:
                toolbox.add(entry["definition"])
                continue
            name = flat_name(entry["reference"].get("name", ""), entry["reference"].get("namespace"))
            if name in known:
                toolbox.functions[name] = known[name]


def _turns(item: dict[str, Any]) -> Iterator[dict[str, Any]]:
    kind, call_id = _kind(item), item.get("call_id")
    if kind == "message":
        yield {"role": role_of(item), "content": _content(item["content"])}
    elif kind == "reasoning":
        if thought := "\n".join(part["text"] for part in item.get("content") or item.get("summary") or ()):
            yield {"role": "assistant", "content": "", "reasoning_content": thought}
    elif kind in _CALLS and (call_id or kind == "function_call"):
        name = flat_name(item.get("name") or kind.removesuffix("_call"), item.get("namespace"))
        given = item[_CALLS[kind]]
        if kind != "function_call":
            given = jsonio.dumps({"input": given} if kind == "custom_tool_call" else given).decode()
        yield {
            "role": "assistant",
            "content": "",
            "tool_calls": [fields.tool_call(item["call_id"], name, given)],
        }
    elif kind in _RESULTS and (call_id or kind == "local_shell_call_output"):
        is_said = kind in ("function_call_output", "custom_tool_call_output", "local_shell_call_output")
        found = (
            {"tools": [tool.get("name") for tool in item["tools"]]} if kind == "tool_search_output" else {}
        )
        content = _content(item["output"]) if is_said else described({**item, **found})
        yield {"role": "tool", "tool_call_id": call_id or item["id"], "content": content}
    elif kind in ("item_reference", "compaction"):  # only OpenAI can look it up, or decrypt it
        yield {"role": "user", "content": "[An earlier part of the conversation is not available.]"}
    elif kind not in ("additional_tools", "configuration_update", "compaction_trigger"):
        is_models = kind.endswith("_call") or kind in ("program", "mcp_approval_request")
        yield {"role": "assistant" if is_models else "user", "content": described({**item, "type": kind})}


def _content(content: Any) -> Any:
    if isinstance(content, dict):  # some clients give a tool's result as the object that it is
        return jsonio.dumps(content).decode()
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: dict[str, Any]) -> dict[str, Any]:
    kind = part["type"]
    if kind in ("input_text", "output_text", "text", "refusal"):
        return text_part(part["refusal" if kind == "refusal" else "text"])
    if kind == "input_image" and part.get("image_url"):
        return {"type": "image_url", "image_url": part["image_url"]}
    if kind == "input_audio" and "input_audio" in part:
        return part
    if kind in ("input_image", "input_file", "input_audio", "input_video", "input_video_reference"):
        return {"type": "file", "file": {name: part.get(name) for name in ("file_data", "filename")}}
    return text_part(described(part))
