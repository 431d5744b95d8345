"""A request to OpenAI's Responses API as one to chat."""

from typing import Any

from engine.backends.common import fields
from engine.backends.common.turns import text_part
from engine.calls.request import require
from engine.pipeline.apis import common
from engine.pipeline.apis.common import Turn, described, type_of
from engine.pipeline.apis.responses_tools import Toolbox, flat_name
from utils import jsonio, prompts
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
_KEEPS_NOTHING = "a worker keeps nothing between jobs"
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
    common.refuse(body, _KEEPS_NOTHING, "previous_response_id", "conversation", "background", "prompt")
    common.refuse(body, "a worker has no moderation model", "moderation")
    items = _items_of(body)
    chat = {name: value for name, value in body.items() if name not in (*_SKIPPED, *_TRANSLATED)}
    fields.rename(chat, "max_output_tokens", "max_tokens")
    fields.each("tools", body.get("tools", ()), toolbox.add)
    settings = {name: body.get(name) or {} for name in ("reasoning", "text")}

    def read(item: dict[str, Any]) -> list[Turn]:
        _configure(item, toolbox, settings)
        return _turns(item)

    with fields.reading("instructions"):
        system = {"role": "system", "content": _content(body.get("instructions", ""))}
    chat["messages"] = [system, *common.conversation("input", fields.each("input", items, read))]
    _check_last_item(items[-1])

    chat["tools"] = list(toolbox.functions.values())
    if "tool_choice" in body:
        with fields.reading("tool_choice"):
            chat["tool_choice"] = toolbox.choice(body["tool_choice"])
    if settings["reasoning"]:
        with fields.reading("reasoning"):
            chat["reasoning"] = dict(settings["reasoning"])
    with fields.reading("text"):
        if settings["text"].get("format"):
            chat["response_format"] = _response_format(settings["text"]["format"])
    with fields.reading("include"):
        if body.get("top_logprobs") or _LOGPROBS in body.get("include", ()):
            chat |= {"logprobs": True, "top_logprobs": body.get("top_logprobs", 0)}
    return chat


def _items_of(body: dict[str, Any]) -> list[Any]:
    given: Any = body.get("input", "" if body.get("instructions") else None)
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    require("input", isinstance(given, list) and bool(given), "a text, or a list of items")
    return list(given)


def _check_last_item(item: dict[str, Any]) -> None:
    kind = _kind(item)
    if kind in ("item_reference", "compaction_trigger"):
        advice = 'Send "store": false, and whole items.'
        raise Unsupported(f"`input` ends in an {kind} item, but {_KEEPS_NOTHING}. {advice}", param="input")


def _response_format(form: dict[str, Any]) -> dict[str, Any]:
    kind = type_of(form)
    if kind != "json_schema":
        return {"type": kind}
    named = {name: form[name] for name in ("name", "schema") if name in form}
    return {"type": kind, "json_schema": {"name": "answer", **named}}


def _kind(item: dict[str, Any]) -> str:
    """The item's type, which a message and a reference may leave out."""
    if item.get("type"):
        return type_of(item)
    is_reference = item.keys() <= {"id", "type"} and item.get("id")
    return "item_reference" if is_reference else "message"


def _configure(item: dict[str, Any], toolbox: Toolbox, settings: dict[str, Any]) -> None:
    """Some items change the request's tools, or its `reasoning` and `text` settings."""
    kind = _kind(item)
    if kind in ("additional_tools", "tool_search_output"):
        for tool in item["tools"]:
            toolbox.add(tool)
    elif kind == "configuration_update":
        settings |= {name: item[name] for name in settings if item.get(name)}
        _update_tools(item.get("tools") or {}, toolbox)


def _update_tools(update: dict[str, Any], toolbox: Toolbox) -> None:
    if "replace" in update:
        toolbox.functions.clear()
    for reference in update.get("remove") or ():
        toolbox.remove(reference)
    for entry in (*(update.get("replace") or ()), *(update.get("add") or ())):
        if "definition" in entry:
            toolbox.add(entry["definition"])
        else:
            toolbox.offer_again(entry["reference"])


def _turns(item: dict[str, Any]) -> list[Turn]:
    """No turn, or one."""
    kind = _kind(item)
    if kind == "message":
        return [{"role": common.role_of(item), "content": _content(item["content"])}]
    if kind in prompts.BARE_PARTS:
        return [{"role": "user", "content": [_part(item)]}]
    if kind == "reasoning":
        return _reasoning_turns(item)
    # A call or a result with no `call_id` was run by OpenAI's servers, and is described like the rest.
    if kind in _CALLS and (item.get("call_id") or kind == "function_call"):
        return [_call_turn(item, kind)]
    if kind in _RESULTS and (item.get("call_id") or kind == "local_shell_call_output"):
        return [_result_turn(item, kind)]
    if kind in ("additional_tools", "configuration_update", "compaction_trigger"):
        return []
    return [_other_turn(item, kind)]


def _reasoning_turns(item: dict[str, Any]) -> list[Turn]:
    parts = item.get("content") or item.get("summary") or ()
    reasoning = "\n".join(part["text"] for part in parts)
    return [{"role": "assistant", "content": "", "reasoning_content": reasoning}] if reasoning else []


def _call_turn(item: dict[str, Any], kind: str) -> Turn:
    name = flat_name(item.get("name") or kind.removesuffix("_call"), item.get("namespace"))
    arguments = item[_CALLS[kind]]
    if kind == "custom_tool_call":
        arguments = {"input": arguments}
    if kind != "function_call":
        arguments = jsonio.dumps(arguments).decode()
    call = fields.tool_call(item["call_id"], name, arguments)
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result_turn(item: dict[str, Any], kind: str) -> Turn:
    if kind in ("function_call_output", "custom_tool_call_output", "local_shell_call_output"):
        content = _content(item["output"])
    elif kind == "tool_search_output":
        content = described({**item, "tools": [tool.get("name") for tool in item["tools"]]})
    else:
        content = described(item)
    return {"role": "tool", "tool_call_id": item.get("call_id") or item["id"], "content": content}


def _other_turn(item: dict[str, Any], kind: str) -> Turn:
    """For an item that chat has no form for."""
    if kind in ("item_reference", "compaction"):  # only OpenAI can look it up, or decrypt it
        return {"role": "user", "content": "[An earlier part of the conversation is not available.]"}
    if kind == "computer_call_output" and prompts.type_of(item.get("output")):
        label = text_part(described({**item, "output": None}))
        return {"role": "user", "content": [label, _part(item["output"])]}
    is_the_models = kind.endswith("_call") or kind in ("program", "mcp_approval_request")
    return {"role": "assistant" if is_the_models else "user", "content": described(item)}


def _content(content: Any) -> Any:
    if isinstance(content, dict):  # some clients give a tool's result as the object that it is
        return jsonio.dumps(content).decode()
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: dict[str, Any]) -> dict[str, Any]:
    kind = type_of(part)
    if kind in ("input_text", "output_text", "text"):
        return text_part(part["text"])
    if kind == "refusal":
        return text_part(part["refusal"])
    if kind in ("input_image", "computer_screenshot") and part.get("image_url"):
        return {"type": "image_url", "image_url": part["image_url"]}
    if kind == "input_audio" and "input_audio" in part:
        return {**part, "type": kind}
    if kind in ("input_image", "input_file", "input_audio", "input_video", "input_video_reference"):
        return {"type": "file", "file": {name: part.get(name) for name in ("file_data", "filename")}}
    return text_part(described(part))
