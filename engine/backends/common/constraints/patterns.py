r"""Reads a schema's `pattern` into a tree, and writes a tree in the syntax that the engines' compiler knows.

That compiler matches a pattern against the whole JSON text of a string, and knows only sets, groups and
counts. At a `\d`, llama.cpp drops the schema without a word, and Ollama's runner dies.
"""

import functools
import importlib
import math
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Python's own parser of regular expressions. `re` has no public way to get at the tree.
PARSER: Any = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

MAX_COUNT = 1_000_000  # a higher limit on a repeat is lowered to this
MAX_CHARS = 200_000  # of a pattern as the engine gets it
_MAX_EMPTY_REPEATS = 12  # the sampler's work grows steeply with them
_BLOCK = 100  # the compiler counts only to 2,000, so long repeats are counted in blocks

Ranges = tuple[tuple[int, int], ...]


class Unenforceable(Exception):
    """Its text names what a grammar cannot do, such as "a look-around"."""


@dataclass(frozen=True)
class Chars:
    ranges: Ranges


@dataclass(frozen=True)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: float


@dataclass(frozen=True)
class Anchor:
    is_start: bool


Node = Chars | Sequence | Choice | Repeat | Anchor

EMPTY = Sequence(())
ANY_TEXT = Repeat(Chars(((0, sys.maxunicode),)), 0, math.inf)

