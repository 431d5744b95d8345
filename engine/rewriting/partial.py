"""Partial matching for `re`, which has none.

Other libraries have it, but their `\\w`, `\\b` and case folding differ from `re`'s. So this works on `re`'s
own parse tree, and lets each element of the pattern also match at the end of the text. Backtracking then
runs as usual until it first looks at that end, and succeeds there.
"""

import importlib
import re
import sys
from typing import Any

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_compiler = importlib.import_module("re._compiler" if sys.version_info >= (3, 11) else "sre_compile")

Element = tuple[Any, Any]  # of a parse tree: an operation, and its arguments

_END: Element = (_parser.AT, _parser.AT_END_STRING)
_LOOKS_AT_ONE_PLACE = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "FAILURE")


class Partial:
    def __init__(self, pattern: re.Pattern[str]) -> None:
        tree = _parser.parse(pattern.pattern, pattern.flags)
        self._state = tree.state
        self._has_dollar = "$" in pattern.pattern
        self._pattern: re.Pattern[str] = _compiler.compile(self._sequence(tree), pattern.flags)

    def settled(self, text: str, start: int) -> int:
        """Where the first attempt to match begins whose outcome further text could change."""
        end = len(text)
        if self._has_dollar and text.endswith("\n"):  # `$` also matches before a final line break
            end -= 1
        matches = self._pattern.finditer(text, start, end)
        return next((match.start() for match in matches if match.end() == end), start)

    def _sequence(self, elements: Any) -> Any:
        return self._tree([self._element(element) for element in elements])

    def _element(self, element: Element) -> Element:
        operation, arguments = element
        match operation.name, arguments:
            case name, _ if name in _LOOKS_AT_ONE_PLACE:
                return self._either([_END], [element])
            case "BRANCH", (_, branches):
                return self._either(*map(self._sequence, branches))
            case "SUBPATTERN" | "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT", (*settings, inner):
                return operation, (*settings, self._sequence(inner))
            case "ATOMIC_GROUP", inner:
                return operation, self._sequence(inner)
            case "GROUPREF_EXISTS", (group, if_set, if_unset):
                return operation, (group, self._sequence(if_set), self._sequence(if_unset or ()))
            case "GROUPREF", group:
                longest = self._state.groupwidths[group][1]
                return self._either([element], self._rest_of_text(longest))
            case "ASSERT" | "ASSERT_NOT", (1, ahead):
                return self._either([*self._sequence(ahead), _END], [element])
            case "ASSERT" | "ASSERT_NOT", (-1, behind) if not _looks_ahead(behind):
                return self._either([_END], [element])
        return self._either(self._rest_of_text(_parser.MAXREPEAT))  # anything else waits for the whole text

    def _rest_of_text(self, most_chars: int) -> list[Element]:
        count = most_chars if most_chars < _parser.MAXREPEAT - 1 else ""
        return [*_parser.parse(f"(?s:.{{0,{count}}})"), _END]

    def _either(self, *branches: Any) -> Element:
        return _parser.BRANCH, (None, [self._tree(list(branch)) for branch in branches])

    def _tree(self, elements: list[Element]) -> Any:
        return _parser.SubPattern(self._state, elements)


def _looks_ahead(part: Any) -> bool:
    """Whether there is a look-ahead anywhere in this part of a tree."""
    if not isinstance(part, tuple | list | _parser.SubPattern):
        return False
    if isinstance(part, tuple) and (part[0] is _parser.ASSERT or part[0] is _parser.ASSERT_NOT):
        direction, inner = part[1]
        return direction == 1 or _looks_ahead(inner)
    return any(map(_looks_ahead, part))
