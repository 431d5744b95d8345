"""Joins `minLength` and `maxLength` into a pattern, since the engines ignore them beside one."""

import math

from engine.backends.common.constraints.patterns import EMPTY, Choice, Node, Repeat, Sequence, width

# How many ways of sharing the length among a pattern's parts are offered. The sampler follows all at once.
_WAYS = 64
_COUNTS = (1, 2, 4, 8, 16)  # of a repeated item that varies in length: each count is an option


def within(node: Node, least: int, most: float, ways: int = _WAYS) -> Node | None:
    """Strings of the pattern with a length in this range, or None if there are none.

    It has all of them where one part varies in length, and most of them where several do.
    """
    shortest, longest = width(node)
    if least <= shortest and longest <= most:
        return node
    if max(least, shortest) > min(most, longest):
        return None
    match node:
        case Choice(items):
            return _any_of([within(item, least, most, ways) for item in items])
        case Sequence(items):
            return _sequence_within(items, least, most, ways)
        case Repeat():
            return _repeat_within(node, least, most, ways)
    return None


def _any_of(options: list[Node | None]) -> Node | None:
    found = tuple(option for option in options if option)
    return Choice(found) if found else None


def _varies(node: Node) -> bool:
    shortest, longest = width(node)
    return shortest != longest


def _varying_parts(node: Node) -> int:
    return sum(map(_varying_parts, node.items)) if isinstance(node, Sequence) else _varies(node)


def _sequence_within(items: tuple[Node, ...], least: int, most: float, ways: int) -> Node | None:
    """Each span of lengths for the first part that varies, with what that leaves for the parts after it."""
    place = next(index for index, item in enumerate(items) if _varies(item))
    before = Sequence(items[:place])
    after = Sequence(items[place + 1 :])
    least -= width(before)[0]
    most -= width(before)[0]
    first = int(max(width(items[place])[0], least - width(after)[1]))
    last = min(width(items[place])[1], most - width(after)[0])
    count = round(ways ** (1 / _varying_parts(after))) if _varies(after) else 1
    options: list[Node | None] = []
    for low, high in _spans(first, last, count, enough=least):
        head = within(items[place], low, high, ways // count)
        tail = within(after, least - low, most - high if most < math.inf else most, ways // count)
        if head and tail:
            options.append(Sequence((before, head, tail)))
    return _any_of(options)


def _spans(first: int, last: float, count: int, enough: int) -> list[tuple[int, float]]:
    """The lengths from `first` to `last` in pieces. With no last, those from `enough` on are one piece."""
    if count == 1:
        return [(first, last)]
    end = int(last) if last < math.inf else max(enough, first)
    starts = sorted({first + (end - first + 1) * index // count for index in range(count)})
    ends = [*(start - 1 for start in starts[1:]), last]
    return list(zip(starts, ends, strict=True))


def _repeat_within(node: Repeat, least: int, most: float, ways: int) -> Node | None:
    shortest = width(node.item)[0]
    top = node.most if most == math.inf else min(node.most, most // max(shortest, 1))
    if not _varies(node.item):
        bottom = max(node.least, math.ceil(least / shortest))
        return Repeat(node.item, bottom, top) if bottom <= top else None
    # A few long items, or more and shorter ones.
    options: list[Node | None] = [EMPTY] if least <= 0 and not node.least else []
    for count in sorted({int(min(max(count, node.least), top)) for count in _COUNTS} - {0}):
        bottom = max(node.least, count // 2 + 1)
        longest = most // count if most < math.inf else most
        item = within(node.item, math.ceil(least / bottom), longest, max(ways // 8, 1))
        if item:
            is_open = count == _COUNTS[-1] and most == math.inf
            options.append(Repeat(item, bottom, top if is_open else count))
    return _any_of(options)
