"""A plan and a live endpoint, as lines for the user."""

import json
from collections.abc import Callable, Iterator, Mapping

from engine import shares
from stoker.deploy import record, state, variables, watching
from stoker.deploy.api import Json, is_load_balancer
from stoker.deploy.plan import Plan
from stoker.deploy.sizing import USABLE_DISK_SHARE
from stoker.deploy.state import State
from stoker.project.bundle import PREFIX

Rows = list[tuple[str, str]]
Shown = Callable[[Mapping[str, str]], dict[str, str]]  # variables, with their secrets masked


def planned(plan: Plan, shown: Shown) -> list[str]:
    rows = [*_container(plan), *_gpus(plan), *_shape(plan.wanted, is_load_balanced=plan.is_load_balanced)]
    new = plan.volumes.to_create
    if new:
        rows.append(
            ("", f"It is created as {new['name']}, of {new['size']} GB, and bills until it is deleted")
        )
    lines = [f"Plan for {plan.wishes.name}", *_table(rows, plan.wanted, shown)]
    lines += [f"Warning: {warning}" for warning in _warnings(plan)]
    if plan.merge.kept:
        kept = ", ".join(dict.fromkeys(plan.merge.kept))
        lines.append(
            f"Kept as a flag or the console set them: {kept}. --unset NAME takes the project's again."
        )
    return lines


def changes(live: State, wanted: State) -> list[str]:
    new = state.variables(wanted)
    names = state.changed_variables(live, wanted)
    lines = [
        f"{'sets' if name in new else 'removes'} {name}" for name in names if not name.startswith(PREFIX)
    ]
    keys = state.differing(live, wanted)
    if len(lines) < len(names) or {"entrypoint", "cmd"} & set(keys):
        lines.append("replaces the code")
    for key in keys:
        if key not in ("env", "entrypoint", "cmd"):
            lines.append(f"changes {key} from {json.dumps(live[key])} to {json.dumps(wanted[key])}")
    return [
        f"  {line}"
        for line in lines or [f"changes only {state.MARK}, Stoker's record, which restarts the workers"]
    ]


def status(endpoint: Json, base_url: str, workers: list[Json], cost: str, shown: Shown) -> list[str]:
    live = state.of(endpoint)
    kept = record.Record.of(live)
    release = state.release(live) + (f", deployed {kept.deployed_at}" if kept.deployed_at else "")
    if kept.previous:
        release += f"; --rollback goes to {kept.previous['release']}"
    rows = [
        ("Base URL", base_url),
        ("Release", release),
        ("Image", str(live["image"])),
        ("GPU", f"{live['gpu_count']} x {', '.join(live['gpu']['pools'])}"),
        *_shape(live, is_load_balanced=is_load_balancer(endpoint)),
        *(("Worker", watching.described(worker)) for worker in workers),
        ("Cost", cost),
    ]
    return [f"{endpoint['name']} is {endpoint['id']}", *_table(rows, live, shown)]


def what_bills(name: str, live: State) -> str:
    volume = " Its volume bills until you delete it in RunPod's console." if live["volume"] else ""
    if not live["max_workers"]:
        return f"{name} is stopped at 0 workers and cannot bill. Deploy it again, or --delete it.{volume}"
    warm = f", and all the time for {live['min_workers']} warm" if live["min_workers"] else ""
    return f"{name} is left running: it bills while a worker runs{warm}.{volume}"


def _table(rows: Rows, endpoint: State, shown: Shown) -> list[str]:
    env = {name: text for name, text in state.variables(endpoint).items() if not name.startswith(PREFIX)}
    rows = [*rows, *(("Variable", f"{name}={text}") for name, text in shown(env).items())]
    return [f"  {label:9} {text}" for label, text in rows]


