"""The fields of a request that are not plain text. Every string in any other field is."""

import re
from typing import NamedTuple

from utils.routes import COUNT_TOKENS, MESSAGES, RESPONSES

# A word in lower case, or a list of them.
OPTIONS = frozenset(
    {
        *("type", "status", "phase", "tool_choice", "function_call", "mode", "execution", "syntax"),
        *("allowed_callers", "detail", "format", "ttl", "include", "modalities", "service_tier", "verbosity"),
        *("reasoning_effort", "effort", "summary", "generate_summary", "reasoning_format", "display"),
        *("truncation", "truncation_side", "prompt_cache_retention", "samplers", "encoding_format"),
        *("embed_dtype", "endianness", "input_type", "embedding_types", "guided_decoding_backend"),
    }
)
IDS = frozenset({"id", "call_id", "tool_call_id", "tool_use_id", "file_id", "namespace", "tool_name"})
# Strings that a program compares or looks up.
LITERALS = frozenset(
    {
        *("stop", "stop_sequences", "guided_choice", "choice", "bad_words", "dry_sequence_breakers"),
        *("preserved_tokens", "response_fields", "media_type", "truncation_direction", "keep_alive"),
        *("user", "safety_identifier", "prompt_cache_key", "cache_salt", "request_id"),
    }
)
# Objects of such strings, which the model does not read.
LABELS = frozenset({"metadata", "client_metadata", "context_management"})
MODELS = frozenset({"model", "adapter_id"})
CODE = frozenset(
    {
        *("grammar", "guided_grammar", "guided_regex", "regex", "whitespace_pattern", "structural_tag"),
        *("guided_whitespace_pattern", "chat_template"),
    }
)
SCHEMAS = frozenset({"schema", "parameters", "input_schema", "output_schema", "guided_json", "json"})
# JSON of the caller's own design.
DATA = frozenset({"arguments", "action", "operation", "input_examples", "variables"})
# Ciphertext, which only the API's maker can read.
SEALED = frozenset({"signature", "encrypted_content", "encrypted_index"})
# In these, `name` is a tool's or a schema's. Elsewhere it may be a person's.
HOLDS_A_NAME = frozenset(
    {
        *("function", "functions", "function_call", "custom", "tools", "tool_choice"),
        *("json_schema", "format", "definition", "reference", "remove"),
    }
)
TURNS = frozenset({"messages", "input"})
PROMPTS = frozenset({"prompt", "suffix", "input", "inputs", "content", "query", "documents", "texts"})
TOKEN_IDS = re.compile(r"(prompt_|input_)?(tokens|token_ids)|(input|prompt)_ids|context")

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
TEXT_PARTS = ("text", "input_text", "output_text")
FILE_PARTS = ("file", "input_file", "document")
BARE_MEDIA = frozenset({"multimodal_data", "image", "images"})  # llama.cpp's and Ollama's, with no part


class Parts(NamedTuple):
    """The types of part that an API knows. The model gets a part of any other type as text."""

    media: tuple[str, ...]  # these hold a picture, audio or video
    containers: tuple[str, ...]  # these hold further parts. A turn of chat has no type


CHAT_PARTS = Parts(
    (
        "image_url",
        "image",
        "input_image",
        "image_embeds",
        "input_audio",
        "audio_url",
        "input_video",
        "video_url",
    ),
    ("", "message"),
)
PARTS = {
    **dict.fromkeys(
        (MESSAGES, COUNT_TOKENS), Parts(("image",), ("", "message", "tool_result", "search_result"))
    ),
    RESPONSES: Parts(
        ("input_image", "input_audio"), ("", "message", "function_call_output", "custom_tool_call_output")
    ),
}
MEDIA_FIELDS = frozenset({*CHAT_PARTS.media, "source", "url", "data"})
