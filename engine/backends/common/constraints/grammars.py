"""Checks a GBNF `grammar`. Older llama.cpp answers with free text where one does not parse."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, NoReturn

from engine.calls.request import require
from utils.errors import InvalidRequest

_MAX_REPEATS = 1999
_MAX_DEPTH = 100
_CHAR = r'\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[-trn\\"\[\]]'
_TOKEN = re.compile(
    r"(?P<space>[ \t]+|#[^\r\n]*)|(?P<newline>[\r\n]+)|(?P<name>[a-zA-Z0-9-]+)"
    rf'|(?P<text>"(?:{_CHAR}|[^"\\\0])*")|(?P<one>\[(?:{_CHAR}|[^\]\\\0])+\]|\.)'
    r"|(?P<token>!?<(?:\[\d{1,9}\]|[^\[>][^>]*)>)"
    r"|(?P<count>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})|(?P<mark>::=|[()|])"
)
_HINTS = {
    "_": ". A rule's name may hold only letters, digits and hyphens",
    **dict.fromkeys('"[', ", which is left open or holds an unknown escape"),
}
_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def of_choices(choices: Any) -> str:
    is_valid = isinstance(choices, list) and bool(choices) and all(isinstance(one, str) for one in choices)
    require("guided_choice", is_valid, "a list of strings")
    require("guided_choice", not any("\0" in one for one in choices), "free of NUL characters")
    escaped = (re.sub(r'["\\\x01-\x1f]', lambda found: rf"\x{ord(found[0]):02x}", one) for one in choices)
    return "root ::= " + " | ".join(f'"{one}"' for one in escaped)


def checked(grammar: Any) -> str:
    """The grammar as every build reads it. Raises InvalidRequest."""
    require("grammar", isinstance(grammar, str), "a string in GBNF")
    _Parser(_tokens(grammar)).check()
    return re.sub(r"\\.", lambda found: r"\x2d" if found[0] == r"\-" else found[0], grammar)


def named_tokens(grammar: str) -> set[str]:
    """Such as <think>. Each must be one token of the model's."""
    if "<" not in grammar:
        return set()
    texts = {token.text.lstrip("!") for token in _tokens(grammar) if token.kind == "token"}
    return {text for text in texts if not text.startswith("<[")}  # which gives a token by its id


def refuse(fault: str) -> NoReturn:
    raise InvalidRequest(f"`grammar` is not accepted: it has {fault}.", param="grammar")


def _tokens(grammar: str) -> list[_Token]:
    tokens = []
    place = 0
    line = 1
    while place < len(grammar):
        found = _TOKEN.match(grammar, place)
        if not found:
            refuse(f"a stray `{grammar[place]}` on line {line}{_HINTS.get(grammar[place], '')}")
        if found.lastgroup != "space":
            tokens.append(_Token(str(found.lastgroup), found[0], line))
        place = found.end()
        line += found[0].count("\n")
    return [*tokens, _Token("end", "", line)]


class _Parser:
    """Makes a rule of each group and each repeat, as llama.cpp does, and then looks for what it refuses."""

    def __init__(self, tokens: list[_Token]) -> None:
        self._tokens = tokens[::-1]  # the next one is the last
        self._rules: dict[str, list[list[str]]] = {}  # alternatives of names; "" stands for any text
        self._used: dict[str, int] = {}  # with the line of the first use
        self._name = ""
        self._made = 0  # how many rules llama.cpp would have made

    def check(self) -> None:
        self._skip_newlines()
        while self._tokens[-1].kind != "end":
            self._name = self._expect("name", "a rule's name")
            self._expect("::=", "`::=`")
            self._skip_newlines()
            self._rules[self._name] = self._alternatives(depth=0)
            if self._tokens[-1].kind != "end":
                self._expect("newline", "the end of the rule")
            self._skip_newlines()
        if "root" not in self._rules:
            refuse("no rule named `root`")
        for name, line in self._used.items():
            if name not in self._rules:
                refuse(f"no rule named `{name[:80]}`, which line {line} uses")
        self._check_left_recursion()

    def _skip_newlines(self) -> None:
        while self._tokens[-1].kind == "newline":
            self._tokens.pop()

    def _expect(self, wanted: str, words: str) -> str:
        token = self._tokens.pop()
        if wanted != (token.text if token.kind == "mark" else token.kind):
            refuse(f"a mistake on line {token.line}, where {words} should stand")
        return token.text

    def _alternatives(self, depth: int) -> list[list[str]]:
        alternatives = [self._sequence(depth)]
        while self._tokens[-1].text == "|":
            self._tokens.pop()
            self._skip_newlines()
            alternatives.append(self._sequence(depth))
        return alternatives

    def _sequence(self, depth: int) -> list[str]:
        items: list[str] = []
        size = 0  # of the last item, in rules
        while True:
            if depth:
                self._skip_newlines()
            token = self._tokens[-1]
            if token.kind in ("newline", "end") or token.text in ("|", ")", "::="):
                return items
            self._tokens.pop()
            if token.kind == "count":
                size = self._repeat(items, token, size)
            elif token.text == "(":
                before = self._made
                items.append(self._group(token, depth + 1))
                size = self._made - before
            elif token.text == '""':
                size = 0
            else:
                if token.kind == "name":
                    self._used.setdefault(token.text, token.line)
                items.append(token.text if token.kind == "name" else "")
                size = 1

    def _group(self, opening: _Token, depth: int) -> str:
        if depth > _MAX_DEPTH:
            refuse(f"groups more than {_MAX_DEPTH} deep on line {opening.line}")
        name = self._new_rule()
        self._rules[name] = self._alternatives(depth)
        self._expect(")", "`)`")
        return name

    def _new_rule(self, count: int = 1) -> str:
        self._made += count
        return f"{self._name} {self._made}"

    def _repeat(self, items: list[str], token: _Token, size: int) -> int:
        """Applies a count to the last item. Returns that item's new size."""
        if not size:
            refuse(f"a repeat of nothing on line {token.line}")
        counts = _COUNTS.get(token.text, token.text)[1:-1].split(",")
        least = int(counts[0])
        most = int(counts[-1]) if counts[-1].strip() else None
        if most is not None and least > most:
            refuse(f"a count `{{m,n}}` with m above n on line {token.line}")
        size *= most or least or 1
        if size > _MAX_REPEATS:
            refuse(f"more than {_MAX_REPEATS:,} repeats on line {token.line}, those within a group included")
        item = items[-1] if least else items.pop()
        if most != least:
            name = self._new_rule(1 if most is None else most - least)
            self._rules[name] = [[item, name] if most is None else [item], []]
            items.append(name)
        return size if most != 0 else 0

    def _check_left_recursion(self) -> None:
        begins_with: dict[str, list[str]] = {name: [] for name in self._rules}
        for name, alternatives in self._rules.items():
            for items in alternatives:
                for item in items:
                    begins_with[name].append(item)
                    if [] not in self._rules.get(item, ()):
                        break
        try:
            TopologicalSorter(begins_with).prepare()
        except CycleError as error:
            name = error.args[1][0].split()[0]
            refuse(f"a rule, `{name[:80]}`, that begins with itself or repeats what may be empty")
