"""Rewrites a whole reply of any form: every string, except structural ones that have their usual form."""

import copy
import itertools
import re
from typing import Any

from engine.rewriting.requests import Requests
from engine.rewriting.text import Substitution
from utils import jsontext
from utils.errors import ContextOverflow, InvalidRoute, StokerError
from utils.routes import RERANK, TOKENIZE

_WORD = re.compile(r"[a-z][a-z0-9_.]*")
_ID = re.compile(r"[A-Za-z][\w.:/-]*|[0-9a-f-]{32,}")
# Some models write their calls' ids. Those that engines make are a prefix and a random part, or a UUID.
_CALL_ID = re.compile(r"([A-Za-z]+[_-])*([A-Za-z0-9]+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_STRUCTURAL = {
    **dict.fromkeys(("type", "object", "role", "status", "service_tier", "execution", "phase"), _WORD),
    **dict.fromkeys(("finish_reason", "done_reason", "stop_type", "error_type"), _WORD),
    **dict.fromkeys(("id", "item_id", "system_fingerprint"), _ID),
    **dict.fromkeys(("call_id", "tool_use_id"), _CALL_ID),
    **dict.fromkeys(("signature", "encrypted_content"), re.compile(r"[\w+/=-]{16,}")),
    "embedding": re.compile(r"[A-Za-z0-9+/]+=*"),
    "created_at": re.compile(r"\d{4}-\d\d-\d\dT[\d:.+Z-]+"),
    "reason": re.compile(r"max_output_tokens|content_filter"),
    "code": re.compile(r"[a-z]+(_[a-z]+)+"),
    "model": re.compile(r".*"),
    "param": re.compile(r"[a-z_.]+(\[\d+\][a-z_.]*)*"),
    # On chat, vLLM puts the stop string here, which the model wrote.
    "stop_reason": re.compile(r"end_turn|max_tokens|stop_sequence|tool_use|pause_turn|refusal"),
}
_FIELD_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ARGUMENTS = ("arguments", "input", "action", "operation")
# Fields that give the answer token by token, or as audio.
_REVEALING = re.compile(r"tokens|token_ids|probs|probabilities|^details$|^audio$")
_CHAT_FIELDS = (
    *("id", "object", "created", "model", "choices", "usage", "error"),
    *("system_fingerprint", "service_tier", "timings"),
)
_REPEATS_THE_REQUEST = (
    *("tools", "tool_choice", "text", "reasoning", "truncation", "metadata"),
    *("user", "safety_identifier", "prompt_cache_key"),
)
_TOKENIZE_FIELDS = frozenset({"tokens", "count", "max_model_len", "token_strs"})
# After these words llama.cpp, Ollama and vLLM quote a part of the answer, which may be half of a match.
_QUOTE = re.compile(r"(parse input at pos \d+|Invalid diff|last read|\braw|input_value)[:=].*", re.DOTALL)