_ASCII_SPACES = ((9, 13), (32, 32))
_WIDE_SPACES = "\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_ALL_SPACES = (*_ASCII_SPACES, (0x2000, 0x200A), *((ord(char), ord(char)) for char in _WIDE_SPACES))
_CATEGORIES = {"DIGIT": ((48, 57),), "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)), "SPACE": _ALL_SPACES}
_LINE_ENDS = ((10, 10), (13, 13), (0x2028, 0x2029))
_NOT_RAW_IN_JSON = ((0, 31), (34, 34), (92, 92))
_JSON_ESCAPES = {'"': '"', "\\": "\\", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_NAMES = {
    "ASSERT": "a look-around",
    "ASSERT_NOT": "a look-around",
    "GROUPREF": "a back-reference",
    "AT": r"a `\b`",
}


def parsed(pattern: str) -> Node:
    """The strings in which the pattern matches somewhere. Raises re.error or Unenforceable."""
    if re.search(r"(?<!\\)(?:\\\\)*\\[pP]|\[:\w+:\]", pattern):
        raise Unenforceable("a named class of characters")
    pattern = re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern)  # JavaScript's named group
    pattern = re.sub(r"(?<!\\)\\z", r"\\Z", pattern)
    try:
        tree = PARSER.parse(pattern)
    except OverflowError:
        raise re.error("a count is too high") from None
    node = _sequence(tree, bool(tree.state.flags & re.IGNORECASE))
    node = _padded(node, at_start=True, padding=ANY_TEXT)
    return _padded(node, at_start=False, padding=ANY_TEXT)


def _sequence(items: Any, any_case: bool) -> Node:
    return Sequence(tuple(_node(str(kind), value, any_case) for kind, value in items))


def _node(kind: str, value: Any, any_case: bool) -> Node:
    match kind:
        case "LITERAL":
            return _chars([(kind, value)], any_case)
        case "NOT_LITERAL":
            return _chars([("NEGATE", None), ("LITERAL", value)], any_case)
        case "IN":
            return _chars(value, any_case)
        case "ANY":
            return Chars(_complement(_LINE_ENDS))
        case "BRANCH":
            return Choice(tuple(_sequence(branch, any_case) for branch in value[1]))
        case "SUBPATTERN":
            _, added, removed, items = value
            if added & re.IGNORECASE:
                any_case = True
            if removed & re.IGNORECASE:
                any_case = False
            return _sequence(items, any_case)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, items = value
            return Repeat(_sequence(items, any_case), least, math.inf if most == PARSER.MAXREPEAT else most)
        case "AT" if "BOUNDARY" not in str(value):
            return Anchor(is_start="BEGINNING" in str(value))
    raise Unenforceable(_NAMES.get(kind, "a conditional or atomic group"))


def _chars(members: Any, any_case: bool) -> Chars:
    is_negated = str(members[0][0]) == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for kind, value in members:
        if str(kind) == "LITERAL":
            ranges.append((value, value))
        elif str(kind) == "RANGE":
            ranges.append(value)
        elif str(value) == "CATEGORY_SPACE" and not is_negated:  # validators disagree on the others
            ranges += _ASCII_SPACES
        elif str(kind) == "CATEGORY":
            named = _CATEGORIES[str(value).rpartition("_")[2]]
            ranges += _complement(named) if "_NOT_" in str(value) else named
    if any_case:
        letters = [chr(code).swapcase() for code in range(65, 123) if _holds(ranges, code)]
        ranges += [(ord(letter), ord(letter)) for letter in letters]
    others = _complement(ranges)
    return Chars(others if is_negated else _complement(others))


def _holds(ranges: Iterable[tuple[int, int]], code: int) -> bool:
    return any(first <= code <= last for first, last in ranges)


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps = []
    start = 0
    for first, last in sorted(ranges):
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    if start <= sys.maxunicode:
        gaps.append((start, sys.maxunicode))
    return tuple(gaps)


def _padded(node: Node, at_start: bool, padding: Node) -> Node:
    """Removes the anchors at one end, and lets `padding` stand at that end of the branches with none."""
    edge = 0 if at_start else -1
    if not _has_anchor(node, at_start):
        return Sequence((padding, node) if at_start else (node, padding))
    match node:
        case Anchor():
            return EMPTY
        case Choice(items):
            return Choice(tuple(_padded(item, at_start, padding) for item in items))
        case Repeat(item, 0, 1):
            return _padded(Choice((item, EMPTY)), at_start, padding)
        case Sequence(items) if items[edge] in (Anchor(at_start), EMPTY):
            rest = Sequence(items[1:] if at_start else items[:-1])
            return _padded(rest, at_start, padding if items[edge] == EMPTY else EMPTY)
        case Sequence(items):
            changed = list(items)
            changed[edge] = _padded(items[edge], at_start, padding)
            if not _has_anchor(Sequence(tuple(changed)), at_start):
                return Sequence(tuple(changed))
    raise Unenforceable("a `^` or `$` in the middle")


def _has_anchor(node: Node, is_start: bool) -> bool:
    match node:
        case Sequence(items) | Choice(items):
            return any(_has_anchor(item, is_start) for item in items)
        case Repeat(item):
            return _has_anchor(item, is_start)
    return node == Anchor(is_start)


def width(node: Node) -> tuple[int, float]:
    """The lengths of the shortest and the longest string."""
    match node:
        case Sequence(items):
            widths = [width(item) for item in items]
            return sum(least for least, _ in widths), sum(most for _, most in widths)
        case Choice(items):
            widths = [width(item) for item in items]
            return min(least for least, _ in widths), max(most for _, most in widths)
        case Repeat(item, least, most):
            shortest, longest = width(item)
            if not longest or not most:  # zero times infinity is no number
                return 0, 0
            return shortest * least, longest * most
    return 1, 1


def written(node: Node) -> str:
    """The `pattern` for the engine. Raises Unenforceable."""
    if _empty_repeats(node) > _MAX_EMPTY_REPEATS:
        raise Unenforceable(f"more than {_MAX_EMPTY_REPEATS} repeats of what may be empty")
    return f"^({_text(node)})$"


def _empty_repeats(node: Node) -> float:
    """How often, at most, the pattern repeats something that may be empty."""
    match node:
        case Sequence(items) | Choice(items):
            return max(map(_empty_repeats, items), default=1)
        case Repeat(item, _, most):
            return _empty_repeats(item) * (max(most, 1) if width(item)[0] == 0 else 1)
    return 1


def _text(node: Node) -> str:
    match node:
        case Chars(ranges):
            text = _json_chars(ranges)
        case Sequence(items):
            text = "".join(map(_text, items))
        case Choice(items):
            text = f"({'|'.join(dict.fromkeys(map(_text, items)))})"
        case Repeat(item, least, most):
            if least > MAX_COUNT:
                raise Unenforceable(f"a count above {MAX_COUNT:,}")
            text = _repeated(_text(item), least, most if most == math.inf else min(most, MAX_COUNT))
        case _:
            raise Unenforceable("a `^` or `$` in the middle")
    if len(text) > MAX_CHARS:
        raise Unenforceable("too many ways to match")
    return text


def _repeated(text: str, least: int, most: float) -> str:
    """Always with braces: the compiler then gives what is repeated a rule of its own."""
    if not text or not most:
        return ""
    if least <= 2 * _BLOCK and most == math.inf:
        return f"({text}){{{least},}}"
    if most <= 2 * _BLOCK:
        return f"({text}){{{least},{most}}}"
    block = _repeated(text, _BLOCK, _BLOCK)
    if least:
        blocks, rest = divmod(least, _BLOCK)
        needed = _repeated(block, blocks, blocks) + _repeated(text, rest, rest)
        return needed + _repeated(text, 0, most - least)
    blocks, rest = divmod(int(most), _BLOCK)
    fewer = _repeated(block, 0, blocks - 1) + _repeated(text, 0, _BLOCK - 1)
    return f"({fewer}|{_repeated(block, blocks, blocks)}{_repeated(text, 0, rest)})"


@functools.lru_cache(maxsize=256)
def _json_chars(ranges: Ranges) -> str:
    """One of these characters, as JSON writes it."""
    forms = []
    raw = _complement((*_complement(ranges), *_NOT_RAW_IN_JSON))
    if raw:
        spans = (_code(first) if first == last else f"{_code(first)}-{_code(last)}" for first, last in raw)
        forms.append(f"[{''.join(spans)}]")
    letters = [letter for char, letter in _JSON_ESCAPES.items() if _holds(ranges, ord(char))]
    if letters:
        forms.append(rf"[\x5c][{''.join(_code(ord(letter)) for letter in letters)}]")
    if not forms:
        raise Unenforceable("a set with no printable character")
    return forms[0] if len(forms) == 1 else f"({'|'.join(forms)})"


def _code(code: int) -> str:
    if code > 0xFFFF:
        return rf"\U{code:08x}"
    if code > 0x7F:
        return rf"\u{code:04x}"
    return chr(code) if chr(code).isalnum() else rf"\x{code:02x}"
