"""The settings of the Vast.ai worker. Vast's own variables are checked in sdk.py."""

from pathlib import Path
from typing import Literal

from utils.settings import setting
from utils.settings.environ import Items, SettingsGroup

BenchmarkRoute = Literal["/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/generate"]
_BUILT_IN = "the engine's own lines"


class VastSettings(SettingsGroup):
    """Vast.ai"""

    vast_max_queue_time: float = setting(
        600, "Seconds of expected wait above which an OpenAI or Anthropic route answers 429.", gt=0
    )
    vast_tgi_max_queue_time: float = setting(
        60, "The same for `/generate`, `/generate_stream` and TGI's other routes.", gt=0
    )
    vast_default_workload: int = setting(
        256, "Tokens counted for each answer of a request that names no limit.", gt=0
    )
    vast_max_workload: int = setting(
        8192, "Most tokens that one request counts as. It does not limit the answer.", gt=0
    )
    vast_benchmark_route: BenchmarkRoute | None = setting(
        None,
        "The route that the start-up benchmark calls: `/v1/completions`, `/v1/chat/completions`, "
        "`/v1/embeddings` or `/generate`.",
        "`/v1/completions`, or `/generate` for TGI; else a route that is open and has a model",
    )
    vast_benchmark_words: int = setting(250, "Random words in each benchmark prompt.", gt=0, le=100_000)
    vast_benchmark_tokens: int | None = setting(
        None, "Tokens that each benchmark request asks for.", "500; 128 for TGI", gt=0, le=100_000
    )
    vast_benchmark_concurrency: int | None = setting(
        None, "Benchmark requests at once.", "the engine's slots, up to 256; up to 50 for TGI", gt=0, le=4096
    )
    vast_benchmark_runs: int = setting(3, "Benchmark runs. The best one is the score.", gt=0, le=100)
    vast_log_file: Path | None = setting(
        None, "The log of the server at `ENGINE_URL`, read to notice at once that it has failed."
    )
    vast_log_load: Items = setting(
        (), "Texts, comma-separated, of which one must appear in that log before work starts.", _BUILT_IN
    )
    vast_log_error: Items = setting(
        (), "Texts, comma-separated, that say in that log that the server has failed.", _BUILT_IN
    )
    vast_log_info: Items = setting(
        (), "Texts, comma-separated, that mark that log's lines of progress, which are shown.", _BUILT_IN
    )