class Replies:
    """Each method returns a changed copy, and leaves its argument as it was."""

    def __init__(self, substitution: Substitution, requests: Requests) -> None:
        self.substitution = substitution
        self._requests = requests

    def reply(self, reply: Any) -> Any:
        has_only_tokens = isinstance(reply, dict) and reply.keys() <= _TOKENIZE_FIELDS
        if has_only_tokens and self._requests.last_route in (TOKENIZE, None):
            return reply
        if isinstance(reply, list) and self._requests.last_route in RERANK:  # TEI's form of ranked texts
            return [
                item if isinstance(item, dict) and "score" in item else self.value(item) for item in reply
            ]
        return self.value(reply)

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.substitution(value) if value else ""
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if not isinstance(value, dict):
            return value
        names = list(value)
        if "choices" in value:  # an engine's extra fields may repeat the answer in any form
            names = [name for name in names if name in _CHAT_FIELDS]
        return {self._key(name): self._field(value, name) for name in names}

    def name(self, name: str) -> str:
        return name if name in self._requests.names else self.substitution(name)

    def call_id(self, call_id: str) -> str:
        return call_id if _CALL_ID.fullmatch(call_id) else self.substitution(call_id)

    def arguments(self, text: str) -> str:
        if not text:
            return text
        return jsontext.change_text(text, self.substitution, self.name, self.substitution)

    def error(self, error: StokerError) -> StokerError:
        is_own_overflow = isinstance(error, ContextOverflow) and error.prompt_tokens is not None
        # Stoker words these itself, and clients parse them.
        if is_own_overflow or isinstance(error, InvalidRoute):
            return error
        changed = copy.copy(error)
        changed.message = self._error_message(error.message)
        changed.args = (changed.message,)
        changed.param = self._field({"param": error.param}, "param")
        return changed

    def _error_message(self, message: str) -> str:
        return jsontext.change_escaped(_QUOTE.sub(r"\1: (left out)", message), self.substitution)

    def _key(self, key: Any) -> Any:
        return self.name(key) if isinstance(key, str) and not _FIELD_NAME.fullmatch(key) else key

    def _field(self, holder: dict[str, Any], name: str) -> Any:
        value = holder[name]
        if not isinstance(value, str | list | tuple | dict) or _is_not_the_models(holder, name):
            return value
        if isinstance(value, str):
            return self._string(holder, name) if value else ""
        return self._container(holder, name)

    def _container(self, holder: dict[str, Any], name: str) -> Any:
        value = holder[name]
        if name in _ARGUMENTS:
            return self._parsed_arguments(holder, name)
        if name == "choices" and isinstance(value, list):
            return list(map(self._choice, value))
        if _REVEALING.search(str(name)) and not str(name).endswith("tokens_details"):
            return [] if isinstance(value, list) else None
        if isinstance(value, list) and name != "text":  # legacy vLLM's `text` is a list of whole answers
            return self._list(value)
        if name == "error" and isinstance(value, dict) and isinstance(value.get("message"), str):
            return {**self.value({**value, "message": ""}), "message": self._error_message(value["message"])}
        return self.value(value)

    def _string(self, holder: dict[str, Any], name: str) -> str:
        text: str = holder[name]
        if name == "id" and ("function" in holder or holder.get("type") == "tool_use"):
            return self.call_id(text)
        if is_structural(name, text):
            return text
        if name in ("name", "namespace"):
            return self.name(text)
        if name == "arguments":
            return self.arguments(text)
        if name == "error" or (name == "message" and holder.get("type") == "error"):
            return self._error_message(text)
        return self.substitution(text)

    def _parsed_arguments(self, holder: dict[str, Any], name: str) -> Any:
        changed = jsontext.change_value(holder[name], self.substitution, self.name, self.substitution)
        kind = holder[name].get("type") if isinstance(holder[name], dict) else None
        if kind in ("exec", "create_file", "update_file", "delete_file"):  # of Responses' own tools
            return {**changed, "type": kind}
        return changed

    def _choice(self, choice: Any) -> Any:
        """An empty answer is rewritten too, since a pattern may match nothing."""
        changed = self.value(choice)
        match choice:
            case {"text": ""}:
                changed["text"] = self.substitution("")
            case {"message": {"content": ""}}:
                changed["message"]["content"] = self.substitution("")
        return changed

    def _list(self, items: list[Any]) -> Any:
        """Under an unknown name, whole numbers may be token ids, and strings the pieces of one text."""
        if all(type(item) is int for item in items):
            return []
        if all(isinstance(item, str) for item in items):
            joined = "".join(items)
            cuts = set(itertools.accumulate(map(len, items)))
            for match in self.substitution.pattern.finditer(joined):
                if not cuts.isdisjoint(range(match.start() + 1, match.end())):
                    return [self.substitution(joined)]
        return self.value(items)


def is_structural(name: str, text: str) -> bool:
    return name in _STRUCTURAL and bool(_STRUCTURAL[name].fullmatch(text))


def _is_not_the_models(holder: dict[str, Any], name: str) -> bool:
    """Vectors, the list of models, ranked documents, and what a response repeats of its request."""
    match name, holder[name]:
        case "embedding" | "embeddings", [int() | float() | [int() | float(), *_], *_]:
            return True
        case "data", [{"object": "model"}, *_]:
            return True
        case "results", [{"relevance_score": _}, *_]:
            return True
    return holder.get("object") == "response" and name in _REPEATS_THE_REQUEST
