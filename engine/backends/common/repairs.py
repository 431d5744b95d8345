"""What Stoker adds to the answers of an engine that has no `echo`, and only chat's log-probabilities."""

from typing import Any

from engine.backends.common import fields
from engine.calls.request import Request
from utils import deltas
from utils.routes import COMPLETIONS
from utils.sse import Event


class Choice:
    """Repairs the reply to a request for one choice, or each of its chunks in turn."""

    def __init__(self, request: Request) -> None:
        self._completion = request.path == COMPLETIONS
        self._echo = request.fields["prompt"] if self._completion and request.fields.get("echo") else ""
        self._top = fields.top_logprobs(request)
        self._offset = 0

    @property
    def needed(self) -> bool:
        return bool(self._echo) or self._top is not None

    def repair(self, data: dict[str, Any]) -> dict[str, Any]:
        for choice in data.get("choices") or ():
            if self._echo:
                choice["text"], self._echo = self._echo + choice["text"], ""
            if self._top is not None and (entries := (choice.get("logprobs") or {}).get("content")):
                entries = [_entry(entry, self._top) for entry in entries]
                choice["logprobs"] = (
                    self._columns(entries) if self._completion else {"content": entries, "refusal": None}
                )
        return data

    def _columns(self, entries: list[dict[str, Any]]) -> dict[str, list[Any]]:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {e["token"]: e["logprob"] for e in (*entry["top_logprobs"], entry)} for entry in entries
            ],
            "text_offset": offsets,
        }


def prompt_count(tokens: int) -> Event:
    """The whole stream for a chat that `counts_only`."""
    return Event(
        None,
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}], "usage": deltas.usage(tokens, 0)},
    )


def _entry(given: dict[str, Any], top: int) -> dict[str, Any]:
    """Ollama leaves out whatever is empty."""
    blank = {"token": "", "bytes": None}
    return {
        **blank,
        **given,
        "top_logprobs": [blank | other for other in given.get("top_logprobs", ())[:top]],
    }