def _container(plan: Plan) -> Rows:
    engine = plan.sizer.settings.engine
    holds = "a worker installs Stoker as it starts" if plan.installs else f"taken to hold Stoker and {engine}"
    rows = [("Image", f"{plan.wanted['image']}: {holds}; CUDA {plan.cuda} or newer")]
    if plan.choice:
        rows.insert(0, ("Engine", str(plan.choice)))
    packed = plan.bundle
    if not (packed and packed.has_handler):
        owner = "Stoker" if plan.installs else "the image"
        rows.append(("Handler", f"{owner}'s own: there is no ./handler.py"))
    if packed is None:
        return rows
    rows += [("File", f"{name} ({size:,} bytes)") for name, size in packed.travelling.items()]
    rows += [("File", f"{name} must be in the image, as it is here") for name in packed.in_image]
    return rows + [("Package", line) for line in packed.packages]


def _gpus(plan: Plan) -> Rows:
    rows = []
    for pool in plan.pools:
        start = pool.plan(plan.sizer)
        cards = ", ".join(card["name"] for card in pool.cards)
        fit = f": {start.fit}" if start.fits else ""
        rows.append(("GPU", f"{pool.count} x {pool.id} ({cards}) at ${pool.price:.2f} an hour{fit}"))
        if start.groups:
            rows.append(("", shares.described(start.groups)))
    dearest = max(pool.price for pool in plan.pools)
    of_all = dearest * plan.wanted["max_workers"]
    price = f"up to ${dearest:.2f} an hour while a worker runs, and ${of_all:.2f} while all do"
    if plan.wanted["min_workers"]:
        price += f"; ${24 * dearest * plan.wanted['min_workers']:.2f} a day for the warm ones, used or not"
    sizer = plan.sizer
    weights = "weights of unknown size" if sizer.unread else f"{sizer.disk_bytes / 1e9:.1f} GB of weights"
    return [*rows, ("Price", price), ("Disk", f"{plan.wanted['disk']} GB, for {weights}")]


def _shape(endpoint: State, *, is_load_balanced: bool) -> Rows:
    workers = f"{endpoint['min_workers']} to {endpoint['max_workers']}"
    if not endpoint["max_workers"]:
        workers += ": it is stopped, and `stoker deploy` starts it again"
    elif endpoint["idle_timeout"]:
        workers += f"; each stays up for {endpoint['idle_timeout']} s after its last job"
    jobs = (
        "through a load balancer"
        if is_load_balanced
        else f"from a queue, for up to {(endpoint['timeout'] or 0) // 1000} s each"
    )
    rows = [("Workers", workers), ("Jobs", jobs)]
    if endpoint["data_center"]:
        rows.append(("Place", ", ".join(endpoint["data_center"])))
    return rows + [
        ("Volume", f"{id} ({kind})") for kind, ids in (endpoint["volume"] or {}).items() for id in ids
    ]


def _warnings(plan: Plan) -> Iterator[str]:
    sizer = plan.sizer
    travelling = plan.bundle.travelling if plan.bundle else {}
    yield from variables.warnings(plan.wishes.env, plan.env, travelling)
    if sizer.locked and not sizer.unread and "HF_TOKEN" not in plan.env:
        yield (
            f"{', '.join(sizer.locked)} is gated or private, and no token will be sent: unless the image "
            "holds the weights, the worker will fail. Add --send-hf-token or --hf-secret NAME."
        )
    for pool in plan.pools:
        if not pool.in_stock(plan.cuda):
            yield f"{pool.id} is out of stock now."
    starts = [pool.plan(sizer) for pool in plan.pools]
    if sizer.unread or not all(start.fits for start in starts):
        yield f"Whether the model fits is not known. {sizer.unread}"
    if any(start.fit and start.fit.small_cache for start in starts):
        yield "The model only just fits, with a q8_0 cache. --gpu can name a larger card."
    if any(start.fit and start.fit.short_context for start in starts):
        yield "The model only just fits, with a short context. --gpu can name a larger card."
    disk_gb = plan.wanted["disk"]
    if sizer.disk_bytes / 1e9 > disk_gb * USABLE_DISK_SHARE and not plan.wanted["volume"]:
        yield f"--disk {disk_gb} is too small for {sizer.disk_bytes / 1e9:.1f} GB of downloads."
