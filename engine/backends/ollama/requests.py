"""OpenAI bodies as calls to Ollama's own API. Its OpenAI routes drop options and cut long prompts."""

from collections.abc import Collection
from typing import Any, cast

from engine.backends.common import fields, reasoning, tools, turns
from engine.backends.common.constraints import extraction
from engine.backends.ollama.launch import LOAD_OPTIONS
from engine.backends.ollama.server import Card
from engine.calls.request import Request
from utils import jsonio
from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT, EMBEDDINGS, RERANK, TOKENIZE

NAME = "Ollama"
_PENALTIES = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_FILTERS = ("top_p", "top_k", "min_p", "typical_p")
_OPTIONS = ("temperature", "seed", "stop", "repeat_last_n", *_FILTERS, *_PENALTIES)
_TRANSLATED = {
    *("max_tokens", "messages", "prompt", "tools", "response_format", "logprobs", "top_logprobs", "options"),
    *_OPTIONS,
}
_MAX_TOP_LOGPROBS = 20
_MAX_SCHEMA_BYTES = 250_000  # its grammars end at 1 MB


def translate(request: Request, reads: Collection[str] | None = None) -> None:
    if request.path in (TOKENIZE, *RERANK):
        settings = "ENGINE=llama.cpp" if request.path == TOKENIZE else "ENGINE=llama.cpp and RERANK_MODEL"
        raise Unsupported(f"{request.path} is not supported by Ollama. Use {settings}.", param="route")
    if request.generates:
        _check(request, reads)
    elif request.path == EMBEDDINGS and not _is_text(request.fields.get("input")):
        raise InvalidRequest("`input` must be text, or a list of texts, on Ollama.", param="input")


def _is_text(given: Any) -> bool:
    return bool(given) and all(text and isinstance(text, str) for text in fields.listed(given))


def _check(request: Request, reads: Collection[str] | None) -> None:
    """Normalise a chat or completions body, and refuse what no model on Ollama would honour."""
    body = request.fields
    fields.normalise(request, penalty="repeat_penalty")
    fields.refuse(request, NAME, *fields.VLLM_ONLY, "logit_bias", "ignore_eos", "audio", "modalities")
    fields.refuse(request, NAME, "functions", hint="Use `tools`.")
    guided = (*fields.GUIDED, "guided_choice", "grammar", "json_schema")
    fields.refuse(request, NAME, *guided, hint="Use `response_format`.")
    fields.check_echo(request, NAME)
    if (fields.top_logprobs(request) or 0) > _MAX_TOP_LOGPROBS:
        name = "top_logprobs" if request.path == CHAT else "logprobs"
        raise InvalidRequest(f"`{name}` is not accepted: Ollama's limit is {_MAX_TOP_LOGPROBS}.", param=name)
    options = body.get("options", {})
    if not isinstance(options, dict) or options.keys() & {*LOAD_OPTIONS, "use_mmap"}:
        rule = "an object that does not make Ollama load the model again: see ENGINE_ARGS"
        raise InvalidRequest(f"`options` must be {rule}.", param="options")
    if request.path == CHAT:
        body["messages"] = turns.tidied(body["messages"], reads)
    elif not _is_text(body.get("prompt")):
        raise Unsupported("`prompt` must be text on Ollama: not empty, and not token ids.", param="prompt")
    extraction.extract(request)


