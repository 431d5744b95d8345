"""`stoker image`"""

import shlex
from pathlib import Path

import click

from stoker.commands._common import reports_errors
from utils.errors import ConfigError
from utils.settings import Settings

_BAKED = ("model_name", "model_revision", "base_model", "extra_models", "embedding_model", "rerank_model")


@click.command("image")
@click.argument("tag", default="YOUR_REGISTRY/stoker:1")
@click.option("--weights", is_flag=True, help="Bake the project's models into the image.")
@reports_errors()
def command(tag: str, weights: bool) -> None:
    """Prepare an image of this project, and print the commands that build, push and deploy it.

    \b
    stoker image registry/shop:1
    stoker image registry/shop:1 --weights

    A worker starts faster from an image, which also takes files of any size. This writes Stoker, its
    Dockerfile and the project's files to .stoker/image, and runs nothing.
    """
    from stoker.project import image

    settings = Settings.load()
    try:
        context = image.write_context(Path(), settings.engine)
    except OSError as error:
        raise ConfigError(f"Cannot write {image.CONTEXT}: {error}") from None
    build = ["docker", "build", "--platform", "linux/amd64", "-t", tag]
    for name in _BAKED if weights else ():
        value = ",".join(settings.extra_models) if name == "extra_models" else getattr(settings, name)
        if value:
            build += ["--build-arg", f"{name.upper()}={value}"]
    if weights and settings.hf_token:
        build += ["--secret", "id=HF_TOKEN,env=HF_TOKEN"]
    for words in ([*build, str(context)], ["docker", "push", tag], ["stoker", "deploy", "--image", tag]):
        click.echo(shlex.join(words))
