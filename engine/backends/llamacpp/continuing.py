"""Goes on with an answer of llama-server in a later call, whose prompt ends with what the model wrote."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

from engine.backends.base import Call
from engine.backends.common import stops, tools
from engine.backends.common.continuing import Answer, Chunk, cannot_continue
from engine.backends.llamacpp import prompts
from engine.backends.llamacpp.templates import CONTENT, REASONING, Layout, Templates
from engine.backends.llamacpp.transcript import Transcript
from engine.calls.client import Client
from engine.calls.continuing import PREFILL
from engine.calls.request import Request
from engine.launch import Flags, whole_number
from utils.routes import CHAT, COMPLETIONS
from utils.sse import Event, Events

# These keep a state that a new call would begin afresh.
_STATEFUL = ("grammar", "json_schema", "mirostat", "n_indent", "t_max_predict_ms", "reasoning_control")
_RANDOM_SEEDS = (-1, 2**32 - 1)
_MOST_CANDIDATES = 1000  # that the server may have to sort, in order to name a token
_OF_THE_PROMPT = ("cache_n", "prompt_n", "prompt_ms", "prompt_per_token_ms", "prompt_per_second")


@dataclasses.dataclass
class Resumed(Request):
    """The first request again, to be answered from the end of what the model has written."""

    pieces: Sequence[str] = ()
    is_in_content: bool = False


def is_plain(request: Request, templates: Templates, *, has_drafts: bool) -> bool:
    """Whether the answer can be continued at every point. A template that is not yet known is trusted."""
    body = request.fields
    layout = _layout(body, templates, unlearnt=Layout())
    if layout is None or request.schemas or tools.are_offered(body):
        return False
    if body.get("stop") and not stops.wanted(request):
        return False
    if has_drafts and _is_parsed(body, layout):  # the server does not name a token that was drafted
        return False
    return not layout.is_optional or prompts.can_be_a_completion(body)


def _layout(body: dict[str, Any], templates: Templates, unlearnt: Layout | None = None) -> Layout | None:
    """None for a request that cannot be continued at any point."""
    layout = templates.layout(body, unlearnt)
    sampling = (templates.sampling or {}) | body
    is_constrained = (
        tools.is_forced(body) or (body.get("response_format") or {}).get("type", "text") != "text"
    )
    if layout is None or is_constrained or _keeps_state(sampling):
        return None
    if _is_parsed(body, layout) and not (_has_logprobs(body) or _has_few_candidates(sampling)):
        return None
    turn = prompts.begun_turn(body)
    if turn is None:
        return layout if body.get("add_generation_prompt", True) else None
    is_open = layout.continues_turns and body.get("continue_final_message") in (None, True)
    return layout if is_open and _begun_part(body) and not turn.get("tool_calls") else None


def _keeps_state(sampling: dict[str, Any]) -> bool:
    is_greedy = sampling.get("temperature") == 0 and not sampling.get("xtc_probability")
    is_seeded = sampling.get("seed", -1) not in _RANDOM_SEEDS and not is_greedy
    is_adaptive = sampling.get("adaptive_target", -1) != -1 or "adaptive_p" in str(sampling.get("samplers"))
    return is_seeded or is_adaptive or any(map(sampling.get, _STATEFUL))


def _has_few_candidates(sampling: dict[str, Any]) -> bool:
    top_k = sampling.get("top_k", 1)
    return (isinstance(top_k, int) and 0 < top_k <= _MOST_CANDIDATES) or bool(sampling.get("min_p"))


def _has_logprobs(body: dict[str, Any]) -> bool:
    return bool(body.get("n_probs")) or body.get("logprobs", False) is not False


def _is_parsed(body: dict[str, Any], layout: Layout) -> bool:
    return "messages" in body and (layout.has_reasoning or tools.are_offered(body))


def _begun_part(body: dict[str, Any]) -> str | None:
    turn = prompts.begun_turn(body) or {}
    return next((part for part in (CONTENT, REASONING) if turn.get(part)), None)


async def as_sent(
    client: Client, request: Request, body: dict[str, Any], templates: Templates
) -> tuple[Request, dict[str, Any]]:
    """The call to make. It asks for the text of each token if `Continuation` needs that."""
    layout = _layout(request.fields, templates)
    if layout is None:
        if isinstance(request, Resumed):  # the server has come back with another template or other flags
            raise cannot_continue()
        return request, body
    if _is_parsed(body, layout) and not _has_logprobs(body):
        body = {**body, "n_probs": 1, "post_sampling_probs": True}  # which needs no softmax of all logits
    if not isinstance(request, Resumed):
        return request, body
    if request.path == COMPLETIONS:
        return request, await prompts.continued_completion(client, body, request.pieces)
    first_part = REASONING if layout.has_reasoning else CONTENT
    body = await prompts.continued_chat(
        client, body, request.pieces, first_part, is_in_content=request.is_in_content
    )
    return dataclasses.replace(request, path=CHAT if "messages" in body else COMPLETIONS), body


class Continuation:
    def __init__(
        self,
        call: Call,
        request: Request,
        templates: Templates,
        context: int | None,
        engine_args: Sequence[str],
    ) -> None:
        self._call = call
        self._request = request
        self._templates = templates
        self._context = context
        self._limit = request.fields.get("max_tokens") or _own_limit(engine_args)
        self._answer = Answer(is_chat=request.path == CHAT)
        self._transcript: Transcript | None = None  # None once the answer cannot be continued
        self._is_first_event = True
        self._hides_logprobs = request.path == CHAT and not _has_logprobs(request.fields)
        self._needs_tags = not prompts.can_be_a_completion(request.fields)
        self._tokens = 0  # also those that the transcript lacks
        self._timings: dict[str, Any] = {}

    @property
    def is_possible(self) -> bool:
        transcript = self._transcript
        if self._answer.finish_reason:
            return self._tokens > 0
        if transcript is None or not transcript.is_exact:
            return False
        has_shifted = self._context and self._answer.prompt_tokens + transcript.tokens > self._context
        lacks_tags = self._needs_tags and transcript.tokens and not transcript.has_tags
        return not (has_shifted or lacks_tags)

    def see(self, event: Event) -> None:
        if self._is_first_event:
            self._begin()
        chunk = event.data
        choices = chunk.get("choices") or ()
        self._answer.see(chunk)
        tokens = None
        if self._templates.sampling is not None and chunk.get("usage"):
            tokens = self._tokens = chunk["usage"]["completion_tokens"]
            self._timings = chunk.get("timings") or self._timings
        for choice in choices:
            self._see_choice(choice, tokens)

    def _begin(self) -> None:
        """Only now is the template sure to have been learnt."""
        self._is_first_event = False
        body = self._request.fields
        layout = _layout(body, self._templates)
        if layout and not body.get("stop"):  # the server holds back what may begin one of its stop strings
            self._transcript = Transcript(layout, _begun_part(body), is_parsed=_is_parsed(body, layout))

    def _see_choice(self, choice: dict[str, Any], tokens: int | None) -> None:
        logprobs = choice.pop("logprobs", None) if self._hides_logprobs else choice.get("logprobs")
        delta = choice.get("delta") or {CONTENT: choice.get("text")}
        if delta.get("tool_calls"):
            self._transcript = None
        if self._transcript is None:
            return
        token = logprobs["content"][-1]["token"] if logprobs else None
        for part in (REASONING, CONTENT):
            if delta.get(part):
                self._transcript.add(part, delta[part], tokens, token)

    async def rest(self) -> Events:
        if self._answer.finish_reason:
            if not self._answer.has_ended:
                yield self._answer.ending(self._tokens, {})
            return
        transcript = self._transcript
        assert transcript
        tokens = transcript.tokens
        unsent = {transcript.part: transcript.held} if transcript.part and transcript.held else {}
        if tokens >= self._most_tokens():
            yield self._answer.ending(tokens, unsent)
            return
        timings = dict(self._timings)
        async with contextlib.aclosing(self._call(self._next_request(transcript))) as events:
            async for event in events:
                chunk = event.data
                if event.name == PREFILL:
                    if self._answer.prompt_tokens:
                        chunk["usage"] = self._answer.usage(tokens)
                    yield event
                    continue
                if unsent and chunk["choices"] and chunk["choices"][0].get("text"):  # no parser releases it
                    chunk["choices"][0]["text"] = unsent.popitem()[1] + chunk["choices"][0]["text"]
                self._answer.adopt(chunk, tokens)
                if timings and chunk.get("timings"):
                    _count_from_the_start(chunk["timings"], timings, tokens)
                if not _is_a_preamble(chunk):
                    yield event

    def _next_request(self, transcript: Transcript) -> Request:
        if not transcript.tokens:
            return self._request
        resumed = Resumed(
            **vars(self._request.copy()), pieces=transcript.pieces(), is_in_content=transcript.part == CONTENT
        )
        if self._limit:
            resumed.fields["max_tokens"] = self._limit - transcript.tokens
        return resumed

    def _most_tokens(self) -> float:
        return min(self._limit or math.inf, (self._context or math.inf) - self._answer.prompt_tokens)


def _own_limit(engine_args: Sequence[str]) -> int | None:
    """The server's, for a request that has none."""
    given = Flags(engine_args).value("-n", "--predict", "--n-predict") or os.environ.get(
        "LLAMA_ARG_N_PREDICT"
    )
    limit = whole_number(given)
    return limit if limit and limit > 0 else None


def _is_a_preamble(chunk: Chunk) -> bool:
    """A report on the prefill, or what is left of the chunk that gave the role."""
    if "prompt_progress" in chunk:
        return True
    choices = chunk["choices"]
    if not choices or "delta" not in choices[0]:
        return False
    return not (choices[0].get("finish_reason") or any(choices[0]["delta"].values()))


def _count_from_the_start(timings: dict[str, Any], earlier: dict[str, Any], tokens_before: int) -> None:
    tokens = tokens_before + timings["predicted_n"]
    took_ms = earlier["predicted_ms"] + timings["predicted_ms"]
    timings.update(
        {name: earlier[name] for name in _OF_THE_PROMPT if name in earlier},
        predicted_n=tokens,
        predicted_ms=took_ms,
        predicted_per_token_ms=took_ms / (tokens or 1),
        predicted_per_second=1000 * tokens / (took_ms or 1),
    )
