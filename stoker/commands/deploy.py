"""`stoker deploy`"""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

import click

from stoker.commands._common import reports_errors
from stoker.project import shape
from stoker.project.shape import WEEK_S, Shape
from utils.errors import ConfigError, StokerError
from utils.settings import environ, project_file

_METAVARS = {
    "gpu": "POOL",
    "min_cuda": "X.Y",
    "disk": "GB",
    "image": "IMAGE",
    "registry": "ID",
    "data_center": "ID",
}
_ACTIONS = {
    "status": "Show the release, the workers and what they have cost.",
    "logs": "Follow the workers' logs, until Ctrl-C.",
    "rollback": "Put the previous release back.",
    "delete": "Delete the endpoint, and the secrets that hold its files.",
}


def _shape_options(command: Callable[..., None]) -> Callable[..., None]:
    for key, field in reversed(Shape.model_fields.items()):
        usual = "S" if key.endswith("timeout") else "N" if key.endswith(("count", "workers")) else "NAME"
        form: Any = {"metavar": _METAVARS.get(key, usual), "multiple": key == "gpu"}
        if key == "load_balancer":
            form = {"is_flag": True, "default": None}
        command = click.option(shape.flag_for(key), help=field.description, **form)(command)
    return command


def _action_options(command: Callable[..., None]) -> Callable[..., None]:
    for action, meaning in reversed(_ACTIONS.items()):
        command = click.option(f"--{action}", is_flag=True, help=meaning)(command)
    return command


@click.command("deploy")
@click.argument("model", required=False)
@_shape_options
@click.option("--env", "extra", metavar="NAME", multiple=True, help="Also send this variable. Repeatable.")
@click.option("--send-hf-token", is_flag=True, help="Send HF_TOKEN, for a gated or private model.")
@click.option(
    "--unset",
    metavar="NAME",
    multiple=True,
    help="Drop a variable, or a value such as `volume`, that a flag or the console has set. Repeatable.",
)
@click.option("--no-test", is_flag=True, help="Send no test job.")
@click.option(
    "--timeout",
    "timeout_s",
    type=click.IntRange(1, WEEK_S // 2),
    metavar="S",
    help="Seconds to wait for the test job. Default: the start's time-out and 15 minutes.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@click.option("--dry-run", is_flag=True, help="Print the request, and change nothing.")
@_action_options
@click.option(
    "--api-url", metavar="URL", default="https://api.runpod.io", show_default=True, help="RunPod's API."
)
@reports_errors()
def command(model: str | None, **given: Any) -> None:
    """Create or update a RunPod endpoint from this folder, on the cheapest GPUs that fit, and test it.

    \b
    stoker deploy
    stoker deploy --volume weights --min-workers 1
    stoker deploy Qwen/Qwen3-8B-GGUF:Q4_K_M --image registry/stoker:1
    stoker deploy --status

    It needs RUNPOD_API_KEY. It sends the project's files, and the worker's settings from stoker.toml, .env
    and the environment. MODEL defaults to MODEL_NAME. The flags up to --hf-secret can also stand under
    [endpoint] in stoker.toml. What a flag or the console has set stays until you change it.
    If neither ENGINE nor an image is named, the weights choose the engine.
    """
    actions = [action for action in _ACTIONS if given[action]]
    if len(actions) > 1:
        raise click.UsageError(f"Give only one of --{actions[0]} and --{actions[1]}.")
    if given["send_hf_token"] and given["hf_secret"]:
        raise click.UsageError("Give only one of --send-hf-token and --hf-secret.")
    if model is not None and not environ.clean(model):  # as from a script's unset variable
        raise click.UsageError("MODEL is blank. Name a model, or leave it out to use MODEL_NAME.")
    try:
        flags = shape.from_flags({key: given[key] for key in Shape.model_fields})
    except ConfigError as error:
        raise click.UsageError(error.message) from None
    with _signals_as_ctrl_c():
        _run(actions[0] if actions else None, environ.clean(model), flags, given)


def _run(action: str | None, model: str | None, flags: Shape, given: dict[str, Any]) -> None:
    from stoker.clients.errors import ClientError
    from stoker.deploy import actions, api, plan, screen, variables

    out = screen.Screen({}, yes=False, public={})
    deployment = None
    try:
        if action and flags.name:  # a mistake in stoker.toml must not keep anyone from stopping a bill
            env = environ.dotenv() | environ.lenient_environment()
            file = Shape()
        else:
            environ.export_files()
            env = environ.environment()
            file = shape.from_file()
        out = screen.Screen(env, yes=given["yes"], public={} if action else project_file.read().variables)
        first = model or variables.first_model(env)
        name = flags.name or file.name or (first and plan.default_name(first))
        if not name:
            raise click.UsageError("Name a MODEL, or make a project with `stoker init`.")
        if variables.KEY not in env:
            raise ConfigError(f"Set {variables.KEY} to a key from RunPod's console, such as in .env.")
        runpod = api.Api(given["api_url"], env[variables.KEY], out.masked)
        deployment = actions.Deployment(name, runpod, out, dry_run=given["dry_run"])
        if action:
            getattr(deployment, action)()
            return
        wishes = plan.Wishes(
            name, env, flags, file, model, given["extra"], given["send_hf_token"], given["unset"]
        )
        deployment.deploy(wishes, test=not given["no_test"], timeout_s=given["timeout_s"])
    except click.UsageError:
        raise
    except BaseException as error:
        left = deployment.if_it_ends_now if deployment else actions.NOTHING_CHANGED
        if not isinstance(error, ClientError | StokerError | OSError | KeyboardInterrupt | click.Abort):
            out.say(left)
            raise
        cause = out.masked(str(error)) or "It was interrupted."
        ending = "" if action in ("status", "logs") else f" {left}"
        lines = f"{cause}{'' if cause.endswith(('.', '?')) else '.'}{ending}".split("\n")
        raise ConfigError("\n".join(map(out.safe, lines))) from None


@contextlib.contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """A closed terminal or a cancelled CI run must not leave an untested endpoint running either."""
    numbers = [one for one in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(one) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
