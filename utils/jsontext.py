"""Changing the text inside JSON, where escapes could hide it from a pattern."""

import json
import re
from collections.abc import Callable
from typing import Any

from utils import jsonio

Change = Callable[[str], str]

_STRING_OR_NUMBER = re.compile(r'(?P<string>"[^"\\]*(?:\\.[^"\\]*)*")(?P<colon>\s*:)?|-?\d[\d.eE+-]*')
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def is_json(text: str) -> bool:
    try:
        jsonio.loads(text)
    except ValueError:
        return False
    return True


def change_text(text: str, strings: Change, keys: Change, numbers: Change) -> str:
    """JSON with each of its strings, keys and numbers changed. A number that changes becomes a string.

    Text that is not JSON, such as a tool call that was cut short, is changed as one string.
    """
    if not is_json(text):
        return change_escaped(text, strings)
    distinct_keys = distinct(keys)

    def replace(token: re.Match[str]) -> str:
        if token["string"]:
            given = json.loads(token["string"])
            changed = distinct_keys(given) if token["colon"] else strings(given)
        else:
            given = token[0]
            changed = numbers(given)
        if changed == given:
            return token[0]
        return jsonio.dumps(changed).decode() + (token["colon"] or "")

    return _STRING_OR_NUMBER.sub(replace, text)


def change_value(value: Any, strings: Change, keys: Change, numbers: Change) -> Any:
    """As `change_text`, for JSON that has been parsed."""
    text = jsonio.dumps(value).decode()
    changed = change_text(text, strings, keys, numbers)
    return value if changed == text else jsonio.loads(changed)


def change_escaped(text: str, change: Change) -> str:
    """Change a text that may hold JSON's escapes. They stay unless one of them hid something."""
    plain = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    changed = change(plain)
    if changed != plain:
        return changed
    return text if plain == text else change(text)


def distinct(change: Change) -> Change:
    """`change`, with a number added where two keys would become one and lose a value."""
    new_names: dict[str, str] = {}
    uses: dict[str, int] = {}

    def change_key(key: str) -> str:
        if key not in new_names:
            changed = change(key)
            uses[changed] = uses.get(changed, 0) + 1
            new_names[key] = f"{changed} ({uses[changed]})" if uses[changed] > 1 else changed
        return new_names[key]

    return change_key
