"""A prompt with `{column}` in the places of a row's values."""

import re
from typing import Any

from stoker.clients.errors import BadRow
from stoker.clients.inputs.cells import MISSING, as_text, look_up

_PIECE = re.compile(r"""\{\{|\}\}|\{\s*([^{}"'\s][^{}"\n]*?)\s*\}""")


class Template:
    """`{{` and `}}` stand for one brace. Braces around quoted text, as in an example of JSON, are text."""

    def __init__(self, source: str) -> None:
        self.fields: list[str] = []
        self._texts = [""]  # there is one before and after each field
        at = 0
        open_doubles = 0  # without a `{{` before it, `}}` ends two nested objects of JSON and stays as it is
        for piece in _PIECE.finditer(source):
            self._texts[-1] += source[at : piece.start()]
            at = piece.end()
            if piece[1]:
                self.fields.append(piece[1])
                self._texts.append("")
            elif piece[0] == "{{":
                self._texts[-1] += "{"
                open_doubles += 1
            elif open_doubles:
                self._texts[-1] += "}"
                open_doubles -= 1
            else:
                self._texts[-1] += "}}"
        self._texts[-1] += source[at:]
        if not self.fields:
            raise ValueError("it names no column; write one in single braces, such as {title}")

    def fill(self, record: Any) -> str:
        """In one pass, so that braces in the data stay text. Raises BadRow."""
        texts = [*self._values(record), ""]
        prompt = "".join(before + text for before, text in zip(self._texts, texts, strict=True))
        if not prompt.strip():
            raise BadRow("all that --template takes from it is empty, and so is its prompt")
        return prompt

    def takes_nothing_from(self, record: Any) -> bool:
        return not any(map(str.strip, self._values(record)))

    def _values(self, record: Any) -> list[str]:
        values = []
        for name in self.fields:
            value = look_up(record, name)
            if value is MISSING and not _leads_through_a_blank(record, name):
                raise BadRow(f"it has no `{name}`, which --template names")
            values.append("" if value is MISSING else as_text(value))
        return values


def _leads_through_a_blank(record: Any, path: str) -> bool:
    """Whether a path such as `a.b[0]` finds nothing because `a` or `a.b` is blank."""
    holders = (look_up(record, path[: step.start()]) for step in re.finditer(r"[.\[]", path))
    return any(holder in (None, "", [], {}) for holder in holders)
