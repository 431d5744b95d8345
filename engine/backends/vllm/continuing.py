"""Goes on with an answer of vLLM after a crash, from the token ids of its prompt and of what it wrote.

vLLM holds back text that may begin a stop string or a tag, and a new parser may not find the old one's state.
So the seam is checked against the tokens' text, and the answer fails where they differ.
"""

import array
import contextlib
import dataclasses
import io
from typing import Any

from engine.backends.base import Call
from engine.backends.common import fields, stops
from engine.backends.common.continuing import Answer, Chunk, cannot_continue
from engine.calls.request import Request
from utils import deltas
from utils.routes import CHAT
from utils.sse import Event, Events

# A new call would count only its own tokens for these, or begin their state afresh.
_STATEFUL = (
    *("presence_penalty", "frequency_penalty", "bad_words", "thinking_token_budget", "repetition_detection"),
    *("use_beam_search", "logits_processors", "vllm_xargs", "kv_transfer_params"),
)
_NOT_ONE_ANSWER = ("n", "echo", "prompt_embeds", "mm_payload")
_TEXT = "content"
_REASONING = "reasoning"


class Detokenize(Request):
    """Its stream is the one reply."""


def is_continuable(request: Request) -> bool:
    """Until its first tool call."""
    body = request.fields
    if not request.generates or request.counts_only or "prompt_logprobs" in body:
        return False
    if any(map(body.get, (*_STATEFUL, *_NOT_ONE_ANSWER))) or fields.constraint(dict(body)):
        return False
    is_seeded = "seed" in body and body.get("temperature") != 0
    has_hard_stops = body.get("stop") and (body.get("min_tokens") or body.get("include_stop_str_in_output"))
    if is_seeded or has_hard_stops or (body.get("stop") and not stops.wanted(request)):
        return False
    return _is_a_text_chat(body) if request.path == CHAT else _is_one_prompt(body.get("prompt"))


def _is_one_prompt(prompt: Any) -> bool:
    return not isinstance(prompt, list) or len(prompt) == 1 or all(isinstance(one, int) for one in prompt)


def _is_a_text_chat(body: dict[str, Any]) -> bool:
    if body.get("tools") and body.get("tool_choice", "auto") not in ("auto", "none"):
        return False
    contents = (turn.get("content") for turn in body.get("messages") or ())
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)


