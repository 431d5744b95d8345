"""Visits every value of a request. A string is text unless `fields` lists it and it has the right form."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from utils import jsonio, jsontext, prompts
from utils.redaction import fields, schemas
from utils.redaction.change import Change, path_to, refusal
from utils.routes import COMPLETIONS, EMBEDDINGS, RERANK, RESPONSES, TGI_ROUTES, TOKENIZE

_PLAIN_ROUTES = (COMPLETIONS, EMBEDDINGS, TOKENIZE, *RERANK, *TGI_ROUTES)
_FIELD_NAME = re.compile(r"[a-z_]+")
_BASE64 = r"[A-Za-z0-9+/\r\n]*[A-Za-z0-9+/][=\s]*"
_MEDIA_DATA = re.compile(rf"data:(image|audio|video)/[\w.+-]+;base64,{_BASE64}", re.IGNORECASE)
_MEDIA = re.compile(rf"(data:[\w./+;=-]*,)?{_BASE64}|(https?|file)://\S+", re.IGNORECASE)
_CIPHERTEXT = re.compile(r"[\w+/=-]{20,}", re.ASCII)
_FILE_NOTE = "[A file that is not text was here, which you cannot read.]"

Object = dict[str, Any]


class Walk:
    """`path` says where a value stands, for a refusal. `owner` is the name of the field that holds it."""

    def __init__(self, route: str, change: Change) -> None:
        self._route = route
        self._change = change
        self._known = fields.PARTS.get(route, fields.CHAT_PARTS)
        self._is_in_history = False  # the turn being visited is not the user's latest

    def rewrite(self, body: Object) -> None:
        """Replace the values at the top of `body`. Nothing below them is changed in place."""
        changed = self._each(body, "", lambda name, path: self._top_field(body, name, path))
        body.clear()
        body.update(changed)

    def _top_field(self, body: Object, name: str, path: str) -> Any:
        value = body[name]
        match name, value:
            case _, str() if name in fields.MODELS:
                return value
            case _ if name in fields.LABELS:
                return self._change.literals(value)
            case "images", _:  # Ollama's
                return self._media(value, path)
            case "input", _ if self._route == EMBEDDINGS and body.get("modality") in ("image", "audio"):
                return self._media(value, path)
            case "prompt", str() if self._route == COMPLETIONS and body.get(prompts.MARKDOWN_PICTURES):
                return self._around_markdown_pictures(value)
            case _ if name in fields.PROMPTS and self._route in _PLAIN_ROUTES:
                return self._prompt(value, path)
            case _, list() if name in fields.TURNS:
                return self._turns(value, path)
            case "system" | "instructions", list():
                return self._parts(value, path)
            case "documents", _:
                return self._change.data(value)
            case "chat_template_kwargs", dict():
                return self._each(value, path, lambda key, _: self._variable(key, value[key]))
            case "parameters", dict() if self._route in TGI_ROUTES:
                return self._each(value, path, lambda key, inner: self._top_field(value, key, inner))
            case "json_schema", _:
                return self._schema(value, path)
        return self._field(body, name, path)

    def _around_markdown_pictures(self, prompt: str) -> str:
        """A picture's base64 stays as it is. Its URL does not, since some models get that as text."""
        texts, sources = prompts.split_markdown(prompt)
        pieces = [self._change.text(texts[0])]
        for source, text in zip(sources, texts[1:], strict=True):
            if not _MEDIA_DATA.fullmatch(source):
                source = self._change.text(source)
            pieces += [f"![]({source})", self._change.text(text)]
        return "".join(pieces)

    def _variable(self, name: str, value: Any) -> Any:
        """A variable of the chat template, which may print it."""
        match name, value:
            case "reasoning_effort", str():
                return self._change.option(value)
            case "thinking_budget", int():
                return value
        return self._change.data(value)

    def _prompt(self, value: Any, path: str, *, is_item: bool = False) -> Any:
        """A list within a list is refused too: an engine joins its items, which could split a match."""
        if isinstance(value, int | float) or (isinstance(value, list) and is_item):
            raise refusal(path, "this worker reads it, so it must be text, not token ids")
        if isinstance(value, list):
            return [self._prompt(item, f"{path}[{index}]", is_item=True) for index, item in enumerate(value)]
        return self._part(value, path)

    def _turns(self, turns: list[Any], path: str) -> list[Any]:
        changed = []
        latest = prompts.latest_user_turn(turns)
        for index, turn in enumerate(turns):
            self._is_in_history = index not in latest
            changed.append(self._part(turn, f"{path}[{index}]"))
        self._is_in_history = False
        return changed

    def _parts(self, parts: list[Any], path: str) -> list[Any]:
        changed = []
        for is_text, group in itertools.groupby(enumerate(parts), key=lambda entry: _is_text(entry[1])):
            run = dict(group)
            rewritten = [self._part(part, f"{path}[{index}]") for index, part in run.items()]
            if is_text and len(run) > 1:
                rewritten = self._joined_if_needed(list(run.values()), rewritten)
            changed += rewritten
        return changed

    def _joined_if_needed(self, given: list[Any], rewritten: list[Any]) -> list[Any]:
        """Text parts in a row become one if something to hide runs from one into the next."""
        joined = self._change.joined([part if isinstance(part, str) else part["text"] for part in given])
        if joined is None:
            return rewritten
        last = rewritten[-1]
        return [joined if isinstance(last, str) else {**last, "text": joined}]

    def _part(self, part: Any, path: str) -> Any:
        """A turn, an item of Responses, or a part of either's content."""
        if isinstance(part, list | int | float):
            return self._change.data(part)
        if not isinstance(part, dict):
            return self._value(part, path)
        if prompts.type_of(part) in fields.FILE_PARTS and not _is_readable_file(part):
            return self._unreadable_file(path)
        return self._each(part, path, lambda name, inner: self._part_field(part, name, inner))

    def _part_field(self, part: Object, name: str, path: str) -> Any:
        kind = prompts.type_of(part)
        value = part[name]
        match name, value:
            case _ if name in fields.BARE_MEDIA and self._known is fields.CHAT_PARTS:
                return self._media(value, path)
            case _ if name in fields.MEDIA_FIELDS and kind in self._known.media:
                return self._media(value, path)
            case "content" | "output", list() if kind in self._known.containers:
                return self._parts(value, path)
            case "source", {"type": "content", "content": list() as parts} if kind == "document":
                return {"type": "content", "content": self._parts(parts, f"{path}.content")}
            case "content" | "output" | "input", dict() if name == "input" or kind in self._known.containers:
                return self._change.data(value)
            case "data", str() if kind == "redacted_thinking" and _CIPHERTEXT.fullmatch(value):
                return value
        return self._field(part, name, path)

    def _unreadable_file(self, path: str) -> Object:
        """A note, if the file is in the history: a client sends that again, so a refusal would repeat."""
        if not self._is_in_history:
            raise refusal(path, "it is a file that is not text, which this worker's handler cannot read")
        return {"type": "input_text" if self._route == RESPONSES else "text", "text": _FILE_NOTE}

    def _text_file(self, source: Object) -> Object:
        head, _, data = self._change.text(prompts.source_url(source)).partition(";base64,")
        kind = self._change.option(str(source.get("type")))
        return {"type": kind, "media_type": head.removeprefix("data:"), "data": data}

    def _media(self, value: Any, path: str) -> Any:
        """A picture, audio or video, or its URL, passes as it is."""
        match value:
            case str() if _MEDIA.fullmatch(value) and prompts.text_file(value) is None:
                return value
            case list():
                return [self._media(item, path) for item in value]
            case dict() if _is_text_file(value):
                return self._text_file(value)
            case dict():
                return self._each(value, path, lambda name, inner: self._media_field(value, name, inner))
        return self._value(value, path)

    def _media_field(self, holder: Object, name: str, path: str) -> Any:
        if name in fields.MEDIA_FIELDS and prompts.type_of(holder) != "text":
            return self._media(holder[name], path)
        return self._field(holder, name, path)

    def _value(self, value: Any, path: str, owner: str = "") -> Any:
        if isinstance(value, str):
            return self._change.text(value)
        if isinstance(value, list | tuple):
            return [self._value(item, f"{path}[{index}]", owner) for index, item in enumerate(value)]
        return self._object(value, path, owner) if isinstance(value, dict) else value

    def _object(self, given: Object, path: str, owner: str = "") -> Object:
        if owner == "source" and _is_text_file(given):
            return self._text_file(given)
        return self._each(given, path, lambda name, inner: self._field(given, name, inner, owner))

    def _each(self, given: Object, path: str, rewrite: Callable[[str, str], Any]) -> Object:
        """An object with its keys checked, and `rewrite(name, path)` for each value."""
        key = jsontext.distinct(lambda name: name if _FIELD_NAME.fullmatch(name) else self._change.key(name))
        return {key(str(name)): rewrite(name, path_to(path, name)) for name in given}

    def _field(self, holder: Object, name: str, path: str, owner: str = "") -> Any:
        value = holder[name]
        if name == "prompt_embeds" and value is not None:
            raise refusal(path, "this worker reads prompts, so they must be text")
        if _is_token_ids(name, value):
            raise refusal(path, "this worker reads prompts, so they must be text, not token ids")
        if name == "logit_bias":
            return value  # it names tokens that may be written, and adds none to the prompt
        is_tgi_grammar = name == "value" and owner in ("grammar", "response_format")
        if is_tgi_grammar and prompts.type_of(holder) == "regex" and isinstance(value, str):
            return self._change.code(value, path)
        if name in fields.SCHEMAS or is_tgi_grammar:
            return self._schema(value, path)
        if isinstance(value, str):
            return self._string(value, name, path, holder, owner)
        if name in fields.DATA:
            return self._change.data(value)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return [self._string(item, name, path, holder, owner) for item in value]
        return self._value(value, path, name)

    def _string(self, text: str, name: str, path: str, holder: Object, owner: str) -> str:
        if name in fields.OPTIONS:
            return self._change.option(text)
        if name in fields.IDS or (name == "name" and _is_about_a_tool(holder, owner)):
            return self._change.name(text)
        if name == "role":
            return text if text.lower() in fields.ROLES else self._change.literal(text)
        if name in fields.LITERALS:
            return self._change.literal(text)
        if name in fields.CODE or (name == "definition" and "syntax" in holder):
            return self._change.code(text, path)
        if name == "arguments":
            return self._change.json_text(text)
        if name in fields.SEALED and _CIPHERTEXT.fullmatch(text):
            return text
        if name in ("image_url", "url", "file_data") and _MEDIA_DATA.fullmatch(text):
            return text
        return self._change.text(text)

    def _schema(self, schema: Any, path: str) -> Any:
        if isinstance(schema, str) and jsontext.is_json(schema):
            parsed = jsonio.loads(schema)
            if jsonio.too_deep(parsed):
                raise refusal(path, f"it is nested more than {jsonio.MAX_DEPTH} levels deep")
            return jsonio.dumps(schemas.rewritten(parsed, self._change, path)).decode()
        return schemas.rewritten(schema, self._change, path)


