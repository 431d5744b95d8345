"""What happened to one job, for its log line and for metrics."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Trace:
    """Times are `time.perf_counter()` readings; None is what has not happened."""

    received: float = field(default_factory=time.perf_counter)
    sent: float | None = None  # the job got a slot in the engine
    first_token: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def summary(self) -> str:
        now = time.perf_counter()
        parts = [f"total {now - self.received:.2f} s"]
        if self.sent is not None:
            parts.append(f"wait {(self.sent - self.received) * 1e3:.0f} ms")
            if self.first_token is not None:
                parts.append(f"first token {(self.first_token - self.sent) * 1e3:.0f} ms")
            if self.completion_tokens:
                rate = self.completion_tokens / (now - self.sent)
                parts.append(f"{self.completion_tokens} tokens, {rate:.1f} tokens/s")
        return ", ".join(parts)


# The platform sets it and the engine fills it in, so a handler between them need not pass it on.
current: ContextVar[Trace | None] = ContextVar("trace", default=None)
