"""Reads an engine's flags as they are pasted from a guide's shell command. No shell ever runs."""

import os
import re
from typing import Any

_PROGRAM = re.compile(r"(.*/)?(llama-server(\.exe)?|llama|vllm|ollama|text-generation-launcher|python[\d.]*)")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
# A web form turns the line break after a backslash into a space, or drops it.
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n|(?<!\S)\\(?=\s|--|$)")
_PIECE = re.compile(
    rf"""(?P<joint>{_CONTINUATION.pattern})|(?P<gap>\s+)|(?P<comment>(?<!\S)\#.*)|'(?P<single>[^']*)'"""
    r"""|"(?P<double>(?:\\[\s\S]|[^"\\])*)"|\\(?P<escaped>.)|(?P<end>;(?!\S))|(?P<bare>(?:[^\s'"\\;]|;(?=\S))+)|(?P<open>.)"""
)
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
    """The first command that runs an engine, else the first of all."""
    commands = _commands(text)
    assigned: dict[str, str] = {}
    for words in commands:
        while words and (words[0] in ("$", "export", "env", "exec", "nohup") or _ASSIGNMENT.match(words[0])):
            name, equals, value = words.pop(0).partition("=")
            assigned |= {name: value} if equals else {}
        if words and _PROGRAM.fullmatch(words[0]):
            runs_module = "python" in words.pop(0).rpartition("/")[2] and words[:1] == ["-m"]
            return assigned, words[2 if runs_module else words[:1] in (["serve"], ["server"]) :]
        if words[:1] and words[0].startswith("-"):
            return assigned, words
    return assigned, commands[0]


def _commands(text: str) -> list[list[str]]:
    words: list[str] = []
    commands = [words]
    in_word = False
    for piece in _PIECE.finditer(text):
        kind = piece.lastgroup or ""
        said = piece[kind]
        if kind == "open":
            raise ValueError("it is split as a shell would split it (no closing quotation)")
        if kind in ("joint", "gap", "comment"):
            in_word = in_word and kind == "joint"
            continue
        if kind == "end" or (kind == "bare" and not in_word and words and _ENDS_THE_COMMAND.fullmatch(said)):
            commands.append(words := [])
            in_word = False
            continue
        if kind == "bare":
            said = os.path.expandvars(said if in_word else os.path.expanduser(said))
        elif kind == "double":
            said = _IN_QUOTES.sub(
                lambda one: one[1].strip("\n") if one[1] else os.path.expandvars(one[0]), said
            )
        words += [] if in_word else [""]
        words[-1] += said
        in_word = True
    return commands
