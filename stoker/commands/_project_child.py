"""What `batch` and `bench` ask of a project, in a child process because they may not import `utils`.

It runs in the project's folder, takes a task's name as its argument, and answers with one line of JSON.
`stoker/clients/project.py` is the other end.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from utils import logs, reaper
from utils.errors import StokerError
from utils.settings import DEMO_MODEL, Settings, environ

STOP_GRACE_S = 20  # for the handler's lifespans and the engines, once the client is gone

Answer = Callable[[dict[str, Any]], None]


def keys(answer: Answer) -> None:
    """The variables in .env that say which key goes where."""
    found = environ.dotenv()
    wanted = ("RUNPOD_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL")
    answer({name: environ.clean(found.get(name)) for name in wanted})


def models(answer: Answer) -> None:
    """Where the weights come from. A served name can stay the same when they change."""
    from engine.models.names import adapter_sources, named_sources

    settings = Settings.load()
    main = settings.model_name or ("ENGINE_URL" if settings.engine_url else DEMO_MODEL)
    if settings.model_revision:
        main += f"@{settings.model_revision}"
    if settings.base_model:
        main += f" on {settings.base_model}"
    adapters = {name: f"{main} with {source}" for name, source in adapter_sources(settings).items()}
    named = adapters | named_sources("EXTRA_MODELS", settings.extra_models)
    answer(
        {
            "main": logs.masked(main, ()),
            "embedding": logs.masked(settings.embedding_model or main, ()),
            "named": {name: logs.masked(source, ()) for name, source in named.items()},
            "loads_on_demand": bool(settings.lora_sources),
        }
    )


def serve(answer: Answer) -> None:
    """Run `stoker serve` on a free port of loopback, until standard input ends."""
    reaper.watch(os.getpid())  # ends whatever the handler has started, too
    threading.Thread(target=_stop_at_end_of, args=(_take_stdin(),), daemon=True).start()

    from engine.runtime import ports
    from stoker.commands.serve import command
    from stoker.web.listening import LOOPBACK

    settings = Settings.load()
    if settings.log_level != "debug" and not settings.log_content:
        # The client reports each failed row itself, and nobody else calls this address.
        logging.getLogger("stoker.jobs").setLevel(logging.ERROR)
        logging.getLogger("stoker.requests").setLevel(logging.ERROR)
        logging.getLogger("stoker.http").setLevel(logging.WARNING)
    with ports.reserve(LOOPBACK) as reservation:
        port = str(reservation.getsockname()[1])
        os.environ["PORT_HEALTH"] = port
        answer({"url": f"http://{LOOPBACK}:{port}"})
        command(["--host", LOOPBACK, "--port", port], prog_name="stoker serve")


def _take_stdin() -> int:
    """Standard input under another number, so that the handler cannot read from it."""
    taken = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return taken


def _stop_at_end_of(pipe: int) -> None:
    """Only the client can write to the pipe, so it ends when the client does, even by SIGKILL."""
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_GRACE_S)
    reaper.signal_group(os.getpid(), signal.SIGKILL)


def main() -> None:
    _, task = sys.argv
    to_client = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a handler prints must not get among the client's results

    def answer(value: dict[str, Any]) -> None:
        with to_client:
            print(json.dumps(value), file=to_client)

    try:
        {"keys": keys, "models": models, "serve": serve}[task](answer)
    except StokerError as error:
        answer({"error": error.message})
