"""`re.sub` on a text that is whole, and on one that arrives in pieces."""

import functools
import re
from collections.abc import Callable

from engine.rewriting.partial import Partial

Replacement = str | Callable[[re.Match[str]], str]

_EAGER_CHARS = 256  # a longer text that is held is searched again only once it has grown by an eighth

_partial = functools.lru_cache(maxsize=64)(Partial)


class Substitution:
    """For one reply. APIs repeat a text, and a replacement function may vary, so results are kept."""

    def __init__(self, pattern: str | re.Pattern[str], replacement: Replacement) -> None:
        self.pattern = re.compile(pattern)
        self.results: dict[str, str] = {}
        self._replacement = replacement

    def __call__(self, text: str) -> str:
        if text not in self.results:
            self.results[text] = self.pattern.sub(self._replacement, text)
        return self.results[text]

    def replace(self, match: re.Match[str]) -> str:
        if callable(self._replacement):
            return self._replacement(match) or ""  # `re.sub` takes None for no text
        return match.expand(self._replacement)


class Pieces:
    """The pieces that `feed` returns add up to the substitution of the pieces that it was given."""

    def __init__(self, substitution: Substitution) -> None:
        self._substitution = substitution
        self._partial = _partial(substitution.pattern)
        self._text = ""  # all of it, for look-behinds and for a match's positions
        self._released: list[str] = []
        self._held_from = 0
        self._search_at = 0  # the length that the text must reach before the next search

    def feed(self, piece: str, *, last: bool = False) -> str:
        text = self._append(piece)
        if last:
            rest = self._release(len(text) + 1)
            self._substitution.results[text] = "".join(self._released)
            return rest
        if len(text) < self._search_at:
            return ""
        released = self._release(self._partial.settled(text, self._held_from))
        held_chars = len(text) - self._held_from
        if held_chars > _EAGER_CHARS:
            self._search_at = len(text) + held_chars // 8
        return released

    def _append(self, piece: str) -> str:
        """`self._text += piece` in linear time: CPython avoids the copy only for a sole local name."""
        text = self._text
        self._text = ""
        text += piece
        self._text = text
        return text

    def _release(self, settled: int) -> str:
        """The held text before `settled`, with the matches that begin there replaced."""
        parts = []
        done = self._held_from
        for match in self._substitution.pattern.finditer(self._text, done):
            if match.start() >= settled:
                break
            parts += [self._text[done : match.start()], self._substitution.replace(match)]
            done = match.end()
        parts.append(self._text[done:settled])
        self._held_from = settled
        self._released.append("".join(parts))
        return self._released[-1]
