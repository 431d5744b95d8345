"""The steps that backends use to make a job's fields mean the same on every engine."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from engine.backends.common import reasoning
from engine.calls.request import Request, require
from utils import jsonio
from utils.errors import InvalidRequest, StokerError, Unsupported
from utils.routes import COMPLETIONS

# Values that ask for nothing, so they pass on an engine that lacks the field.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "echo": (False,),
    "suffix": ("",),
    "ignore_eos": (False,),
    "min_tokens": (0,),
    "stop": ([], ""),
    "stop_token_ids": ([],),
    "logit_bias": ({},),
    "tools": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "functions": ([],),
    "bad_words": ([],),
    "modalities": (["text"],),
}
# vLLM's fields that change an answer, and that llama.cpp and Ollama would accept and ignore.
_VLLM_SAMPLING = ("best_of", "use_beam_search", "min_tokens", "bad_words", "allowed_token_ids")
_VLLM_PROMPTS = ("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens")
VLLM_ONLY = (*_VLLM_SAMPLING, *_VLLM_PROMPTS, "stop_token_ids", "include_stop_str_in_output")
GUIDED = ("guided_regex", "guided_grammar", "structured_outputs")
OF_GGUF_ENGINES = ("json_schema", "format", "grammar")  # llama.cpp's and Ollama's own constraints
CONSTRAINTS = ("response_format", *OF_GGUF_ENGINES, "guided_choice", *GUIDED)

_MAX_WINDOW_TOKENS = 1 << 20

T = TypeVar("T")


def normalise(request: Request, penalty: str) -> None:
    """Bring a chat or completions body to one spelling. `penalty` names the repetition penalty.

    After it there are no nulls or neutral values, the limit is `max_tokens` (absent for none),
    `stop` is a list, reasoning has one spelling, and vLLM's `guided_json` is a `response_format`.
    """
    body = request.fields
    for name, value in list(body.items()):
        if value is None or value in NEUTRAL.get(name, ()):
            del body[name]
    if not request.stream:
        body.pop("stream_options", None)
    _normalise_limit(body)
    reasoning.normalise(request)
    if "stop" in body:  # an empty one would end the answer before its first token
        body["stop"] = [text for text in listed(body["stop"]) if text]
    for name in ("repeat_last_n", "dry_penalty_last_n"):  # the sampler allocates the whole window
        if isinstance(body.get(name), int | float):
            body[name] = min(body[name], _MAX_WINDOW_TOKENS)
    for name in ("repetition_penalty", "repeat_penalty"):
        rename(body, name, penalty)
    if "guided_json" in body:
        if "response_format" in body:
            raise InvalidRequest("Give `guided_json` or `response_format`, not both.", param="guided_json")
        body["response_format"] = schema_format(_schema(body.pop("guided_json")))


def _normalise_limit(body: dict[str, Any]) -> None:
    """Of the three spellings, the first one that is given counts. -1 means no limit."""
    limits = [body.pop(name) for name in ("max_completion_tokens", "max_tokens", "n_predict") if name in body]
    if limits and limits[0] != -1:
        body["max_tokens"] = limits[0]


def schema_format(schema: Any) -> dict[str, Any]:
    """The `response_format` that asks for this schema."""
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def constraint(body: dict[str, Any]) -> str | None:
    """The one field that gives the answer's form, if any.

    It drops `stop` beside JSON or a choice, which end by themselves and could only be cut by it.
    """
    given = [name for name in CONSTRAINTS if _constrains(name, body.get(name))]
    if not given:
        return None
    if len(given) > 1:
        raise InvalidRequest(f"Give `{given[0]}` or `{given[1]}`, not both.", param=given[1])
    if _ends_by_itself(given[0], body[given[0]]):
        body.pop("stop", None)
    return given[0]


def _ends_by_itself(name: str, value: Any) -> bool:
    if name == "structured_outputs" and isinstance(value, dict):
        return any(map(value.get, ("json", "json_object", "choice")))
    return name in ("response_format", "json_schema", "format", "guided_choice")


def _constrains(name: str, value: Any) -> bool:
    if name == "format":  # Ollama's, and a word that other servers use for other things
        return value == "json" or isinstance(value, dict)
    if name == "structured_outputs" and isinstance(value, dict):  # which may hold only options
        return any(map(value.get, ("json", "json_object", "regex", "choice", "grammar", "structural_tag")))
    return value not in (None, "", {"type": "text"})


def listed(value: Any) -> list[Any]:
    """For fields that take one value or a list of them."""
    return value if isinstance(value, list) else [value]


def tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def rename(body: dict[str, Any], old: str, new: str) -> None:
    if old in body and old != new:
        body.setdefault(new, body.pop(old))


def refuse(request: Request, engine: str, *names: str, hint: str = "") -> None:
    """Refuse the fields that the engine would accept and ignore."""
    for name in names:
        if name in request.fields:
            message = f"`{name}` is not supported by {engine} on {request.path}. {hint}"
            raise Unsupported(message.strip(), param=name)


class Mistake(ValueError):
    """Raised inside `reading`, it says what is wrong with the value that is being read."""


@contextlib.contextmanager
def reading(*names: str) -> Iterator[None]:
    """Around code that takes these fields apart: an error from a wrong shape is the caller's mistake.

    A name may be that of one item, such as `messages[2]`.
    """
    try:
        yield
    except StokerError:
        raise
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else "a value has the wrong form"
        if isinstance(error, Mistake):
            fault = str(error)
        either = " or ".join(f"`{name}`" for name in names)
        field = names[0].partition("[")[0]
        raise InvalidRequest(f"{either} is not accepted: {fault}.", param=field) from None


def each(name: str, items: Any, read: Callable[[Any], T]) -> list[T]:
    """`read` of each item of the list in this field. A mistake names the item."""
    require(name, isinstance(items, list | tuple), "a list")
    results = []
    for index, item in enumerate(items):
        with reading(f"{name}[{index}]"):
            results.append(read(item))
    return results


def narrow_tools(body: dict[str, Any]) -> None:
    """Turn a `tool_choice` that names functions into a word, with those functions as the only tools."""
    choice = body.get("tool_choice")
    if not isinstance(choice, dict):
        return
    with reading("tool_choice", "tools"):
        allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
        names = {tool["function"]["name"] for tool in allowed["tools"]}
        named = [tool for tool in body.get("tools", ()) if tool["function"]["name"] in names]
        mode = allowed.get("mode", "auto")
    if len({tool["function"]["name"] for tool in named}) < len(names):
        raise InvalidRequest("`tool_choice` names no function in `tools`.", param="tool_choice")
    body["tools"] = named
    body["tool_choice"] = mode


def check_echo(request: Request, engine: str) -> None:
    """Refuse an `echo` that Stoker cannot make by putting the prompt's text in front of the answer."""
    prompt = request.fields.get("prompt") if request.path == COMPLETIONS else None
    is_text = all(isinstance(one, str) for one in listed(prompt))
    if not is_text or top_logprobs(request) is not None:
        refuse(request, engine, "echo", hint="It works on a text prompt, without `logprobs`.")