def call(request: Request, card: Card, load_options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The path and body for one checked choice."""
    body = request.fields
    native: dict[str, Any] = {"truncate": False, "shift": False}
    native |= {name: value for name, value in body.items() if name not in _TRANSLATED}
    native |= {"stream": True, "options": _options(body, card) | load_options}
    if "response_format" in body:
        native["format"] = _format(body["response_format"]["json_schema"]["schema"])
        native["options"].pop("stop", None)  # Ollama would look for them inside the JSON
    top = fields.top_logprobs(request)
    if top is not None:
        native |= {"logprobs": True, "top_logprobs": top}
    if request.path == CHAT:
        with fields.reading("messages", "tools"):
            _chat(body, card, native)
        if request.budget and "thinking" in card.capabilities and native.get("think") is not False:
            raise request.budget.refusal("by Ollama. Use `reasoning_effort`, or ENGINE=llama.cpp.")
        return "/api/chat", native
    native |= {"prompt": body["prompt"], "raw": "suffix" not in body, "think": False}
    if "insert" not in card.capabilities:
        fields.refuse(request, NAME, "suffix", hint="This model's template has no place for it.")
    return "/api/generate", native


def _format(schema: dict[str, Any]) -> dict[str, Any]:
    size = len(jsonio.dumps(schema))
    if size > _MAX_SCHEMA_BYTES:
        raise Unsupported("The schema in `response_format` or `tools` is too large for Ollama's grammars.")
    # Ollama cuts a grammar off at four times the length of its schema, so the schema is padded.
    return {**schema, "$comment": " " * (2 * size)}


def _options(body: dict[str, Any], card: Card) -> dict[str, Any]:
    # Ollama alone penalises repetition unasked. A model's own default is respected.
    options: dict[str, Any] = {} if "repeat_penalty" in card.parameters else {"repeat_penalty": 1}
    options |= {name: body[name] for name in _OPTIONS if body.get(name, []) != []}
    if "max_tokens" in body:
        options["num_predict"] = body["max_tokens"]
    for name, neutral in _PENALTIES.items():
        if not card.penalises and body.get(name, neutral) != neutral:
            name = name.replace("repeat_", "repetition_")
            raise Unsupported(f"`{name}` is not supported by this Ollama for this architecture.", param=name)
    return options | dict(body.get("options", {}))


def _chat(body: dict[str, Any], card: Card, native: dict[str, Any]) -> None:
    """Add the messages, the tools and the reasoning switch to `native`."""
    offered = body["tools"] if tools.are_offered(body) else None
    if offered and "tools" not in card.capabilities:
        raise Unsupported(
            "`tools` would be ignored: this model's chat template has no place for them, or none that Ollama "
            "can parse. Choose another model, or give a GGUF --chat-template-file in ENGINE_ARGS.",
            param="tools",
        )
    if body.get("add_generation_prompt") is False and body["messages"][-1]["role"] != "assistant":
        raise Unsupported("`add_generation_prompt` cannot be false on Ollama.", param="add_generation_prompt")

    variables = reasoning.template_variables(body)
    think = _think(body, variables, card)
    native.pop("think", None)
    if think is not None:
        native["think"] = think
        variables["enable_thinking"] = bool(think)

    if not card.template:
        native["messages"] = _native_messages(body["messages"], card)
        if offered:
            native["tools"] = offered
        return
    images: list[str] = []
    messages = [_message(message, images, card) for message in body["messages"]]
    prompt = card.template.render(messages, **{**variables, "tools": offered})
    if "format" in native and prompt.rstrip().endswith("<think>"):  # the JSON would stand in the reasoning
        prompt += "</think>\n\n"
    native["messages"] = [{"role": "user", "content": prompt, "images": images}]
    if offered and "format" not in native:  # they are in the prompt: Ollama needs them only to parse calls
        native["tools"] = tools.loosened(offered)


def _think(body: dict[str, Any], variables: dict[str, Any], card: Card) -> Any:
    """Ollama's `think`: true, false or a level. None leaves it to the model."""
    if "thinking" not in card.capabilities:
        return None
    if card.template and "response_format" in body:
        return False  # else Ollama applies the format only after the reasoning, to a prompt of its own making
    think = body.get("think", variables.get("enable_thinking"))
    if think and variables.get("reasoning_effort") in ("low", "medium", "high"):
        return variables["reasoning_effort"]
    return think


def _native_messages(given: list[dict[str, Any]], card: Card) -> list[dict[str, Any]]:
    """For a model whose template Ollama renders."""
    messages = []
    for turn in given:
        images: list[str] = []
        message = _message(turn, images, card)
        messages.append({**message, "images": images, "thinking": message.get("reasoning_content", "")})
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    names = {call.get("id"): call["function"]["name"] for call in calls}
    for message in messages:
        if message["role"] == "tool":
            message["tool_name"] = message.get("name") or names.get(message.get("tool_call_id"), "")
    return messages


def _message(given: dict[str, Any], images: list[str], card: Card) -> dict[str, Any]:
    """The message with text for content and objects for arguments. Its pictures are added to `images`."""
    message = {name: value for name, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    content = message.get("content", "")
    if not isinstance(content, str):
        content = "\n".join(_part(part, images, card) for part in content)
    message["content"] = content
    calls = message.pop("tool_calls", None)
    if calls:
        message["tool_calls"] = [{**call, "function": _function(call["function"])} for call in calls]
    return message


def _function(function: dict[str, Any]) -> dict[str, Any]:
    return {**function, "arguments": jsonio.loads(function["arguments"])}


def _part(part: dict[str, Any], images: list[str], card: Card) -> str:
    if part["type"] == "text":
        return cast(str, part["text"])
    if part["type"] != "image_url" or "vision" not in card.capabilities:
        message = f"`messages` holds a part of type {str(part['type'])[:40]!r}, which this model cannot read."
        raise Unsupported(message, param="messages")
    url = part["image_url"]["url"]
    if not url.startswith("data:") or ";base64," not in url:
        raise Unsupported("`image_url` must be a base64 data: URL on Ollama.", param="messages")
    images.append(url.partition(";base64,")[2])
    return "[img]" if card.template else ""
