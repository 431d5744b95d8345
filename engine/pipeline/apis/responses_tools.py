"""The kinds of tool in OpenAI's Responses API as chat's functions, and their calls as the API's items."""

import contextlib
from typing import Any, NamedTuple

from engine.pipeline.apis.common import function, hosted_tool_refusal, object_of
from utils import jsonio
from utils.errors import InvalidRequest

_WORDS = {"type": "array", "items": {"type": "string"}}
_PATCH = "A diff: for a new file, each line begins with +; else hunks that begin with @@."
# Tools that the client runs, and whose schemas only OpenAI's models know.
_BUILT_IN = {
    "local_shell": ("Run a program.", object_of("command", command=_WORDS, working_directory="string")),
    "shell": ("Run shell commands.", object_of("commands", commands=_WORDS, timeout_ms="integer")),
    "apply_patch": (
        "Create, change or delete a file.",
        object_of(
            "type",
            "path",
            type={"enum": ["create_file", "update_file", "delete_file"]},
            path="string",
            diff={"type": "string", "description": _PATCH},
        ),
    ),
}


class Tool(NamedTuple):
    kind: str
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.functions: dict[str, dict[str, Any]] = {}  # for chat, by their names there
        self.accepted: list[dict[str, Any]] = []  # for the response, which so shows what was skipped
        self._tools: dict[str, Tool] = {}
        self._has_skipped = False

    def add(self, tool: dict[str, Any]) -> None:
        count = len(self.functions)
        if tool["type"] == "namespace":
            for place, inner in enumerate(tool["tools"]):
                self._add(inner, tool["name"], "" if place else tool.get("description"))
        else:
            self._add(tool, None, None)
        if len(self.functions) > count:
            blank = (
                dict.fromkeys(("description", "parameters", "strict")) if tool["type"] == "function" else {}
            )
            self.accepted.append({**blank, **tool})

    def _add(self, tool: dict[str, Any], namespace: str | None, about_namespace: str | None) -> None:
        kind, about, schema = tool["type"], [about_namespace, tool.get("description")], tool.get("parameters")
        if kind == "custom":
            form, schema = tool.get("format") or {}, object_of("input", input="string")
            about.append(
                form.get("definition")
                and f"`input` must follow this {form['syntax']} grammar:\n{form['definition']}"
            )
        elif kind in _BUILT_IN and not _runs_in_a_container(tool):
            about[1], schema = _BUILT_IN[kind]
        elif kind != "function" and not (kind == "tool_search" and tool.get("execution") == "client"):
            self._has_skipped = True  # it runs on OpenAI's servers, or drives a screen
            return
        own = Tool(kind, tool["name"] if kind in ("function", "custom") else kind, namespace)
        name = flat_name(own.name, namespace)
        self._tools[name] = own
        self.functions[name] = function(
            name, "\n".join(filter(None, about)), schema, strict=tool.get("strict")
        )

    def remove(self, reference: dict[str, Any] | None = None) -> None:
        """The tools that `reference` means, or all."""
        for name in self._named(reference) if reference else list(self.functions):
            del self.functions[name]

    def _named(self, reference: dict[str, Any]) -> list[str]:
        kind, name = reference["type"], reference.get("name") or reference["type"]
        tools = {flat: self._tools[flat] for flat in self.functions}
        if kind == "namespace":
            return [flat for flat, tool in tools.items() if tool.namespace == name]
        exact = flat_name(name, reference.get("namespace"))
        return [exact] if exact in tools else [flat for flat, tool in tools.items() if tool.name == name][:1]

    def choice(self, given: Any) -> Any:
        """`tool_choice` for chat."""
        if isinstance(given, str):
            is_hosted = given == "required" and self._has_skipped and not self.functions
            if not is_hosted:
                return given
        else:
            is_list = given["type"] == "allowed_tools"
            names = [name for one in (given["tools"] if is_list else [given]) for name in self._named(one)]
            named = [{"type": "function", "function": {"name": name}} for name in names]
            if is_list and (named or given.get("mode") != "required"):
                return {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": given.get("mode", "auto"), "tools": named},
                }
            if named:
                return named[0]
            if given["type"] in ("function", "custom"):
                raise InvalidRequest("`tool_choice` names no function in `tools`.", param="tool_choice")
        raise hosted_tool_refusal()

    def tool(self, name: str) -> Tool:
        """The tool that the model has called. Models often leave out a namespace."""
        flat = (
            name if name in self._tools else next(iter(self._named({"type": "function", "name": name})), None)
        )
        return self._tools[flat] if flat else Tool("function", name)


def _runs_in_a_container(tool: dict[str, Any]) -> bool:
    return str((tool.get("environment") or {}).get("type")).startswith("container")


def call_item(tool: Tool, arguments: str) -> dict[str, Any]:
    """The fields of a finished call. One that does not fit its tool becomes a function's."""
    named = {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        given = dict(jsonio.loads(arguments))
        match tool.kind:
            case "custom" if isinstance(given["input"], str):
                return {"type": "custom_tool_call", **named, "input": given["input"]}
            case "tool_search":
                return {"type": "tool_search_call", "execution": "client", "arguments": given}
            case "local_shell" if isinstance(given["command"], list):
                return {"type": "local_shell_call", "action": {**given, "type": "exec", "env": {}}}
            case "shell" if isinstance(given["commands"], list):
                return {"type": "shell_call", "action": given}
            case "apply_patch" if given["path"] and given["type"]:
                blank = {} if given["type"] == "delete_file" else {"diff": ""}
                return {"type": "apply_patch_call", "operation": {**blank, **given}}
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": arguments}
    return {"type": "function_call", **named, "arguments": arguments}
