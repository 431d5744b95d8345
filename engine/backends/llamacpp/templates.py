"""Where a chat template puts reasoning, as the server renders an answer that has begun."""

import asyncio
from collections.abc import Awaitable
from typing import Any, NamedTuple, TypeVar

from engine.backends.llamacpp.prompts import MARK, begun_with, render, tokenize
from engine.calls.client import Client
from utils.errors import EngineTimeout, EngineUnavailable, Overloaded, StokerError

REASONING = "reasoning_content"
CONTENT = "content"

_MOST_LAYOUTS = 32
_QUESTION = [{"role": "user", "content": "Hi"}]

T = TypeVar("T")


class Gap(NamedTuple):
    """Text that a model writes, and that the server's parser does not pass on."""

    text: str
    tokens: int


NO_GAP = Gap("", 0)


class Layout(NamedTuple):
    """The gaps that may stand at each place of an answer, the longest first."""

    before_content: tuple[Gap, ...] = (NO_GAP,)  # in an answer with no reasoning
    before_reasoning: tuple[Gap, ...] = ()
    after_reasoning: tuple[Gap, ...] = ()
    prompt_end: str = ""  # what the prompt has after the opening tag; the parser may give it as reasoning
    is_optional: bool = False  # the model may leave the tags out, and the server cannot render that
    continues_turns: bool = True  # the server takes a last assistant turn for the answer's beginning

    @property
    def has_reasoning(self) -> bool:
        return bool(self.after_reasoning)


class Templates:
    """What the server has shown of itself, learnt with the first request that needs it."""

    def __init__(self) -> None:
        self.sampling: dict[str, Any] | None = None  # its defaults; None if it gives none
        self._layouts: dict[str, Layout | None] = {}
        self._inspection: object = None
        self._identity: object = None
        self._lock = asyncio.Lock()

    def layout(self, body: dict[str, Any], unlearnt: Layout | None = None) -> Layout | None:
        """None if the server cannot render a begun answer word for word."""
        if not self._identity:
            return unlearnt
        if self.sampling is None:
            return None
        return self._layouts.get(_variables(body), unlearnt) if "messages" in body else Layout()

    async def learn(self, client: Client, body: dict[str, Any], inspection: object) -> None:
        """After a new `inspection`, another server may be answering."""
        async with self._lock:
            if inspection is not self._inspection:
                await self._read_props(client)
                self._inspection = inspection
            key = _variables(body)
            if self.sampling is None or "messages" not in body or key in self._layouts:
                return
            if len(self._layouts) >= _MOST_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            variables = body.get("chat_template_kwargs", {})
            self._layouts[key] = await _unless_refused(_probe(client, variables))

    async def _read_props(self, client: Client) -> None:
        props = await _unless_refused(client.json("/props", None)) or {}
        self.sampling = (props.get("default_generation_settings") or {}).get("params")
        identity = (props.get("build_info"), props.get("model_path"), props.get("chat_template"))
        if identity != self._identity:
            self._layouts.clear()
            self._identity = identity


async def _unless_refused(call: Awaitable[T]) -> T | None:
    try:
        return await call
    except (EngineUnavailable, EngineTimeout, Overloaded):
        raise
    except StokerError:
        return None


def _variables(body: dict[str, Any]) -> str:
    return repr(body.get("chat_template_kwargs"))


async def _probe(client: Client, variables: dict[str, Any]) -> Layout | None:
    body = {"messages": _QUESTION, "chat_template_kwargs": variables}
    prompt = await render(client, body)
    with_turn = await render(client, {**body, "messages": [*_QUESTION, {"role": "assistant", CONTENT: MARK}]})
    continues_turns = with_turn.endswith(MARK)
    in_reasoning = await render(client, begun_with(body, {REASONING: MARK}))
    in_content = await render(client, begun_with(body, {REASONING: MARK, CONTENT: MARK}))
    if in_content == prompt + MARK:
        return Layout(continues_turns=continues_turns)
    if not (
        in_reasoning.endswith(MARK) and in_content.startswith(in_reasoning) and in_content.endswith(MARK)
    ):
        return None

    stem = in_reasoning.removesuffix(MARK)
    end = in_content.removeprefix(in_reasoning).removesuffix(MARK)
    if not end.strip():
        return None
    ends = await _gaps(client, end, end.lstrip(), end.lstrip().removesuffix("\n"), end.strip())
    layout = Layout(after_reasoning=ends, continues_turns=continues_turns)
    if prompt.startswith(stem):
        prompt_end = prompt.removeprefix(stem)
        if prompt_end.strip():  # the prompt has closed the reasoning
            return layout
        return layout._replace(before_content=ends, before_reasoning=(NO_GAP,), prompt_end=prompt_end)
    if not stem.startswith(prompt):
        return None
    start = stem.removeprefix(prompt)
    return layout._replace(
        before_content=(*await _gaps(client, start + end), NO_GAP),
        before_reasoning=await _gaps(client, start, start.rstrip()),
        is_optional=True,
    )


async def _gaps(client: Client, *texts: str) -> tuple[Gap, ...]:
    """Each is counted between a digit and a letter, as it stands in an answer."""
    around = len(await tokenize(client, "1A"))
    counts = {text: len(await tokenize(client, f"1{text}A")) - around for text in dict.fromkeys(texts)}
    return tuple(Gap(text, tokens) for text, tokens in counts.items())
