"""Every route that a job may name, with what each layer needs to know about it."""

import enum
import re
from typing import NamedTuple

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MODELS = "/v1/models"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
ONE_MODEL = f"{MODELS}/"  # and then its name, which may hold slashes
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
AS_CHAT = (MESSAGES, COUNT_TOKENS, RESPONSES)  # Stoker can answer these by way of chat
RERANK_V2 = "/v2/rerank"
TOKENIZE = "/tokenize"
RERANK = ("/v1/rerank", "/rerank", RERANK_V2)
GENERATE = "/generate"
GENERATE_STREAM = "/generate_stream"
INFO = "/info"
ROOT = "/"
TGI_ROUTES = (GENERATE, GENERATE_STREAM, INFO, ROOT)


class Dialect(enum.Enum):
    OPENAI = enum.auto()
    ANTHROPIC = enum.auto()
    TGI = enum.auto()
    VLLM = enum.auto()  # legacy vLLM's, which shares /generate with TGI's
    TOKENS = enum.auto()  # worker-vllm's older output, for jobs that name no route


class Task(enum.Enum):
    """What a model is for. The value is the setting that names such a model."""

    GENERATION = "MODEL_NAME"
    EMBEDDING = "EMBEDDING_MODEL"
    RERANK = "RERANK_MODEL"

    @property
    def label(self) -> str:
        return self.name.lower()


class Route(NamedTuple):
    dialect: Dialect = Dialect.OPENAI
    method: str = "POST"
    streams: bool = False  # a job may ask for a stream
    last_events: tuple[str, ...] = ()  # the stream's events have names, and one of these ends it
    takes_input: bool = False  # the body has a field called `input`
    runs_model: bool = True
    task: Task | None = None  # None if any model can answer


# The routes that the engine classes take. TGI's are translated to completions before the handler.
ENGINE_ROUTES = {
    MODELS: Route(method="GET", runs_model=False),
    CHAT: Route(streams=True, task=Task.GENERATION),
    COMPLETIONS: Route(streams=True, task=Task.GENERATION),
    EMBEDDINGS: Route(takes_input=True, task=Task.EMBEDDING),
    RESPONSES: Route(
        streams=True,
        last_events=("response.completed", "response.incomplete"),
        takes_input=True,
        task=Task.GENERATION,
    ),
    MESSAGES: Route(Dialect.ANTHROPIC, streams=True, last_events=("message_stop",), task=Task.GENERATION),
    COUNT_TOKENS: Route(Dialect.ANTHROPIC, runs_model=False, task=Task.GENERATION),
    **dict.fromkeys(RERANK, Route(task=Task.RERANK)),
    TOKENIZE: Route(runs_model=False),
}
ROUTES = ENGINE_ROUTES | {
    GENERATE: Route(Dialect.TGI),
    GENERATE_STREAM: Route(Dialect.TGI, streams=True),
    INFO: Route(Dialect.TGI, method="GET", runs_model=False),
    ROOT: Route(Dialect.TGI, streams=True),
}
OTHER = Route(streams=True)  # what is assumed of one of an engine's own routes

# OpenAI's routes that take a file, answer with one, or open a WebSocket. Nothing can open them.
_NOT_JSON = re.compile(r"(/v1)?/(audio|files|uploads|batches|realtime|videos|images/(edits|variations))(/|$)")


def advice_on(path: str) -> str:
    """What to do about a route that is not served."""
    if _NOT_JSON.match(path):
        return (
            "Stoker carries only JSON, so it cannot serve routes for audio or files. "
            f"If the model reads audio or images, send them inside a message to {CHAT}."
        )
    if f"/v1{path}" in ROUTES:
        return f"Call /v1{path}: OpenAI clients take a base URL that ends in /v1."
    if path.startswith("/v1/") and path.removeprefix("/v1") in ROUTES:
        return f"Call {path.removeprefix('/v1')}: this client takes a base URL without /v1."
    tidied = "/" + path.strip("/ ").lower()
    if tidied != path and tidied in ROUTES:
        return f"Call {tidied}."
    return (
        f"The usual one is {CHAT}. If the engine has this route and it speaks JSON, "
        "list it in EXTRA_ROUTES, and in ALLOWED_ROUTES if that is set."
    )
