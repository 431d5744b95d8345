"""The numbers in a range, in a form that the engines enforce.

Their compiler has ranges for integers only, and patterns for strings only. So the model writes any other
bounded number as a string that begins with a raw tab, which no JSON string may hold. `unquoted` takes the
quotes and the tab off again.
"""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from engine.backends.common.constraints.patterns import Unenforceable

MAX_LISTED = 1000
_DIGITS = 15  # a float keeps this many
_LARGEST = 10**16 - 1  # the engines write no longer numbers
_MAX_ENDINGS = 25
_EXPONENTS = range(-30, 31)
_ALL = "0123456789"
_OPENING = '"\t'
_QUOTED = re.compile(f'{_OPENING}[^"]*"')
_JSON_WORD = re.compile(r"null|true|false|-?\d+(\.\d+)?([eE][-+]?\d+)?")

Digits = list[str]  # for each place in a number, the digits that may stand there


@dataclass(frozen=True)
class Bound:
    value: Fraction
    is_exclusive: bool = False


def _in_units(lower: list[Bound], upper: list[Bound], unit: Fraction) -> tuple[int, int]:
    """The first and the last whole number of `unit`s within the bounds."""
    last = _LARGEST // unit
    first = -last
    for bound in lower:
        units = bound.value / unit
        first = max(first, math.floor(units) + 1 if bound.is_exclusive else math.ceil(units))
    for bound in upper:
        units = bound.value / unit
        last = min(last, math.ceil(units) - 1 if bound.is_exclusive else math.floor(units))
    return first, last


def narrowed(lower: list[Bound], upper: list[Bound], step: Fraction | None) -> dict[str, Any] | None:
    """The engine's schema, or None if no number fits. Raises Unenforceable for a step."""
    is_bounded = bool(lower or upper)
    if step is None:
        return _any_decimal(lower, upper) if is_bounded else {"type": "number"}
    first, last = _in_units(lower, upper, step)
    if first > last:
        return None
    if step == 1 and not is_bounded:
        return {"type": "integer"}
    if step == 1:  # with both bounds, as the compiler miscounts from a lone one
        return {"type": "integer", "minimum": first, "maximum": last}
    if step.denominator == 1 and last - first < MAX_LISTED:
        return {"enum": [int(count * step) for count in range(first, last + 1)]}
    return _in_steps(first, last, step)


def _in_steps(first: int, last: int, step: Fraction) -> dict[str, Any] | None:
    """From `first` times the step to `last` times the step, as a quoted number."""
    places = next(places for places in itertools.count() if (step * 10**places).denominator == 1)
    if places > _DIGITS:
        raise Unenforceable(f"more than {_DIGITS} decimal places")
    size = int(step * 10**places)
    largest = (10**_DIGITS - 1) // size  # further digits would be lost in a float, and with them the step
    forms = []
    for sign, low, high in _by_sign(max(first, -largest), min(last, largest)):
        forms += [sign + _written(digits, places) for digits in _multiples(low, high, size)]
    return quoted(forms) if forms else None


def quoted(forms: list[str]) -> dict[str, Any]:
    """The schema of a quoted number. Each form is a pattern of some of the numbers."""
    return {"type": "string", "pattern": rf"^[\x09]({'|'.join(forms)})$"}


def forms_of(schema: dict[str, Any]) -> str | None:
    """The pattern within a schema that `quoted` made."""
    found = re.fullmatch(r"\^\[\\x09\](.*)\$", schema.get("pattern", ""))
    return found[1] if found else None


def form_of_value(value: Any) -> str | None:
    """A constant as a form for `quoted`, if `unquoted` would give it back."""
    if value is None or isinstance(value, bool):
        text = {None: "null", True: "true", False: "false"}[value]
    elif isinstance(value, int | float):
        text = repr(value)
    elif isinstance(value, str) and re.fullmatch(r"[\w /.-]+", value) and not _JSON_WORD.fullmatch(value):
        text = value
    else:
        return None
    return "".join(rf"[\U{ord(char):08x}]" for char in text)


def _by_sign(first: int, last: int) -> list[tuple[str, int, int]]:
    """The range as one or two ranges that are not negative, each with the sign to write before it."""
    sides = [("", max(first, 0), last), ("-", max(-last, 1), -first)]
    return [(sign, low, high) for sign, low, high in sides if low <= high]


def _any_decimal(lower: list[Bound], upper: list[Bound]) -> dict[str, Any] | None:
    """The range as a quoted number, with as many decimal places as a float of its size keeps."""
    sizes = [abs(bound.value) for bound in (*lower, *upper) if 0 < abs(bound.value) < 10**9]
    places = min(_DIGITS - 1 - math.floor(math.log10(max(sizes, default=1))), 40)
    one = 10**places
    forms = []
    for sign, low, high in _by_sign(*_in_units(lower, upper, Fraction(1, one))):
        forms += [sign + _written(digits, places) for digits in _between(low, high)]
        # An exponent may follow only what is in range without one, so that the model can always end there.
        mantissas = [_written(digits, places) for digits in _between(max(low, one), min(high, 10 * one - 1))]
        powers = [power for power in _EXPONENTS if _holds_decade(lower, upper, sign, power)]
        if mantissas and powers:
            exponents = "|".join(map(_exponent, powers))
            forms.append(f"{sign}({'|'.join(mantissas)})[eE]({exponents})")
    return quoted(forms) if forms else None


