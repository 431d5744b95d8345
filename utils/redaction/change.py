"""A handler's function, as it applies to each kind of string in a request.

The function may hide things, as a redaction does, or reword everything, as a translation does. The first
must reach every string. The second must leave alone the strings that a program compares.
"""

import base64
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from utils import jsontext, prompts
from utils.errors import Unsupported

_NAME = re.compile(r"[\w$][\w.:-]{0,127}", re.ASCII)
_OPTION = re.compile(r"[a-z][a-z0-9_.]{0,63}|\d{1,3}[a-z]")
_ADDRESS_OR_LONG_NUMBER = re.compile(r"\w@\w|(?<![A-Za-z\d])\d(?:[-._: ]?\d){6}")
_ORDINARY_WORD = "the"
_SHOWN_KEY_CHARS = 40
# The escapes that `json.dumps` writes for characters outside ASCII, or an escaped backslash to pass over.
_NON_ASCII_ESCAPES = re.compile(r"\\\\|(?P<escapes>(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+)")


class Change:
    """It calls the function once for each distinct string, so equal ids and keys stay equal."""

    def __init__(self, function: Callable[[str], str], own_texts: Sequence[str]) -> None:
        self._function = functools.cache(function)
        self._own_texts = own_texts

    def text(self, text: str) -> str:
        """Text that the model reads. Any texts of `add_system` in front of it stay as they are."""
        if not text or text in self._own_texts:
            return text
        own = ""
        for added in reversed(self._own_texts):
            if text.startswith(f"{added}\n\n", len(own)):
                own += f"{added}\n\n"
        rest = text[len(own) :]
        if not rest or rest in self._own_texts:
            return text
        content = prompts.text_file(rest)
        if content is not None:
            return own + self._file(rest, content)
        plain = _with_plain_letters(rest)
        changed = self._function(plain)
        return text if changed == plain else own + changed

    def option(self, text: str) -> str:
        """A type, or another word that an API defines."""
        return text if _OPTION.fullmatch(text) else self.literal(text)

    def name(self, text: str) -> str:
        """An id, or the name of a tool or a parameter."""
        if is_name(text) or (text.isascii() and text.isidentifier() and self._rewords_everything()):
            return text
        return self.literal(text)

    def literal(self, text: str) -> str:
        """A string that must stay exact unless it has something to hide, such as a value of an `enum`."""
        changed = self.text(text)
        if not _hides(text, changed):
            return text
        if not _ADDRESS_OR_LONG_NUMBER.search(text) and self._rewords_everything():
            return text
        return changed

    def code(self, text: str, path: str) -> str:
        """A grammar, a pattern or a template, which would mean something else if it were changed."""
        if self.literal(text) != text:
            raise refusal(path, "it holds text that this worker's handler would change")
        return text

    def data(self, value: Any) -> Any:
        """JSON of the caller's own design, in which keys and numbers may be private too."""
        return jsontext.change_value(value, self.text, self.key, self.literal)

    def literals(self, value: Any) -> Any:
        return jsontext.change_value(value, self.literal, self.literal, self.literal)

    def json_text(self, text: str) -> str:
        return jsontext.change_text(text, self.text, self.key, self.literal)

    def key(self, text: str) -> str:
        """A key in the caller's data."""
        return self.literal(text) if is_name(text) else self.text(text)

    def joined(self, texts: list[str]) -> str | None:
        """One text in place of several in a row, if something to hide runs from one into the next."""
        for separator in ("", "\n"):  # as templates join them
            apart = separator.join(map(self.text, texts))
            together = self.text(separator.join(texts))
            if together != apart and _hides(apart, self.text(apart)) and not self._rewords_everything():
                return together
        return None

    def _file(self, url: str, content: str) -> str:
        """A text file as a data: URL. It is always UTF-8, so the model reads what the function read."""
        media_type = url.partition(";")[0].lower()
        changed = self._function(_with_plain_letters(content))
        return f"{media_type};base64,{base64.b64encode(changed.encode(errors='replace')).decode()}"

    def _rewords_everything(self) -> bool:
        """Whether the function is like a translation, and not like a redaction."""
        return _hides(_ORDINARY_WORD, self._function(_ORDINARY_WORD))


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not _ADDRESS_OR_LONG_NUMBER.search(text)


def path_to(path: str, name: str) -> str:
    """The path of a member. A long key is cut, or it would be copied for every value below it."""
    shown = str(name)[:_SHOWN_KEY_CHARS]
    return f"{path}.{shown}" if path else shown


def refusal(path: str, reason: str) -> Unsupported:
    field = re.split(r"[.\[]", path)[0]
    return Unsupported(f"`{path[:200]}` is not accepted: {reason}.", param=field)


def _hides(text: str, changed: str) -> bool:
    """Whether some of `text` is gone. A change of case, or text added around it, hides nothing."""
    return text.casefold() not in changed.casefold()


def _with_plain_letters(text: str) -> str:
    """A model reads the JSON "Jos\\u00e9" as "José", so the function must too."""
    if "\\u" not in text or not jsontext.is_json(text):
        return text
    return _NON_ASCII_ESCAPES.sub(
        lambda found: json.loads(f'"{found[0]}"') if found["escapes"] else found[0], text
    )
