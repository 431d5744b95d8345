"""What a caller submits, checked once against RunPod's rules."""

from dataclasses import dataclass
from typing import Any

from yarl import URL

from utils import jsonio
from utils.errors import InvalidRequest

WEEK_MS = 7 * 24 * 3600 * 1000
MAX_WEBHOOK_LENGTH = 8192
DEFAULT_EXECUTION_TIMEOUT_S = 600
DEFAULT_TTL_S = 24 * 3600


def pack(value: Any) -> bytes:
    """JSON to keep in memory. It is copied, since orjson allocates kilobytes even for a short result."""
    return bytes(memoryview(jsonio.dumps(value)))


@dataclass(frozen=True, slots=True)
class Submission:
    """Callers' JSON is kept as bytes, so that its length is what it costs in memory."""

    input: bytes
    webhook: str | None = None
    s3_config: bytes = b""
    execution_timeout_s: float = DEFAULT_EXECUTION_TIMEOUT_S
    ttl_s: float = DEFAULT_TTL_S
    caller: str | None = None  # the name of its key in API_KEYS

    @property
    def size(self) -> int:
        return len(self.input) + len(self.s3_config) + len(self.webhook or "")


def parse(body: dict[str, Any], caller: str | None = None) -> Submission:
    """Read the body of /run or /runsync, or raise InvalidRequest."""
    if not isinstance(body.get("input"), dict):
        raise InvalidRequest('`input` must be an object, as in {"input": {"prompt": "Hi"}}.', param="input")
    policy = _object(body, "policy")
    s3_config = _object(body, "s3Config")
    if not isinstance(policy.get("lowPriority"), bool | None):
        raise InvalidRequest("`policy.lowPriority` must be true or false.", param="policy.lowPriority")
    execution_timeout_s = _policy_seconds(policy, "executionTimeout", 5000)
    ttl_s = _policy_seconds(policy, "ttl", 10_000)
    return Submission(
        input=pack(body["input"]),
        webhook=_webhook(body.get("webhook")),
        s3_config=pack(s3_config) if s3_config else b"",
        execution_timeout_s=execution_timeout_s or DEFAULT_EXECUTION_TIMEOUT_S,
        ttl_s=ttl_s or DEFAULT_TTL_S,
        caller=caller,
    )


def _policy_seconds(policy: dict[str, Any], key: str, least_ms: int) -> float | None:
    if policy.get(key) is None:
        return None
    return seconds(policy[key], f"policy.{key}", least_ms, WEEK_MS)


def seconds(value: Any, name: str, least_ms: int, most_ms: int) -> float:
    """Convert a caller's milliseconds, or raise InvalidRequest."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not least_ms <= value <= most_ms:
        raise InvalidRequest(
            f"`{name}` must be a number of milliseconds from {least_ms} to {most_ms}.", param=name
        )
    return value / 1000


def _object(body: dict[str, Any], name: str) -> dict[str, Any]:
    value = body.get(name)
    if not isinstance(value, dict | None):
        raise InvalidRequest(f"`{name}` must be an object.", param=name)
    return value or {}


def _webhook(value: Any) -> str | None:
    if value is None or value == "":
        return None
    if isinstance(value, str) and len(value) <= MAX_WEBHOOK_LENGTH and value.isprintable():
        try:
            url = URL(value)
            if url.scheme in ("http", "https") and url.host and url.port:
                return value
        except ValueError:
            pass
    raise InvalidRequest(
        f"`webhook` must be an http or https URL of at most {MAX_WEBHOOK_LENGTH} characters.", param="webhook"
    )
