"""Reads an engine's flags as they are pasted from a guide's shell command. No shell ever runs."""

import os
import re
from typing import Any

_PROGRAM = re.compile(r"(.*/)?(llama-server(\.exe)?|llama|vllm|ollama|text-generation-launcher|python[\d.]*)")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
# A web form turns the line break after a backslash into a space, or drops it.
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n|(?<!\S)\\(?=\s|--|$)")
_PIECE_KINDS = {
    "continuation": _CONTINUATION.pattern,
    "space": r"\s+",
    "comment": r"(?<!\S)\#.*",
    "single_quoted": r"'[^']*'",
    "double_quoted": r'"(?:\\[\s\S]|[^"\\])*"',
    "escaped": r"\\.",
    "semicolon": r";(?!\S)",
    "bare": r"""(?:[^\s'"\\;]|;(?=\S))+""",
    "unclosed_quote": r".",
}
_PIECE = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PIECE_KINDS.items()))
_PREFIXES = ("$", "export", "env", "exec", "nohup")
_IN_QUOTES = re.compile(r"""\\([$`"\\\n])|\$\w+|\$\{\w+\}""")
_ENDS_THE_COMMAND = re.compile(r"&|&&|\|\|?|[12&]?>.*")


def arguments(value: Any) -> Any:
    """The flags, without a prompt sign, variables or the program's name before them."""
    return _command(value)[1] if isinstance(value, str) else value


def variables(text: str) -> dict[str, str]:
    """The `NAME=value` words that stand before the command. Raises ValueError as `arguments` does."""
    return _command(text)[0]


def split_program(command: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The words that start an engine, and the flags after them. Any other program keeps all its words."""
    if not command or not _PROGRAM.fullmatch(command[0]):
        return command, ()
    if os.path.basename(command[0]).startswith("python"):
        runs_vllm = len(command) > 2 and command[1] == "-m" and command[2].startswith("vllm.entrypoints.")
        length = 3 if runs_vllm else len(command)
    else:
        length = 1
    if command[length : length + 1] in (("serve",), ("server",)):
        length += 1
    return command[:length], command[length:]


def _command(text: str) -> tuple[dict[str, str], list[str]]:
    """The variables and the flags of the first command that runs an engine, else of the first of all."""
    commands = _commands(text)
    assigned: dict[str, str] = {}
    for words in commands:
        while words and (words[0] in _PREFIXES or _ASSIGNMENT.match(words[0])):
            name, equals, value = words.pop(0).partition("=")
            if equals:
                assigned[name] = value
        if words and _PROGRAM.fullmatch(words[0]):
            return assigned, _after_program(words)
        if words and words[0].startswith("-"):
            return assigned, words
    return assigned, commands[0]


def _after_program(words: list[str]) -> list[str]:
    program, *rest = words
    if "python" in os.path.basename(program) and rest[:1] == ["-m"]:
        return rest[2:]
    if rest[:1] in (["serve"], ["server"]):
        return rest[1:]
    return rest


def _commands(text: str) -> list[list[str]]:
    """The words of each command. A word is made of the pieces that follow each other with no space."""
    commands: list[list[str]] = [[]]
    in_word = False
    for piece in _PIECE.finditer(text):
        kind = piece.lastgroup
        words = commands[-1]
        if kind == "unclosed_quote":
            raise ValueError("it is split as a shell would split it (no closing quotation)")
        if kind == "continuation":
            continue
        is_operator = kind == "bare" and not in_word and words and _ENDS_THE_COMMAND.fullmatch(piece[0])
        if kind in ("space", "comment"):
            in_word = False
        elif kind == "semicolon" or is_operator:
            commands.append([])
            in_word = False
        elif in_word:
            words[-1] += _expanded(piece, starts_word=False)
        else:
            words.append(_expanded(piece, starts_word=True))
            in_word = True
    return commands


def _expanded(piece: re.Match[str], *, starts_word: bool) -> str:
    """The text that a piece adds to its word."""
    text = piece[0]
    if piece.lastgroup == "escaped":
        return text[1:]
    if piece.lastgroup == "single_quoted":
        return text[1:-1]
    if piece.lastgroup == "double_quoted":
        return _IN_QUOTES.sub(_expanded_in_quotes, text[1:-1])
    if starts_word:
        text = os.path.expanduser(text)
    return os.path.expandvars(text)


def _expanded_in_quotes(found: re.Match[str]) -> str:
    escaped = found[1]
    if escaped:
        return "" if escaped == "\n" else escaped
    return os.path.expandvars(found[0])
