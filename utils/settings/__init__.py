"""The settings of the worker and its engine, each declared once."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, PositiveInt, ValidationInfo, field_validator

from utils import volumes
from utils.routes import ROUTES
from utils.settings import other_workers, shell
from utils.settings.environ import Borrowed, Flag, Items, Lower, SettingsGroup, Words, check_items, clean
from utils.settings.environ import setting as setting
from utils.settings.server import ServerSettings as ServerSettings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOLUME = Path("/runpod-volume")
_MAX_GPU_GB = 1000  # a larger figure is megabytes, given by mistake
_PATH = re.compile(r"(/[\w-][\w.-]*)+", re.ASCII)


def _user_cache() -> Path:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "stoker"


def _engine_name(value: str) -> str:
    name = value if ":" in value else value.lower()
    return "llama.cpp" if re.fullmatch(r"llama[-_. ]?cpp", name) else name


def token_count(value: Any) -> Any:
    """vLLM's spellings of a context: 8k is 8,000, 8K is 8,192, and auto, 0 or -1 leave it to the engine."""
    if not isinstance(value, str):
        return value
    short = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)
    if short:
        return int(float(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
    if re.fullmatch(r"\d{1,3}(,\d{3})+", value):  # as Stoker prints it
        return value.replace(",", "")
    return None if value.lower() in ("auto", "0", "-1") else value


def gigabytes(value: Any) -> Any:
    """`24`, `24GB`, `24,48` or `2x24`, as one figure for each GPU."""
    if not isinstance(value, str):
        return value
    sizes: list[float] = []
    parts = re.split(r"[,;+]", value)
    for position, part in enumerate(parts, 1):
        found = re.fullmatch(r"\s*(?:([1-9]\d?)\s*[x×*]\s*)?(\d+\.?\d*)\s*(g|gi?b)?\s*", part, re.I | re.A)
        if not found or not 0 < float(found[2]) <= _MAX_GPU_GB:
            what = f"item {position}, {part.strip()!r}," if len(parts) > 1 else "it"
            raise ValueError(
                f"{what} must be gigabytes, up to {_MAX_GPU_GB}, such as 24, or 2x24 for two GPUs"
            )
        sizes += [float(found[2])] * int(found[1] or 1)
    return sizes


def _level_name(value: str) -> str:
    return "warning" if value.lower() == "warn" else value.lower()


def _side_arguments(value: Any) -> Any:
    assigned = shell.variables(value) if isinstance(value, str) else None
    if assigned:
        names = ", ".join(assigned)
        raise ValueError(f"it cannot set a variable ({names}) for one engine alone. Use the engine's flag")
    return shell.arguments(value)


Arguments = Annotated[tuple[str, ...], BeforeValidator(shell.arguments)]
SideArguments = Annotated[tuple[str, ...], BeforeValidator(_side_arguments)]


class Settings(SettingsGroup):
    """Model, engine and worker"""

    model_name: str | None = setting(
        None,
        "A Hub repository, `repository:QUANT`, `repository/path/file.gguf`, a local file or folder, "
        "or an Ollama name. A PEFT adapter [brings its base model](own-weights.md).",
        f"`{DEMO_MODEL}` if no model is named, except on a platform",
    )
    base_model: str | None = setting(
        None,
        "The model to serve the adapter in `MODEL_NAME` on. It takes the forms of `MODEL_NAME`.",
        "the one that the adapter names",
    )
    embedding_model: str | None = setting(
        None, "A second model, for [embeddings](retrieval.md). It takes the forms of `MODEL_NAME`."
    )
    rerank_model: str | None = setting(None, "A third model, for [reranking](retrieval.md), likewise.")
    model_revision: str | None = setting(None, "The branch, tag or commit of `MODEL_NAME`.", "`main`")
    hf_token: str | None = setting(None, "Hub token, for gated and private models.", repr=False)
    served_model_name: str | None = setting(None, "The model name that clients see.", "from `MODEL_NAME`")
    lora_adapters: Items = setting(
        (), "PEFT or GGUF adapters as `name=source`, comma-separated. A source has the forms of `MODEL_NAME`."
    )
    lora_sources: Items = setting(
        (),
        "Folders and Hub owners, comma-separated. A job may name any adapter in them, which is then "
        "[loaded on demand](own-weights.md#adapters-on-demand).",
    )
    max_loaded_adapters: int = setting(8, "Most adapters from `LORA_SOURCES` that stay loaded.", gt=0, le=256)
    extra_models: Items = setting(
        (),
        "[More chat models](own-weights.md#several-models) as `name=model`, comma-separated. "
        "They are swapped if they do not fit together.",
    )
    extra_model_args: SideArguments = setting((), "`ENGINE_ARGS` for each of `EXTRA_MODELS`.", repr=False)
    swap_wait: float = setting(
        60, "Seconds after which a busy model or adapter gives way to one that jobs wait for.", ge=0
    )
    trust_remote_code: Flag = setting(False, "Let vLLM or TGI run Python code from the model's repository.")
    max_model_len: Annotated[PositiveInt | None, BeforeValidator(token_count)] = setting(
        None,
        "Most tokens for one request, on every engine. `8k` is 8,000 and `8K` 8,192; `auto` is unset.",
        "[what fits](memory.md) the GPU; on a CPU, the model's, up to 8192 for each slot "
        "on llama.cpp and Ollama",
    )
    gpu_memory_gb: Annotated[tuple[float, ...], BeforeValidator(gigabytes)] = setting(
        (),
        "The GPU memory that the worker may use, such as `24`; for several GPUs, `24,48` or `2x24`.",
        "what is free on the GPUs that the engine can use",
    )
    allow_cpu: Flag = setting(False, "On a platform, run on the CPU if the engine cannot use the GPU.")
    engine: Annotated[str, BeforeValidator(_engine_name)] = setting(
        "llama.cpp",
        "`llama.cpp`, `vllm`, `ollama`, `tgi`, or `module:Class` for yours. An image sets its own.",
    )
    engine_command: Words = setting(
        (),
        "The program to start, shell-split. Flags after an engine's own program count as `ENGINE_ARGS`.",
        "found on `PATH`; llama.cpp and Ollama are otherwise installed into the cache",
        repr=False,
    )
    engine_args: Arguments = setting(
        (),
        "More engine flags, or a whole command from a guide. They are "
        "[read as a shell would](engines.md#flags) and win over Stoker's own, except host and port.",
        repr=False,
    )
    engine_url: str | None = setting(
        None, "Use a server that already runs, with or without `/v1`, and start none.", repr=False
    )
    embedding_args: SideArguments = setting((), "`ENGINE_ARGS` for the embedding model's engine.", repr=False)
    embedding_url: str | None = setting(None, "`ENGINE_URL` for embeddings.", repr=False)
    embedding_api_key: str | None = setting(None, "`ENGINE_API_KEY` for embeddings.", repr=False)
    rerank_args: SideArguments = setting((), "`ENGINE_ARGS` for the reranker's engine.", repr=False)
    rerank_url: str | None = setting(None, "`ENGINE_URL` for reranking.", repr=False)
    rerank_api_key: str | None = setting(None, "`ENGINE_API_KEY` for reranking.", repr=False)
    engine_api_key: str | None = setting(None, "Bearer key sent to the main model's engine.", repr=False)
    max_concurrency: int | None = setting(
        None,
        "Most requests inside the engine at once. An engine that Stoker starts gets up to so many slots.",
        "what fits the GPU, or what the engine reports; else 8 (2 on a CPU, 64 for vLLM and TGI)",
        gt=0,
        le=4096,
    )
    share_prefixes: Flag = setting(
        True,
        "On llama.cpp, [compute a prefix once](performance.md#shared-prefixes) for jobs that share it.",
    )
    ngram_speculation: Flag = setting(
        False, "Have llama.cpp or vLLM [draft tokens](performance.md#speculation) from text that it has seen."
    )
    preload_weights: Annotated[Literal["auto", "cache", "copy", "off"], Lower] = setting(
        "auto",
        "How weights are [read ahead](performance.md#slow-volumes): into the page `cache`, as a local "
        "`copy`, or `off`. `auto` chooses on a network volume, and leaves a local disk alone.",
    )
    prefetch: int | None = setting(
        None,
        "Most queue jobs taken ahead of a free slot; 0 for none.",
        "as many as slots come free in the queue's round trip",
        ge=0,
        le=4096,
    )
    max_polls: int = setting(
        4, "Most polls of the queue that are open at once under a backlog. The stock SDK has 1.", gt=0, le=64
    )
    default_max_tokens: int = setting(
        1024, "Token limit for text completions that name none. Chat runs to its end.", gt=0
    )
    extra_routes: Items = setting(
        (), "More engine routes that jobs may call, comma-separated, such as `/detokenize`."
    )
    allowed_routes: Items = setting(
        (), "The only [routes](jobs.md#routes) that callers may use, comma-separated.", "all"
    )
    private_media_hosts: Items = setting(
        (),
        "Hosts on the worker's own network from which a job's images may be fetched, comma-separated: "
        "names, addresses, or ranges such as `10.0.0.0/8`.",
        "none; public hosts need no entry",
    )
    output_format: Annotated[Literal["openai", "tokens"], Lower] = setting(
        "openai", "`tokens` answers `prompt` and `messages` jobs with worker-vllm's older `choices[].tokens`."
    )
    generate_delimiter: Annotated[Literal["newline", "nul"], Lower] = setting(
        "newline", "What ends each object in a legacy vLLM `/generate` stream: `newline` or `nul`."
    )
    startup_timeout: float = setting(1200, "Seconds that the engine may take to become ready.", gt=0)
    stall_timeout: float = setting(
        300, "Seconds with no progress after which the engine is checked for a hang.", gt=0
    )
    request_timeout: float | None = setting(
        None,
        "Seconds to wait for a reply that the engine sends in one piece.",
        "`STALL_TIMEOUT` if that is set, else 3600",
        gt=0,
    )
    post_timeout: float = setting(
        15, "Seconds that the queue may take to accept a post, plus 4 for each megabyte.", gt=0
    )
    shutdown_timeout: float = setting(30, "Seconds that running jobs get to finish after SIGTERM.", ge=0)
    max_restarts: int = setting(
        3,
        "Times in an hour that a dead or hung engine is started again before the worker exits. "
        "Restarts that one request caused do not count.",
        ge=0,
    )
    report_startup_error: Flag = setting(
        True, "Fail one waiting job with the cause of a failed start, unless this machine is to blame."
    )
    worker_loop: Annotated[Literal["stoker", "sdk"], Lower] = setting(
        "stoker", "`sdk` leaves scheduling to the stock `runpod.serverless.start`."
    )
    stoker_cache: Path | None = setting(
        None,
        "Folder for downloads, conversions and installed engines.",
        "`/runpod-volume/stoker` if the volume is writable, else the user's cache folder",
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_level_name)] = (
        setting("info", "`debug`, `info`, `warning` or `error`.")
    )
    log_format: Annotated[Literal["text", "json"], Lower] = setting(
        "text",
        "`json` writes each line as an object, and [a job's](queue-worker.md#the-log) with its figures.",
    )
    log_content: Flag = setting(False, "Also log prompts and answers.")

    @classmethod
    def borrowed(cls, env: Mapping[str, str]) -> Borrowed:
        engine = clean(env.get("ENGINE")) or cls.model_fields["engine"].default
        return other_workers.borrowed(env, _engine_name(engine))

    @classmethod
    def load(cls, env: Mapping[str, str] | None = None) -> "Settings":
        """An engine's flags in ENGINE_COMMAND count as ENGINE_ARGS, or Stoker's own would beat them."""
        settings = super().load(env)
        program, flags = shell.split_program(settings.engine_command)
        if not flags:
            return settings
        moved = {"engine_command": program, "engine_args": (*flags, *settings.engine_args)}
        return settings.model_copy(update=moved)

    @field_validator("engine_url", "embedding_url", "rerank_url")
    @classmethod
    def _base_url(cls, url: str, info: ValidationInfo) -> str:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
            raise ValueError("it must look like http://127.0.0.1:8080")
        if parts.username:
            key_name = str(info.field_name).upper().replace("_URL", "_API_KEY")
            raise ValueError(f"put the credential in {key_name} instead")
        return re.sub(r"(?<!/)/[vV]1$", "", parts.geturl().rstrip("/"))

    @field_validator("extra_routes")
    @classmethod
    def _paths(cls, routes: tuple[str, ...]) -> tuple[str, ...]:
        """Each route is kept as typed, as it may hold a model's name, and in the engines' lower case."""
        check_items(routes, _PATH.fullmatch, "an exact path such as /detokenize")
        spellings = (spelling for route in routes for spelling in (route, route.lower()))
        return tuple(dict.fromkeys(spellings))

    @field_validator("allowed_routes")
    @classmethod
    def _known(cls, routes: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        known = (*ROUTES, *info.data.get("extra_routes", ()))

        def spellings(typed: str) -> list[str]:
            return [route for route in known if route.lower().strip("/") == typed.lower().strip("/")]

        check_items(routes, spellings, f"one of {', '.join(known)}")
        return tuple(dict.fromkeys(route for typed in routes for route in spellings(typed)))

    @property
    def cache_dir(self) -> Path:
        """Where this worker writes."""
        return _user_cache() if self.read_only_cache else self._named_cache()

    @property
    def read_only_cache(self) -> Path | None:
        """The cache, if it lies on a volume that workers cannot safely write to."""
        named = self._named_cache()
        return None if named == _user_cache() or volumes.is_safe_to_write(named) else named

    def _named_cache(self) -> Path:
        if self.stoker_cache:
            return self.stoker_cache.expanduser().absolute()
        return VOLUME / "stoker" if os.access(VOLUME, os.W_OK) else _user_cache()

    @property
    def reply_timeout(self) -> float:
        """Seconds to wait for a reply that is not streamed, during which silence is normal."""
        if self.request_timeout:
            return self.request_timeout
        return self.stall_timeout if self.is_set("stall_timeout") else 3600

    @property
    def delimiter(self) -> str:
        return "\0" if self.generate_delimiter == "nul" else "\n"

    def is_set(self, name: str) -> bool:
        return name in self.model_fields_set