def _exponent(power: int) -> str:
    return f"-0?{-power}" if power < 0 else f"[+]?0?{power}"


def _holds_decade(lower: list[Bound], upper: list[Bound], sign: str, power: int) -> bool:
    """Whether every number with this sign and this exponent is in range."""
    start = Fraction(f"{sign}1e{power}")
    low, high = sorted((start, start * 10))
    is_above = all(low > one.value or (low == one.value and not one.is_exclusive) for one in lower)
    return is_above and all(high < one.value or (high == one.value and not one.is_exclusive) for one in upper)


def _between(low: int, high: int) -> list[Digits]:
    """Covers the whole numbers from `low` to `high`, which are not negative."""
    covers = []
    while low <= high:
        free = 0  # how many of the last digits may be any
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        *fixed, digit = list(str(low // 10**free))
        count = min(10 - int(digit), (high - low + 1) // 10**free)
        covers.append([*fixed, _ALL[int(digit) : int(digit) + count], *[_ALL] * free])
        low += count * 10**free
    return covers


def _multiples(first: int, last: int, size: int) -> list[Digits]:
    """Covers `size` times each number from `first` to `last`."""

    def one_by_one(counts: Iterable[int]) -> list[Digits]:
        return [list(str(count * size)) for count in counts]

    # If `size` divides a power of ten, the last `places` digits tell a multiple, whatever precedes them.
    places = next((places for places in range(_DIGITS) if 10**places % size == 0), None)
    if places is None or 10**places // size > _MAX_ENDINGS:
        if last - first >= MAX_LISTED:
            raise Unenforceable(f"more than {MAX_LISTED:,} multiples within its `minimum` and `maximum`")
        return one_by_one(range(first, last + 1))
    period = 10**places // size  # the number of endings
    low = max(math.ceil(Fraction(first, period)), 1)  # the heads from `low` to `high` take every ending
    high = (last + 1) // period - 1
    if low > high:
        return one_by_one(range(first, last + 1))
    edges = [*range(first, low * period), *range((high + 1) * period, last + 1)]
    endings: dict[str, str] = {}  # the last digits that may follow each start of an ending
    for count in range(period):
        ending = str(10**places + count * size)[1:]
        endings[ending[:-1]] = endings.get(ending[:-1], "") + ending[-1:]
    tails = [[*fixed, final] if final else [] for fixed, final in endings.items()]
    whole = [[*head, *tail] for head in _between(low, high) for tail in tails]
    return one_by_one(edges) + whole


def _written(digits: Digits, places: int) -> str:
    """As a pattern, with a point before the last `places` digits. Zeros at the end may be left out."""
    if not places:
        return _run(digits)
    digits = ["0"] * (places + 1 - len(digits)) + digits
    point = len(digits) - places
    needed = digits[point:]
    optional = ""
    free = 0
    while needed and needed[-1] == _ALL:
        needed.pop()
        free += 1
    if free:
        optional = f"[0-9]{{0,{free}}}"
    while len(needed) > 1 and "0" in needed[-1]:
        optional = f"([{needed.pop()}]{optional})?"
    fraction = f"[.]{_run(needed)}{optional}" if needed else f"[.][0-9]{{1,{free}}}"
    if all("0" in allowed for allowed in needed):
        fraction = f"({fraction})?"
    return _run(digits[:point]) + fraction


def _run(digits: Digits) -> str:
    """As a pattern."""
    pattern = ""
    for allowed, run in itertools.groupby(digits):
        count = len(list(run))
        pattern += "[0-9]" if allowed == _ALL else f"[{allowed}]"
        if count > 1:
            pattern += f"{{{count}}}"
    return pattern


def is_open(text: str) -> bool:
    """Whether the text ends within a quoted number, or where one may begin."""
    rest = _QUOTED.sub("", text)
    return _OPENING in rest or rest.endswith('"')


def unquoted(pieces: list[str]) -> list[str]:
    """The pieces of an answer's text, without the characters that quote its numbers."""
    text = "".join(pieces)
    dropped = set()
    for found in re.finditer(f'{_OPENING}([^"]*)"?', text):
        dropped.add(found.start() + 1)
        if _JSON_WORD.fullmatch(found[1]):
            dropped |= {found.start(), found.end(1)}
    places = itertools.count()
    return ["".join(char for char in piece if next(places) not in dropped) for piece in pieces]
