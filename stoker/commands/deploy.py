"""`stoker deploy`"""

import contextlib
import re
import signal
from collections.abc import Callable, Iterator
from typing import Any

import click

from stoker.commands._common import reports_errors
from utils.errors import ConfigError, StokerError
from utils.settings import environ

_WEEK_S = 7 * 24 * 3600


def _matching(
    pattern: str, example: str
) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def check(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise click.BadParameter(f"it must look like {example}.")
        return value

    return check


@click.command("deploy")
@click.argument("model", required=False)
@click.option(
    "--image",
    metavar="IMAGE",
    callback=_matching(r"\w[\w./:@-]*", "registry/stoker:1"),
    help="Stoker's image, in a registry that RunPod can pull from.",
)
@click.option(
    "--name",
    metavar="NAME",
    callback=_matching(r"[!-~]([ -~]*[!-~])?", "my-endpoint"),
    help="The endpoint's name. Default: from the model's.",
)
@click.option(
    "--gpu", "gpus", metavar="POOL", multiple=True, help="A pool or a card, such as ADA_24 or L4. Repeatable."
)
@click.option(
    "--gpu-count",
    type=click.IntRange(1, 8),
    metavar="N",
    help="GPUs in a worker. Default: the fewest that fit; 1 with --gpu.",
)
@click.option(
    "--max-workers",
    type=click.IntRange(min=1),
    metavar="N",
    default=2,
    help="Most workers at once. Default: 2.",
)
@click.option(
    "--disk", "disk_gb", type=click.IntRange(min=1), metavar="GB", help="Default: from the weights' size."
)
@click.option(
    "--min-cuda",
    metavar="X.Y",
    callback=_matching(r"\d+\.\d+", "12.8"),
    help="Default: that of the engine's image.",
)
@click.option("--registry", metavar="ID", help="RunPod's saved credential for a private image.")
@click.option(
    "--env", "extra_variables", metavar="NAME", multiple=True, help="Also send this variable. Repeatable."
)
@click.option("--send-hf-token", is_flag=True, help="Send HF_TOKEN, for a gated or private model.")
@click.option(
    "--hf-secret",
    metavar="NAME",
    callback=_matching(r"[\w.-]+", "my_token"),
    help="Take HF_TOKEN from this RunPod secret.",
)
@click.option("--no-test", is_flag=True, help="Send no test job.")
@click.option(
    "--timeout",
    "timeout_s",
    type=click.IntRange(1, _WEEK_S // 2),
    metavar="S",
    help="Seconds to wait for the test job. Default: the start's time-out and 15 minutes.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@click.option("--dry-run", is_flag=True, help="Print the request, and change nothing.")
@click.option("--status", is_flag=True, help="Show the endpoint and its workers.")
@click.option("--delete", is_flag=True, help="Delete the endpoint.")
@click.option(
    "--api-url", metavar="URL", default="https://api.runpod.io", show_default=True, help="RunPod's API."
)
@reports_errors()
def command(
    model: str | None,
    name: str | None,
    api_url: str,
    yes: bool,
    status: bool,
    delete: bool,
    no_test: bool,
    **given: Any,
) -> None:
    """Create or update a RunPod endpoint on the cheapest GPUs that fit, and test it.

    \b
    stoker deploy Qwen/Qwen3-8B-GGUF:Q4_K_M --image registry/stoker:1
    stoker deploy Qwen/Qwen3-8B-GGUF:Q4_K_M --status

    It needs RUNPOD_API_KEY, and sends the worker's settings from the environment and .env. MODEL defaults to
    MODEL_NAME. It has never run against RunPod itself.
    """
    if status and delete:
        raise click.UsageError("Give only one of --status and --delete.")
    if given["send_hf_token"] and given["hf_secret"]:
        raise click.UsageError("Give only one of --send-hf-token and --hf-secret.")
    if not (status or delete or given["image"]):
        raise click.UsageError("Name the worker's image with --image.")
    from stoker.clients.errors import ClientError
    from stoker.deploy import actions, api, options, plan, screen, variables

    env = _environment(model)
    first = variables.first_model(env)
    if not (first or (name and (status or delete))):
        raise click.UsageError("Name a MODEL, such as a Hugging Face repository.")
    if variables.KEY not in env:
        raise ConfigError(f"Set {variables.KEY} to a key from RunPod's console.")
    out = screen.Screen(env)
    try:
        runpod = api.Api(api_url, env[variables.KEY], out.masked)
        deployment = actions.Deployment(name or plan.default_name(first or ""), runpod, out, yes=yes)
        if status:
            deployment.status()
        elif delete:
            deployment.delete(dry_run=given["dry_run"])
        else:
            with _signals_as_ctrl_c():
                deployment.deploy(env, options.Options(test=not no_test, **given))
    except (ClientError, StokerError) as error:
        lines = out.masked(str(error)).split("\n")
        raise ConfigError("\n".join(out.safe(line) for line in lines)) from None


def _environment(model: str | None) -> dict[str, str]:
    """The variables from the environment and .env, with the MODEL argument as MODEL_NAME."""
    name = environ.clean(model)
    if model is not None and not name:  # as from a script's unset variable
        raise click.UsageError("MODEL is blank. Name a model, or leave it out to use MODEL_NAME.")
    environ.export_dotenv()
    env = environ.environment()
    if name:
        env["MODEL_NAME"] = name
    return env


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
