"""`re.sub` on a text that arrives in pieces."""

import re
from collections.abc import Callable
from typing import Any

import regex

_LOOK_BEHIND_CHARS = 256
_BOUNDARY = re.compile(r"(\\[bB])|\\.|\[(?:\\.|[^\]\\])+\]")  # or what is passed over: an escape, a set
_EAGER_CHARS = 256
_FLAGS = ("ASCII", "IGNORECASE", "MULTILINE", "DOTALL", "VERBOSE")


class Substitution:
    def __init__(self, pattern: "str | re.Pattern[str]", replacement: str | Callable[[Any], str]) -> None:
        source, given = (pattern, 0) if isinstance(pattern, str) else (pattern.pattern, pattern.flags)
        # `regex` gives the flags other numbers than `re` does.
        flags = sum(getattr(regex, name) for name in _FLAGS if given & getattr(re, name))
        self.pattern, self.replacement = regex.compile(source, flags), replacement
        # This never matches, so a partial match tries every way, and tells if one ran into the text's end.
        # The library does not count a word boundary there as running into it, so each must see a character.
        looking = _BOUNDARY.sub(lambda found: rf"(?:(?=[\s\S]){found[0]})" if found[1] else found[0], source)
        line_end = "\n" if self.pattern.flags & regex.VERBOSE else ""
        self.unfinished = regex.compile(rf"(?:{looking}{line_end})(?=[\s\S])(*FAIL)", flags)

    def __call__(self, text: str) -> str:
        return str(self.pattern.sub(self.replacement, text))


class Pieces:
    """The pieces that `feed` returns add up to the substitution of the pieces that it was given."""

    def __init__(self, substitution: Substitution) -> None:
        self._substitution = substitution
        self._before = self._held = ""
        self._look_at = 0  # a long text that is held is searched again only once it has grown by a part

    def feed(self, piece: str, *, last: bool = False) -> str:
        if not last and len(self._held) + len(piece) < self._look_at:
            self._held += piece
            return ""
        substitution, replacement = self._substitution, self._substitution.replacement
        text, done = self._before + self._held + piece, len(self._before)
        settled, parts = len(text) + 1 if last else self._settled(text, done), []
        for match in substitution.pattern.finditer(text, done):
            if match.start() >= settled:
                break
            parts += [
                text[done : match.start()],
                replacement(match) if callable(replacement) else match.expand(replacement),
            ]
            done = match.end()
            if done > settled:
                settled = self._settled(text, done)
        parts.append(text[done:settled])
        self._before, self._held = text[:settled][-_LOOK_BEHIND_CHARS:], text[settled:]
        self._look_at = len(self._held) * 9 // 8 if len(self._held) > _EAGER_CHARS else 0
        return "".join(parts)

    def _settled(self, text: str, start: int) -> int:
        """Up to where no further text can change what matches."""
        end = len(text) - text.endswith("\n")  # `$` also matches before a last line break
        # A search would go on past the first place, in the hope of a whole match.
        reaches_end = self._substitution.unfinished.match
        return next(
            (at for at in range(start, end) if reaches_end(text, at, end, partial=True)), max(end, start)
        )