class Continuation:
    """For a call that asks for `return_token_ids`."""

    def __init__(self, call: Call, request: Request) -> None:
        self._call = call
        self._request = request
        self._answer = Answer(is_chat=request.path == CHAT)
        self._shows_ids = bool(request.fields.get("return_token_ids"))
        self._ids = array.array("I")  # of the prompt, and then of the answer
        self._said_tokens = 0  # up to the last text; later ones are generated again
        self._reasoning_tokens = 0
        self._part = ""
        self._text = io.StringIO()  # of that part
        self._has_shown_later_tokens = False
        self._is_lost = False

    @property
    def is_possible(self) -> bool:
        if not self._ids:
            return False
        return bool(self._answer.finish_reason) or not (self._is_lost or self._has_shown_later_tokens)

    @property
    def _tokens(self) -> int:
        return len(self._ids) - self._answer.prompt_tokens

    def see(self, event: Event) -> None:
        chunk = event.data
        prompt = self._take(chunk, "prompt_token_ids")
        for choice in chunk.get("choices") or ():
            prompt = self._take(choice, "prompt_token_ids") or prompt
        if prompt and not self._ids:
            self._ids.extend(prompt)
            self._answer.begin(deltas.usage(len(prompt), 0))
        self._answer.see(chunk)
        for choice in chunk.get("choices") or ():
            self._see_choice(choice)

    def _take(self, holder: dict[str, Any], name: str) -> list[int]:
        return (holder.get(name) if self._shows_ids else holder.pop(name, None)) or []

    def _see_choice(self, choice: dict[str, Any]) -> None:
        ids = self._take(choice, "token_ids")
        part, text = _said(choice)
        if (choice.get("delta") or {}).get("tool_calls") or (text and not ids):
            self._is_lost = True
        if not self._ids:
            return
        self._ids.extend(ids)
        if not text:
            self._has_shown_later_tokens |= bool(ids and (self._shows_ids or choice.get("logprobs")))
            return
        if part != self._part:
            self._part = part
            self._text = io.StringIO()
        if part == _REASONING:
            self._reasoning_tokens += len(ids)
        self._text.write(text)
        self._said_tokens = self._tokens
        self._has_shown_later_tokens = False

    async def rest(self) -> Events:
        if self._answer.finish_reason:
            if not self._answer.has_ended:
                yield self._answer.ending(self._tokens, {})
            return
        del self._ids[self._answer.prompt_tokens + self._said_tokens :]
        events = self._adopted(await self._unsent())
        if self._part and self._request.fields.get("stop"):  # one may have begun before the crash
            events = stops.cut(events, dataclasses.replace(self._request, names_stop=True))
        async with contextlib.aclosing(events):
            async for event in events:
                yield event

    async def _unsent(self) -> str:
        """The end of the tokens' text, which vLLM was holding back."""
        body = self._request.fields
        if not self._part or not (self._answer.is_chat or body.get("stop")):
            return ""
        said = self._text.getvalue().lstrip()  # SentencePiece drops a space at the start
        written = await self._written([])
        if body.get("stop"):
            if self._reasoning_tokens or body.get("tools") or not written.lstrip().startswith(said):
                raise cannot_continue()
            return written.lstrip().removeprefix(said)
        if not written.endswith(said):
            raise cannot_continue()
        return ""

    async def _written(self, later_ids: list[int]) -> str:
        tokens = [*self._ids[self._answer.prompt_tokens :], *later_ids]
        request = Detokenize("/detokenize", {"model": self._request.fields.get("model"), "tokens": tokens})
        (reply,) = [event.data async for event in self._call(request)]
        return str(reply["prompt"])

    async def _adopted(self, unsent: str) -> Events:
        """The next call's chunks, as further ones of the answer."""
        tokens = self._tokens
        reasoning_tokens = self._reasoning_tokens
        chars = self._text.tell() + len(unsent)
        is_checked = not (self._answer.is_chat and self._part) or bool(self._request.fields.get("stop"))
        async with contextlib.aclosing(self._call(self._next_request())) as events:
            async for event in events:
                chunk = event.data
                self._drop_the_prompt(chunk)
                details = (chunk.get("usage") or {}).get("completion_tokens_details")
                self._answer.adopt(chunk, tokens)
                if details:
                    total = reasoning_tokens + details.get("reasoning_tokens", 0)
                    chunk["usage"]["completion_tokens_details"] = {**details, "reasoning_tokens": total}
                if not chunk["choices"]:
                    yield event
                    continue
                (choice,) = chunk["choices"]
                if not (choice.get("token_ids") or choice.get("finish_reason")):
                    continue  # it gave the role
                if not is_checked and _said(choice)[1]:
                    await self._check_the_seam(choice)
                    is_checked = True
                _follow_on(choice, unsent, chars)
                unsent = ""
                yield event

    def _next_request(self) -> Request:
        request = self._request.copy()
        body = request.fields
        body["return_token_ids"] = True
        if not self._part:
            return request
        if self._answer.is_chat:
            body["kv_transfer_params"] = {"prompt_token_ids": list(self._ids)}  # in place of the messages
        else:
            body["prompt"] = list(self._ids)
        body.pop("truncate_prompt_tokens", None)
        for name in ("max_tokens", "min_tokens"):
            if body.get(name):
                body[name] = max(body[name] - self._tokens, 0)
        if body.get("stop"):  # Stoker cuts the text, and then misses the last chunk
            body["include_stop_str_in_output"] = True
            body["stream_options"] = {**body.get("stream_options", {}), "continuous_usage_stats": True}
        return request

    def _drop_the_prompt(self, chunk: Chunk) -> None:
        """An older vLLM takes no token ids for a chat, and would begin again."""
        for holder in (chunk, *chunk["choices"]):
            prompt = holder.pop("prompt_token_ids", None)
            if prompt and prompt != list(self._ids):
                raise cannot_continue()

    async def _check_the_seam(self, choice: dict[str, Any]) -> None:
        """Within one part the new text follows at once. After the reasoning, a tag stands between."""
        part, text = _said(choice)
        written = await self._written(choice["token_ids"])
        follows_at_once = written.endswith((self._text.getvalue() + text).lstrip())
        is_right = follows_at_once if part == self._part else part == _TEXT and not follows_at_once
        if not is_right:
            raise cannot_continue()


def _said(choice: dict[str, Any]) -> tuple[str, str]:
    """The later part of the answer that a chunk adds to, and its text."""
    delta = choice.get("delta") or {}
    text = deltas.choice_text(choice)
    if text:
        return _TEXT, text
    return _REASONING, delta.get("reasoning") or delta.get("reasoning_content") or ""


def _follow_on(choice: dict[str, Any], unsent: str, chars_before: int) -> None:
    if unsent and "delta" in choice:
        choice["delta"]["content"] = unsent + deltas.choice_text(choice)
    elif unsent:
        choice["text"] = unsent + choice["text"]
    logprobs = choice.get("logprobs") or {}
    if "text_offset" in logprobs:
        logprobs["text_offset"] = [chars_before + offset for offset in logprobs["text_offset"]]
