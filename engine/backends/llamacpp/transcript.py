"""The text that a model has written, put together again from the deltas of llama-server's parser.

The parser drops the reasoning's tags with the whitespace round them, and holds back what may begin a tag.
Two things show what is missing: each chunk's count of tokens, and the text of its last token.
"""

import array
import io
import itertools
from collections.abc import Sequence

from engine.backends.llamacpp.templates import CONTENT, REASONING, Gap, Layout

_MOST_PARTIAL_TOKENS = 3  # of a UTF-8 character, before the one that completes it


class Transcript:
    def __init__(self, layout: Layout, part: str | None, *, is_parsed: bool) -> None:
        """`part` is the one that the caller has begun. Text that `is_parsed` may be dropped or held back."""
        self.part = part
        self.tokens = 0  # up to the last delta; later ones are generated again
        self.held = ""  # the end of the last token, which no delta has had yet
        self.has_tags = part is not None or not layout.is_optional
        self._layout = layout
        self._is_parsed = is_parsed
        self._text = io.StringIO()
        self._token_ends = array.array("I", [0])
        self._last_char = ""
        self._is_lost = False
        self._ends_with_a_token = True

    @property
    def is_exact(self) -> bool:
        return self._ends_with_a_token and not self._is_lost

    def pieces(self) -> list[str]:
        """The text, cut between tokens wherever their ends are known."""
        text = self._text.getvalue() + self.held
        return [text[start:end] for start, end in itertools.pairwise(self._token_ends)]

    def add(self, part: str, delta: str, tokens: int | None, token: str | None) -> None:
        """`tokens` counts the whole answer, and `token` is its last. The server may omit either."""
        if self._is_lost:
            return
        unseen = 0 if tokens is None else tokens - self.tokens - 1  # tokens that had no delta of their own
        if not self._is_parsed:
            token = delta
        self._ends_with_a_token = tokens is not None and token is not None
        if part != self.part:
            self._begin(part, delta, unseen, token or delta)
        else:
            self._extend(delta, unseen, token or "")
        self._last_char = delta[-1]
        self.tokens = tokens or self.tokens
        if self._ends_with_a_token:
            self._token_ends.append(self._text.tell() + len(self.held))

    def _extend(self, delta: str, unseen: int, token: str) -> None:
        self._text.write(delta)
        pending = self.held + token
        if unseen <= 0 and pending.startswith(delta):
            self.held = pending.removeprefix(delta)
        elif unseen > 0 and delta == pending and delta.isascii():
            # Either a special token had no text, or the parser gave one newline and holds the next.
            self._is_lost = not (self._is_parsed and delta.isspace())
            self._ends_with_a_token = False
        else:
            self._hold_the_rest(token, delta)

    def _begin(self, part: str, delta: str, unseen: int, token: str) -> None:
        """A part's first delta. It may lack the start of its token, or repeat the end of the prompt."""
        if token.endswith(delta):
            delta = token
        is_first = self.part is None
        if is_first and not unseen and delta.endswith(token):
            delta = token
        elif is_first and part == REASONING:
            delta = delta.removeprefix(self._layout.prompt_end)
        # So many of the unseen tokens may be in the delta itself.
        spare = max(len(delta) - len(token), 0) if delta.isascii() else _MOST_PARTIAL_TOKENS
        gaps = [gap.text for gap in self._gaps_before(part) if 0 <= unseen - gap.tokens <= spare]
        if not gaps or self.held.strip():
            self._is_lost = True
            return
        self.part = part
        self.has_tags = self.has_tags or bool(gaps[0])
        self._text.write(self.held + gaps[0])
        if gaps[0][-1:].strip():  # how whitespace is cut into tokens depends on what follows it
            self._token_ends.append(self._text.tell())
        self._text.write(delta)
        self._hold_the_rest(token, delta)

    def _hold_the_rest(self, token: str, delta: str) -> None:
        shown = next(length for length in range(len(token), -1, -1) if delta.endswith(token[:length]))
        self.held = token[shown:] if shown else ""
        if not shown:
            self._ends_with_a_token = False

    def _gaps_before(self, part: str) -> Sequence[Gap]:
        if self.part is None:
            return self._layout.before_content if part == CONTENT else self._layout.before_reasoning
        if part == REASONING:
            return ()
        has_newline = (self.held or self._last_char).endswith("\n")
        return [gap for gap in self._layout.after_reasoning if not (has_newline and gap.text[0] == "\n")]
