"""The kinds of tool in OpenAI's Responses API as chat's functions, and their calls as the API's items."""

import collections
import contextlib
from typing import Any, NamedTuple

from engine.pipeline.apis.common import function, hosted_tool_refusal, named_choice, object_of, type_of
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
    """A request's tools. In chat each is a function, whose flat name includes its namespace."""

    def __init__(self) -> None:
        self.functions: dict[str, dict[str, Any]] = {}  # those on offer, in chat's form, by flat name
        self.accepted: list[dict[str, Any]] = []  # the response lists these, and not those that were skipped
        self._has_skipped = False
        # Of all that were ever added, by flat name.
        self._tools: dict[str, Tool] = {}
        self._definitions: dict[str, dict[str, Any]] = {}
        # Flat names, in order.
        self._by_name: dict[str, list[str]] = collections.defaultdict(list)
        self._by_namespace: dict[str | None, list[str]] = collections.defaultdict(list)

    def add(self, tool: dict[str, Any]) -> None:
        count_before = len(self.functions)
        kind = type_of(tool)
        if kind == "namespace":
            for index, member in enumerate(tool["tools"]):
                about_namespace = tool.get("description") if index == 0 else None
                self._add(member, tool["name"], about_namespace)
        else:
            self._add(tool, None, None)
        if len(self.functions) > count_before:
            required = ("description", "parameters", "strict") if kind == "function" else ()
            self.accepted.append({**dict.fromkeys(required), **tool, "type": kind})

    def _add(self, given: dict[str, Any], namespace: str | None, about_namespace: str | None) -> None:
        kind = type_of(given)
        if not _runs_on_the_client(given, kind):
            self._has_skipped = True
            return
        tool = Tool(kind, given["name"] if kind in ("function", "custom") else kind, namespace)
        flat = flat_name(tool.name, namespace)
        if flat not in self._tools:
            self._by_name[tool.name].append(flat)
            self._by_namespace[namespace].append(flat)
        about, schema = _description_and_schema(given, kind)
        description = "\n".join(filter(None, [about_namespace, about]))
        self._tools[flat] = tool
        self._definitions[flat] = function(flat, description, schema, given.get("strict"))
        self.functions[flat] = self._definitions[flat]

    def remove(self, reference: dict[str, Any]) -> None:
        for flat in self._named(reference):
            del self.functions[flat]

    def offer_again(self, reference: dict[str, Any]) -> None:
        flat = flat_name(reference.get("name", ""), reference.get("namespace"))
        if flat in self._definitions:
            self.functions[flat] = self._definitions[flat]

    def _named(self, reference: dict[str, Any]) -> list[str]:
        """The flat names of the tools on offer that a reference means."""
        kind = type_of(reference)
        name = reference.get("name") or kind
        if kind == "namespace":
            return [flat for flat in self._by_namespace[name] if flat in self.functions]
        exact = flat_name(name, reference.get("namespace"))
        if exact in self.functions:
            return [exact]
        for flat in self._by_name[name]:
            if flat in self.functions:
                return [flat]
        return []

    def choice(self, given: Any) -> Any:
        """`tool_choice` for chat."""
        if isinstance(given, str):
            word = given.lower()
            if word == "required" and self._has_skipped and not self.functions:
                raise hosted_tool_refusal()
            return word
        if type_of(given) == "allowed_tools":
            return self._allowed_tools(given)
        names = self._named(given)
        if names:
            return named_choice(names[0])
        if type_of(given) in ("function", "custom"):
            raise InvalidRequest("`tool_choice` names no function in `tools`.", param="tool_choice")
        raise hosted_tool_refusal()

    def _allowed_tools(self, given: dict[str, Any]) -> dict[str, Any]:
        mode = given.get("mode", "auto").lower()
        names = dict.fromkeys(flat for reference in given["tools"] for flat in self._named(reference))
        if mode == "required" and not names:
            raise hosted_tool_refusal()
        allowed = {"mode": mode, "tools": list(map(named_choice, names))}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def tool(self, name: str) -> Tool:
        """The tool that the model has called. Models often leave out a namespace."""
        if name in self._tools:
            return self._tools[name]
        names = self._named({"type": "function", "name": name})
        return self._tools[names[0]] if names else Tool("function", name)


def _runs_on_the_client(tool: dict[str, Any], kind: str) -> bool:
    """The others run on OpenAI's servers, or drive a screen."""
    if kind in _BUILT_IN:
        return not _runs_in_a_container(tool)
    if kind == "tool_search":
        return tool.get("execution") == "client"
    return kind in ("function", "custom")


def _description_and_schema(tool: dict[str, Any], kind: str) -> tuple[str | None, Any]:
    if kind in _BUILT_IN:
        return _BUILT_IN[kind]
    if kind != "custom":
        return tool.get("description"), tool.get("parameters")
    lines = [tool.get("description")]
    form = tool.get("format") or {}
    if form.get("definition"):
        lines.append(f"`input` must follow this {form['syntax']} grammar:\n{form['definition']}")
    return "\n".join(filter(None, lines)), object_of("input", input="string")


def _runs_in_a_container(tool: dict[str, Any]) -> bool:
    return str((tool.get("environment") or {}).get("type")).startswith("container")


def call_item(tool: Tool, arguments: str) -> dict[str, Any]:
    """The fields of a finished call. One that does not fit its tool becomes a function's."""
    named = {"name": tool.name}
    if tool.namespace:
        named["namespace"] = tool.namespace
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