def _is_text(part: Any) -> bool:
    if isinstance(part, dict):
        return prompts.type_of(part) in fields.TEXT_PARTS and isinstance(part.get("text"), str)
    return isinstance(part, str)


def _is_text_file(source: Object) -> bool:
    is_encoded = "data" in source and prompts.type_of(source) not in ("text", "content")
    return is_encoded and prompts.text_file(prompts.source_url(source)) is not None


def _is_readable_file(part: Object) -> bool:
    """Whether a file is text or a picture. Any other, such as a PDF, has text that the function misses."""
    match part:
        case {"source": dict() as source} if prompts.type_of(part) == "document":
            return prompts.type_of(source) in ("text", "content") or _is_text_file(source)
        case {"file": {"file_data": str() as url}} | {"file_data": str() as url}:
            return prompts.text_file(url) is not None or bool(_MEDIA_DATA.fullmatch(url))
    return False


def _is_token_ids(name: str, value: Any) -> bool:
    is_numbers = isinstance(value, list) and any(isinstance(item, int | list) for item in value)
    return is_numbers and bool(fields.TOKEN_IDS.fullmatch(str(name)))


def _is_about_a_tool(holder: Object, owner: str) -> bool:
    is_call = prompts.type_of(holder).endswith(("tool_use", "_call", "_call_output", "tool_reference"))
    return is_call or owner in fields.HOLDS_A_NAME or prompts.role_of(holder) in ("tool", "function")
