r"""JSON schemas for the grammar compiler that llama.cpp and Ollama share.

It reads only part of what a `pattern` may hold. At a `\d`, llama.cpp drops the whole schema without a
word and Ollama's runner dies; at a `(?:`, so does Ollama's server.
"""

import copy
import re
from typing import Any

from engine.backends.common.schema_checks import BY_NAME, COUNTS, DATA, check_schema, is_wrapper, parts_of
from utils import jsonio
from utils.errors import InvalidRequest, Unsupported

MAX_COUNT = 1999
# An item takes three of the compiler's 2,000 repeats. A higher `maxItems` is checked on the answer instead.
MAX_ITEMS = 600
_MAX_EMPTY_REPEATS = 12  # the sampler's work grows steeply with them

_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)"
_PIECE = re.compile(
    rf"(?P<set>\[(?:\\.|[^\]\\])+\])|(?P<group>\((?:\?:|\?P?<\w+>|(?!\?)))"
    rf"|(?P<count>[*+?]|\{{\d+,?\d*\}})\??|{_ESCAPE}|.",
    re.DOTALL,
)
_CLASSES = {"d": "0-9", "w": "a-zA-Z0-9_", "s": " "}
_NOT_IN_A_STRING = r"\x00-\x1f\x22\x5c"  # the pattern is matched against JSON text


def portable(schema: Any, param: str = "response_format") -> Any:
    """A copy that the compiler enforces, or a refusal that names `param`."""
    check_schema(schema, param)
    if any(part.get("$ref") == "#" for part in parts_of(schema)):  # the compiler cannot refer to the root
        schema = {"$ref": "#/$defs/whole", "$defs": {"whole": moved(schema, "#/$defs/whole")}}
    return _rewritten(schema, param)


def moved(schema: Any, place: str) -> Any:
    """A copy whose references still hold when it stands at `place`, such as `#/$defs/a`, in another."""
    schema = copy.deepcopy(schema)
    for part in parts_of(schema):
        if isinstance(ref := part.get("$ref"), str) and ref.startswith("#"):
            part["$ref"] = place + ref[1:]
    return schema


def _rewritten(schema: Any, param: str) -> Any:
    if isinstance(schema, list):
        return [_rewritten(part, param) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if is_wrapper(schema):  # the compiler writes `allOf` out in place, for ever if it is recursive
        schema = {**schema["allOf"][0], **{key: value for key, value in schema.items() if key != "allOf"}}
    result = dict(schema)
    for key, value in schema.items():
        if key == "pattern" and isinstance(value, str):
            result[key] = _pattern(value, param)
        elif key in COUNTS and isinstance(value, int | float):
            if value > (most := MAX_ITEMS if key == "minItems" else MAX_COUNT):
                raise Unsupported(
                    f"`{param}` has a `{key}` above this engine's limit of {most}.", param=param
                )
        elif key in BY_NAME and isinstance(value, dict):
            result[key] = {name: _rewritten(part, param) for name, part in value.items()}
        elif key not in DATA:
            result[key] = _rewritten(value, param)
    if isinstance(result.get("maxItems"), int | float) and result["maxItems"] > MAX_ITEMS:
        result["description"] = describing(result.get("description"), {"maxItems": result.pop("maxItems")})
    return result


def describing(description: Any, lost: dict[str, Any]) -> str:
    """The description, with the keywords that the engine is not given, so that the model still reads them."""
    said = [description, lost and f"It must also meet {jsonio.dumps(lost).decode()}"]
    return " ".join(map(str, filter(None, said)))


def _pattern(given: str, param: str) -> str:
    """Every string that the result matches as a whole, `given` matches too."""
    try:
        pattern = "".join(_piece(piece) for piece in _PIECE.finditer(given))
        re.compile(pattern)
        _check_loops(pattern)
    except (re.error, RecursionError):
        raise InvalidRequest(f"`{param}` has a `pattern` that is not valid.", param=param) from None
    except ValueError as error:
        message = f"`{param}` has a `pattern` with {error}, which this engine cannot enforce."
        raise Unsupported(message, param=param) from None
    is_beginning = given.startswith("^") and not given.endswith("$") and "|" not in given
    rest = _piece_of(".") + "*" if is_beginning or not pattern else ""
    return f"^{pattern}{rest}$"


def _check_loops(pattern: str) -> None:
    """The compiler cannot repeat without end what may be empty, as `(a*)*` does."""
    # Open groups > alternatives > items. Each is 0 if it cannot be empty, else its repeats of emptiness.
    groups: list[list[list[int]]] = [[[]]]
    for piece in _PIECE.finditer(pattern):
        items = groups[-1][-1]
        if count := piece["count"]:
            if items[-1] and count.endswith(("*", "+", ",}")):
                raise ValueError("an endless repeat of what may be empty")
            items[-1] *= int([1, *re.findall(r"\d+", count)][-1])
            if items[-1] > _MAX_EMPTY_REPEATS:
                raise ValueError(f"more than {_MAX_EMPTY_REPEATS} repeats of what may be empty")
            items[-1] = items[-1] or bool(re.match(r"[*?]|\{0+\b", count))
        elif piece[0] == "(":
            groups.append([[]])
        elif piece[0] == "|":
            groups[-1].append([])
        elif piece[0] == ")":
            closed = groups.pop()
            groups[-1][-1].append(max((max(one, default=1) for one in closed if all(one)), default=0))
        else:
            items.append(0)


def _piece(piece: re.Match[str]) -> str:
    if count := piece["count"]:
        if any(int(number) > MAX_COUNT for number in re.findall(r"\d+", count)):
            raise ValueError(f"a count above {MAX_COUNT}")
        return count
    if piece["set"]:
        negated = piece[0][1] == "^"
        members = re.sub(_ESCAPE + r"|\[", lambda one: _member(one[0]), piece[0][1 + negated : -1])
        members = re.sub(r"^-|-$", r"\\x2d", members)
        return f"[^{_NOT_IN_A_STRING}{members}]" if negated else f"[{members}]"
    return "(" if piece["group"] else _piece_of(piece[0])


def _piece_of(text: str) -> str:
    if text in ("^", "$"):
        return ""
    if text in ("[", "\\"):
        raise re.error("it is left open")
    if text in ("|", ")") or (text.isalnum() and text.isascii()):
        return text
    if text == "(":
        raise ValueError("a look-around or a flag")
    if text in (".", r"\D", r"\W", r"\S"):
        return f"[^{_NOT_IN_A_STRING}{_CLASSES.get(text[-1].lower(), '')}]"
    if text in ('"', r"\"", "\\\\", r"\n", r"\r", r"\t"):  # as JSON writes them
        return rf"([\x5c][{_member(text[-1])}])"
    return f"[{_member(text)}]"


def _member(text: str) -> str:
    """One character or escape, as it stands between brackets."""
    last = text[-1]
    if len(text) > 2 or text in (r"\n", r"\r", r"\t"):
        return text
    if len(text) == 2 and last.isalnum():
        if last not in _CLASSES:
            raise ValueError(text)
        return _CLASSES[last]
    return rf"\x{ord(last):02x}" if last.isascii() else last
