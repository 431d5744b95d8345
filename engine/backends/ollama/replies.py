"""Ollama's own replies as OpenAI's."""

import re
from typing import Any

from engine.backends.common import fields, tools
from engine.calls.request import Request
from engine.calls.retrieval import as_base64
from utils import deltas, jsonio
from utils.errors import ContextOverflow, IncompleteStream, InvalidRequest, StokerError
from utils.routes import CHAT

_MAX_REPEATS = 30  # beyond this many equal tokens Ollama drops a request, without a word


class Chunks:
    """Turns each line of one choice's stream into a chunk, with log-probabilities in chat's shape."""

    def __init__(self, request: Request) -> None:
        self._body = request.fields
        self._is_chat = request.path == CHAT
        self._head = deltas.new_head(self._body.get("model"), is_chat=self._is_chat)
        self._opening = {"role": "assistant"}
        self._calls = 0
        self._last_piece = ""
        self._repeats = 0  # how often the last piece has come in a row
        self._done = False

    def of(self, line: dict[str, Any]) -> dict[str, Any]:
        self._done = bool(line.get("done"))
        message = line.get("message") or {}
        text = line.get("response") or message.get("content") or ""
        self._count_repeats((text or message.get("thinking") or "").strip())

        choice: dict[str, Any] = {"delta": self._delta(message, text)} if self._is_chat else {"text": text}
        entries = line.get("logprobs")
        choice["index"] = 0
        choice["logprobs"] = {"content": entries} if entries else None
        choice["finish_reason"] = self._finish_reason(line)
        chunk: dict[str, Any] = {**self._head, "choices": [choice]}
        if self._done:
            chunk["usage"] = _usage(line)
        return chunk

    def _count_repeats(self, piece: str) -> None:
        if piece != self._last_piece:
            self._last_piece = piece
            self._repeats = 0
        self._repeats += 1

    def _finish_reason(self, line: dict[str, Any]) -> str | None:
        if not self._done:
            return None
        if line.get("done_reason") == "length":
            return "length"
        return "tool_calls" if self._calls else "stop"

    def check_end(self) -> None:
        if self._done:
            return
        if self._repeats >= _MAX_REPEATS:
            raise IncompleteStream(
                f"Ollama dropped the answer because one token came over {_MAX_REPEATS} times in a row. "
                "Change the prompt, or set `repetition_penalty`."
            )
        raise IncompleteStream("Ollama's stream ended early, with no finish reason.")

    def _delta(self, message: dict[str, Any], text: str) -> dict[str, Any]:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        if functions and "response_format" in self._body:
            # Under a schema a call is written as plain JSON, which Ollama has parsed. Put the text back.
            call = {"name": functions[0]["name"], "arguments": functions[0].get("arguments") or {}}
            text += jsonio.dumps(call).decode()
            functions = []
        if self._body.get("parallel_tool_calls") is False:
            functions = [] if self._calls else functions[:1]
        delta: dict[str, Any] = {**self._opening, "content": text}
        self._opening = {}
        if message.get("thinking"):
            delta["reasoning"] = message["thinking"]
        if functions:
            delta["tool_calls"] = [self._call(function) for function in functions]
        return delta

    def _call(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = jsonio.dumps(function.get("arguments") or {}).decode()
        call = {"index": self._calls, **fields.tool_call(tools.call_id(), function["name"], arguments)}
        self._calls += 1
        return call


def _usage(last_line: dict[str, Any]) -> dict[str, Any]:
    usage: dict[str, Any] = deltas.usage(
        last_line.get("prompt_eval_count", 0), last_line.get("eval_count", 0)
    )
    if "prompt_eval_cached_count" in last_line:
        usage["prompt_tokens_details"] = {"cached_tokens": last_line["prompt_eval_cached_count"]}
    return usage


def embeddings(reply: dict[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    vectors = reply["embeddings"]
    if body.get("encoding_format") == "base64":
        vectors = list(map(as_base64, vectors))
    data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply.get("prompt_eval_count", 0))
    return {"object": "list", "model": body.get("model"), "data": data, "usage": usage}


def overflow(limit: int) -> ContextOverflow:
    """Ollama does not say how long the prompt was, and has no route that would."""
    error = ContextOverflow(
        f"This model's maximum context length is {limit} tokens. However, your prompt has at least "
        f"{limit + 1} tokens. {ContextOverflow.advice(limit, limit + 1)}"
    )
    error.limit = limit
    return error


def reclassified(error: StokerError) -> StokerError:
    """Ollama answers 500 to a caller's mistakes too."""
    if "invalid JSON schema" in error.message or "invalid format" in error.message:
        return InvalidRequest(
            "`response_format` holds a JSON schema that is not valid.", param="response_format"
        )
    found = re.match(r'option "(\w+)" must be', error.message)
    if found:
        return InvalidRequest(error.message, param=found[1])
    return error