def top_logprobs(request: Request) -> int | None:
    """How many alternatives to give with each token's log-probability; None if none is asked for."""
    name = "logprobs"
    count = request.fields.get(name)
    if count is None or count is False:
        return None
    if count is True or request.path != COMPLETIONS:
        name = "top_logprobs"
        count = request.fields.get(name) or 0
    if type(count) is not int or count < 0:
        raise InvalidRequest(f"`{name}` is not accepted: it must be a whole number, 0 or more.", param=name)
    return count


def json_schema(request: Request) -> dict[str, Any] | None:
    """The schema that `response_format` asks for: any object for `json_object`, None for text."""
    wanted = request.fields.get("response_format") or {"type": "text"}
    kind = wanted.get("type") if isinstance(wanted, dict) else None
    if kind == "text":
        return None
    if kind == "json_object":
        return wanted.get("schema") or {"type": "object"}
    spec = wanted.get("json_schema", wanted) if kind == "json_schema" else None
    if not isinstance(spec, dict):
        message = "`response_format` is not accepted: its type must be text, json_object or json_schema."
        raise InvalidRequest(message, param="response_format")
    schema = spec.get("schema")
    require("response_format", isinstance(schema, dict | None) or schema is True, "a schema as an object")
    is_misplaced = schema is None and bool(spec.keys() & {"properties", "items", "enum", "$ref"})
    require("response_format", not is_misplaced, "an object with the schema under `json_schema.schema`")
    if isinstance(schema, dict) and schema:
        return schema
    return {"type": "object"}


def _schema(value: Any) -> Any:
    try:
        return jsonio.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise InvalidRequest("`guided_json` is not a JSON schema.", param="guided_json") from None
