"""The findings as text for a person, or as JSON."""

import json
import math
import os
import shlex
from collections.abc import Mapping
from typing import Any

from engine import fitting, shares
from engine.launch import Launch
from engine.runtime.machine import thread_limit
from stoker.check.findings import Findings, Plan
from utils import logs
from utils.settings.environ import SettingsGroup

Rows = list[tuple[str, str]]

_MIB = 1 << 20


def as_text(found: Findings, *, every_setting: bool) -> str:
    sections = [
        (str(type(group).__doc__).splitlines()[0], _settings(group, found.env, every_setting))
        for group in found.groups
    ]
    if not every_setting:
        sections = [("Settings that are set", [row for _, rows in sections for row in rows])]
    sections.append(("What a start would do", _start(found)))
    sections += [(f"For {name}", _engine(plan)) for name, plan in found.plan.beside.items()]
    width = max((len(name) for _, rows in sections for name, _ in rows), default=0)

    engine = [f"The engine is {found.choice}."] if found.choice else []
    sharing = [shares.described(found.plan.groups)] if found.plan.groups and found.plan.fits else []
    blocks = [[answer(found), *sharing, *engine], _listed("Problems", found.problems), _cards(found.cards)]
    blocks += [_listed(title, [f"{name:{width}}  {text}" for name, text in rows]) for title, rows in sections]
    blocks.append(_listed("Notes", found.notes))
    paragraphs = ["\n".join(printable(found.masked(line)) for line in block) for block in blocks if block]
    return "\n\n".join(paragraphs)


def as_json(found: Findings) -> str:
    report = {
        **_figures(found.plan),
        "groups": _groups(found.plan),
        "fits": found.fits,
        "engine": found.settings.engine,
        "engine_reason": found.masked(found.choice.reason) if found.choice else None,
        "command": found.plan.command,
        "beside": {
            name: {**_figures(one), "command": one.command} for name, one in found.plan.beside.items()
        },
        "answer": found.masked(answer(found)),
        "cards": [
            {"gb": size, **_figures(plan), "groups": _groups(plan)} for size, plan in found.cards.items()
        ],
        "problems": list(map(found.masked, found.problems)),
        "notes": list(map(found.masked, found.notes)),
    }
    return json.dumps(report, indent=2)


def refusal_as_json(message: str) -> str:
    """The same keys, for settings with which there is no start to plan."""
    message = logs.masked(message, logs.secrets_in([], os.environ))
    report = {**_figures(Plan(refusal=message)), "command": [], "beside": {}, "answer": message}
    report |= {"groups": [], "engine": None, "engine_reason": None}
    return json.dumps({**report, "cards": [], "problems": [message], "notes": []}, indent=2)


def answer(found: Findings) -> str:
    plan = found.plan
    fit = plan.fit
    if plan == Plan():
        return "There is nothing to fit: ENGINE_URL names a running server."
    if plan.is_unsized:
        return "Whether it fits cannot be told, so a start would be refused: see the problems."
    if plan.refusal:
        return f"It does not fit. {plan.refusal}"
    if fit and fit.need and fit.gpus:
        spills = sum(fit.need) > sum(gpu.free for gpu in fit.gpus)
        verdict = "It runs partly on the CPU, as you allow, since the GPU has" if spills else "It fits in"
        beside = f" That is what {' and '.join(plan.beside)} would leave." if plan.beside else ""
        if plan.groups:
            whole = fitting.present([gpu._replace(free=gpu.free + gpu.claimed) for gpu in fit.gpus])
            verdict = f"They fit in {whole}, of which the main model gets"
            beside = ""
        return f"{verdict} {fitting.present(fit.gpus)}: {fit}; {fitting.summed(fit.need)}{beside}"
    if not found.cards:
        reason = "see the notes" if fit else "Stoker does not size this engine"
        return f"Whether it fits cannot be told: {reason}."
    return _answer_by_cards(found)


def _answer_by_cards(found: Findings) -> str:
    """For a machine that has no GPU to plan for."""
    large_enough = [size for size, plan in found.cards.items() if plan.fits]
    if not large_enough:
        return f"It fits none of the common cards. {found.cards[max(found.cards)].refusal}"
    size = min(large_enough)
    here = "Here it would run on the CPU: name a card with --gpu."
    if found.machine.usable_gpus:
        here = "The engine here does not list this machine's GPU: name its size with --gpu or GPU_MEMORY_GB."
    return f"It fits a card of {size} GB, with {found.cards[size].fit}. {here}"


def _groups(plan: Plan) -> list[list[str]]:
    return [[role.served_name for role in group] for group in plan.groups]


