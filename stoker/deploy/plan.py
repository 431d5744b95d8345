"""The endpoint that the settings ask for: its request, its price, and how an existing one differs."""

import contextlib
import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from engine.models import names
from stoker.deploy import pools, trial, variables
from stoker.deploy.api import Api, Json
from stoker.deploy.options import Options
from stoker.deploy.pools import Pool
from stoker.deploy.sizing import Sizer
from utils import logs
from utils.errors import ConfigError
from utils.settings import Settings

MARK = "STOKER_DEPLOY"  # the variable by which an endpoint is known to be this command's
CUDA = {"llama.cpp": "12.8", "vllm": "13.0", "ollama": "12.8", "tgi": "12.4"}  # of the Dockerfile's bases

_NAME_CHARS = 60
_SPARE_DISK_GB = 10  # for compiled kernels, saved prefixes and a repository's small files
_USABLE_DISK_SHARE = 0.9  # the SDK ends a worker that has less than a tenth free
_UNSIZED_BYTES = 60 * 10**9
_SLOW_BYTES_PER_S = 50 * 10**6  # of a download or a conversion
_JOB_TIMEOUT_S = 600  # the console's default. The API's is half of it


@dataclass
class Plan:
    body: Json  # the request that would create the endpoint
    rows: list[tuple[str, str]]
    warnings: list[str]
    routes: list[str]  # for the test job, likeliest first


def default_name(model: str) -> str:
    """The same for each spelling of one model, whatever its revision."""
    with contextlib.suppress(ConfigError):  # an Ollama name, or one that the plan refuses
        ref = names.parse(model)
        if ref.repo:
            model = f"{ref.repo} {ref.inner} {ref.quant}"
    without_secrets = logs.masked(model, ()).partition("?")[0]
    name = "-".join(["stoker", *re.findall(r"[a-z0-9_.]+", without_secrets.lower())])
    if len(name) <= _NAME_CHARS:
        return name
    return f"{name[: _NAME_CHARS - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def make(name: str, env: Mapping[str, str], options: Options, api: Api, existing: Json | None) -> Plan:
    env = _with_engine(env, options.image)
    sent = variables.to_send(env, options)
    warnings = list(variables.warnings(env, sent))
    sizer = Sizer(sent, Settings.load(env).hf_token, options.gpu_count or 1)
    settings = sizer.settings
    cuda = options.min_cuda or CUDA.get(settings.engine, CUDA["llama.cpp"])
    chosen = _choose_pools(options, api, sizer, cuda, existing)

    weights_bytes = sizer.disk_bytes + (_UNSIZED_BYTES if sizer.unread else 0)
    disk_gb = options.disk_gb or math.ceil((weights_bytes / 1e9 + _SPARE_DISK_GB) / _USABLE_DISK_SHARE)
    # Longer than STARTUP_TIMEOUT, so that Stoker reports a stuck engine before RunPod ends the worker.
    start_minutes = math.ceil((settings.startup_timeout + weights_bytes / _SLOW_BYTES_PER_S) / 60) + 1
    sent = {variables.INIT_TIMEOUT: str(60 * start_minutes), **sent, MARK: "1"}
    jobs = min(_jobs_at_once(pool, sizer) for pool in chosen)
    body = {
        "name": name,
        "type": "QUEUE",
        "image": options.image,
        **({"registry": options.registry} if options.registry else {}),
        "gpu": _gpu_field(chosen, cuda),
        "disk": disk_gb,
        # A second worker starts only when the first one is full. This scaler takes no idleTimeout.
        "scaling": {"type": "REQUEST_COUNT", "requestCount": jobs},
        "workers": {"min": 0, "max": options.max_workers},
        "flashboot": "FLASHBOOT",
        "timeout": round(1000 * max(_JOB_TIMEOUT_S, settings.request_timeout or 0)),
        "env": dict(sorted(sent.items())),
    }
    warnings += _warnings(body, chosen, sizer, cuda)
    routes = trial.routes_for(sizer.tasks(), settings.allowed_routes)
    return Plan(body, _rows(body, chosen, sizer, cuda), warnings, routes)


def _choose_pools(options: Options, api: Api, sizer: Sizer, cuda: str, existing: Json | None) -> list[Pool]:
    if options.gpus:
        count = options.gpu_count or 1
        return pools.named(options.gpus, api.cards(count), sizer, cuda, count)
    current = (existing or {}).get("gpu") or {}
    return pools.cheapest(api.cards, sizer, cuda, options.gpu_count, in_use=current.get("pools", ()))


