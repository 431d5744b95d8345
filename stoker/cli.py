"""The `stoker` command. It imports only the subcommand that was named."""

import importlib
import pkgutil

import click

from stoker import commands


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(commands.__path__))
        return sorted(name for name in names if not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stoker")
def main() -> None:
    """Turn a model name into a serverless LLM endpoint.

    \b
    stoker init shop           a small project
    stoker run --chat "Hi"     answer one job on a real engine
    stoker dev                 RunPod's queue API on this machine
    stoker serve               an OpenAI-compatible HTTP server
    stoker deploy              a serverless endpoint on RunPod
    """