def _figures(plan: Plan) -> dict[str, Any]:
    fit = plan.fit
    if not fit:
        slots = plan.launch.slots if plan.launch else None
        unknown = dict.fromkeys(("context", "pool", "gpu_share", "memory_mib"))
        return {"fits": plan.fits, "slots": slots, **unknown}
    memory_mib = None
    if fit.need:
        memory_mib = {name: math.ceil(count / _MIB) for name, count in fit.need._asdict().items()}
    return {
        "fits": plan.fits,
        "slots": fit.slots,
        "context": fit.context,
        "pool": fit.pool,
        "gpu_share": fit.share,
        "memory_mib": memory_mib,
    }


def _listed(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _cards(cards: Mapping[int, Plan]) -> list[str]:
    lines = []
    for size, plan in cards.items():
        assert plan.fit and plan.fit.need
        side_models = sum(gpu.claimed for gpu in plan.fit.gpus)
        needed = f"{(sum(plan.fit.need) + side_models) / fitting.GB:.1f} GB"
        outcome = f"{plan.fit}, in {needed}" if plan.fits else f"too small: it needs {needed}"
        if plan.groups:
            outcome += "; the models are swapped" if len(plan.groups) > 1 else "; the models stay loaded"
        lines.append(f"{size:3} GB  {outcome}")
    return _listed("On common cards", lines)


def _settings(group: SettingsGroup, env: Mapping[str, str], every_setting: bool) -> Rows:
    rows = []
    borrowed = group.borrowed(env)
    for name, field in type(group).model_fields.items():
        value = getattr(group, name)
        if name in group.model_fields_set and value is not None:
            text = _shown(value, secret=not field.repr)
            if name in borrowed:
                text += f"  (from {borrowed[name][0]})"
        elif not every_setting:
            continue
        elif isinstance(field.json_schema_extra, dict):
            worded = str(field.json_schema_extra["default"]).replace("`", "")
            text = f"(default: {worded})"
        else:
            text = "(not set)" if value in (None, ()) else f"(default: {_shown(value, secret=False)})"
        rows.append((name.upper(), text))
    return rows


def _shown(value: Any, *, secret: bool) -> str:
    if isinstance(value, tuple):  # a secret one is a command line, which has its secrets in known places
        return logs.masked_command(value, {}) if secret else ", ".join(map(str, value))
    if secret:
        return logs.MASK
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def _start(found: Findings) -> Rows:
    settings = found.settings
    machine = found.machine
    if found.plan == Plan():
        servers = settings.engine_url or "the servers that are named"
        return [("Engine", f"none is started: jobs go to {servers}")]
    if found.plan.launch is None:
        return []
    gpus = "no NVIDIA GPU found"
    if machine.gpus:
        gpus = f"{', '.join(machine.gpus)} ({machine.usable_gpus} usable)"
    if machine.driver_failure:
        gpus += f"; {machine.driver_failure}"
    rows = [("GPUs here", gpus)]
    threads = thread_limit()
    if threads:
        rows.append(("Cores here", f"{threads}, under a quota or an affinity mask"))
    return [*rows, ("Cache", str(settings.cache_dir)), *_engine(found.plan)]


def _engine(plan: Plan) -> Rows:
    launch = plan.launch
    assert launch
    rows = [("Model", _model(launch))]
    if launch.default_adapter:
        rows = [
            ("Base model", _model(launch)),
            ("Adapter", f"{launch.default_adapter}, which answers by default"),
        ]
    fit = plan.fit
    if fit and fit.need and fit.gpus:
        rows.append(("Memory", f"{fit}; {fitting.summed(fit.need)}"))
    if launch.slots:
        rows.append(("Slots", str(launch.slots)))
    if fit and fit.pool:
        rows.append(("Pool", f"{fit.pool:,} tokens, up to {fit.context:,} a request"))
    return [
        *rows,
        ("Engine variables", _variables(launch.env)),
        ("Engine command", shlex.join(plan.command)),
        ("", "(a free port takes the place of 0)"),
    ]


def _model(launch: Launch) -> str:
    if launch.weights is None:
        return "left to the engine, which fetches it if it must"
    return f"{launch.weights.path} ({launch.weights.source})"


def _variables(env: Mapping[str, str]) -> str:
    secrets = logs.secrets_in([], env)
    shown = {name: logs.MASK if text in secrets else shlex.quote(text) for name, text in env.items()}
    return " ".join(f"{name}={text}" for name, text in shown.items())


def printable(line: str) -> str:
    """Escape line breaks and terminal codes, so that the terminal shows them and does not act on them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line).rstrip()