def _jobs_at_once(pool: Pool, sizer: Sizer) -> int:
    launch = pool.plan(sizer).launch
    if launch and launch.fit and launch.fit.pool:
        return sizer.jobs_at_once(launch.fit)
    if launch and launch.slots:
        return launch.slots
    return sizer.settings.max_concurrency or 1


def _gpu_field(chosen: list[Pool], cuda: str) -> Json:
    gpu = {"pools": [pool.id for pool in chosen], "count": chosen[0].count, "minCudaVersion": cuda}
    excluded = sorted(card for pool in chosen for card in pool.excluded)
    if excluded:
        gpu["excludedTypes"] = excluded
    return gpu


def _warnings(body: Json, chosen: list[Pool], sizer: Sizer, cuda: str) -> Iterator[str]:
    if sizer.locked and not sizer.unread and "HF_TOKEN" not in body["env"]:
        yield (
            f"{', '.join(sizer.locked)} is gated or private, and no token will be sent: unless the image "
            "holds the weights, the worker will fail. Add --send-hf-token or --hf-secret NAME."
        )
    for pool in chosen:
        if not pool.in_stock(cuda):
            yield f"{pool.id} is out of stock now."
    starts = [pool.plan(sizer) for pool in chosen]
    if sizer.unread or not all(start.fits for start in starts):
        yield f"Whether the model fits is not known. {sizer.unread}"
    if any(start.fit and start.fit.small_cache for start in starts):
        yield "The model only just fits, with a q8_0 cache. --gpu can name a larger card."
    if any(start.fit and start.fit.short_context for start in starts):
        yield "The model only just fits, with a short context. --gpu can name a larger card."
    if sizer.disk_bytes / 1e9 > body["disk"] * _USABLE_DISK_SHARE:
        yield f"--disk {body['disk']} is too small for {sizer.disk_bytes / 1e9:.1f} GB of downloads."


def _rows(body: Json, chosen: list[Pool], sizer: Sizer, cuda: str) -> list[tuple[str, str]]:
    """The request as a table for the user."""
    engine = sizer.settings.engine
    rows = [("Image", f"{body['image']}, taken to hold {engine} (ENGINE); CUDA {cuda} or newer")]
    for pool in chosen:
        start = pool.plan(sizer)
        cards = ", ".join(card["name"] for card in pool.cards)
        fit = f": {start.fit}" if start.fits else ""
        rows.append(("GPU", f"{pool.count} x {pool.id} ({cards}) at ${pool.price:.2f} an hour{fit}"))
    workers = body["workers"]["max"]
    jobs = body["scaling"]["requestCount"]
    dearest = max(pool.price for pool in chosen)
    weights = "weights of unknown size" if sizer.unread else f"{sizer.disk_bytes / 1e9:.1f} GB of weights"
    return [
        *rows,
        ("Workers", f"0 to {workers}, one for every {jobs} jobs, with FlashBoot"),
        (
            "Price",
            f"up to ${dearest:.2f} an hour while a worker runs, and ${dearest * workers:.2f} while all do",
        ),
        ("Disk", f"{body['disk']} GB, for {weights}"),
    ]


def changes(existing: Json, body: Json) -> Json:
    """The fields to PATCH. Each is sent whole, and `env` then replaces the endpoint's variables."""
    has = existing | {"workers": {key: existing["workers"][key] for key in body["workers"]}}
    if _placement(existing.get("gpu") or {}) == _placement(body["gpu"]):
        has["gpu"] = body["gpu"]
    changed = {key: value for key, value in body.items() if key != "type" and has.get(key) != value}
    if "gpu" in changed:  # the console may have set this list, which RunPod refuses beside minCudaVersion
        changed["gpu"] = body["gpu"] | {"allowedCudaVersions": []}
    return changed


def _placement(gpu: Json) -> list[object]:
    """What decides where a worker runs. A reply may order the lists otherwise, and hold more."""
    lists = (sorted(gpu.get(key) or ()) for key in ("pools", "excludedTypes", "allowedCudaVersions"))
    return [*lists, gpu.get("count") or 1, gpu.get("minCudaVersion")]


def _with_engine(env: Mapping[str, str], image: str) -> Mapping[str, str]:
    """A published image has its engine at the end of its tag."""
    tagged = next((name for name in CUDA if image.partition("@")[0].endswith((f"-{name}", f":{name}"))), None)
    engine = Settings.load({"ENGINE": env.get("ENGINE", tagged or "")}).engine
    if tagged and engine in CUDA and engine != tagged:
        raise ConfigError(f"ENGINE is {engine}, but the image's tag says {tagged}. Change one of them.")
    return {"ENGINE": tagged, **env} if tagged else env
