"""What llama-server's output and errors mean."""

from engine.backends.common import ggml_log
from engine.runtime.diagnosis import Cause, Patterns

PATTERNS = Patterns(
    causes=(
        *ggml_log.CAUSES,
        (Cause.FLAG, r"error while handling (argument|environment)"),
        (Cause.TEMPLATE, r"chat template parsing error|failed to parse (the )?chat template"),
        (Cause.ADAPTER, r"failed to (load|apply) lora"),
    ),
    notes=ggml_log.NOTES,
    load=(r"(main|srv +\w+): model loaded|listening on http",),
    error=(
        r"exiting due to (model loading|HTTP server) error|load_model: failed to load model",
        r"^error: invalid argument: |^error while handling argument |GGML_ASSERT\(.*\) failed",
        r"INFO exited: llama",
    ),
    info=(r"load_model: (loading model|initializing)",),
    overflows=(
        r"\((?P<prompt>\d+) tokens\) (exceeds|is larger than) the \w+ context size \((?P<limit>\d+) tokens\)",
        r"input \((?P<prompt>\d+) tokens\) is too large.{0,80}batch size: (?P<limit>\d+)",
    ),
    shared_failures=("context size has been exceeded",),
    templates=(
        r"Jinja Exception|While executing|Unable to generate parser for this template|by the chat template",
        r"2 or more assistant messages|Cannot continue an assistant message|prefill is incompatible",
    ),
    tool_schemas=(
        r"JSON schema (conversion failed|error)|Unrecognized schema",
        r"Failed to (initialize samplers|parse grammar)",
    ),
    mistakes=(
        r"^Failed to parse (messages|tools|tool call arguments)",
        r"^\[json\.exception\.(type_error|out_of_range)|^(Missing|Invalid|Expected|Unsupported|Cannot use) "
        r"|^Unknown ",
        r"input is not supported|^Failed to (load|download) (image|audio|media)",
        r"must be an? (string|list|array|non-empty)|contains invalid tokens|Empty prompt|Failed to tokenize",
    ),
    wrong_model=(r"server does not support (embeddings|reranking)|context does not (support )?logits",),
)
