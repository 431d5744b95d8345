"""A job's result, which repeats everything that it streamed, kept within RunPod's limit."""

from typing import Any

from stoker.dialects import merging
from stoker.platforms.runpod.outbox import MAX_RESULT_BYTES, too_large
from utils import deltas, jsonio, sse

# Streams shrink before they reach the limit for `/run`, the lower of RunPod's two.
MAX_VERBATIM_BYTES = 9_000_000


class Result:
    def __init__(self) -> None:
        self._outputs: list[bytes] = []  # as JSON
        self._size = 0
        self._shrink_at = MAX_VERBATIM_BYTES

    def has_room_for(self, output: bytes) -> bool:
        """If not, adding it shrinks the result, which takes up to a second."""
        return self._size + len(output) < self._shrink_at

    def add(self, output: bytes) -> None:
        """Raises TooLarge once the result can no longer fit."""
        self._outputs.append(output)
        self._size += len(output) + 1
        if self._size > self._shrink_at:
            self.shrink()
            if self._size > MAX_RESULT_BYTES:
                raise too_large(self._size)
            self._shrink_at = min(max(MAX_VERBATIM_BYTES, self._size + 2_000_000), MAX_RESULT_BYTES)

    def shrink(self) -> bool:
        """Join the deltas into fewer events of the same form. False if that gains nothing."""
        joined: list[Any] = []  # an Event for each part of a stream, and JSON for any other output
        for raw in self._outputs:
            output: Any = jsonio.loads(raw) if raw.startswith(b'"') else None
            for part in sse.decoded(output) if sse.is_framed(output) else [raw]:
                last = joined[-1] if joined else None
                both = merging.join_encoded(last, raw) if part is raw and isinstance(last, bytes) else None
                if both:
                    joined[-1] = both
                elif not (last and _join(last, part)):
                    joined.append(part)
        self._outputs = [part if isinstance(part, bytes) else _encoded(*part) for part in joined]
        before = self._size
        self._size = sum(len(output) + 1 for output in self._outputs)
        return self._size < before

    def body(self) -> bytes:
        return b'{"output":[%b]}' % b",".join(self._outputs)


def _encoded(name: str | None, data: Any) -> bytes:
    if not isinstance(data, bytes):
        return jsonio.dumps(sse.frame(data, name))
    lines = [f"event: {name}"] if name else []
    lines += [f"data: {line}" for line in data.decode().split("\n")]
    return jsonio.dumps("\n".join(lines) + "\n\n")


def _join(earlier: Any, later: Any) -> bool:
    """Add the later event to the earlier one, if both are deltas of the same thing."""
    if isinstance(earlier, bytes) or isinstance(later, bytes) or earlier.name != later.name:
        return False
    held = earlier.data
    new = later.data
    if not (isinstance(held, dict) and isinstance(new, dict)):
        return False
    if held.get("choices") and new.get("choices"):
        deltas.add(held, new)
        return True
    if "token" in new:
        return merging.join_tgi(held, new)
    return deltas.add_typed(held, new)
