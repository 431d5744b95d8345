"""`stoker init`"""

import os
import shlex
from pathlib import Path

import click

from stoker.commands._common import reports_errors
from utils.settings import DEMO_MODEL, environ


@click.command("init")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", metavar="NAME", help="It takes the forms of MODEL_NAME. Default: a tiny demo model.")
@reports_errors()
def command(folder: Path, model: str | None) -> None:
    """Write a small project that runs at once.

    \b
    stoker init shop --model Qwen/Qwen3-8B-GGUF
    stoker init .

    It downloads nothing, and keeps any file that exists.
    """
    from stoker.project import creating

    name = DEMO_MODEL if model is None else environ.clean(model)
    if not (name and name.isprintable()):
        raise click.BadParameter("it must be a name such as Qwen/Qwen3-8B-GGUF.", param_hint="--model")
    if os.path.exists(name):  # the project's commands run in another folder
        name = os.path.abspath(name)
    for file, is_new in creating.create(folder, name).items():
        click.echo(f"{'Wrote' if is_new else 'Kept '} {folder / file}")
    steps = [] if folder.resolve() == Path.cwd() else [f"cd {shlex.quote(str(folder))}"]
    steps += [
        "stoker dev       # run it here",
        "stoker deploy    # run it on RunPod, with RUNPOD_API_KEY set",
    ]
    click.echo("\nNext:\n" + "\n".join(f"  {step}" for step in steps))
