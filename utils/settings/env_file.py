"""Reads the text of a .env file. Values are literal: no escape is decoded, and no variable expanded.

python-dotenv cannot be told to leave backslashes alone, which breaks Windows paths.
"""

import re

from utils.errors import ConfigError

_END = r"[^\S\n]*(?:\#.*)?(?:\n|\Z)"  # of a line, with any comment
_NO_ENTRY = re.compile(_END)
_NAME = re.compile(r"[^\S\n]*(?:export[^\S\n]+)?(?P<name>[\w.-]+)[^\S\n]*=(?P<gap>[^\S\n]*)")
_QUOTED = re.compile(rf"""(?P<value>"[^"]*"|'[^']*'){_END}""")
# It runs to the end of its line, or to a # that follows a space and is not between quotes.
_BARE = re.compile(r"""(?P<value>(?:"[^"\n]*"|(?<!\w)'[^'\n]*'|.)*?)(?:[^\S\n]\#.*)?(?:\n|\Z)""")


def parse(text: str) -> dict[str, str]:
    """The variables, with their names in upper case. A line that is not one raises ConfigError."""
    text = re.sub(r"\r\n?", "\n", text)
    variables = {}
    position = 0
    while position < len(text):
        skipped = _NO_ENTRY.match(text, position)
        if skipped:
            position = skipped.end()
            continue
        named = _NAME.match(text, position)
        if not named:
            raise _refusal(text, position, "is not NAME=value: mend it or start it with #")
        value, position = _value(text, named)
        variables[named["name"].upper()] = value
    return variables


def _value(text: str, named: re.Match[str]) -> tuple[str, int]:
    """The value that follows a name, and where the next line begins."""
    if not text.startswith(("'", '"'), named.end()):
        bare = _BARE.match(text, named.start("gap"))
        assert bare
        return bare["value"].strip(), bare.end()
    quoted = _QUOTED.match(text, named.end())
    if quoted:
        return quoted["value"][1:-1], quoted.end()
    raise _refusal(
        text,
        named.start(),
        f"has quotes that do not enclose all of {named['name']}'s value. A backslash escapes nothing, "
        "so enclose it in a kind of quote that it does not hold, or in none",
    )


def _refusal(text: str, position: int, reason: str) -> ConfigError:
    line = text.count("\n", 0, position) + 1
    return ConfigError(f".env, line {line}, {reason}.")
